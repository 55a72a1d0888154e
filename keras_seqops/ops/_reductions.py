"""Ops between all the steps of a sequence and one row for it."""

from typing import Any

from keras_seqops._backends import backend
from keras_seqops._core import arguments, outline, reduce
from keras_seqops._core.arguments import differ, is_symbolic
from keras_seqops._core.sequences import read_sequences, require_at_most_one, shape_of, with_shape
from keras_seqops._core.softmax import softmax
from keras_seqops._core.symbolic import op, rows_spec, spec
from keras_seqops._dtypes import FLOAT_MAX, INTEGER_RANGE
from keras_seqops._layout import Tensor, padded

POOL_MODES = ("sum", "mean", "sqrt", "max", "min")


@op
def sequence_pool(
    x: Any,
    lengths: Any = None,
    *,
    mask: Any = None,
    offsets: Any = None,
    mode: str = "mean",
    axis: int = 1,
) -> Tensor:
    """Reduces the valid steps of each sequence to shape (batch, ...); 0 for an empty one.

    `mode` is `"sum"`, `"mean"`, `"sqrt"` (the sum over the root of the length), `"max"` or `"min"`.
    Half types accumulate in float32. On a tie the first step gets the gradient.

    >>> show(sequence_pool([[-1.0, -2.0, 9.0], [9.0, 9.0, 9.0]], [2, 0], mode="max"))
    [-1.0, 0.0]
    """
    arguments.read_choice("mode", mode, POOL_MODES)
    x, layout = read_sequences(x, lengths, mask, offsets, axis)
    dtype = backend.dtype(x)
    exact = mode in ("max", "min") or (mode == "sum" and dtype != "bool")
    if not (exact and dtype in INTEGER_RANGE):
        _require_float(f"{mode} pooling", dtype)
    return rows_spec((layout.batch,), x, layout) if is_symbolic(x) else reduce.pool(x, layout, mode)


@op
def sequence_softmax(
    x: Any, lengths: Any = None, *, mask: Any = None, offsets: Any = None, axis: int = 1
) -> Tensor:
    """Softmax over the valid steps of each sequence, for each feature. Padding gives 0.

    Stable at any logit: an infinite one counts as the largest finite value.

    >>> show(sequence_softmax([[1000.0, 1000.0, 9.0]], [2]))
    [[0.5, 0.5, 0.0]]
    """
    x, layout = read_sequences(x, lengths, mask, offsets, axis)
    _require_float("softmax", backend.dtype(x))
    return spec(x.shape, x.dtype) if is_symbolic(x) else softmax(x, layout)


@op
def sequence_expand(
    x: Any,
    lengths: Any = None,
    *,
    mask: Any = None,
    offsets: Any = None,
    size: int | None = None,
    axis: int = 1,
) -> Tensor:
    """Puts `x[b]` at each step of sequence b, and zeros in the padding.

    The result is packed if `offsets` are given. Without `size` it is as wide as `mask`, or else
    exact, which a compiler that needs static shapes refuses.

    >>> show(sequence_expand([7, 8], [1, 3]))
    [[7, 0, 0], [8, 8, 8]]
    >>> show(sequence_expand([7, 8], offsets=[0, 1, 4]))
    [7, 8, 8, 8]
    """
    require_at_most_one(lengths, mask, offsets)
    size, axis = arguments.read_size(size), arguments.read_time_axis(axis)
    x = arguments.read_data("x", x)
    shape, symbolic = backend.static_shape(x), is_symbolic(x)
    if not shape:
        raise ValueError("`x` must have shape (batch, ...); received ().")
    if lengths is not None:
        layout = outline.outline_lengths("sequence_expand", lengths, size, axis, symbolic)
    elif offsets is not None:
        layout = outline.outline_offsets("sequence_expand", offsets, size, symbolic)
    elif mask is not None:
        layout = outline.outline_mask(mask, size, axis)
    elif size is not None:
        layout = padded(shape_of(x)[0], size, axis)
    else:
        raise ValueError("`sequence_expand` needs one of `lengths`, `mask`, `offsets` or `size`.")
    if isinstance(layout.batch, int) and differ(shape[0], layout.batch):
        raise ValueError(
            f"`x` must have one row for each of the {layout.batch} sequences; received {shape}."
        )
    if symbolic:
        return spec((*layout.shape, *shape[1:]), x.dtype)
    return reduce.spread(with_shape(x, (layout.batch, *backend.shape(x)[1:])), layout)


def _require_float(purpose: str, dtype: str) -> None:
    if dtype not in FLOAT_MAX:
        raise TypeError(
            f"`x` must be float16, bfloat16, float32 or float64 for {purpose}, because the result "
            f"keeps its dtype; received {dtype}. Cast it first."
        )
