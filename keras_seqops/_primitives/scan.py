"""Running sums and maxima of indices."""

from keras_seqops._backends import arrays, tracing
from keras_seqops._layout import Size, Tensor
from keras_seqops._primitives.dispatch import Primitive, apply
from keras_seqops.kernels._call import Call

_LONG_SCAN = 2048


def running_sum(values: Tensor, marks: Tensor, size: Size) -> Tensor:
    """For each i below `size`, the sum of `values` whose sorted `marks` (0..size) are at most i."""
    if not (tracing.under_xla() and isinstance(size, int) and size > _LONG_SCAN):
        return arrays.cumsum(arrays.segment_indices(values, marks, size + 1, "sum")[:-1])
    fours = size // 4 + 1
    places = arrays.segment_indices(values, marks, 4 * fours, "sum")
    return _scan_by_pairs(places, rounds=2)[:size]


def _scan_by_pairs(x: Tensor, rounds: int) -> Tensor:
    """XLA's cumulative sum is slow enough that halving its input twice halves the whole time."""
    if rounds == 0:
        return arrays.cumsum(x)
    odd = x[1::2]
    sums = _scan_by_pairs(x[::2] + odd, rounds - 1)
    return arrays.reshape(arrays.stack([sums - odd, sums], 1), arrays.shape(x))


def count_reached(marks: Tensor, size: Size) -> Tensor:
    return running_sum(arrays.indices(arrays.shape(marks), 1), marks, size)


def running_max(x: Tensor) -> Tensor:
    """Of a vector that is nowhere negative."""
    return arrays.as_index(apply(RUNNING_MAX, None, x))


def _running_max_call(_: None, x: Tensor) -> Call:
    shape = arrays.shape(x)
    return Call("RunningMax", {"input": x}, shape[0], shape, (), {"output": "int32"})


RUNNING_MAX = Primitive(
    portable=lambda _, x: [arrays.running_max(x)],
    gradient=None,
    kernel=_running_max_call,
    kernel_dtypes=("int32", "int64"),
)
