"""Ops between all the steps of a sequence and one row for it."""

from typing import Any, Literal

from keras_seqops._backends import arrays
from keras_seqops._core import arguments
from keras_seqops._core.arguments import differ, is_symbolic
from keras_seqops._core.outline import FromLengths, FromMask, FromOffsets, Outline
from keras_seqops._core.results import row_each_spec, same_spec, spec
from keras_seqops._core.sequences import (
    Sequences,
    read_sequences,
    require_at_most_one,
    require_indexable,
    require_steps,
)
from keras_seqops._core.symbolic import op
from keras_seqops._dtypes import FLOAT_MAX, INTEGER_RANGE
from keras_seqops._layout import Tensor, padded, padded_shape
from keras_seqops._primitives import reduce
from keras_seqops._primitives.moments import moment
from keras_seqops._primitives.softmax import logsumexp, softmax

PoolMode = Literal["sum", "mean", "sqrt", "max", "min", "var", "std", "logsumexp"]


@op
def sequence_pool(
    x: Any,
    lengths: Any = None,
    *,
    mask: Any = None,
    offsets: Any = None,
    mode: PoolMode = "mean",
    axis: int = 1,
    weights: Any = None,
) -> Tensor:
    """Reduces the steps of each sequence to one.

    Half types accumulate in float32. On a tie the first step gets the gradient.

    Args:
        x: Padded data (batch, time, ...), packed data (rows, ...), or a `Padded` or `Packed`.
        lengths: The steps of each sequence, (batch,), for data padded at the end.
        mask: True on the real steps, (batch, time), for padding anywhere.
        offsets: Where each packed sequence starts, and the last one ends: (batch + 1,).
        mode: `"sum"`, `"mean"`, `"sqrt"` (the sum over the root of the length), `"max"`, `"min"`,
            `"var"`, `"std"` (both over n) or `"logsumexp"`.
        axis: The time axis of padded data. From 2 on, all axes before it are batch.
        weights: One number for each step, for sum, mean, var and std. The last three divide by the
            total of the weights, and give 0 if that is 0.

    Returns:
        (batch, ...), with 0 for an empty sequence.

    Example:

    >>> import keras
    >>> from keras_seqops import ops
    >>> y = ops.sequence_pool([[-1.0, -2.0, 9.0], [9.0, 9.0, 9.0]], [2, 0], mode="max")
    >>> keras.ops.convert_to_numpy(y).tolist()
    [-1.0, 0.0]
    """
    arguments.read_choice("mode", mode, PoolMode)
    given = read_sequences(x, lengths, mask, offsets, axis, any_axis=True)
    dtype = given.dtype
    exact = mode in ("max", "min") or (mode == "sum" and dtype != "bool")
    if not (exact and dtype in INTEGER_RANGE and weights is None):
        _require_float(f"{'weighted ' * (weights is not None)}{mode} pooling", dtype)
    if weights is not None:
        weights = _read_weights(weights, given, mode)
    if is_symbolic(x):
        return row_each_spec(given)
    if weights is not None:
        return given.reduce(moment, mode, given.for_each_step(weights))
    if mode in ("var", "std"):
        return given.reduce(moment, mode)
    if mode == "logsumexp":
        return given.reduce(logsumexp)
    return given.reduce(reduce.extreme if mode in ("max", "min") else reduce.total, mode)


@op
def sequence_softmax(
    x: Any,
    lengths: Any = None,
    *,
    mask: Any = None,
    offsets: Any = None,
    axis: int = 1,
    log: bool = False,
) -> Tensor:
    """Softmax over the steps of each sequence, for each feature.

    It is stable at any logit: an infinite one counts as the largest finite value.

    Args:
        x: Padded data (batch, time, ...), packed data (rows, ...), or a `Padded` or `Packed`.
        lengths: The steps of each sequence, (batch,), for data padded at the end.
        mask: True on the real steps, (batch, time), for padding anywhere.
        offsets: Where each packed sequence starts, and the last one ends: (batch + 1,).
        axis: The time axis of padded data. From 2 on, all axes before it are batch.
        log: Whether to give the logarithm.

    Returns:
        A tensor like `x`, with 0 in the padding.

    Example:

    >>> import keras
    >>> from keras_seqops import ops
    >>> keras.ops.convert_to_numpy(ops.sequence_softmax([[1000.0, 1000.0, 9.0]], [2])).tolist()
    [[0.5, 0.5, 0.0]]
    """
    log = arguments.read_flag("log", log)
    given = read_sequences(x, lengths, mask, offsets, axis, any_axis=True)
    _require_float("softmax", given.dtype)
    return same_spec(given) if is_symbolic(x) else given.apply(softmax, log)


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
    """Repeats one row for each sequence at all its steps.

    Args:
        x: (batch, ...).
        lengths: The steps of each sequence, (batch,); or a `Padded` or `Packed` to be like.
        mask: True where the steps are to be, (batch, time).
        offsets: Where each packed sequence starts, and the last one ends: (batch + 1,).
        size: The width of the result, or its rows. Without it the result is as wide as `mask`, or
            else exact, which a compiler that needs static shapes refuses.
        axis: The time axis of a padded result, 1 or 0.

    Returns:
        Packed values if there are `offsets`, or else padded ones. Padding holds 0.

    Example:

    >>> import keras
    >>> from keras_seqops import ops
    >>> keras.ops.convert_to_numpy(ops.sequence_expand([7, 8], [1, 3])).tolist()
    [[7, 0, 0], [8, 8, 8]]
    """
    require_at_most_one(lengths, mask, offsets)
    axis = arguments.read_time_axis(axis)
    x = arguments.read_data("x", x)
    shape = arrays.static_shape(x)
    if not shape:
        raise ValueError("`x` must have shape (batch, ...); received ().")
    outline = _read_outline(lengths, mask, offsets, size, axis)
    size = arguments.read_size(size) if outline is None else None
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
    result = reduce.spread(arrays.with_shape(x, (layout.batch, *features)), layout)
    return result if outline is None else outline.marked(result)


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


def _read_weights(weights: Any, given: Sequences, mode: str) -> Tensor:
    if mode not in ("sum", "mean", "var", "std"):
        raise ValueError(f"`weights` serve the modes sum, mean, var and std; received {mode!r}.")
    weights = arguments.read_data("weights", weights)
    shape = arrays.static_shape(weights)
    if len(shape) == given.rank + 1 and shape[-1] == 1:  # as a `Dense(1)` gives them
        is_spec = is_symbolic(weights)
        weights = (
            spec(shape[:-1], weights.dtype) if is_spec else arrays.squeeze(weights, given.rank)
        )
    require_steps("weights", weights, arrays.static_shape(given.x)[: given.rank])
    return weights


def _require_float(purpose: str, dtype: str) -> None:
    if dtype not in FLOAT_MAX:
        raise TypeError(
            f"`x` must be float16, bfloat16, float32 or float64 for {purpose}, because the result "
            f"keeps its dtype; received {dtype}. Cast it first."
        )
