"""Where torch departs from `base`."""

from keras_seqops._backends.torch.arrays import Arrays
from keras_seqops._backends.torch.autodiff import Autodiff
from keras_seqops._backends.torch.loops import Loops
from keras_seqops._backends.torch.reading import Reader
from keras_seqops._backends.torch.tracing import Tracing

__all__ = ["Arrays", "Autodiff", "Loops", "Reader", "Tracing"]
