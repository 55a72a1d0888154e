"""One call of the kernels, as the core asks for it and as csrc/seqops.h encodes it."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from keras_seqops._dtypes import has_no_bits_set
from keras_seqops._layout import Layout, Tensor

# The same numbers as `Operation`, `Mode`, `Flag` and `Real` in csrc/seqops.h.
MOVE, POOL, SPREAD, SOFTMAX, SOFTMAX_GRADIENT = range(5)
MODES = ("sum", "mean", "sqrt", "max", "min")
KIND_BITS, TIME_MAJOR, BACKWARDS, SKIPS = 7, 8, 16, 32
REALS = {"float16": 1, "bfloat16": 2, "float32": 3, "float64": 4}


class Plan(NamedTuple):
    operation: int
    source: Layout
    target: Layout
    mode: str = "sum"
    fill: Any = 0  # what a move writes where no step arrives...
    keep: bool = False  # ...unless it keeps the input's row there
    winners: Tensor = None  # the steps that a max or min pool chose, for spreading its gradient

    @property
    def extra(self) -> Tensor:
        """The one further int32 input that a call may have."""
        if self.source.skip is not None:
            return self.source.skip
        return self.winners if self.target.skip is None else self.target.skip


# (plan, x) or, for the softmax gradient, (plan, softmax, cotangent)
Kernel = Callable[..., Tensor]


def form(layout: Layout) -> int:
    """All of a layout that is neither a tensor nor a size."""
    return (
        layout.kind
        | (TIME_MAJOR if layout.axis == 0 else 0)
        | (BACKWARDS if layout.backwards else 0)
        | (0 if layout.skip is None else SKIPS)
    )


def fill_pattern(fill: Any, dtype: str) -> int:
    """The bytes of `fill`, repeated to make one int64."""
    if has_no_bits_set(fill):
        return 0
    element = np.asarray(fill, dtype).tobytes()
    return int.from_bytes(element * (8 // len(element)), sys.byteorder, signed=True)
