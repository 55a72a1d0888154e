"""The portable form of a move: work out the source of each output row, and gather."""

from typing import Any

from keras_seqops._backends import arrays, tracing
from keras_seqops._layout import Kind, Layout, Tensor
from keras_seqops._primitives.rows import PaddedRows, Rows, clamp, rows_of, widen
from keras_seqops._primitives.scan import running_sum


def gather(x: Tensor, source: Layout, target: Layout, fill: Any) -> Tensor:
    if target.kind is Kind.TABLE:
        table = arrays.as_index(target.tensor)
        return arrays.select(table >= 0, arrays.take(arrays.at_least_one(x, 0), clamp(table)), fill)
    if source.kind is Kind.SINGLE:
        return _place_at_end(x, rows_of(target), fill)
    origin = rows_of(source)
    if target.kind is Kind.SINGLE:
        picked = origin.take_one_each(x, origin.end(source.backwards))
        return arrays.select(origin.lengths > 0, picked, fill)
    rows = rows_of(target)
    if target.kind is Kind.OFFSETS and _lies_in_runs(source) and _lies_in_runs(target):
        return _gather_runs(x, origin, rows, fill)
    step, moved = _source_steps(origin, rows)
    return arrays.select(moved, origin.take(x, origin.locate(step, rows), rows), fill)


def mirror(x: Tensor, layout: Layout) -> Tensor:
    rows = rows_of(layout)
    mirrored = rows.locate(rows.spread(rows.lengths - 1) - rows.step(), rows)
    return rows.take(x, arrays.where(rows.valid, mirrored, rows.position), rows)


def slide(x: Tensor, layout: Layout, steps: int, fill: Any) -> Tensor:
    """A shift without a mask. Every row moves equally far, which needs no gather."""
    rows = rows_of(layout)
    axis = 0 if layout.kind is Kind.OFFSETS else layout.axis
    moved = arrays.slide(x, steps, axis)
    step = rows.step()
    arrives = step >= steps if steps > 0 else step < rows.spread(rows.lengths + steps)
    return arrays.select(rows.valid & arrives, moved, fill)


def _unskipped(rows: Rows) -> Tensor:
    """How many steps of each sequence take part in a move."""
    if rows.layout.skip is None:
        return rows.lengths
    return clamp(rows.lengths - arrays.as_index(rows.layout.skip))


def _first_step(rows: Rows, count: Tensor) -> Tensor:
    """The lowest of the `count` steps that move, or None for 0."""
    if rows.layout.backwards:
        return _unskipped(rows) - count
    return None if rows.layout.skip is None else rows.lengths - _unskipped(rows)


def _source_steps(origin: Rows, rows: Rows) -> tuple[Tensor, Tensor]:
    """For each of the target's `rows`: the source step that it gets, and whether it gets one."""
    count = clamp(_unskipped(origin), _unskipped(rows))
    first, begin = _first_step(origin, count), _first_step(rows, count)
    step = rows.step() if begin is None else rows.step() - rows.spread(begin)
    moved = step < rows.spread(count)
    if begin is not None:
        moved = moved & (step >= 0)
    if rows.layout.kind in (Kind.MASK, Kind.OFFSETS):
        moved = moved & rows.valid
    if origin.layout.backwards != rows.layout.backwards:
        return rows.spread(count - 1 if first is None else first + count - 1) - step, moved
    return step if first is None else step + rows.spread(first), moved


def _place_at_end(x: Tensor, rows: Rows, fill: Any) -> Tensor:
    """The gradient of first or last."""
    end = arrays.select(rows.lengths > 0, rows.end(rows.layout.backwards), -1)
    chosen = arrays.equal(rows.position, rows.spread(end))
    # XLA selects rows of one half-precision element several times as fast in float32.
    widens = tracing.under_xla() and arrays.static_shape(x)[1:] in ((), (1,))
    repeated = rows.spread(widen(x) if widens else x)
    return arrays.cast(arrays.select(chosen, repeated, fill), arrays.dtype(x))


def _lies_in_runs(layout: Layout) -> bool:
    """Whether each step's row follows that of the step before."""
    return layout.kind is not Kind.MASK and layout.axis == 1 and not layout.backwards


def _gather_runs(x: Tensor, origin: Rows, rows: Rows, fill: Any) -> Tensor:
    """A packed target, where one running sum replaces all that is looked up for each row."""
    (first, available), (begin, room) = _runs(origin), _runs(rows)
    size, batch = rows.layout.capacity, rows.layout.batch
    # Adding the size keeps every shift from 0, which marks the rows that get no step.
    shift = first - begin + arrays.as_index(size)
    edges = arrays.stack([begin, begin + clamp(available, room)], 1)
    changes = arrays.stack([shift, -shift], 1)
    changes, edges = (arrays.reshape(pairs, (2 * batch,)) for pairs in (changes, edges))
    shift = running_sum(changes, edges, size)
    moved = ~arrays.equal(shift, 0)
    if isinstance(origin, PaddedRows):
        x = arrays.flatten_steps(x)
    # A shift may have wrapped around in int32, and the cast wraps it back.
    index = arrays.cast(
        arrays.select(moved, shift - arrays.as_index(size) + rows.position), "int32"
    )
    return arrays.select(moved, arrays.take(arrays.at_least_one(x, 0), index), fill)


def _runs(rows: Rows) -> tuple[Tensor, Tensor]:
    """The first row of each sequence that is not skipped, and the number of steps from there."""
    if rows.layout.skip is None:
        return rows.starts(), rows.lengths
    count = _unskipped(rows)
    return rows.starts() + (rows.lengths - count), count
