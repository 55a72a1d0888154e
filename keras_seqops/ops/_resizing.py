"""Ops that give each sequence a new length."""

from collections.abc import Sequence
from typing import Any, Literal

from keras_seqops._backends import arrays
from keras_seqops._core import arguments, cuts, rules
from keras_seqops._core.arguments import Counts, differ, is_symbolic
from keras_seqops._core.pairs import Packed, Padded
from keras_seqops._core.results import (
    packed_spec,
    padded_spec,
)
from keras_seqops._core.sequences import (
    Sequences,
    read_sequences,
    require_at_most_one,
    require_indexable,
)
from keras_seqops._core.sizes import packed_output, padded_output
from keras_seqops._core.symbolic import op
from keras_seqops._layout import Kind, Layout, Size, Tensor, packed, padded
from keras_seqops._primitives.move import move
from keras_seqops._primitives.rows import PackedRows, PaddedRows, clamp, lengths_of

Keep = Literal["first", "last"]


@op
def sequence_slice(
    x: Any,
    lengths: Any = None,
    *,
    start: Any,
    count: Any,
    mask: Any = None,
    offsets: Any = None,
    size: int | None = None,
    axis: int = 1,
) -> Padded | Packed:
    """Takes a range of steps from each sequence.

    Args:
        x: Padded data (batch, time, ...), packed data (rows, ...), or a `Padded` or `Packed`.
        lengths: The steps of each sequence, (batch,), for data padded at the end.
        start: The first step to take: (batch,), or one integer for all.
        count: How many to take, likewise. The range must lie within its sequence.
        mask: True on the real steps, (batch, time), for padding anywhere.
        offsets: Where each packed sequence starts, and the last one ends: (batch + 1,).
        size: The width of a padded result, or the rows of a packed one.
        axis: The time axis of padded data, 1 or 0.

    Returns:
        `Packed` for packed data. Otherwise `Padded`, with zeros at the end, by default as wide as
        `x`.

    Example:

    >>> import keras
    >>> from keras_seqops import ops
    >>> y = ops.sequence_slice([[1, 2, 3], [4, 5, 9]], [3, 2], start=1, count=[2, 1])
    >>> keras.ops.convert_to_numpy(y.values).tolist()
    [[2, 3, 0], [5, 0, 0]]
    """
    size = arguments.read_size(size)
    given = read_sequences(x, lengths, mask, offsets, axis)
    starts = _read_per_sequence("start", start, given.batch)
    counts = _read_per_sequence("count", count, given.batch)
    if is_symbolic(x):
        return _spec(given, size, given.capacity)
    source = given.layout()
    start, count = (_per_sequence(numbers, source.batch) for numbers in (starts, counts))
    lengths = lengths_of(source)
    inside = arguments.verify(rules.slice_in_sequence, "start + count", start, count, lengths)
    start = clamp(start, lengths, inside)
    count = clamp(count, lengths - start)  # also when inside: the result must own its lengths
    target = _output("count", count, source, size, source.capacity)
    return cuts.paired(
        move(given.x, source._replace(skip=start), target), target, count, size, given.cut()
    )


