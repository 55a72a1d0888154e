"""Softmax over the steps of each sequence."""

from typing import NamedTuple

from keras_seqops._backends import arrays
from keras_seqops._backends.base.autodiff import Gradient, Keeps
from keras_seqops._dtypes import FLOAT_MAX
from keras_seqops._layout import Kind, Layout, Tensor
from keras_seqops._primitives.dispatch import Primitive, apply
from keras_seqops._primitives.move import fill_padding
from keras_seqops._primitives.reduce import spread, total
from keras_seqops._primitives.rows import PackedRows, PaddedRows, row_shape, rows_of, widen
from keras_seqops.kernels._call import Call

_NOTHING = -float("inf")


class Softmax(NamedTuple):
    layout: Layout
    log: bool = False


def softmax(x: Tensor, layout: Layout) -> Tensor:
    if len(x.shape) == 3 and arrays.static_shape(x)[2] == 1:
        # XLA reduces ten times as fast without that axis.
        return arrays.expand_dims(softmax(arrays.squeeze(x, 2), layout), 2)
    return apply(SOFTMAX, Softmax(layout), x)


def _call(family: str, plan: Softmax, x: Tensor, **others: Tensor) -> Call:
    layout, outputs = plan.layout, {"output": arrays.dtype(x)}
    fields = dict(input=x, layout=layout, log=plan.log, **others)
    return Call(family, fields, layout.batch, layout.shape, row_shape(x, layout), outputs)


def _softmax(plan: Softmax, x: Tensor) -> list[Tensor]:
    return [(_packed if plan.layout.kind is Kind.OFFSETS else _padded)(x, plan.layout)]


def _padded(x: Tensor, layout: Layout) -> Tensor:
    rows, logits = PaddedRows(layout), _finite(widen(x))
    # An empty sequence gets logits of 0, where minus infinity would give NaN on the way.
    fill = arrays.select(rows.lengths > 0, arrays.constant(_NOTHING, arrays.dtype(logits)))
    logits = arrays.select(rows.valid, logits, arrays.like(rows.spread(fill), x))
    weights = arrays.softmax(logits, layout.axis)
    return arrays.select(rows.valid, arrays.cast(weights, arrays.dtype(x)))


def _packed(x: Tensor, layout: Layout) -> Tensor:
    rows = PackedRows(layout)
    logits = arrays.select(rows.valid, _finite(widen(x)), _NOTHING)
    peak = _finite(rows.reduce(arrays.stop_gradient(logits), "max"))
    weights = arrays.exp(logits - rows.spread(peak))
    sums = arrays.select(rows.lengths > 0, rows.total(weights), 1)
    return arrays.cast(arrays.select(rows.valid, weights / rows.spread(sums)), arrays.dtype(x))


def _finite(x: Tensor) -> Tensor:
    """With finite logits and a finite peak, their difference is never NaN."""
    dtype = arrays.dtype(x)
    return arrays.clip(x, *[arrays.constant(sign * FLOAT_MAX[dtype], dtype) for sign in (-1, 1)])


def _gradient(plan: Softmax, y: Tensor, dy: Tensor) -> list[Tensor]:
    rows, dtype = rows_of(plan.layout), arrays.dtype(y)
    dy, y = widen(arrays.select(rows.valid, dy)), widen(y)
    mean = rows.spread(rows.total(y * dy))
    return [arrays.select(rows.valid, arrays.cast(y * (dy - mean), dtype))]


def _second_gradient(plan: Softmax, cotangent: Tensor, y: Tensor, dy: Tensor) -> list[Tensor]:
    """Of `y * (dy - summed(y * dy))`."""

    def summed(z: Tensor) -> Tensor:
        return spread(total(z, plan.layout), plan.layout)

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
