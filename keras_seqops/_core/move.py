"""The first primitive: each output row is one input row, or a fill value.

Step k of a sequence in the source becomes step k of it in the target, for as long as both have
steps. Each side counts its steps its own way (`backwards`, `skip`), so exchanging the two sides
gives the gradient.
"""

import math
from typing import Any

from keras_seqops._backends import backend
from keras_seqops._core.rows import Rows, clamp, rows_of
from keras_seqops._layout import FULL, SINGLE, TABLE, Layout, Tensor
from keras_seqops.kernels._choose import kernel_for
from keras_seqops.kernels._plan import MOVE, Plan


def move(x: Tensor, source: Layout, target: Layout, fill: Any = 0) -> Tensor:
    """Moves the steps of `x` to `target`, and sets its padding to `fill`."""
    if kernel := kernel_for(x):
        return kernel(Plan(MOVE, source, target, fill=fill), x)
    moved = backend.fused(_move, x, source, target)
    is_zero = fill == 0 and math.copysign(1, fill) > 0
    return moved if is_zero else fill_padding(moved, target, fill)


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
    return backend.linear(
        x, lambda x: _gather(x, source, target), lambda g: _gather(g, target, source)
    )


def _gather(x: Tensor, source: Layout, target: Layout) -> Tensor:
    if target.kind == TABLE:
        table = target.tensor
        return backend.take_rows(backend.at_least_one(x, 0), clamp(table), table >= 0)
    if source.kind == SINGLE:
        rows = rows_of(target)
        chosen = backend.equal(rows.position, rows.spread(rows.end(target.backwards)))
        return backend.select(chosen & rows.valid, rows.spread(x))
    origin = rows_of(source)
    if target.kind == SINGLE:
        return origin.take(x, origin.end(source.backwards), None, origin.lengths > 0)
    rows = rows_of(target)
    step, moved = _source_steps(source, target, origin.lengths, rows)
    return origin.take(x, origin.locate(step, rows), rows, moved)


def _fill_padding(x: Tensor, layout: Layout, fill: Tensor) -> Tensor:
    return backend.select(rows_of(layout).valid, x, fill)


def _reverse(x: Tensor, layout: Layout) -> Tensor:
    rows = rows_of(layout)
    mirrored = rows.locate(rows.spread(rows.lengths - 1) - rows.step(), rows)
    position = backend.where(rows.valid, mirrored, rows.position)

    def permute(x: Tensor) -> Tensor:
        return rows.take(x, position, rows, None)

    return backend.linear(x, permute, permute)
