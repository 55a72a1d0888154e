"""Conversions between lengths, masks, offsets and per-row ids."""

from typing import Any

from keras_seqops._backends import backend
from keras_seqops._core import arguments, rules
from keras_seqops._core.arguments import is_symbolic
from keras_seqops._core.outline import outline_lengths, outline_mask, outline_offsets
from keras_seqops._core.rows import PackedRows, PaddedRows, clamp, lengths_of
from keras_seqops._core.sequences import read_offsets
from keras_seqops._core.symbolic import offsets_spec, op, spec
from keras_seqops._layout import INT32_MAX, Tensor


@op
def lengths_to_mask(lengths: Any, size: int | None = None) -> Tensor:
    """A boolean mask (batch, size) of sequences padded at the end; `size` defaults to the longest.

    >>> show(lengths_to_mask([2, 0], 3))
    [[True, True, False], [False, False, False]]
    """
    symbolic = is_symbolic(lengths)
    layout = outline_lengths("lengths_to_mask", lengths, arguments.read_size(size), 1, symbolic)
    return spec(layout.shape, "bool") if symbolic else PaddedRows(layout).valid


@op
def mask_to_lengths(mask: Any) -> Tensor:
    """The number of valid steps in each row of `mask` (batch, time), wherever they lie.

    >>> show(mask_to_lengths([[0, 1, 1], [1, 0, 0]]))
    [2, 1]
    """
    layout = outline_mask(mask, None, 1)
    return spec((layout.batch,), "int32") if is_symbolic(mask) else lengths_of(layout)


@op
def lengths_to_offsets(lengths: Any) -> Tensor:
    """The offsets of sequences of these lengths, packed.

    >>> show(lengths_to_offsets([2, 0, 3]))
    [0, 2, 2, 5]
    """
    lengths = arguments.read_vector("lengths", lengths)
    if is_symbolic(lengths):
        return offsets_spec(lengths.shape[0])
    lengths, in_range = arguments.read_counts("lengths", lengths, rules.total_in_int32)
    return backend.offsets_from(clamp(lengths, INT32_MAX, in_range))


@op
def offsets_to_lengths(offsets: Any) -> Tensor:
    """The length of each packed sequence.

    >>> show(offsets_to_lengths([0, 2, 2, 5]))
    [2, 0, 3]
    """
    layout = read_offsets(offsets, INT32_MAX, rules.offsets_in_rows)
    return spec((layout.batch,), "int32") if is_symbolic(offsets) else lengths_of(layout)


@op
def segment_ids(offsets: Any, size: int | None = None) -> Tensor:
    """The sequence that each of `size` packed rows belongs to; -1 for padding rows.

    >>> show(segment_ids([0, 2, 2, 3], 4))
    [0, 0, 2, -1]
    """
    symbolic = is_symbolic(offsets)
    layout = outline_offsets("segment_ids", offsets, arguments.read_size(size), symbolic)
    if symbolic:
        return spec(layout.shape, "int32")
    rows = PackedRows(layout)
    return backend.select(rows.valid, rows.ids - 1, -1)


@op
def position_ids(offsets: Any, size: int | None = None) -> Tensor:
    """The step that each of `size` packed rows is in its sequence; 0 for padding rows.

    >>> show(position_ids([0, 2, 3, 5]))
    [0, 1, 0, 0, 1]
    """
    symbolic = is_symbolic(offsets)
    layout = outline_offsets("position_ids", offsets, arguments.read_size(size), symbolic)
    if symbolic:
        return spec(layout.shape, "int32")
    rows = PackedRows(layout)
    return backend.select(rows.valid, rows.step())


@op
def all_steps(x: Any, rank: int) -> Tensor:
    """True over the first `rank` axes of `x`. A layer moves this like its data to get its mask."""
    if is_symbolic(x):
        return spec(x.shape[:rank], "bool")
    return backend.full(backend.shape(x)[:rank], True, "bool")
