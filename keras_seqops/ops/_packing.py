"""Between padded and packed data."""

from typing import Any

from keras_seqops._backends import arrays
from keras_seqops._core import arguments, rules
from keras_seqops._core.arguments import differ, is_symbolic
from keras_seqops._core.outline import FromMask
from keras_seqops._core.pairs import Packed, Padded
from keras_seqops._core.results import as_int32, offsets_spec, packed_spec, padded_spec, spec
from keras_seqops._core.sequences import Sequences, read_sequences, require_steps
from keras_seqops._core.sizes import cut, exact_size, longest, packed_output, padded_output
from keras_seqops._core.symbolic import op
from keras_seqops._layout import Kind, Layout, Tensor, padded
from keras_seqops._overflow import Overflow
from keras_seqops._primitives.move import move
from keras_seqops._primitives.rows import PaddedRows, clamp, lengths_of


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
    return _pack(given.x, given.layout(), size)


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
        mask: The places of the steps, (batch, time), to undo `pack(mask=)`.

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
    return Padded(moved, as_int32(target.tensor))


@op
def pack_runs(x: Any, ids: Any, *, size: int | None = None, count: int | None = None) -> Packed:
    """Packs each run of one nonzero id within a row as a sequence.

    That reads several documents in a row, or word pieces by their word.

    Args:
        x: (batch, time, ...).
        ids: (batch, time), with 0 in the padding.
        size: The rows of the result; those past the last sequence are zeros. Without it they are
            exact, or batch * time under a compiler that needs static shapes.
        count: The number of sequences; the spare ones are empty. Without it that is exact, which a
            compiler that needs static shapes refuses.

    Returns:
        `Packed(values, offsets)`.

    Example:

    >>> import keras
    >>> from keras_seqops import ops
    >>> x, ids = [[5, 6, 7, 9], [8, 9, 9, 9]], [[1, 1, 2, 0], [2, 0, 0, 0]]
    >>> keras.ops.convert_to_numpy(ops.pack_runs(x, ids).offsets).tolist()
    [0, 2, 3, 4]
    """
    size, count = arguments.read_size(size), arguments.read_size(count, "count")
    given = read_sequences(x, None, None, None, 1)
    ids = arguments.as_array("ids", ids)
    if arrays.dtype(ids) != "bool":
        arguments.verify(rules.whole, "ids", arguments.read_integers("ids", ids))
    require_steps("ids", ids, arrays.static_shape(given.x)[:2])
    if is_symbolic(x):
        return Packed(packed_spec(given, size).values, offsets_spec(count))
    source = given.layout()
    valid, run = _runs(given.for_each_step(arguments.read_data("ids", ids)))
    found = arrays.at_least_one(run, 0)[-1:]
    if count is None:
        count = exact_size("pack_runs", found[0], "count")
    elif not arguments.verify(rules.runs_in_count, "ids", found, count):
        valid = valid & (run <= cut(found, count, Overflow.COUNT))
    source = source._replace(kind=Kind.MASK, tensor=arrays.reshape(valid, source.shape))
    values, ends = _pack(given.x, source, size)
    lengths = arrays.segment_indices(arrays.as_index(valid), clamp(run, count), count + 1, "sum")
    return Packed(values, as_int32(clamp(arrays.offsets_from(lengths[1:]), ends[-1])))


def _runs(ids: Tensor) -> tuple[Tensor, Tensor]:
    """For each step of the flattened batch: whether it is valid, and how many runs have begun."""
    ids = arrays.as_index(ids) if arrays.dtype(ids) == "bool" else ids
    zero = arrays.full((arrays.shape(ids)[0], 1), 0, arrays.dtype(ids))
    valid = ~arrays.equal(ids, zero)
    begins = valid & ~arrays.equal(ids, arrays.concatenate([zero, ids], 1)[:, :-1])
    return arrays.flatten_steps(valid), arrays.cumsum(arrays.as_index(arrays.flatten_steps(begins)))


def _pack(x: Tensor, source: Layout, size: int | None) -> Packed:
    capacity = source.batch * source.capacity
    target = packed_output("lengths", lengths_of(source), source.batch, size, capacity)
    return Packed(move(x, source, target), as_int32(target.tensor))


def _unpack_to(given: Sequences, places: FromMask, value: Any) -> tuple[Tensor, Tensor]:
    if differ(given.batch, places.batch):
        raise ValueError(
            f"`mask` must have a row for each of the {given.batch} sequences; "
            f"received {arrays.static_shape(places.mask)}."
        )
    if is_symbolic(given.x):
        return spec((*places.shape, *given.features), given.dtype), spec(places.shape, "bool")
    source, target = given.layout(), places.layout("unpack")
    lengths, mask = arrays.with_shape(lengths_of(source), (target.batch,)), target.tensor
    if not arguments.verify(rules.same_counts, "mask", lengths_of(target), lengths):
        rows = PaddedRows(target)
        mask = mask & (rows.step() < rows.spread(lengths))
    return move(given.x, source, target, value), mask
