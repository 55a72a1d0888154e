"""Ops that give each sequence a new length."""

from collections.abc import Sequence
from typing import Any

from keras_seqops._backends import backend
from keras_seqops._core import arguments, rules
from keras_seqops._core.arguments import differ, is_symbolic
from keras_seqops._core.move import move
from keras_seqops._core.rows import PackedRows, PaddedRows, clamp, lengths_of
from keras_seqops._core.sequences import read_sequences, require_at_most_one, with_shape
from keras_seqops._core.sizes import packed_output, padded_output
from keras_seqops._core.symbolic import op
from keras_seqops._layout import MASK, OFFSETS, TABLE, Layout, Size, Tensor, packed, padded
from keras_seqops.ops._packing import Packed, Padded, packed_spec, padded_spec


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
    """Takes `count[b]` steps from step `start[b]` of each sequence. Each may be one integer.

    Packed data gives `Packed`. Padded data gives `Padded`, with zeros at the end, as wide as `x`
    unless `size` is given.

    >>> values, offsets = sequence_slice([1, 2, 3, 4, 5], offsets=[0, 3, 5], start=1, count=[2, 0])
    >>> show(values), show(offsets)
    ([2, 3], [0, 2, 2])
    """
    size = arguments.read_size(size)
    x, source = read_sequences(x, lengths, mask, offsets, axis)
    start = _read_per_sequence("start", start, source.batch)
    count = _read_per_sequence("count", count, source.batch)
    if is_symbolic(x):
        return _spec(x, source, size, source.capacity)
    lengths = lengths_of(source)
    if not arguments.verify(rules.slice_in_sequence, "start + count", start, count, lengths):
        start = clamp(start, lengths)
        count = clamp(count, lengths - start)
    start, count = backend.cast(start, "int32"), backend.cast(count, "int32")
    target = _output("count", count, source, size, source.capacity)
    return _result(move(x, source._replace(skip=start), target), target)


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
    """Joins sequence b of each of `xs`, in order, with no padding between them.

    `lengths`, `mask` or `offsets` is a list with an entry for each of `xs`. Packed data gives
    `Packed`. Padded data gives `Padded`, as wide as `xs` together unless `size` is given.

    >>> values, lengths = sequence_concat([[[1, 9], [2, 3]], [[4], [5]]], [[1, 2], [1, 0]])
    >>> show(values), show(lengths)
    ([[1, 4, 0], [2, 3, 0]], [2, 2])
    """
    size = arguments.read_size(size)
    xs, layouts = _read_parts(xs, lengths, mask, offsets, axis)
    first, capacities = layouts[0], [layout.capacity for layout in layouts]
    capacity = None if any(c is None for c in capacities) else sum(capacities[1:], capacities[0])
    if is_symbolic(xs[0]):
        return _spec(xs[0], first, size, capacity)
    if first.kind == OFFSETS:
        return _concat_packed(xs, layouts, size, capacity)
    valid = backend.concatenate([PaddedRows(layout).valid for layout in layouts], first.axis)
    source = Layout(MASK, first.batch, backend.shape(valid), valid, first.axis)
    target = _output("lengths", lengths_of(source), source, size, capacity)
    return _result(move(backend.concatenate(xs, first.axis), source, target), target)


def _read_per_sequence(name: str, value: Any, batch: Size) -> Tensor:
    array = arguments.read_integers(name, value)
    one_for_all = len(array.shape) == 0
    if not one_for_all:
        array = arguments.read_vector(name, array, batch if isinstance(batch, int) else None)
    array, _ = arguments.read_counts(name, array)
    if one_for_all and batch is not None and not is_symbolic(array):
        return backend.broadcast_to(array, (batch,))
    return with_shape(array, (batch,))


def _read_parts(
    xs: Any, lengths: Any, mask: Any, offsets: Any, axis: int
) -> tuple[list[Tensor], list[Layout]]:
    if not isinstance(xs, (list, tuple)) or not xs:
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
    forms = [
        (
            layout.batch if isinstance(layout.batch, int) else None,
            *backend.static_shape(x)[len(layout.shape) :],
        )
        for x, layout in parts
    ]
    for i, (x, _) in enumerate(parts):
        if len(forms[i]) != len(forms[0]) or any(map(differ, forms[i], forms[0])):
            raise ValueError(
                f"`xs[{i}]` must have the batch and features of `xs[0]`, {forms[0]}; "
                f"received {forms[i]}."
            )
        if x.dtype != parts[0][0].dtype:
            raise TypeError(
                f"`xs[{i}]` must have the dtype of `xs[0]`, {backend.dtype(parts[0][0])}; "
                f"received {backend.dtype(x)}."
            )
    return [x for x, _ in parts], [layout for _, layout in parts]


def _concat_packed(xs: list[Tensor], layouts: list[Layout], size: int | None, rows: Size) -> Packed:
    """Stacks the inputs, and moves their pieces from input order to sequence order."""
    batch, parts = layouts[0].batch, len(xs)
    offsets, shift = [], 0
    for layout in layouts:
        offsets.append(with_shape(PackedRows(layout).offsets, (batch + 1,)) + shift)
        shift = shift + layout.capacity
    old = backend.stack(offsets, 0)  # (parts, batch + 1)
    counts = backend.transpose(old[:, 1:] - old[:, :-1], (1, 0))  # (batch, parts)
    target = packed_output("lengths", backend.sum(counts, 1), batch, size, rows)

    def flat(table: Tensor, transposed: bool = False) -> Tensor:
        first, second = backend.shape(table)
        table = backend.transpose(table, (1, 0)) if transposed else table
        return backend.reshape(table, (first * second,))

    new = backend.offsets_from(flat(counts))
    pieces = PackedRows(packed(batch * parts, target.capacity, clamp(new, target.capacity)))
    sources = backend.select(
        pieces.valid, pieces.spread(flat(old[:, :-1], True)) + pieces.step(), -1
    )

    # In the stacked input, the padding of each part is one more piece, which goes nowhere.
    starts = backend.reshape(new[:-1], (batch, parts))
    starts = backend.concatenate([starts, backend.full((1, parts), -1, "int32")], 0)
    pieces = PackedRows(packed(parts * (batch + 1) - 1, rows, flat(old)))
    start = pieces.spread(flat(starts, True))
    place = start + pieces.step()
    targets = backend.select(pieces.valid & (start >= 0) & (place < target.capacity), place, -1)

    values = move(
        backend.concatenate(xs, 0),
        Layout(TABLE, 1, (rows,), targets),
        Layout(TABLE, 1, target.shape, sources),
    )
    return Packed(values, target.tensor)


def _output(name: str, lengths: Tensor, source: Layout, size: int | None, capacity: Size) -> Layout:
    """The layout of the result. Its `lengths` are known to fit `capacity`."""
    if source.kind == OFFSETS:
        return packed_output(name, lengths, source.batch, size, capacity)
    if size is None:
        return padded(source.batch, capacity, source.axis, lengths)
    return padded_output(name, lengths, source.batch, size, source.axis)


def _result(values: Tensor, layout: Layout) -> Padded | Packed:
    return (Packed if layout.kind == OFFSETS else Padded)(values, layout.tensor)


def _spec(x: Tensor, source: Layout, size: int | None, capacity: int | None) -> Padded | Packed:
    if source.kind == OFFSETS:
        return packed_spec(x, source, size)
    return padded_spec(x, source, capacity if size is None else size, source.axis)
