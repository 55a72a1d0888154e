"""Runs the rules on chunks. Each part of a rule that mixes steps has a form here, with a state."""
