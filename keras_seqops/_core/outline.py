"""Reads lengths, a mask or offsets that come without data, and outline a new tensor.

As in `sequences`, reading only checks, and `layout` computes.
"""

from typing import Any, NamedTuple

from keras_seqops._backends import arrays
from keras_seqops._core import arguments, rules
from keras_seqops._core.arguments import Counts
from keras_seqops._core.sequences import (
    as_mask,
    batch_of,
    offsets_layout,
    read_mask,
    read_offsets,
    require_indexable,
)
from keras_seqops._core.sizes import exact_size, longest
from keras_seqops._layout import INT32_MAX, Kind, Layout, Tensor, packed, padded, padded_shape
from keras_seqops._primitives.rows import PaddedRows, clamp, offsets_of


class FromLengths(NamedTuple):
    """Padded, `size` wide or as wide as the longest."""

    lengths: Counts
    size: int | None
    axis: int

    @classmethod
    def read(cls, lengths: Any, size: int | None, axis: int = 1) -> "FromLengths":
        lengths = arguments.read_vector("lengths", lengths)
        rule = rules.counts if size is None else rules.lengths_in_size
        return FromLengths(arguments.read_counts("lengths", lengths, rule, size), size, axis)

    @property
    def batch(self) -> int | None:
        return self.lengths.size

    @property
    def shape(self) -> tuple[int | None, ...]:
        return padded_shape(self.batch, self.size, self.axis)

    def layout(self, op: str) -> Layout:
        limit = INT32_MAX if self.size is None else self.size
        lengths = clamp(self.lengths.tensor(), limit, self.lengths.in_range)
        width = longest(op, lengths) if self.size is None else self.size
        layout = padded(arrays.shape(lengths)[0], width, self.axis, lengths)
        require_indexable(layout.shape)
        return layout


class FromOffsets(NamedTuple):
    """Packed, with `size` rows or as many as the sequences have."""

    offsets: Counts
    size: int | None

    @classmethod
    def read(cls, offsets: Any, size: int | None) -> "FromOffsets":
        rule = rules.offsets_in_rows if size is None else rules.offsets_in_size
        return FromOffsets(read_offsets(offsets, size, rule), size)

    @property
    def batch(self) -> int | None:
        return batch_of(self.offsets)

    @property
    def shape(self) -> tuple[int | None, ...]:
        return (self.size,)

    def layout(self, op: str) -> Layout:
        if self.size is not None:
            return offsets_layout(self.offsets, self.size)
        layout = offsets_layout(self.offsets, INT32_MAX)
        offsets = offsets_of(layout)
        return packed(layout.batch, exact_size(op, offsets[-1]), offsets)


class FromMask(NamedTuple):
    """Padded, with the valid steps where `mask` has them, `size` wide or as wide as `mask`."""

    mask: Tensor
    size: int | None
    axis: int

    @classmethod
    def read(cls, mask: Any, size: int | None = None, axis: int = 1) -> "FromMask":
        return FromMask(read_mask(mask), size, axis)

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
        ends = arrays.select(rows.lengths > 0, rows.end(last=True) + 1)
        arguments.verify(rules.mask_in_size, "mask", ends, size)
        mask = arrays.concatenate([mask, arrays.full(shape, False, "bool")], axis)
        mask = mask[:, :size] if axis == 1 else mask[:size]
        return layout._replace(shape=shape, tensor=arrays.reshape(mask, shape))


Outline = FromLengths | FromOffsets | FromMask
