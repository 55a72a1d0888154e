"""Index arithmetic for the `keras.ops` forms: the sequence and the step that each row holds.

Each primitive makes its own objects. They cache tensors, which must not outlive one trace.
"""

from typing import Any

from keras_seqops._backends import backend
from keras_seqops._core.scan import count_reached
from keras_seqops._layout import FULL, INT32_MAX, MASK, OFFSETS, Layout, Size, Tensor

# Packed sums go through one partial sum per this many rows, which bounds their rounding error.
_SUM_BLOCK = 4096
_ACCUMULATORS = {
    **dict.fromkeys(["float16", "bfloat16"], "float32"),
    **dict.fromkeys(["bool", "int8", "uint8", "int16", "uint16"], "int32"),
}


def widen(x: Tensor) -> Tensor:
    """`x` in the dtype that it accumulates in."""
    dtype = backend.dtype(x)
    return backend.cast(x, _ACCUMULATORS[dtype]) if dtype in _ACCUMULATORS else x


def clamp(values: Tensor, limit: Size = INT32_MAX, in_range: bool = False) -> Tensor:
    """`values` in 0..`limit`, as int32."""
    if not in_range:
        if backend.is_tensor(limit):
            limit = backend.cast(limit, backend.dtype(values))
        values = backend.clip(values, 0, limit)
    return backend.cast(values, "int32")


def clamp_index(index: Tensor, size: Size) -> Tensor:
    """An index into an axis of `size`; 0 if that is empty (see `at_least_one`)."""
    return clamp(index, backend.smallest(size - 1, size))


def offsets_of(layout: Layout) -> Tensor:
    """The offsets of a packed layout: within its rows, and never falling."""
    offsets = clamp(layout.tensor, layout.capacity, layout.in_range)
    return offsets if layout.in_range else backend.running_max(offsets)


def lengths_of(layout: Layout) -> Tensor:
    if layout.kind == OFFSETS:
        offsets = offsets_of(layout)
        return offsets[1:] - offsets[:-1]
    if layout.kind == MASK:
        return backend.sum(backend.cast(layout.tensor, "int32"), layout.axis)
    if layout.kind == FULL:
        return backend.full((layout.batch,), 0, "int32") + layout.capacity
    return clamp(layout.tensor, layout.capacity, layout.in_range)


class PaddedRows:
    """Per-row tensors broadcast against the first two axes of the data."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.axis = layout, layout.axis
        self.lengths = lengths_of(layout)
        self.position = backend.expand_dims(backend.arange(layout.capacity), 1 - self.axis)
        masked = layout.kind == MASK
        self.valid = layout.tensor if masked else self.position < self.spread(self.lengths)

    def starts(self) -> Tensor:
        """The flat row at which each sequence starts, if batch first and not under a mask."""
        return backend.arange(self.layout.batch) * self.layout.capacity

    def sequence(self) -> Tensor:
        return self.spread(backend.arange(self.layout.batch))

    def step(self) -> Tensor:
        """The number of each valid row within its sequence."""
        if self.layout.kind != MASK:
            return self.position
        return backend.cumsum(backend.cast(self.valid, "int32"), self.axis) - 1

    def spread(self, per_sequence: Tensor) -> Tensor:
        return backend.expand_dims(per_sequence, self.axis)

    def reduce(self, x: Tensor, mode: str, neutral: Any = 0) -> Tensor:
        """The sum, max or min of each sequence's steps, widened. `neutral` changes no result."""
        x = widen(backend.select(self.valid, x, neutral))
        return self.total(x) if mode == "sum" else backend.extreme(x, self.axis, mode)

    def total(self, x: Tensor) -> Tensor:
        """The sum of each sequence, where `x` is wide already and its padding is 0."""
        return backend.sum(x, self.axis)

    def locate(self, step: Tensor, target: "Rows") -> Tensor:
        """The positions of steps, one for each row of `target`. Any other step gives any row."""
        step = clamp_index(step, self.layout.capacity)
        if self.layout.kind != MASK:
            return step
        own = self.step()
        order = backend.where(self.valid, own, self.spread(self.lengths) + self.position - own - 1)
        return self.take(backend.invert_steps(order, self.axis), step, target, None)

    def end(self, last: bool) -> Tensor:
        """The position of each sequence's first or last step; any row if it is empty."""
        if self.layout.kind != MASK:
            return (
                clamp(self.lengths - 1) if last else backend.full((self.layout.batch,), 0, "int32")
            )
        found = self.reduce(self.position, *(("max", 0) if last else ("min", INT32_MAX)))
        return clamp_index(found, self.layout.capacity)

    def take(self, x: Tensor, position: Tensor, target: "Rows | None", valid: Tensor) -> Tensor:
        """The rows of `x` at a position for each row of `target`, or for each sequence."""
        x = backend.at_least_one(x, self.axis)
        if target is None:
            picked = backend.take_steps(x, self.spread(position), self.axis, self.spread(valid))
            return backend.squeeze(picked, self.axis)
        if isinstance(target, PaddedRows):
            position = backend.broadcast_to(position, target.layout.shape)
            return backend.take_steps(x, position, self.axis, valid)
        x = backend.at_least_one(x, 1 - self.axis)
        return backend.take_padded(x, target.sequence(), position, self.axis, valid)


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
        return backend.arange(self.layout.capacity)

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
        return backend.take(backend.at_least_one(per_sequence, 0), self.sequence())

    def reduce(self, x: Tensor, mode: str, neutral: Any = 0) -> Tensor:
        if mode == "sum":
            return self.total(widen(x))
        return backend.segment_reduce(widen(x), self.ids, self.layout.batch + 2, mode)[1:-1]

    def total(self, x: Tensor) -> Tensor:
        rows, segments, ids = self.layout.capacity, self.layout.batch + 2, self.ids
        if not (isinstance(rows, int) and rows <= _SUM_BLOCK):
            partials = segments + rows // _SUM_BLOCK
            blocks = backend.quotient(self.position, _SUM_BLOCK)
            x = backend.segment_reduce(x, ids + blocks, partials, "sum")
            firsts = backend.arange(segments - 1) + 1 + backend.quotient(self.offsets, _SUM_BLOCK)
            ids = count_reached(firsts, partials)
        return backend.segment_reduce(x, ids, segments, "sum")[1:-1]

    def locate(self, step: Tensor, target: "Rows") -> Tensor:
        return clamp_index(target.spread(self.starts()) + step, self.layout.capacity)

    def end(self, last: bool) -> Tensor:
        return clamp_index(
            self.offsets[1:] - 1 if last else self.offsets[:-1], self.layout.capacity
        )

    def take(self, x: Tensor, position: Tensor, target: "Rows | None", valid: Tensor) -> Tensor:
        return backend.take_rows(backend.at_least_one(x, 0), position, valid)


Rows = PaddedRows | PackedRows


def rows_of(layout: Layout) -> Rows:
    return PackedRows(layout) if layout.kind == OFFSETS else PaddedRows(layout)
