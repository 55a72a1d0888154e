"""Where JAX departs from `base`."""

from keras_seqops._backends.jax.arrays import Arrays
from keras_seqops._backends.jax.autodiff import Autodiff
from keras_seqops._backends.jax.loops import Loops
from keras_seqops._backends.jax.reading import Reader
from keras_seqops._backends.jax.tracing import Tracing

__all__ = ["Arrays", "Autodiff", "Loops", "Reader", "Tracing"]
