"""The second primitive: reduce the rows of each sequence. `spread` is its adjoint."""

from keras_seqops._backends import backend
from keras_seqops._core.rows import Rows, rows_of, widen
from keras_seqops._dtypes import FLOAT_MAX, INTEGER_RANGE
from keras_seqops._layout import INT32_MAX, Layout, Tensor, single
from keras_seqops.kernels._choose import kernel_for
from keras_seqops.kernels._plan import POOL, SPREAD, Plan


def pool(x: Tensor, layout: Layout, mode: str) -> Tensor:
    if backend.dtype(x) in FLOAT_MAX and (kernel := kernel_for(x)):
        return kernel(Plan(POOL, layout, single(layout.batch), mode), x)
    return backend.fused(_pool, x, layout, mode)


def spread(x: Tensor, layout: Layout) -> Tensor:
    """Row b of `x` at every step of sequence b, and zeros in the padding."""
    if kernel := kernel_for(x):
        return kernel(Plan(SPREAD, single(layout.batch), layout), x)
    return backend.fused(_spread, x, layout)


def _pool(x: Tensor, layout: Layout, mode: str) -> Tensor:
    dtype = backend.dtype(x)
    if mode in ("max", "min"):
        return backend.cast(_extreme(widen(x), rows_of(layout), mode), dtype)
    return backend.linear(_total, _repeat, x, layout, mode)


def _spread(x: Tensor, layout: Layout) -> Tensor:
    return backend.linear(_repeat, _total, x, layout, "sum")


def _total(x: Tensor, layout: Layout, mode: str) -> Tensor:
    rows = rows_of(layout)
    return backend.cast(_scale(rows.reduce(x, "sum"), rows, mode), backend.dtype(x))


def _repeat(x: Tensor, layout: Layout, mode: str) -> Tensor:
    rows, dtype = rows_of(layout), backend.dtype(x)
    # Half types are widened for the sake of the transpose, which is a sum.
    repeated = rows.spread(_scale(widen(x), rows, mode) if dtype in FLOAT_MAX else x)
    return backend.select(rows.valid, backend.cast(repeated, dtype))


def _scale(x: Tensor, rows: Rows, mode: str) -> Tensor:
    if mode == "sum":
        return x
    count = backend.cast(backend.clip(rows.lengths, 1, INT32_MAX), backend.dtype(x))
    return x / backend.like(count if mode == "mean" else count**0.5, x)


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
