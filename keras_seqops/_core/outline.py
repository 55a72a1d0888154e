"""Reads lengths, a mask or offsets that come without data, and outline a new tensor.

As in `sequences`, reading only checks, and `layout` computes.
"""

from typing import Any, NamedTuple

from keras_seqops._backends import arrays, tracing
from keras_seqops._core import arguments, cuts, rules
from keras_seqops._core.arguments import Counts
from keras_seqops._core.sequences import (
    as_mask,
    batch_of,
    offsets_layout,
    read_mask,
    read_offsets,
    require_indexable,
)
from keras_seqops._core.sizes import cut, exact_size, longest
from keras_seqops._layout import INT32_MAX, Kind, Layout, Size, Tensor, packed, padded, padded_shape
from keras_seqops._overflow import Overflow
from keras_seqops._primitives.rows import PaddedRows, clamp, offsets_of


class Extent(NamedTuple):
    """The `size` argument: a number, nothing, or `{"like": values}`, which a pair turns into."""

    static: int | None
    like: Tensor = None
    axis: int = 0

    @classmethod
    def read(cls, size: Any, axis: int) -> "Extent":
        if not (isinstance(size, dict) and list(size) == ["like"]):
            return Extent(arguments.read_size(size))
        like = arguments.as_array("values", size["like"])
        return Extent(arrays.static_shape(like)[axis], like, axis)

    def size(self) -> Size | None:
        return self.static if self.like is None else arrays.shape(self.like)[self.axis]


class FromLengths(NamedTuple):
    """Padded, `size` wide or as wide as the longest."""

    lengths: Counts
    extent: Extent
    axis: int

    @classmethod
    def read(cls, lengths: Any, size: Any, axis: int = 1) -> "FromLengths":
        lengths, extent = arguments.read_vector("lengths", lengths), Extent.read(size, axis)
        rule = rules.counts if size is None else rules.lengths_in_size
        counts = arguments.read_counts("lengths", lengths, rule, extent.size())
        return FromLengths(counts, extent, axis)

    @property
    def batch(self) -> int | None:
        return self.lengths.size

    @property
    def shape(self) -> tuple[int | None, ...]:
        return padded_shape(self.batch, self.extent.static, self.axis)

    def layout(self, op: str) -> Layout:
        width, lengths = self.extent.size(), self.lengths.tensor()
        if width is None or self.lengths.in_range or self.extent.like is not None:
            lengths = clamp(lengths, INT32_MAX if width is None else width, self.lengths.in_range)
        else:
            lengths = cut(lengths, width, Overflow.STEPS)
        width = longest(op, lengths) if width is None else width
        layout = padded(arrays.shape(lengths)[0], width, self.axis, lengths)
        require_indexable(layout.shape)
        return layout

    def marked(self, x: Tensor) -> Tensor:
        """A result in this layout, with NaN for the sequences that `size` cuts."""
        size = None if self.extent.like is not None else self.extent.static
        return cuts.with_nan(x, cuts.beyond(self.lengths.tensor(), size), self.axis)


class FromOffsets(NamedTuple):
    """Packed, with `size` rows or as many as the sequences have."""

    offsets: Counts
    extent: Extent

    @classmethod
    def read(cls, offsets: Any, size: Any) -> "FromOffsets":
        extent = Extent.read(size, 0)
        rule = rules.offsets_in_rows if size is None else rules.offsets_in_size
        return FromOffsets(read_offsets(offsets, extent.size(), rule), extent)

    @property
    def batch(self) -> int | None:
        return batch_of(self.offsets)

    @property
    def shape(self) -> tuple[int | None, ...]:
        return (self.extent.static,)

    def layout(self, op: str) -> Layout:
        if (rows := self.extent.size()) is not None:
            layout = offsets_layout(self.offsets, rows)
            if layout.in_range or self.extent.like is not None:
                return layout
            return layout._replace(tensor=tracing.watch(layout.tensor, rows, Overflow.ROWS))
        layout = offsets_layout(self.offsets, INT32_MAX)
        offsets = offsets_of(layout)
        return packed(layout.batch, exact_size(op, offsets[-1]), offsets)

    def marked(self, x: Tensor) -> Tensor:
        offsets, rows = self.offsets.tensor(), self.extent.size()
        return cuts.marked(x, offsets, cuts.beyond_rows(offsets, rows)).values


class FromMask(NamedTuple):
    """Padded, with the valid steps where `mask` has them, `size` wide or as wide as `mask`."""

    mask: Tensor
    size: int | None
    axis: int

    @classmethod
    def read(cls, mask: Any, size: Any = None, axis: int = 1) -> "FromMask":
        return FromMask(read_mask(mask), arguments.read_size(size), axis)

    @property
    def batch(self) -> int | None:
        return arrays.static_shape(self.mask)[1 - self.axis]

    @property
    def shape(self) -> tuple[int | None, ...]:
        if self.size is None:
            return arrays.static_shape(self.mask)
        return padded_shape(self.batch, self.size, self.axis)

    def layout(self, op: str) -> Layout:
        mask, size, axis = as_mask(self.mask), self.size, self.axis
        shape = arrays.shape(mask)
        layout = Layout(Kind.MASK, shape[1 - axis], shape, mask, axis)
        if size is None:
            return layout
        shape = padded_shape(layout.batch, size, axis)
        require_indexable(shape)
        rows = PaddedRows(layout)
        ends = _ends(rows)
        if not arguments.verify(rules.mask_in_size, "mask", ends, size):
            mask = mask & (rows.position < rows.spread(cut(ends, size, Overflow.STEPS)))
        mask = arrays.concatenate([mask, arrays.full(shape, False, "bool")], axis)
        mask = mask[:, :size] if axis == 1 else mask[:size]
        return layout._replace(shape=shape, tensor=arrays.reshape(mask, shape))

    def marked(self, x: Tensor) -> Tensor:
        if self.size is None:
            return x
        ends = _ends(PaddedRows(self._replace(size=None).layout("")))
        return cuts.with_nan(x, cuts.beyond(ends, self.size), self.axis)


def _ends(rows: PaddedRows) -> Tensor:
    return arrays.select(rows.lengths > 0, rows.end(last=True) + 1)


Outline = FromLengths | FromOffsets | FromMask
