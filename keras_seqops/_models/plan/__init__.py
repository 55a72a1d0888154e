"""Finds the padding, gives each call to a rule or to the fallback, and records why."""
