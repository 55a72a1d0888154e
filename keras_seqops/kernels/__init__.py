"""The optional native kernels. `python -m keras_seqops build` compiles them."""

from keras_seqops.kernels._mode import use

__all__ = ["use"]
