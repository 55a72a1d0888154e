"""Reads lengths, a mask or offsets that come without data, into the layout of a new tensor."""

from typing import Any

from keras_seqops._backends import backend
from keras_seqops._core import arguments, rules
from keras_seqops._core.arguments import is_symbolic
from keras_seqops._core.rows import PaddedRows, clamp, offsets_of
from keras_seqops._core.sequences import read_mask, read_offsets, require_indexable, shape_of
from keras_seqops._core.sizes import exact_size, longest
from keras_seqops._layout import INT32_MAX, MASK, Layout, packed, padded


def outline_lengths(op: str, lengths: Any, size: int | None, axis: int, symbolic: bool) -> Layout:
    """Padded, `size` wide or as wide as the longest."""
    lengths = arguments.read_vector("lengths", lengths)
    limit = INT32_MAX if size is None else size
    rule = rules.counts if size is None else rules.lengths_in_size
    lengths, in_range = arguments.read_counts("lengths", lengths, rule, limit)
    batch = shape_of(lengths)[0]
    if symbolic:
        return padded(batch, size, axis)
    lengths = clamp(lengths, limit, in_range)
    width = longest(op, lengths) if size is None else size
    require_indexable((batch, width))
    return padded(batch, width, axis, lengths)


def outline_offsets(op: str, offsets: Any, size: int | None, symbolic: bool) -> Layout:
    """Packed, with `size` rows or as many as the sequences have."""
    if size is not None:
        return read_offsets(offsets, size, rules.offsets_in_size)
    layout = read_offsets(offsets, INT32_MAX, rules.offsets_in_rows)
    if symbolic:
        return layout._replace(shape=(None,))
    offsets = offsets_of(layout)
    return packed(layout.batch, exact_size(op, offsets[-1]), offsets)


def outline_mask(mask: Any, size: int | None, axis: int) -> Layout:
    """Padded, with the valid steps where `mask` has them, `size` wide or as wide as `mask`."""
    mask = read_mask(mask)
    shape = shape_of(mask)
    layout = Layout(MASK, shape[1 - axis], shape, mask, axis)
    if size is None:
        return layout
    resized = padded(layout.batch, size, axis)
    if is_symbolic(mask):
        return resized
    require_indexable(resized.shape)
    rows = PaddedRows(layout)
    ends = backend.select(rows.lengths > 0, rows.end(last=True) + 1)
    arguments.verify(rules.mask_in_size, "mask", ends, size)
    mask = backend.concatenate([mask, backend.full(resized.shape, False, "bool")], axis)
    mask = mask[:, :size] if axis == 1 else mask[:size]
    return resized._replace(kind=MASK, tensor=backend.reshape(mask, resized.shape))
