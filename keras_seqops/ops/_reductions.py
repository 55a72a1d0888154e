"""Ops between all the steps of a sequence and one row for it."""

from typing import Any, Literal

from keras_seqops._backends import arrays
from keras_seqops._core import arguments
from keras_seqops._core.arguments import differ, is_symbolic
from keras_seqops._core.outline import FromLengths, FromMask, FromOffsets, Outline
from keras_seqops._core.results import row_each_spec, same_spec, spec
from keras_seqops._core.sequences import read_sequences, require_at_most_one, require_indexable
from keras_seqops._core.symbolic import op
from keras_seqops._dtypes import FLOAT_MAX, INTEGER_RANGE
from keras_seqops._layout import Tensor, padded, padded_shape
from keras_seqops._primitives import reduce
from keras_seqops._primitives.softmax import softmax

PoolMode = Literal["sum", "mean", "sqrt", "max", "min"]


@op
def sequence_pool(
    x: Any,
    lengths: Any = None,
    *,
    mask: Any = None,
    offsets: Any = None,
    mode: PoolMode = "mean",
    axis: int = 1,
) -> Tensor:
    """Reduces the valid steps of each sequence to shape (batch, ...); 0 for an empty one.

    `mode` is `"sum"`, `"mean"`, `"sqrt"` (the sum over the root of the length), `"max"` or `"min"`.
    Half types accumulate in float32. On a tie the first step gets the gradient.

    >>> show(sequence_pool([[-1.0, -2.0, 9.0], [9.0, 9.0, 9.0]], [2, 0], mode="max"))
    [-1.0, 0.0]
    """
    arguments.read_choice("mode", mode, PoolMode)
    given = read_sequences(x, lengths, mask, offsets, axis)
    dtype = given.dtype
    exact = mode in ("max", "min") or (mode == "sum" and dtype != "bool")
    if not (exact and dtype in INTEGER_RANGE):
        _require_float(f"{mode} pooling", dtype)
    if is_symbolic(x):
        return row_each_spec(given)
    if mode == "max" or mode == "min":
        return reduce.extreme(given.x, given.layout(), mode)
    return reduce.total(given.x, given.layout(), mode)


@op
def sequence_softmax(
    x: Any, lengths: Any = None, *, mask: Any = None, offsets: Any = None, axis: int = 1
) -> Tensor:
    """Softmax over the valid steps of each sequence, for each feature. Padding gives 0.

    Stable at any logit: an infinite one counts as the largest finite value.

    >>> show(sequence_softmax([[1000.0, 1000.0, 9.0]], [2]))
    [[0.5, 0.5, 0.0]]
    """
    given = read_sequences(x, lengths, mask, offsets, axis)
    _require_float("softmax", given.dtype)
    return same_spec(given) if is_symbolic(x) else softmax(given.x, given.layout())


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
    shape = arrays.static_shape(x)
    if not shape:
        raise ValueError("`x` must have shape (batch, ...); received ().")
    outline = _read_outline(lengths, mask, offsets, size, axis)
    if outline is not None and differ(shape[0], outline.batch):
        raise ValueError(
            f"`x` must have one row for each of the {outline.batch} sequences; received {shape}."
        )
    leading = padded_shape(shape[0], size, axis) if outline is None else outline.shape
    require_indexable(leading)
    if is_symbolic(x):
        return spec((*leading, *shape[1:]), x.dtype)
    batch, *features = arrays.shape(x)
    layout = padded(batch, size, axis) if outline is None else outline.layout("sequence_expand")
    return reduce.spread(arrays.with_shape(x, (layout.batch, *features)), layout)


def _read_outline(
    lengths: Any, mask: Any, offsets: Any, size: int | None, axis: int
) -> Outline | None:
    if lengths is not None:
        return FromLengths.read(lengths, size, axis)
    if offsets is not None:
        return FromOffsets.read(offsets, size)
    if mask is not None:
        return FromMask.read(mask, size, axis)
    if size is None:
        raise ValueError("`sequence_expand` needs one of `lengths`, `mask`, `offsets` or `size`.")
    return None


def _require_float(purpose: str, dtype: str) -> None:
    if dtype not in FLOAT_MAX:
        raise TypeError(
            f"`x` must be float16, bfloat16, float32 or float64 for {purpose}, because the result "
            f"keeps its dtype; received {dtype}. Cast it first."
        )
