"""Finds out, by running a model, whether padding changes its results and where."""
