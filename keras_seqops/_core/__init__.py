"""Checked arguments and layouts, and symbolic calls."""
