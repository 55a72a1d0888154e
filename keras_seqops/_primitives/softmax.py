"""Softmax and its logarithms, over the steps of each sequence."""

from typing import NamedTuple

from keras_seqops._backends import arrays
from keras_seqops._backends.base.autodiff import Gradient, Keeps
from keras_seqops._dtypes import FLOAT_MAX
from keras_seqops._layout import Kind, Layout, Tensor
from keras_seqops._primitives.dispatch import Primitive, apply
from keras_seqops._primitives.move import fill_padding
from keras_seqops._primitives.reduce import Reduction, pool_call, spread, total
from keras_seqops._primitives.rows import PackedRows, PaddedRows, Rows, row_shape, rows_of, widen
from keras_seqops.kernels._call import Call

_NOTHING = -float("inf")


class Softmax(NamedTuple):
    layout: Layout
    log: bool = False


def softmax(x: Tensor, layout: Layout, log: bool = False) -> Tensor:
    if _has_one_feature(x):
        return arrays.expand_dims(softmax(arrays.squeeze(x, 2), layout, log), 2)
    return apply(SOFTMAX, Softmax(layout, log), x)


def logsumexp(x: Tensor, layout: Layout) -> Tensor:
    if _has_one_feature(x):
        result = logsumexp(arrays.squeeze(x, 2), layout)
        return arrays.expand_dims(result, len(result.shape))
    return apply(LOGSUMEXP, Reduction(layout, "logsumexp"), x)


def _has_one_feature(x: Tensor) -> bool:
    """XLA reduces ten times as fast without that axis."""
    return len(x.shape) == 3 and arrays.static_shape(x)[2] == 1


def _call(family: str, plan: Softmax, x: Tensor, **others: Tensor) -> Call:
    layout, outputs = plan.layout, {"output": arrays.dtype(x)}
    fields = dict(input=x, layout=layout, log=plan.log, **others)
    return Call(family, fields, layout.batch, layout.shape, row_shape(x, layout), outputs)


def _softmax(plan: Softmax, x: Tensor) -> list[Tensor]:
    return [(_packed if plan.layout.kind is Kind.OFFSETS else _padded)(x, plan.layout, plan.log)]


def _padded_logits(x: Tensor, rows: PaddedRows) -> Tensor:
    logits = _finite(widen(x))
    # An empty sequence gets logits of 0, where minus infinity would give NaN on the way.
    fill = arrays.select(rows.lengths > 0, arrays.constant(_NOTHING, arrays.dtype(logits)))
    return arrays.select(rows.valid, logits, arrays.like(rows.spread(fill), x))


def _padded(x: Tensor, layout: Layout, log: bool) -> Tensor:
    rows = PaddedRows(layout)
    logits = _padded_logits(x, rows)
    if log:
        weights = _unbounded(arrays.log_softmax(logits, layout.axis))
    else:
        weights = arrays.softmax(logits, layout.axis)
    return arrays.select(rows.valid, arrays.cast(weights, arrays.dtype(x)))


def _exponentials(x: Tensor, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
    """Each sequence's peak, the logits less that, and the sum of their exponentials (or 1)."""
    if isinstance(rows, PaddedRows):  # as in softmax, so a compiler shares them with the gradient
        logits = _padded_logits(x, rows)
        peak = arrays.extreme(arrays.stop_gradient(logits), rows.axis, "max")
    else:
        logits = arrays.select(rows.valid, _finite(widen(x)), _NOTHING)
        peak = _finite(rows.reduce(arrays.stop_gradient(logits), "max", _NOTHING))
    shifted = logits - rows.spread(peak)
    return peak, shifted, arrays.select(rows.lengths > 0, rows.total(arrays.exp(shifted)), 1)


def _packed(x: Tensor, layout: Layout, log: bool) -> Tensor:
    rows = PackedRows(layout)
    _, shifted, sums = _exponentials(x, rows)
    if log:
        weights = _unbounded(shifted - rows.spread(arrays.log(sums)))
    else:
        weights = arrays.exp(shifted) / rows.spread(sums)
    return arrays.cast(arrays.select(rows.valid, weights), arrays.dtype(x))


def _logsumexp(plan: Reduction, x: Tensor) -> list[Tensor]:
    rows = rows_of(plan.layout)
    peak, _, sums = _exponentials(x, rows)
    result = arrays.select(rows.lengths > 0, _unbounded(peak) + arrays.log(sums))
    return [arrays.cast(result, arrays.dtype(x))]


def _unbounded(x: Tensor) -> Tensor:
    """The inverse of `_finite`: doubling the largest value overflows."""
    dtype = arrays.dtype(x)
    is_largest = arrays.equal(abs(x), arrays.constant(FLOAT_MAX[dtype], dtype))
    return x + arrays.stop_gradient(arrays.select(is_largest, x))


def _finite(x: Tensor) -> Tensor:
    """With finite logits and a finite peak, their difference is never NaN."""
    dtype = arrays.dtype(x)
    return arrays.clip(x, *[arrays.constant(sign * FLOAT_MAX[dtype], dtype) for sign in (-1, 1)])


def _gradient(plan: Softmax, y: Tensor, dy: Tensor) -> list[Tensor]:
    rows, dtype = rows_of(plan.layout), arrays.dtype(y)
    dy, y = widen(arrays.select(rows.valid, dy)), widen(y)
    if plan.log:
        dx = dy - arrays.exp(y) * rows.spread(rows.total(dy))
    else:
        dx = y * (dy - rows.spread(rows.total(y * dy)))
    return [arrays.select(rows.valid, arrays.cast(dx, dtype))]


def _second_gradient(plan: Softmax, cotangent: Tensor, y: Tensor, dy: Tensor) -> list[Tensor]:
    """Of `y * (dy - summed(y * dy))`, or for logarithms of `dy - exp(y) * summed(dy)`."""

    def summed(z: Tensor) -> Tensor:
        return spread(total(z, plan.layout), plan.layout)

    if plan.log:
        weighted = cotangent * arrays.exp(y)
        parts = -weighted * summed(dy), cotangent - summed(weighted)
        return [fill_padding(part, plan.layout) for part in parts]
    of_y = cotangent * (dy - summed(y * dy)) - dy * summed(y * cotangent)
    return [fill_padding(of_y, plan.layout), apply(SOFTMAX_GRADIENT, plan, y, cotangent)]


SOFTMAX = Primitive(
    portable=_softmax,
    gradient=Gradient(lambda plan, dy, y: [apply(SOFTMAX_GRADIENT, plan, y, dy)], Keeps.RESULT),
    kernel=lambda plan, x: _call("Softmax", plan, x),
)
SOFTMAX_GRADIENT: Primitive = Primitive(
    portable=_gradient,
    gradient=Gradient(_second_gradient, Keeps.OPERANDS),
    kernel=lambda plan, y, dy: _call("SoftmaxGradient", plan, y, cotangent=dy),
)
LOGSUMEXP = Primitive(
    portable=_logsumexp,
    gradient=Gradient(
        lambda plan, dy, x: [spread(dy, plan.layout) * softmax(x, plan.layout)], Keeps.OPERANDS
    ),
    kernel=pool_call,
)
