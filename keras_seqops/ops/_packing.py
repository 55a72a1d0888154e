"""Between padded and packed data."""

from typing import Any

import keras

from keras_seqops._backends import arrays
from keras_seqops._core import arguments, cuts, rules
from keras_seqops._core.arguments import is_symbolic
from keras_seqops._core.outline import FromMask
from keras_seqops._core.pairs import Packed, Padded
from keras_seqops._core.results import packed_spec, padded_spec, spec
from keras_seqops._core.sequences import Sequences, read_sequences
from keras_seqops._core.sizes import longest, packed_output, padded_output
from keras_seqops._core.symbolic import op
from keras_seqops._layout import Layout, Tensor, packed, padded
from keras_seqops._primitives.move import move
from keras_seqops._primitives.rows import PaddedRows, clamp, lengths_of, rows_of


@op
def pack(
    x: Any, lengths: Any = None, *, mask: Any = None, size: int | None = None, axis: int = 1
) -> Packed:
    """Drops the padding and puts the sequences end to end.

    Args:
        x: Padded data (batch, time, ...), or a `Padded`.
        lengths: The steps of each sequence, (batch,), for data padded at the end.
        mask: True on the real steps, (batch, time), for padding anywhere.
        size: The rows of the result; those past the last sequence are zeros. Without it they are
            exact, or batch * time under a compiler that needs static shapes.
        axis: The time axis of padded data, 1 or 0.

    Returns:
        `Packed(values, offsets)`.

    Example:

    >>> import keras
    >>> from keras_seqops import ops
    >>> values, offsets = ops.pack([[1, 2, 9], [3, 9, 9]], [2, 1])
    >>> keras.ops.convert_to_numpy(values).tolist()
    [1, 2, 3]
    >>> keras.ops.convert_to_numpy(offsets).tolist()
    [0, 2, 3]
    """
    size = arguments.read_size(size)
    given = read_sequences(x, lengths, mask, None, axis)
    if is_symbolic(x):
        return packed_spec(given, size)
    source = given.layout()
    capacity = source.batch * source.capacity
    lengths = lengths_of(source)
    target = packed_output("lengths", lengths, source.batch, size, capacity)
    return Packed(*cuts.paired(move(given.x, source, target), target, lengths, size))


@op
def unpack(
    values: Any,
    offsets: Any = None,
    *,
    size: int | None = None,
    value: Any = 0,
    axis: int = 1,
    mask: Any = None,
) -> Padded | tuple[Tensor, Tensor]:
    """Pads packed sequences.

    Args:
        values: (rows, ...), or a `Packed`.
        offsets: Where each packed sequence starts, and the last one ends: (batch + 1,).
        size: The width of the result; by default that of the longest, or of `mask`. A compiler that
            needs static shapes needs one of the two.
        value: What the padding holds. The data's dtype must be able to hold it.
        axis: The time axis of the result, 1 or 0.
        mask: The places of the steps, (batch, time), to undo `pack(mask=)`; or `ids != 0`, to
            undo `pack_runs`.

    Returns:
        `Padded(values, lengths)`, padded at the end; with `mask`, `(values, mask)`.

    Example:

    >>> import keras
    >>> from keras_seqops import ops
    >>> values, lengths = ops.unpack([1, 2, 3], [0, 2, 3], size=3, value=-1)
    >>> keras.ops.convert_to_numpy(values).tolist()
    [[1, 2, -1], [3, -1, -1]]
    """
    if offsets is None:
        raise TypeError("`offsets` must have shape (batch + 1,); received None.")
    size, axis = arguments.read_size(size), arguments.read_time_axis(axis)
    given = read_sequences(values, None, None, offsets, axis, "values")
    value = arguments.read_fill(value, given.dtype)
    if mask is not None:
        return _unpack_to(given, FromMask.read(mask, size, axis), value)
    if is_symbolic(values):
        return padded_spec(given, size, axis)
    source = given.layout()
    lengths = lengths_of(source)
    width = longest("unpack", lengths) if size is None else size
    target = padded_output("offsets[1:] - offsets[:-1]", lengths, source.batch, width, axis)
    # The move stops where each sequence does, so it need not wait for the lengths.
    moved = move(given.x, source, padded(source.batch, width, axis), value)
    return cuts.paired(moved, target, lengths, size, given.cut())


def _regrouped(source: Layout, target: Layout) -> Layout:
    """A row of the mask may hold several sequences, as after `pack_runs`."""
    offsets, ends = rows_of(source).offsets, arrays.offsets_from(lengths_of(target))  # type: ignore[union-attr]
    if isinstance(source.batch, int) and isinstance(target.batch, int):
        arguments.verify(rules.whole_sequences, "mask", ends, offsets)
    rows = arrays.clip(arrays.arange(target.batch + 1), 0, arrays.as_index(source.batch))
    is_one_each = keras.ops.equal(arrays.as_index(source.batch), arrays.as_index(target.batch))
    own = arrays.where(is_one_each, arrays.take(offsets, rows), clamp(ends, offsets[-1]))
    return packed(target.batch, source.capacity, own)


def _unpack_to(given: Sequences, places: FromMask, value: Any) -> tuple[Tensor, Tensor]:
    if is_symbolic(given.x):
        return spec((*places.shape, *given.features), given.dtype), spec(places.shape, "bool")
    source, target = given.layout(), places.layout("unpack")
    batches = source.batch, target.batch
    if not all(isinstance(batch, int) for batch in batches) or batches[0] != batches[1]:
        source = _regrouped(source, target)
    lengths, mask = arrays.with_shape(lengths_of(source), (target.batch,)), target.tensor
    if not arguments.verify(rules.same_counts, "mask", lengths_of(target), lengths):
        rows = PaddedRows(target)
        mask = mask & (rows.step() < rows.spread(lengths))
    values, cut = places.marked(move(given.x, source, target, value)), given.cut()
    if cut is not None:  # a row of the mask may hold several sequences
        is_short = lengths < lengths_of(target)
        values = cuts.with_nan(
            values, is_short & (arrays.offsets_from(arrays.as_index(cut))[-1:] > 0), places.axis
        )
    return values, mask
