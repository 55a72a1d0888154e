"""Running sums of a few values, laid out over many rows."""

from keras_seqops._backends import backend
from keras_seqops._layout import Size, Tensor

_LONG_SCAN = 2048


def running_sum(values: Tensor, marks: Tensor, size: Size) -> Tensor:
    """For each i below `size`, the sum of `values` whose sorted `marks` (0..size) are at most i."""
    if not (backend.under_xla() and isinstance(size, int) and size > _LONG_SCAN):
        return backend.cumsum(backend.segment_reduce(values, marks, size + 1, "sum")[:-1])
    fours = size // 4 + 1
    places = backend.segment_reduce(values, marks, 4 * fours, "sum")
    return _scan_by_pairs(places, rounds=2)[:size]


def _scan_by_pairs(x: Tensor, rounds: int) -> Tensor:
    """XLA's cumulative sum is slow enough that halving its input twice halves the whole time."""
    if rounds == 0:
        return backend.cumsum(x)
    odd = x[1::2]
    sums = _scan_by_pairs(x[::2] + odd, rounds - 1)
    return backend.reshape(backend.stack([sums - odd, sums], 1), backend.shape(x))


def count_reached(marks: Tensor, size: Size) -> Tensor:
    return running_sum(backend.full(backend.shape(marks), 1, "int32"), marks, size)
