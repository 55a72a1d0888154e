"""Prediction on sequences, in batches of similar length and with the results in order."""