@op
def sequence_truncate(
    x: Any,
    lengths: Any = None,
    *,
    limit: int,
    keep: Keep = "first",
    mask: Any = None,
    offsets: Any = None,
    size: int | None = None,
    axis: int = 1,
) -> Padded | Packed:
    """Keeps the first or last steps of each sequence. A shorter one stays whole.

    Args:
        x: Padded data (batch, time, ...), packed data (rows, ...), or a `Padded` or `Packed`.
        lengths: The steps of each sequence, (batch,), for data padded at the end.
        limit: The most steps to keep.
        keep: `"first"` or `"last"`.
        mask: True on the real steps, (batch, time), for padding anywhere.
        offsets: Where each packed sequence starts, and the last one ends: (batch + 1,).
        size: The width of a padded result, or the rows of a packed one.
        axis: The time axis of padded data, 1 or 0.

    Returns:
        `Packed` for packed data. Otherwise `Padded`, with zeros at the end, by default `limit`
        wide.

    Example:

    >>> import keras
    >>> from keras_seqops import ops
    >>> y = ops.sequence_truncate([[1, 2, 3], [4, 9, 9]], [3, 1], limit=2, keep="last")
    >>> keras.ops.convert_to_numpy(y.values).tolist()
    [[2, 3], [4, 0]]
    """
    size, limit = arguments.read_size(size), read_limit(limit)
    arguments.read_choice("keep", keep, Keep)
    given = read_sequences(x, lengths, mask, offsets, axis)
    if is_symbolic(x):
        return _spec(given, size, limit)
    source = given.layout()
    lengths = lengths_of(source)
    count = clamp(lengths, limit)
    capacity = limit
    if given.is_packed:
        known = isinstance(source.batch, int) and isinstance(source.capacity, int)
        capacity = min(source.capacity, source.batch * limit) if known else source.capacity
    else:
        require_indexable((source.batch, limit if size is None else size))
    target = _output("limit", count, source, size, capacity)
    if keep == "last":
        source = source._replace(skip=lengths - count)
    return cuts.paired(move(given.x, source, target), target, count, size, given.cut())


@op
def sequence_concat(
    xs: Sequence[Any],
    lengths: Sequence[Any] | None = None,
    *,
    mask: Sequence[Any] | None = None,
    offsets: Sequence[Any] | None = None,
    size: int | None = None,
    axis: int = 1,
) -> Padded | Packed:
    """Joins sequence b of each input, in order, with no padding between them.

    Args:
        xs: A list of padded data, of packed data, or of `Padded` or `Packed`.
        lengths: A list with the lengths of each of `xs`; None for one without padding.
        mask: Likewise, with masks.
        offsets: Likewise, with offsets.
        size: The width of a padded result, or the rows of a packed one.
        axis: The time axis of padded data, 1 or 0.

    Returns:
        `Packed` for packed data. Otherwise `Padded`, with zeros at the end, by default as wide as
        all `xs`.

    Example:

    >>> import keras
    >>> from keras_seqops import ops
    >>> y = ops.sequence_concat([[[1, 9], [2, 3]], [[4], [5]]], [[1, 2], [1, 0]])
    >>> keras.ops.convert_to_numpy(y.values).tolist()
    [[1, 4, 0], [2, 3, 0]]
    """
    size = arguments.read_size(size)
    parts = _read_parts(xs, lengths, mask, offsets, axis)
    if is_symbolic(xs[0]):
        widths: list[Any] = [part.capacity for part in parts]
        return _spec(parts[0], size, None if None in widths else sum(widths))
    tensors, layouts = [part.x for part in parts], [part.layout() for part in parts]
    first = layouts[0]
    capacity = sum([layout.capacity for layout in layouts[1:]], first.capacity)
    if first.kind is Kind.OFFSETS:
        cut = cuts.either(*(part.cut() for part in parts))
        return _concat_packed(tensors, layouts, size, capacity, cut)
    valid = arrays.concatenate([PaddedRows(layout).valid for layout in layouts], first.axis)
    source = Layout(Kind.MASK, first.batch, arrays.shape(valid), valid, first.axis)
    totals = lengths_of(source)
    target = _output("lengths", totals, source, size, capacity)
    values = move(arrays.concatenate(tensors, first.axis), source, target)
    return cuts.paired(values, target, totals, size)


def read_limit(limit: Any) -> int:
    return arguments.read_size(arguments.read_int("limit", limit), "limit") or 0


def _read_per_sequence(name: str, value: Any, batch: int | None) -> Counts:
    array = arguments.read_integers(name, value)
    if len(array.shape) > 0:
        array = arguments.read_vector(name, array, batch)
    return arguments.read_counts(name, array)


def _per_sequence(numbers: Counts, batch: Size) -> Tensor:
    tensor = numbers.tensor()
    return (arrays.with_shape if len(tensor.shape) else arrays.broadcast_to)(tensor, (batch,))


