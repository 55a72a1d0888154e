"""Continues prompts, on a stream for each."""
