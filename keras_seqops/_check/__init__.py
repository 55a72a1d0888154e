"""Compares each kernel and its gradient with the portable path, through the public ops."""