def _read_parts(xs: Any, lengths: Any, mask: Any, offsets: Any, axis: int) -> list[Sequences]:
    if not isinstance(xs, (list, tuple)) or isinstance(xs, (Packed, Padded)) or not xs:
        raise TypeError(f"`xs` must be a list of one or more tensors; received {xs!r:.80}.")
    require_at_most_one(lengths, mask, offsets)
    columns = []
    for name, given in (("lengths", lengths), ("mask", mask), ("offsets", offsets)):
        if given is not None and (not isinstance(given, (list, tuple)) or len(given) != len(xs)):
            raise ValueError(
                f"`{name}` must be a list with an entry for each of the {len(xs)} `xs`; "
                f"received {given!r:.80}."
            )
        columns.append([None] * len(xs) if given is None else given)
    if offsets is not None and any(entry is None for entry in offsets):
        raise ValueError("`offsets` must have an entry for each of `xs`; received None for one.")
    parts = [
        read_sequences(xs[i], columns[0][i], columns[1][i], columns[2][i], axis, f"xs[{i}]")
        for i in range(len(xs))
    ]
    forms = [(part.batch, *part.features) for part in parts]
    for i, part in enumerate(parts):
        if len(forms[i]) != len(forms[0]) or any(map(differ, forms[i], forms[0])):
            raise ValueError(
                f"`xs[{i}]` must have the batch and features of `xs[0]`, {forms[0]}; "
                f"received {forms[i]}."
            )
        if part.dtype != parts[0].dtype:
            raise TypeError(
                f"`xs[{i}]` must have the dtype of `xs[0]`, {parts[0].dtype}; "
                f"received {part.dtype}."
            )
    return parts


def _concat_packed(
    xs: list[Tensor], layouts: list[Layout], size: int | None, rows: Size, cut: Tensor
) -> Padded | Packed:
    """Stacks the inputs, and moves their pieces from input order to sequence order."""
    batch, parts = layouts[0].batch, len(xs)
    offsets, shift = [], 0
    for layout in layouts:
        offsets.append(arrays.with_shape(PackedRows(layout).offsets, (batch + 1,)) + shift)
        shift = shift + arrays.as_index(layout.capacity)
    old = arrays.stack(offsets, 0)  # (parts, batch + 1)
    counts = arrays.transpose(old[:, 1:] - old[:, :-1], (1, 0))  # (batch, parts)
    totals = arrays.sum(counts, 1)
    target = packed_output("lengths", totals, batch, size, rows)

    def flat(table: Tensor, transposed: bool = False) -> Tensor:
        first, second = arrays.shape(table)
        table = arrays.transpose(table, (1, 0)) if transposed else table
        return arrays.reshape(table, (first * second,))

    new = arrays.offsets_from(flat(counts))
    pieces = PackedRows(packed(batch * parts, target.capacity, clamp(new, target.capacity)))
    sources = arrays.select(
        pieces.valid, pieces.spread(flat(old[:, :-1], True)) + pieces.step(), -1
    )

    # In the stacked input, the padding of each part is one more piece, which goes nowhere.
    starts = arrays.reshape(new[:-1], (batch, parts))
    starts = arrays.concatenate([starts, arrays.indices((1, parts), -1)], 0)
    pieces = PackedRows(packed(parts * (batch + 1) - 1, rows, flat(old)))
    start = pieces.spread(flat(starts, True))
    place = start + pieces.step()
    fits = place < arrays.as_index(target.capacity)
    targets = arrays.select(pieces.valid & (start >= 0) & fits, place, -1)

    values = move(
        arrays.concatenate(xs, 0),
        Layout(Kind.TABLE, 1, (rows,), targets),
        Layout(Kind.TABLE, 1, target.shape, sources),
    )
    return cuts.paired(values, target, totals, size, cut)


def _output(name: str, lengths: Tensor, source: Layout, size: int | None, capacity: Size) -> Layout:
    """The layout of the result. Its `lengths` are known to fit `capacity`."""
    if source.kind is Kind.OFFSETS:
        return packed_output(name, lengths, source.batch, size, capacity)
    if size is None:
        return padded(source.batch, capacity, source.axis, lengths)
    return padded_output(name, lengths, source.batch, size, source.axis)


def _spec(given: Sequences, size: int | None, capacity: int | None) -> Padded | Packed:
    if given.is_packed:
        return packed_spec(given, size)
    return padded_spec(given, capacity if size is None else size, given.axis)
