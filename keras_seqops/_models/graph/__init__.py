"""Reads a Keras model: its calls, masks and settings."""
