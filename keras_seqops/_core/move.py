"""The first primitive: each output row is one input row, or a fill value.

Step k of a sequence in the source becomes step k of it in the target, for as long as both have
steps. Each side counts its steps its own way (`backwards`, `skip`), so exchanging the two sides
gives the gradient.
"""

from typing import Any

from keras_seqops._backends import backend
from keras_seqops._core.rows import PaddedRows, Rows, clamp, rows_of, widen
from keras_seqops._core.scan import running_sum
from keras_seqops._dtypes import has_no_bits_set
from keras_seqops._layout import FULL, MASK, OFFSETS, SINGLE, TABLE, Layout, Tensor
from keras_seqops.kernels._choose import kernel_for
from keras_seqops.kernels._plan import MOVE, Plan


def move(x: Tensor, source: Layout, target: Layout, fill: Any = 0) -> Tensor:
    """Moves the steps of `x` to `target`, and sets its padding to `fill`."""
    if kernel := kernel_for(x):
        return kernel(Plan(MOVE, source, target, fill=fill), x)
    moved = backend.fused(_move, x, source, target)
    return moved if has_no_bits_set(fill) else fill_padding(moved, target, fill)


def fill_padding(x: Tensor, layout: Layout, fill: Any) -> Tensor:
    """The move from a layout to itself."""
    if layout.kind == FULL:
        return x
    if kernel := kernel_for(x):
        return kernel(Plan(MOVE, layout, layout, fill=fill), x)
    return backend.fused(_fill_padding, x, layout, backend.constant(fill, backend.dtype(x)))


def reverse(x: Tensor, layout: Layout) -> Tensor:
    """The move from a layout, read backwards, to itself. Padding rows stay."""
    if kernel := kernel_for(x):
        return kernel(Plan(MOVE, layout.from_end(), layout, keep=True), x)
    return backend.fused(_reverse, x, layout)


def _source_steps(
    source: Layout, target: Layout, lengths: Tensor, rows: Rows
) -> tuple[Tensor, ...]:
    """For each of the target's `rows`: the source step that it gets, and whether it gets one."""
    step, moved = rows.step(), rows.valid
    if target.backwards:
        step = rows.spread(rows.lengths - 1) - step
    if target.skip is not None:
        step = step - rows.spread(target.skip)
        moved = moved & (step >= 0)
    if source.skip is not None:
        step = step + rows.spread(source.skip)
    lengths = rows.spread(lengths)
    return lengths - 1 - step if source.backwards else step, moved & (step < lengths)


def _move(x: Tensor, source: Layout, target: Layout) -> Tensor:
    return backend.linear(_gather, _gather_back, x, source, target)


def _gather_back(x: Tensor, source: Layout, target: Layout) -> Tensor:
    return _gather(x, target, source)


def _gather(x: Tensor, source: Layout, target: Layout) -> Tensor:
    if target.kind == TABLE:
        table = target.tensor
        return backend.take_rows(backend.at_least_one(x, 0), clamp(table), table >= 0)
    if source.kind == SINGLE:
        return _place_at_end(x, rows_of(target))
    origin = rows_of(source)
    if target.kind == SINGLE:
        return origin.take(x, origin.end(source.backwards), None, origin.lengths > 0)
    rows = rows_of(target)
    if target.kind == OFFSETS and _lies_in_runs(source) and _lies_in_runs(target):
        return _gather_runs(x, origin, rows)
    step, moved = _source_steps(source, target, origin.lengths, rows)
    return origin.take(x, origin.locate(step, rows), rows, moved)


def _place_at_end(x: Tensor, rows: Rows) -> Tensor:
    """The gradient of first or last."""
    end = backend.select(rows.lengths > 0, rows.end(rows.layout.backwards), -1)
    chosen = backend.equal(rows.position, rows.spread(end))
    # XLA selects rows of one half-precision element several times as fast in float32.
    widens = backend.under_xla() and backend.static_shape(x)[1:] in ((), (1,))
    repeated = rows.spread(widen(x) if widens else x)
    return backend.cast(backend.select(chosen, repeated), backend.dtype(x))


def _lies_in_runs(layout: Layout) -> bool:
    """Whether each step's row follows that of the step before."""
    return layout.kind != MASK and layout.axis == 1 and not layout.backwards


def _gather_runs(x: Tensor, origin: Rows, rows: Rows) -> Tensor:
    """A packed target, where one running sum replaces all that is looked up for each row."""
    (first, available), (begin, room) = _runs(origin), _runs(rows)
    size, batch = rows.layout.capacity, rows.layout.batch
    # Adding `size` keeps every shift from 0, which marks the rows that get no step.
    shift = first - begin + size
    edges = backend.stack([begin, begin + clamp(available, room)], 1)
    changes = backend.stack([shift, -shift], 1)
    changes, edges = (backend.reshape(pairs, (2 * batch,)) for pairs in (changes, edges))
    shift = running_sum(changes, edges, size)
    moved = ~backend.equal(shift, 0)
    if isinstance(origin, PaddedRows):
        x = backend.reshape(x, (batch * origin.layout.capacity, *backend.shape(x)[2:]))
    index = backend.select(moved, shift - size + rows.position)
    return backend.take_rows(backend.at_least_one(x, 0), index, moved)


def _runs(rows: Rows) -> tuple[Tensor, Tensor]:
    """The first row of each sequence that is not skipped, and the number of steps from there."""
    if rows.layout.skip is None:
        return rows.starts(), rows.lengths
    skip = clamp(rows.layout.skip, rows.lengths)
    return rows.starts() + skip, rows.lengths - skip


def _fill_padding(x: Tensor, layout: Layout, fill: Tensor) -> Tensor:
    return backend.select(rows_of(layout).valid, x, fill)


def _reverse(x: Tensor, layout: Layout) -> Tensor:
    return backend.linear(_mirror, _mirror, x, layout)


def _mirror(x: Tensor, layout: Layout) -> Tensor:
    rows = rows_of(layout)
    mirrored = rows.locate(rows.spread(rows.lengths - 1) - rows.step(), rows)
    return rows.take(x, backend.where(rows.valid, mirrored, rows.position), rows, None)
