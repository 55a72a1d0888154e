"""Softmax over the steps of each sequence."""

from keras_seqops._backends import backend
from keras_seqops._core.rows import PackedRows, PaddedRows, rows_of, widen
from keras_seqops._dtypes import FLOAT_MAX
from keras_seqops._layout import OFFSETS, Layout, Tensor
from keras_seqops.kernels._choose import kernel_for
from keras_seqops.kernels._plan import SOFTMAX, Plan

_NOTHING = -float("inf")


def softmax(x: Tensor, layout: Layout) -> Tensor:
    if kernel := kernel_for(x):
        return kernel(Plan(SOFTMAX, layout, layout), x)
    return backend.fused(_softmax, x, layout)


def _softmax(x: Tensor, layout: Layout) -> Tensor:
    if len(x.shape) == 3 and backend.static_shape(x)[2] == 1:
        # XLA reduces ten times as fast without that axis.
        return backend.expand_dims(_softmax(backend.squeeze(x, 2), layout), 2)
    return backend.with_gradient(
        _packed if layout.kind == OFFSETS else _padded, _gradient, x, layout
    )


def _padded(x: Tensor, layout: Layout) -> Tensor:
    rows, logits = PaddedRows(layout), _finite(widen(x))
    # An empty sequence gets logits of 0, where minus infinity would give NaN on the way.
    fill = backend.select(rows.lengths > 0, backend.constant(_NOTHING, backend.dtype(logits)))
    logits = backend.select(rows.valid, logits, backend.like(rows.spread(fill), x))
    weights = backend.softmax(logits, layout.axis)
    return backend.select(rows.valid, backend.cast(weights, backend.dtype(x)))


def _packed(x: Tensor, layout: Layout) -> Tensor:
    rows = PackedRows(layout)
    logits = backend.select(rows.valid, _finite(widen(x)), _NOTHING)
    peak = _finite(rows.reduce(backend.stop_gradient(logits), "max"))
    weights = backend.exp(logits - rows.spread(peak))
    total = backend.select(rows.lengths > 0, rows.total(weights), 1)
    return backend.cast(backend.select(rows.valid, weights / rows.spread(total)), backend.dtype(x))


def _gradient(cotangent: Tensor, weights: Tensor, layout: Layout) -> Tensor:
    rows, dtype = rows_of(layout), backend.dtype(weights)
    cotangent, weights = widen(backend.select(rows.valid, cotangent)), widen(weights)
    mean = rows.spread(rows.total(weights * cotangent))
    return backend.select(rows.valid, backend.cast(weights * (cotangent - mean), dtype))


def _finite(x: Tensor) -> Tensor:
    """With finite logits and a finite peak, their difference is never NaN."""
    dtype = backend.dtype(x)
    return backend.clip(x, *[backend.constant(sign * FLOAT_MAX[dtype], dtype) for sign in (-1, 1)])
