"""What the portable path asks of a backend, with answers that suit any."""

from keras_seqops._backends.base.arrays import Arrays
from keras_seqops._backends.base.autodiff import Autodiff
from keras_seqops._backends.base.loops import Loops
from keras_seqops._backends.base.reading import Reader
from keras_seqops._backends.base.tracing import Tracing

__all__ = ["Arrays", "Autodiff", "Loops", "Reader", "Tracing"]
