"""Whole models: reading a Keras graph, and running it on packed rows."""
