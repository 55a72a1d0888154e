"""Index arithmetic for the portable path: the sequence and the step that each row holds.

Each primitive makes its own objects. They cache tensors, which must not outlive one trace.
"""

from typing import Any

from keras_seqops._backends import arrays
from keras_seqops._backends.base.arrays import Combination
from keras_seqops._layout import INT32_MAX, Kind, Layout, Size, Tensor
from keras_seqops._primitives.scan import count_reached, running_max

# Packed sums go through one partial sum per this many rows, which bounds their rounding error.
_SUM_BLOCK = 4096
_ACCUMULATORS = {
    **dict.fromkeys(["float16", "bfloat16"], "float32"),
    **dict.fromkeys(["bool", "int8", "uint8", "int16", "uint16"], "int32"),
}


def widen(x: Tensor) -> Tensor:
    """`x` in the dtype that it accumulates in."""
    dtype = arrays.dtype(x)
    return arrays.cast(x, _ACCUMULATORS[dtype]) if dtype in _ACCUMULATORS else x


def row_shape(x: Tensor, layout: Layout) -> tuple[Size, ...]:
    return arrays.shape(x)[len(layout.shape) :]


def clamp(values: Tensor, limit: Size = INT32_MAX, in_range: bool = False) -> Tensor:
    """`values` in 0..`limit`, as indices."""
    if in_range:
        return arrays.as_index(values)
    if arrays.dtype(values) != "int64":
        values = arrays.as_index(values)
    if arrays.is_tensor(limit):
        limit = arrays.cast(limit, arrays.dtype(values))
    return arrays.as_index(arrays.clip(values, 0, limit))


def clamp_index(index: Tensor, size: Size) -> Tensor:
    """An index into an axis of `size`; 0 if that is empty (see `at_least_one`)."""
    return clamp(index, arrays.smallest(size - 1, size))


def offsets_of(layout: Layout) -> Tensor:
    """The offsets of a packed layout: within its rows, and never falling."""
    offsets = clamp(layout.tensor, layout.capacity, layout.in_range)
    return offsets if layout.in_range else running_max(offsets)


def lengths_of(layout: Layout) -> Tensor:
    if layout.kind is Kind.OFFSETS:
        offsets = offsets_of(layout)
        return offsets[1:] - offsets[:-1]
    if layout.kind is Kind.MASK:
        return arrays.sum(arrays.as_index(layout.tensor), layout.axis)
    if layout.kind is Kind.FULL:
        return arrays.indices((layout.batch,), 0) + arrays.as_index(layout.capacity)
    return clamp(layout.tensor, layout.capacity, layout.in_range)


class PaddedRows:
    """Per-row tensors broadcast against the first two axes of the data."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.axis = layout, layout.axis
        self.lengths = lengths_of(layout)
        self.position = arrays.expand_dims(arrays.arange(layout.capacity), 1 - self.axis)
        masked = layout.kind is Kind.MASK
        self.valid = layout.tensor if masked else self.position < self.spread(self.lengths)

    def starts(self) -> Tensor:
        """The flat row at which each sequence starts, if batch first and not under a mask."""
        return arrays.arange(self.layout.batch) * arrays.as_index(self.layout.capacity)

    def sequence(self) -> Tensor:
        return self.spread(arrays.arange(self.layout.batch))

    def step(self) -> Tensor:
        """The number of each valid row within its sequence."""
        if self.layout.kind is not Kind.MASK:
            return self.position
        return arrays.cumsum(arrays.as_index(self.valid), self.axis) - 1

    def spread(self, per_sequence: Tensor) -> Tensor:
        return arrays.expand_dims(per_sequence, self.axis)

    def reduce(self, x: Tensor, mode: Combination, neutral: Any = 0) -> Tensor:
        """The sum, max or min of each sequence's steps, widened. `neutral` changes no result."""
        x = widen(arrays.select(self.valid, x, neutral))
        return self.total(x) if mode == "sum" else arrays.extreme(x, self.axis, mode)

    def highest_index(self, x: Tensor, neutral: int) -> Tensor:
        return self.reduce(x, "max", neutral)

    def total(self, x: Tensor) -> Tensor:
        """The sum of each sequence, where `x` is wide already and its padding is 0."""
        return arrays.sum(x, self.axis)

    def locate(self, step: Tensor, target: "Rows") -> Tensor:
        """The positions of steps, one for each row of `target`. Any other step gives any row."""
        step = clamp_index(step, self.layout.capacity)
        if self.layout.kind is not Kind.MASK:
            return step
        own = self.step()
        order = arrays.where(self.valid, own, self.spread(self.lengths) + self.position - own - 1)
        return self.take(arrays.invert_steps(order, self.axis), step, target)

    def end(self, last: bool) -> Tensor:
        """The position of each sequence's first or last step; any row if it is empty."""
        if self.layout.kind is not Kind.MASK:
            return clamp(self.lengths - 1) if last else arrays.indices((self.layout.batch,), 0)
        sign = 1 if last else -1  # TensorFlow has no minimum of indices on a GPU
        found = sign * self.highest_index(sign * self.position, -INT32_MAX)
        return clamp_index(found, self.layout.capacity)

    def take(self, x: Tensor, position: Tensor, target: "Rows") -> Tensor:
        """The rows of `x` at a position for each row of `target`."""
        x = arrays.at_least_one(x, self.axis)
        if isinstance(target, PaddedRows):
            position = arrays.broadcast_to(position, target.layout.shape)
            return arrays.take_steps(x, position, self.axis)
        x = arrays.at_least_one(x, 1 - self.axis)
        return arrays.take_padded(x, target.sequence(), position, self.axis)

    def take_one_each(self, x: Tensor, position: Tensor) -> Tensor:
        x = arrays.at_least_one(x, self.axis)
        return arrays.squeeze(arrays.take_steps(x, self.spread(position), self.axis), self.axis)


