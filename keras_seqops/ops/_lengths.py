"""Conversions between lengths, masks, offsets and per-row ids."""

from typing import Any

from keras_seqops._backends import arrays
from keras_seqops._core import arguments, rules
from keras_seqops._core.arguments import is_symbolic
from keras_seqops._core.outline import FromLengths, FromMask, FromOffsets
from keras_seqops._core.results import as_int32, offsets_spec, spec
from keras_seqops._core.sequences import as_mask, offsets_layout
from keras_seqops._core.symbolic import op
from keras_seqops._layout import INT32_MAX, Tensor
from keras_seqops._primitives.rows import PackedRows, PaddedRows, clamp, lengths_of, rows_of


@op
def lengths_to_mask(lengths: Any, size: int | None = None) -> Tensor:
    """The mask of sequences that are padded at the end.

    Args:
        lengths: The steps of each sequence, (batch,); or a `Padded`.
        size: The width; by default that of a `Padded`, or else the longest length.

    Returns:
        Booleans (batch, size).

    Example:

    >>> import keras
    >>> from keras_seqops import ops
    >>> keras.ops.convert_to_numpy(ops.lengths_to_mask([2, 0], 3)).tolist()
    [[True, True, False], [False, False, False]]
    """
    outline = FromLengths.read(lengths, size)
    if is_symbolic(lengths):
        return spec(outline.shape, "bool")
    return PaddedRows(outline.layout("lengths_to_mask")).valid


@op
def mask_to_lengths(mask: Any) -> Tensor:
    """Counts the real steps of each sequence, wherever they lie.

    Args:
        mask: True on the real steps, (batch, time).

    Returns:
        int32 (batch,).

    Example:

    >>> import keras
    >>> from keras_seqops import ops
    >>> keras.ops.convert_to_numpy(ops.mask_to_lengths([[0, 1, 1], [1, 0, 0]])).tolist()
    [2, 1]
    """
    outline = FromMask.read(mask)
    if is_symbolic(mask):
        return spec((outline.batch,), "int32")
    return as_int32(lengths_of(outline.layout("mask_to_lengths")))


@op
def lengths_to_offsets(lengths: Any) -> Tensor:
    """The offsets that sequences have when packed.

    Args:
        lengths: The steps of each sequence, (batch,); or a `Padded`.

    Returns:
        int32 (batch + 1,).

    Example:

    >>> import keras
    >>> from keras_seqops import ops
    >>> keras.ops.convert_to_numpy(ops.lengths_to_offsets([2, 0, 3])).tolist()
    [0, 2, 2, 5]
    """
    lengths = arguments.read_vector("lengths", lengths)
    counts = arguments.read_counts("lengths", lengths, rules.total_in_int32)
    if is_symbolic(lengths):
        return offsets_spec(counts.size)
    offsets = arrays.offsets_from(clamp(counts.tensor(), INT32_MAX, counts.in_range))
    if not counts.in_range:
        # In int32, the first sum that is too large comes out negative.
        passed = arrays.cumsum(arrays.as_index((offsets < 0) | (offsets > INT32_MAX))) > 0
        offsets = arrays.select(~passed, offsets, INT32_MAX)
    return as_int32(offsets)


@op
def offsets_to_lengths(offsets: Any) -> Tensor:
    """The length of each packed sequence.

    Args:
        offsets: Where each packed sequence starts, and the last one ends: (batch + 1,); or a
            `Packed`.

    Returns:
        int32 (batch,).

    Example:

    >>> import keras
    >>> from keras_seqops import ops
    >>> keras.ops.convert_to_numpy(ops.offsets_to_lengths([0, 2, 2, 5])).tolist()
    [2, 0, 3]
    """
    outline = FromOffsets.read(offsets, None)
    if is_symbolic(offsets):
        return spec((outline.batch,), "int32")
    return as_int32(lengths_of(offsets_layout(outline.offsets, INT32_MAX)))


@op
def segment_ids(offsets: Any, size: int | None = None) -> Tensor:
    """The sequence that each packed row belongs to.

    Args:
        offsets: Where each packed sequence starts, and the last one ends: (batch + 1,); or a
            `Packed`.
        size: The number of rows; by default those of a `Packed`, or else the last offset.

    Returns:
        int32 (size,), with -1 for spare rows.

    Example:

    >>> import keras
    >>> from keras_seqops import ops
    >>> keras.ops.convert_to_numpy(ops.segment_ids([0, 2, 2, 3], 4)).tolist()
    [0, 0, 2, -1]
    """
    outline = FromOffsets.read(offsets, size)
    if is_symbolic(offsets):
        return spec(outline.shape, "int32")
    rows = PackedRows(outline.layout("segment_ids"))
    return as_int32(arrays.select(rows.valid, rows.ids - 1, -1))


@op
def position_ids(offsets: Any = None, size: int | None = None, *, mask: Any = None) -> Tensor:
    """The number of each step within its sequence.

    Args:
        offsets: Where each packed sequence starts, and the last one ends: (batch + 1,); or a
            `Packed`.
        size: The number of rows; by default those of a `Packed`, or else the last offset. With
            `mask`, the width.
        mask: For padded data, in place of `offsets`: true on the real steps, (batch, time).

    Returns:
        int32 (size,), or (batch, time) for a mask. Padding gives 0.

    Example:

    >>> import keras
    >>> from keras_seqops import ops
    >>> keras.ops.convert_to_numpy(ops.position_ids([0, 2, 3, 5])).tolist()
    [0, 1, 0, 0, 1]
    >>> keras.ops.convert_to_numpy(ops.position_ids(mask=[[0, 1, 1]])).tolist()
    [[0, 0, 1]]
    """
    if (offsets is None) == (mask is None):
        raise ValueError("`position_ids` needs either `offsets` or `mask`.")
    outline = FromOffsets.read(offsets, size) if mask is None else FromMask.read(mask, size)
    if is_symbolic(offsets) or is_symbolic(mask):
        return spec(outline.shape, "int32")
    rows = rows_of(outline.layout("position_ids"))
    return as_int32(arrays.select(rows.valid, rows.step()))


@op
def all_steps(x: Any, rank: int) -> Tensor:
    """True over the first `rank` axes of `x`. A layer moves this like its data to get its mask."""
    if is_symbolic(x):
        return spec(x.shape[:rank], "bool")
    return arrays.full(arrays.shape(x)[:rank], True, "bool")


@op
def fitted_mask(mask: Any, x: Any, rank: int) -> Tensor:
    """A Keras mask over just the first `rank` axes of `x`: true where any part of it is."""
    if is_symbolic(mask):
        return spec(x.shape[:rank], "bool")
    mask = as_mask(mask)
    for axis in range(len(mask.shape) - 1, rank - 1, -1):
        mask = arrays.sum(arrays.as_index(mask), axis) > 0
    shape = arrays.shape(x)[:rank]
    # An export may give the same axis of two inputs two names, or trace an unknown size as 1.
    sizes = zip(arrays.static_shape(mask), arrays.shape(mask), shape, strict=False)
    own = [ours if static == 1 else theirs for static, ours, theirs in sizes]
    mask = arrays.reshape(mask, (*own, *[1] * (rank - len(mask.shape))))
    return arrays.broadcast_to(mask, shape)
