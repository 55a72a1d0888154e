"""Where TensorFlow departs from `base`."""

from keras_seqops._backends.tensorflow.arrays import Arrays
from keras_seqops._backends.tensorflow.autodiff import Autodiff
from keras_seqops._backends.tensorflow.loops import Loops
from keras_seqops._backends.tensorflow.reading import Reader
from keras_seqops._backends.tensorflow.tracing import Tracing

__all__ = ["Arrays", "Autodiff", "Loops", "Reader", "Tracing"]
