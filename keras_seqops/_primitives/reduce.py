"""Reductions over the rows of each sequence, and their adjoints."""

from typing import Literal, NamedTuple

from keras_seqops._backends import arrays
from keras_seqops._backends.base.arrays import Extreme
from keras_seqops._backends.base.autodiff import Gradient, Keeps
from keras_seqops._dtypes import FLOAT_MAX, INTEGER_RANGE, REAL_DTYPES
from keras_seqops._layout import INT32_MAX, Layout, Tensor
from keras_seqops._primitives.dispatch import Primitive, apply
from keras_seqops._primitives.rows import Rows, row_shape, rows_of, widen
from keras_seqops.kernels._abi import Mode
from keras_seqops.kernels._call import Call

Scaling = Literal["sum", "mean", "sqrt"]


class Reduction(NamedTuple):
    layout: Layout
    mode: str
    zeroed: bool = False  # the padding holds 0 already, which saves the portable sum a pass


class Winners(NamedTuple):
    layout: Layout
    steps: Tensor  # for each sequence and feature


def total(x: Tensor, layout: Layout, mode: Scaling = "sum", zeroed: bool = False) -> Tensor:
    return apply(TOTAL, Reduction(layout, mode, zeroed), x)


def spread(x: Tensor, layout: Layout, mode: Scaling = "sum") -> Tensor:
    """Row b of `x` at every step of sequence b, and zeros in the padding."""
    return apply(SPREAD, Reduction(layout, mode), x)


def extreme(x: Tensor, layout: Layout, mode: Extreme) -> Tensor:
    """The first NaN wins, or else the first of the best."""
    return apply(EXTREME, Reduction(layout, mode), x)


def pool_call(plan: Reduction, x: Tensor, **byproducts: str) -> Call:
    layout = plan.layout
    fields = dict(input=x, layout=layout, mode=Mode[plan.mode])
    outputs = {"output": arrays.dtype(x), **byproducts}
    return Call("Pool", fields, layout.batch, (layout.batch,), row_shape(x, layout), outputs)


def _adjoint_call(family: str, x: Tensor, layout: Layout, **options: object) -> Call:
    fields, outputs = dict(input=x, layout=layout, **options), {"output": arrays.dtype(x)}
    return Call(family, fields, layout.batch, layout.shape, arrays.shape(x)[1:], outputs)


def _total(plan: Reduction, x: Tensor) -> list[Tensor]:
    rows = rows_of(plan.layout)
    sums = rows.total(widen(x)) if plan.zeroed else rows.reduce(x, "sum")
    return [arrays.cast(_scale(sums, rows, plan.mode), arrays.dtype(x))]


def _spread(plan: Reduction, x: Tensor) -> list[Tensor]:
    rows, dtype = rows_of(plan.layout), arrays.dtype(x)
    # Half types are widened for the sake of the transpose, which is a sum.
    repeated = rows.spread(_scale(widen(x), rows, plan.mode) if dtype in FLOAT_MAX else x)
    return [arrays.select(rows.valid, arrays.cast(repeated, dtype))]


def _scale(x: Tensor, rows: Rows, mode: str) -> Tensor:
    if mode == "sum":
        return x
    count = arrays.cast(arrays.clip(rows.lengths, 1, INT32_MAX), arrays.dtype(x))
    return x / arrays.like(count if mode == "mean" else count**0.5, x)


def _extreme(plan: Reduction, x: Tensor) -> list[Tensor]:
    rows, wide = rows_of(plan.layout), widen(arrays.stop_gradient(x))
    low, high = INTEGER_RANGE.get(arrays.dtype(wide), (-float("inf"), float("inf")))
    best = rows.reduce(wide, "max", low) if plan.mode == "max" else rows.reduce(wide, "min", high)
    if arrays.dtype(x) in INTEGER_RANGE:
        return [arrays.cast(arrays.select(rows.lengths > 0, best), arrays.dtype(x))]
    # Earlier steps score higher: the best up to 0, and NaN above.
    step = arrays.like(rows.step(), x)
    score = arrays.where(arrays.equal(wide, rows.spread(best)), -step, -INT32_MAX)
    score = arrays.where(arrays.equal(wide, wide), score, INT32_MAX - step)
    score = rows.highest_index(score, -INT32_MAX)
    # No step equals the best if all are infinite: TensorFlow's segments start from a finite one.
    steps = arrays.select(score > -INT32_MAX, arrays.where(score > 0, INT32_MAX - score, -score))
    return [_pick(rows, steps, x), arrays.cast(steps, "int32")]


def _won(rows: Rows, steps: Tensor, x: Tensor) -> Tensor:
    """Whether each element of `x`, which has all steps, is that of the winning one."""
    step = arrays.select(rows.valid, rows.step(), -1)
    return arrays.equal(arrays.like(step, x), rows.spread(arrays.as_index(steps)))


def _pick(rows: Rows, steps: Tensor, x: Tensor) -> Tensor:
    return arrays.cast(rows.total(widen(arrays.select(_won(rows, steps, x), x))), arrays.dtype(x))


def _route(plan: Winners, x: Tensor) -> list[Tensor]:
    rows = rows_of(plan.layout)
    repeated = rows.spread(x)
    return [arrays.select(_won(rows, plan.steps, repeated), repeated)]


TOTAL = Primitive(
    portable=_total,
    gradient=Gradient(lambda plan, dy: [spread(dy, plan.layout, plan.mode)]),
    kernel=pool_call,
)
SPREAD: Primitive = Primitive(
    portable=_spread,
    gradient=Gradient(lambda plan, dy: [apply(TOTAL, plan, dy)]),
    kernel=lambda plan, x: _adjoint_call("Spread", x, plan.layout, mode=Mode[plan.mode]),
    kernel_dtypes=REAL_DTYPES,
)
EXTREME = Primitive(
    portable=_extreme,
    gradient=Gradient(
        lambda plan, dy, steps: [apply(ROUTE, Winners(plan.layout, steps), dy)], Keeps.BYPRODUCTS
    ),
    kernel=lambda plan, x: pool_call(plan, x, winners="int32"),
)
ROUTE: Primitive = Primitive(
    portable=_route,
    gradient=Gradient(lambda plan, dy: [apply(PICK, plan, dy)]),
    kernel=lambda plan, x: _adjoint_call("Route", x, plan.layout, winners=plan.steps),
)
# Only second derivatives need it, so it has no kernel.
PICK: Primitive = Primitive(
    portable=lambda plan, x: [_pick(rows_of(plan.layout), plan.steps, x)],
    gradient=Gradient(lambda plan, dy: [apply(ROUTE, plan, dy)]),
    kernel=None,
)
