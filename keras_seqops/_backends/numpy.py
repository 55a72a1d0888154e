"""Where NumPy departs from `base`."""

import numpy as np

from keras_seqops._backends import base
from keras_seqops._backends.base import Autodiff, Loops, Reader, Tracing
from keras_seqops._backends.base.arrays import Combination, Extreme
from keras_seqops._layout import Size, Tensor

__all__ = ["Arrays", "Autodiff", "Loops", "Reader", "Tracing"]

_UFUNCS = {"sum": np.add, "max": np.maximum, "min": np.minimum}


class Arrays(base.Arrays):
    def extreme(self, x: Tensor, axis: int, mode: Extreme) -> Tensor:
        # keras.ops refuses an empty tensor even if `axis` is not.
        return _UFUNCS[mode].reduce(self.at_least_one(x, axis), axis)

    def segment_reduce(self, x: Tensor, ids: Tensor, count: Size, mode: Combination) -> Tensor:
        # keras.ops turns integers into floats.
        result = np.zeros((count, *x.shape[1:]), x.dtype)
        present, starts = np.unique(ids, return_index=True)
        result[present] = _UFUNCS[mode].reduceat(x, starts)
        return result