class PackedRows:
    """Per-row tensors have shape (rows,). Everything costs O(rows + batch)."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.offsets = offsets_of(layout)
        self.lengths = self.offsets[1:] - self.offsets[:-1]
        self._ids: Tensor = None

    @property
    def ids(self) -> Tensor:
        """1 + the sequence of each row. Padding is 0 before the first, batch + 1 after the last."""
        if self._ids is None:
            self._ids = count_reached(self.offsets, self.layout.capacity)
        return self._ids

    @property
    def position(self) -> Tensor:
        return arrays.arange(self.layout.capacity)

    @property
    def valid(self) -> Tensor:
        position = self.position
        return (position >= self.offsets[:1]) & (position < self.offsets[-1:])

    def starts(self) -> Tensor:
        return self.offsets[:-1]

    def sequence(self) -> Tensor:
        return clamp_index(self.ids - 1, self.layout.batch)

    def step(self) -> Tensor:
        return self.position - self.spread(self.offsets)

    def spread(self, per_sequence: Tensor) -> Tensor:
        return arrays.take(arrays.at_least_one(per_sequence, 0), self.sequence())

    def reduce(self, x: Tensor, mode: Combination, neutral: Any = 0) -> Tensor:
        if mode == "sum":
            return self.total(widen(x))
        return arrays.segment_reduce(widen(x), self.ids, self.layout.batch + 2, mode)[1:-1]

    def highest_index(self, x: Tensor, neutral: int) -> Tensor:
        return arrays.segment_indices(x, self.ids, self.layout.batch + 2, "max")[1:-1]

    def total(self, x: Tensor) -> Tensor:
        rows, segments, ids = self.layout.capacity, self.layout.batch + 2, self.ids
        if not (isinstance(rows, int) and rows <= _SUM_BLOCK):
            partials = segments + rows // _SUM_BLOCK
            # A table from constants, because LiteRT cannot divide wide indices.
            blocks = arrays.as_index(arrays.quotient(arrays.arange(rows + 1, "int32"), _SUM_BLOCK))
            x = arrays.segment_reduce(x, ids + blocks[:-1], partials, "sum")
            firsts = arrays.arange(segments - 1) + 1 + arrays.take(blocks, self.offsets)
            ids = count_reached(firsts, partials)
        return arrays.segment_reduce(x, ids, segments, "sum")[1:-1]

    def locate(self, step: Tensor, target: "Rows") -> Tensor:
        return clamp_index(target.spread(self.starts()) + step, self.layout.capacity)

    def end(self, last: bool) -> Tensor:
        return clamp_index(
            self.offsets[1:] - 1 if last else self.offsets[:-1], self.layout.capacity
        )

    def take(self, x: Tensor, position: Tensor, target: "Rows") -> Tensor:
        return self.take_one_each(x, position)

    def take_one_each(self, x: Tensor, position: Tensor) -> Tensor:
        return arrays.take(arrays.at_least_one(x, 0), position)


Rows = PaddedRows | PackedRows


def rows_of(layout: Layout) -> Rows:
    return PackedRows(layout) if layout.kind is Kind.OFFSETS else PaddedRows(layout)
