"""Whole sequences side by side in a few rows, which are less than twice as wide as the longest.

From the longest down, each goes to the fullest row that has room for it, or else to the emptiest.
The code is read up to that width. Under XLA the rows are static, so the host must have
found that the batch fits them.
"""

import bisect
import dataclasses
import math

import keras
import numpy as np

from keras_seqops._backends import arrays, loops, tracing
from keras_seqops._backends.base.loops import Tensors
from keras_seqops._layout import Kind, Layout, Size, Tensor
from keras_seqops._models.program.packing import Packing, from_rows, moved_axis, to_rows
from keras_seqops._models.program.run import Run
from keras_seqops._overflow import Overflow
from keras_seqops._primitives.move import move
from keras_seqops._primitives.rows import PackedRows

# At about this width, attention takes as long as the rest of a small block.
_ATTENTION_TIES = 2500


@dataclasses.dataclass
class Bins:
    shape: tuple[Size, Size]
    rows: Layout  # the place of each packed row
    places: Layout  # and the other way round
    together: Tensor  # (bins, width, width): whether a query may see a key
    _masks: dict[int, tuple[Tensor, Tensor]] = dataclasses.field(default_factory=dict)

    @property
    def real(self) -> Tensor:
        return arrays.reshape(self.places.tensor >= 0, self.shape)

    def filled(self, x: Tensor, axis: int) -> Tensor:
        if len(x.shape) > 2:
            return self._moved(x, axis)
        if id(x) not in self._masks:  # each block of a model takes the same
            self._masks[id(x)] = x, self._moved(x, axis)
        return self._masks[id(x)][1]

    def _moved(self, x: Tensor, axis: int) -> Tensor:
        placed = move(to_rows(x, axis), self.rows, self.places)
        return moved_axis(arrays.reshape(placed, (*self.shape, *arrays.shape(placed)[1:])), 1, axis)

    def emptied(self, x: Tensor, axis: int) -> Tensor:
        return from_rows(move(to_rows(x, axis), self.places, self.rows), axis)


def _static_shape(rows: int, width: int) -> tuple[int, int]:
    count = max(rows // width, 1)
    return count, -(-rows // count)


def fit(lengths: np.ndarray, rows: int, width: int) -> bool:
    count, room = _static_shape(rows + rows % 2, max(width, 1))
    return _on_host(lengths, count, room)[2] <= room


def _on_host(lengths: np.ndarray, count: int, room: int) -> tuple[np.ndarray, np.ndarray, int]:
    """The bin and the start of each sequence, and the width that they need."""
    loads, (bins, starts) = [(0, i) for i in range(count)], np.zeros((2, len(lengths)), "int32")
    for i in np.argsort(-lengths):
        length = int(lengths[i])
        starts[i], bins[i] = load, number = loads.pop(
            max(bisect.bisect(loads, (room - length, count)) - 1, 0)
        )
        bisect.insort(loads, (load + length, number))
    return bins, starts, loads[-1][0]


def _cheapest(lengths: np.ndarray) -> tuple[int, np.ndarray, np.ndarray, int]:
    """Fewer bins are wider, and leave less empty."""
    rows, longest = int(lengths.sum()), int(lengths.max())
    counts = range(max(rows // longest - 1, 1), -(-rows // longest) + 1)
    options = [
        (count, *_on_host(lengths, count, max(math.ceil(rows / count * slack), longest)))
        for count in counts
        for slack in (1, 1.01, 1.03)
    ]
    narrow = [own for own in options if own[3] < 2 * longest]
    return min(narrow, key=lambda own: own[0] * own[3] * (_ATTENTION_TIES + own[3]))


def _traced(lengths: Tensor, count: Size, room: Size) -> tuple[Tensor, Tensor, Tensor]:
    order, numbers = keras.ops.argsort(-arrays.cast(lengths, "int32")), arrays.arange(count)

    def turn(state: Tensors, given: Tensors) -> tuple[Tensors, Tensors]:
        (loads,), (length,) = state, given
        rank = arrays.where(loads + length <= arrays.as_index(room), -1 - loads, loads)
        number = arrays.as_index(keras.ops.argmin(rank))
        added = arrays.as_index(arrays.equal(numbers, number)) * length
        return [loads + added], [number, arrays.take(loads, number)]

    dtypes = [arrays.index_dtype] * 2
    (loads,), found = loops.scan(turn, [numbers * 0], [arrays.take(lengths, order)], dtypes)
    bins, starts = (arrays.take(x, keras.ops.argsort(order)) for x in found)
    return bins, starts, arrays.extreme(loads, 0, "max")


def bins_for(run: Run, packing: Packing) -> Bins | None:
    if packing.is_full and packing.known is not None:
        count, *found, width = _cheapest(packing.known)
        bins, starts = (arrays.as_index(arrays.convert(x)) for x in found)
    elif packing.is_exact and tracing.can_call_eagerly():
        longest = packing.longest()
        count = arrays.at_least(packing.rows // longest, 1)
        room = arrays.smallest((packing.rows + packing.rows // 50) // count + 1, 2 * longest - 1)
        bins, starts, needed = _traced(packing.lengths, count, room)
        width = arrays.at_least(tracing.exact_size(needed), 1)
    elif packing.fits_bins:
        count, width = _static_shape(packing.rows, packing.width)
        bins, starts, _ = _traced(packing.lengths, count, width)
        run.limit(starts + packing.lengths, width, Overflow.MODEL)
    else:
        return None
    return _from_starts(packing, bins * arrays.as_index(width) + starts, (count, width))


def _from_starts(packing: Packing, starts: Tensor, shape: tuple[Size, Size]) -> Bins:
    rows, size = PackedRows(packing.layout), shape[0] * shape[1]
    place = arrays.select(rows.valid, rows.spread(starts) + rows.step(), -1)
    beyond = arrays.where(rows.valid, place, arrays.as_index(size))
    numbers = arrays.as_index(rows.valid) * (rows.position + 1)
    row = arrays.scatter(numbers, arrays.clip(beyond, 0, size), size + 1)[:-1] - 1
    sequence = arrays.select(
        row >= 0, arrays.take(rows.sequence(), arrays.select(row >= 0, row)), -1
    )
    ours, theirs = (arrays.expand_dims(arrays.reshape(sequence, shape), axis) for axis in (2, 1))
    # A place without a step sees all, as padding would, since a softmax of nothing may give NaN.
    together = arrays.equal(ours, theirs) | (ours < 0)
    first, second = (Layout(Kind.TABLE, 1, arrays.shape(table), table) for table in (place, row))
    return Bins(shape, first, second, together)
