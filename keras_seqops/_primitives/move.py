"""Moves: each output row is one input row, or a fill value.

Step k of a sequence in the source becomes step k of it in the target, for as long as both have
steps. Each side counts its steps its own way (`backwards`, `skip`), so exchanging the two sides
gives the gradient.
"""

from typing import Any, NamedTuple

from keras_seqops._backends import arrays
from keras_seqops._backends.base.autodiff import Gradient
from keras_seqops._dtypes import REAL_DTYPES
from keras_seqops._layout import Kind, Layout, Tensor
from keras_seqops._primitives.dispatch import Primitive, apply
from keras_seqops._primitives.gather import gather, mirror, slide
from keras_seqops._primitives.rows import row_shape, rows_of
from keras_seqops.kernels._call import Call, fill_pattern


class Move(NamedTuple):
    source: Layout
    target: Layout
    fill: Any = 0


class InPlace(NamedTuple):
    """A move from a layout to itself."""

    layout: Layout
    fill: Any = 0


class Shift(NamedTuple):
    layout: Layout
    steps: int
    fill: Any = 0


def move(x: Tensor, source: Layout, target: Layout, fill: Any = 0) -> Tensor:
    """Moves the steps of `x` to `target`, with `fill` wherever none arrives."""
    return apply(MOVE, Move(source, target, fill), x)


def fill_padding(x: Tensor, layout: Layout, fill: Any = 0) -> Tensor:
    return x if layout.kind is Kind.FULL else apply(FILL, InPlace(layout, fill), x)


def reverse(x: Tensor, layout: Layout) -> Tensor:
    """Padding rows stay."""
    return apply(REVERSE, InPlace(layout), x)


def shift(x: Tensor, layout: Layout, steps: int, fill: Any = 0) -> Tensor:
    return apply(SHIFT, Shift(layout, steps, fill), x)


def _shift_sides(plan: Shift) -> tuple[Layout, Layout]:
    skipping = plan.layout._replace(skip=arrays.indices((plan.layout.batch,), abs(plan.steps)))
    return (plan.layout, skipping) if plan.steps > 0 else (skipping, plan.layout)


def _shift(plan: Shift, x: Tensor) -> list[Tensor]:
    if plan.layout.kind is Kind.MASK:
        return [gather(x, *_shift_sides(plan), plan.fill)]
    return [slide(x, plan.layout, plan.steps, plan.fill)]


def _call(x: Tensor, source: Layout, target: Layout, fill: Any, keep: bool = False) -> Call:
    dtype = arrays.dtype(x)
    fields = dict(input=x, source=source, target=target, fill=fill_pattern(fill, dtype), keep=keep)
    return Call("Move", fields, source.batch, target.shape, row_shape(x, source), {"output": dtype})


MOVE = Primitive(
    portable=lambda plan, x: [gather(x, plan.source, plan.target, plan.fill)],
    gradient=Gradient(lambda plan, dy: [move(dy, plan.target, plan.source)]),
    kernel=lambda plan, x: _call(x, plan.source, plan.target, plan.fill),
    kernel_dtypes=REAL_DTYPES,
)
FILL = Primitive(
    portable=lambda plan, x: [arrays.select(rows_of(plan.layout).valid, x, plan.fill)],
    gradient=Gradient(lambda plan, dy: [fill_padding(dy, plan.layout)]),
    kernel=lambda plan, x: _call(x, plan.layout, plan.layout, plan.fill),
    kernel_dtypes=REAL_DTYPES,
)
REVERSE = Primitive(
    portable=lambda plan, x: [mirror(x, plan.layout)],
    gradient=Gradient(lambda plan, dy: [reverse(dy, plan.layout)]),
    kernel=lambda plan, x: _call(x, plan.layout.from_end(), plan.layout, 0, keep=True),
    kernel_dtypes=REAL_DTYPES,
)
SHIFT = Primitive(
    portable=_shift,
    gradient=Gradient(lambda plan, dy: [shift(dy, plan.layout, -plan.steps)]),
    kernel=lambda plan, x: _call(x, *_shift_sides(plan), plan.fill),
    kernel_dtypes=REAL_DTYPES,
)
