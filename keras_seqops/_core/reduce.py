"""The second primitive: reduce the rows of each sequence. `spread` is its adjoint."""

from keras_seqops._backends import backend
from keras_seqops._core.rows import Rows, rows_of
from keras_seqops._dtypes import FLOAT_MAX, INTEGER_RANGE
from keras_seqops._layout import INT32_MAX, Layout, Tensor, single
from keras_seqops.kernels._choose import kernel_for
from keras_seqops.kernels._plan import POOL, SOFTMAX, SPREAD, Plan

_ACCUMULATORS = {
    **dict.fromkeys(["float16", "bfloat16"], "float32"),
    **dict.fromkeys(["bool", "int8", "uint8", "int16", "uint16"], "int32"),
}


def pool(x: Tensor, layout: Layout, mode: str) -> Tensor:
    if backend.dtype(x) in FLOAT_MAX and (kernel := kernel_for(x)):
        return kernel(Plan(POOL, layout, single(layout.batch), mode), x)
    return backend.fused(_pool, x, layout, mode)


def softmax(x: Tensor, layout: Layout) -> Tensor:
    if kernel := kernel_for(x):
        return kernel(Plan(SOFTMAX, layout, layout), x)
    return backend.fused(_softmax, x, layout)


def spread(x: Tensor, layout: Layout) -> Tensor:
    """Row b of `x` at every step of sequence b, and zeros in the padding."""
    if kernel := kernel_for(x):
        return kernel(Plan(SPREAD, single(layout.batch), layout), x)
    return backend.fused(_spread, x, layout)


def _widen(x: Tensor) -> Tensor:
    dtype = backend.dtype(x)
    return backend.cast(x, _ACCUMULATORS[dtype]) if dtype in _ACCUMULATORS else x


def _pool(x: Tensor, layout: Layout, mode: str) -> Tensor:
    rows, wide = rows_of(layout), _widen(x)
    if mode in ("max", "min"):
        return backend.cast(_extreme(wide, rows, mode), backend.dtype(x))
    total = rows.reduce(wide, "sum")
    if mode != "sum":
        count = backend.cast(backend.clip(rows.lengths, 1, INT32_MAX), backend.dtype(wide))
        total = total / backend.like(count if mode == "mean" else count**0.5, total)
    return backend.cast(total, backend.dtype(x))


def _extreme(x: Tensor, rows: Rows, mode: str) -> Tensor:
    dtype = backend.dtype(x)
    low, high = INTEGER_RANGE.get(dtype, (-float("inf"), float("inf")))
    best = rows.reduce(backend.stop_gradient(x), mode, low if mode == "max" else high)
    if dtype in INTEGER_RANGE:
        return backend.select(rows.lengths > 0, best)
    # Autodiff would share the gradient among ties. The first NaN wins, or else the first best.
    position, none = backend.like(rows.position, x), backend.constant(INT32_MAX, "int32")
    rank = backend.where(backend.equal(x, rows.spread(best)), position, none)
    rank = backend.where(backend.equal(x, x), rank, position - INT32_MAX)
    rank = rows.reduce(rank, "min", INT32_MAX)
    winner = backend.where(rank < 0, rank + INT32_MAX, rank)
    # No step equals the best if all are infinite: TensorFlow's segments start from a finite one.
    winner = backend.where(rank < none, winner, backend.like(rows.end(last=False), winner))
    return rows.reduce(backend.select(backend.equal(position, rows.spread(winner)), x), "sum")


def _softmax(x: Tensor, layout: Layout) -> Tensor:
    rows, wide = rows_of(layout), _widen(x)
    # With finite logits and a finite peak, no difference below is NaN.
    dtype, nothing = backend.dtype(wide), -float("inf")
    finite = [backend.constant(sign * FLOAT_MAX[dtype], dtype) for sign in (-1, 1)]
    logits = backend.select(rows.valid, backend.clip(wide, *finite), nothing)
    peak = backend.clip(rows.reduce(backend.stop_gradient(logits), "max", nothing), *finite)
    weights = backend.exp(logits - rows.spread(peak))
    total = backend.select(rows.lengths > 0, rows.reduce(weights, "sum"), 1)
    return backend.cast(backend.select(rows.valid, weights / rows.spread(total)), backend.dtype(x))


def _spread(x: Tensor, layout: Layout) -> Tensor:
    def repeat(x: Tensor) -> Tensor:
        rows = rows_of(layout)
        return backend.select(rows.valid, rows.spread(x))

    # Half types are widened for the sake of the gradient, which is a sum.
    wide = _widen(x) if backend.dtype(x) in FLOAT_MAX else x
    repeated = backend.linear(wide, repeat, lambda g: rows_of(layout).reduce(g, "sum"))
    return backend.cast(repeated, backend.dtype(x))
