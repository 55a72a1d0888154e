"""Runs a trace of ops on symbols, to tell whether two results are the same expression."""
