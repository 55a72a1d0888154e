"""Runs code that no rule knows. It is the user's own that runs; we choose only on what."""
