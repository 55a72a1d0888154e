"""Streams the user's own blocks, by the Keras ops that they run on symbolic tensors."""
