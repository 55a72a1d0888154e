"""Checked layouts, the two primitives, and symbolic calls."""
