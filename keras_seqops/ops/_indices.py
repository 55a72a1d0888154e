"""Between coordinates and flat indices, in integer arithmetic."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from keras_seqops._backends import arrays, tracing
from keras_seqops._core import arguments, rules
from keras_seqops._core.arguments import X64_SWITCH, differ, is_symbolic
from keras_seqops._core.results import spec
from keras_seqops._core.symbolic import op
from keras_seqops._dtypes import INTEGER_RANGE
from keras_seqops._layout import INT32_MAX, Tensor

OutsideMode = Literal["raise", "wrap", "clip"]
Order = Literal["C", "F"]


@op
def ravel_multi_index(
    indices: Any,
    shape: Sequence[int],
    *,
    axis: int = 0,
    mode: OutsideMode = "raise",
    order: Order = "C",
) -> Tensor:
    """Turns coordinates into flat indices, as in NumPy. It is not a flatten.

    Args:
        indices: Whole numbers, with one for each dimension of `shape` along `axis`.
        shape: The grid. Its slowest-varying dimension may be -1.
        axis: The axis of the coordinates.
        mode: For coordinates outside `shape`: `"wrap"`, `"clip"`, or `"raise"`, which gives -1
            where the values cannot be seen.
        order: `"C"` (row-major) or `"F"`.

    Returns:
        `indices` without `axis`, in int32 unless the grid needs int64.

    Example:

    >>> import keras
    >>> from keras_seqops import ops
    >>> keras.ops.convert_to_numpy(ops.ravel_multi_index([[1, 2], [3, 0]], (3, 4))).tolist()
    [7, 8]
    """
    return ravel(indices, shape, axis, mode, order)


@op
def unravel_index(
    indices: Any, shape: Sequence[int], *, axis: int = 0, order: Order = "C"
) -> Tensor:
    """Turns flat indices into coordinates, as in NumPy.

    Args:
        indices: Whole numbers. One outside `shape` raises, or gives -1 for every coordinate where
            the values cannot be seen.
        shape: The grid. Its slowest-varying dimension may be -1.
        axis: Where the axis of the coordinates goes.
        order: `"C"` (row-major) or `"F"`.

    Returns:
        `indices` with that axis added, in int32 unless the grid needs int64.

    Example:

    >>> import keras
    >>> from keras_seqops import ops
    >>> keras.ops.convert_to_numpy(ops.unravel_index([7, 8], (3, 4))).tolist()
    [[1, 2], [3, 0]]
    """
    return unravel(indices, shape, axis, order)


def ravel(
    indices: Any, shape: Any, axis: int, mode: str, order: Order, mask: Tensor = None
) -> Tensor:
    """Where `mask` is false, a bad index gives -1 and never raises."""
    arguments.read_choice("mode", mode, OutsideMode)
    sizes, indices = read_shape(shape, order), arguments.read_integers("indices", indices)
    static = arrays.static_shape(indices)
    if not static:
        raise ValueError("`indices` must have an axis of coordinates; received shape ().")
    axis = arguments.read_axis("axis", axis, len(static))
    if differ(static[axis], len(sizes)):
        raise ValueError(
            f"`indices` must have {len(sizes)} coordinates along axis {axis}, one for each "
            f"dimension of `shape` {sizes}; received shape {static}."
        )
    strides = _strides(sizes, order)
    slowest = 0 if order == "C" else len(sizes) - 1
    needed = math.prod(sizes)
    if sizes[slowest] == -1:
        needed = strides[slowest] * (_reach(indices, axis, slowest) + 1)
    dtype = _result_dtype(needed - 1, sizes)
    if is_symbolic(indices):
        return spec(static[:axis] + static[axis + 1 :], dtype)
    # An open dimension ends where the flat index would no longer fit.
    room = (INTEGER_RANGE[dtype][1] + 1) // max(strides[slowest], 1)
    largest = [(room if size == -1 else size) - 1 for size in sizes]
    if mode == "raise":
        limits: list[Any] = largest
        for _ in static[axis + 1 :]:
            limits = [[limit] for limit in limits]
        if _verify(indices, mask, limits, -1 in sizes and dtype == "int32"):
            mode = "trust"
    elif 0 in sizes:
        raise ValueError(f"`shape` must not be empty for `mode` {mode!r}; received {sizes}.")
    else:
        arguments.verify(rules.whole, "indices", indices)
    if static[axis] is None:
        traced = arrays.shape(indices)
        indices = arrays.with_shape(indices, (*traced[:axis], len(sizes), *traced[axis + 1 :]))
    indices, whole = _integers(indices, dtype)
    return tracing.fused(_ravel, indices, whole, axis, sizes, tuple(largest), strides, mode, dtype)


def unravel(indices: Any, shape: Any, axis: int, order: Order, mask: Tensor = None) -> Tensor:
    """Where `mask` is false, a bad index gives -1 and never raises."""
    sizes, indices = read_shape(shape, order), arguments.read_integers("indices", indices)
    static = arrays.static_shape(indices)
    axis = arguments.read_axis("axis", axis, len(static) + 1)
    is_open = -1 in sizes
    needed = _reach(indices) if is_open else math.prod(sizes) - 1
    # Without 64 bits, a huge shape still serves the indices that int32 holds.
    narrow = not is_open and not arrays.has_64_bits() and _reach(indices) <= INT32_MAX
    dtype = _result_dtype(0 if narrow else needed, sizes)
    if is_symbolic(indices):
        return spec((*static[:axis], len(sizes), *static[axis:]), dtype)
    is_wide = arrays.is_tensor(indices) and "int64" in arrays.dtype(indices)
    largest = min(needed, INTEGER_RANGE["int64" if is_wide else dtype][1])
    largest = INTEGER_RANGE[dtype][1] if is_open else largest
    limit = None if _verify(indices, mask, largest, is_open and dtype == "int32") else largest
    indices, whole = _integers(indices, dtype)
    return tracing.fused(_unravel, indices, whole, axis, sizes, limit, order, dtype)


def read_shape(shape: Any, order: Order = "C") -> tuple[int, ...]:
    arguments.read_choice("order", order, Order)
    if isinstance(shape, (int, np.integer)):
        shape = (shape,)
    if not hasattr(shape, "__len__") or len(shape) == 0:
        raise TypeError(f"`shape` must be one or more integers; received {shape!r}.")
    sizes = tuple(arguments.read_int(f"shape[{i}]", size) for i, size in enumerate(shape))
    slowest, *others = sizes if order == "C" else sizes[::-1]
    if slowest < -1 or any(size < (1 if slowest == -1 else 0) for size in others):
        raise ValueError(
            f"`shape` must not be negative, but for -1 as its {'first' if order == 'C' else 'last'}"
            f" dimension when no other is 0; received {sizes}."
        )
    if abs(math.prod(sizes)) > INTEGER_RANGE["int64"][1]:
        raise ValueError(f"`shape` must have fewer than 2**63 elements; received {sizes}.")
    return sizes


def _strides(sizes: tuple[int, ...], order: Order) -> tuple[int, ...]:
    return tuple(
        math.prod(sizes[i + 1 :] if order == "C" else sizes[:i]) for i in range(len(sizes))
    )


def _reach(indices: Tensor, axis: int | None = None, coordinate: int = 0) -> int:
    """How far the indices go in an open dimension, as far as that decides the result's dtype.

    Host arrays count by their values. Tensors count by their dtype, so that the dtype of the
    result is the same eager, traced and symbolic.
    """
    if not isinstance(indices, np.ndarray):
        return INT32_MAX + 1 if "64" in arrays.dtype(indices) and arrays.has_64_bits() else 0
    rules.whole("indices", indices)
    return int((indices if axis is None else indices.take(coordinate, axis)).max(initial=0))


def _result_dtype(largest: int, sizes: tuple[int, ...]) -> str:
    if max(largest, *sizes, -math.prod(sizes)) <= INT32_MAX:
        return "int32"
    if not arrays.has_64_bits():
        raise ValueError(f"`shape` {sizes} and these `indices` need 64 bits, but {X64_SWITCH}.")
    return "int64"


def _verify(indices: Tensor, mask: Tensor, largest: Any, open_int32: bool) -> bool:
    """Whether all indices are known to be inside."""
    if mask is not None:
        indices = arrays.select(mask, indices)
    rule = rules.indices_in_int32 if open_int32 else rules.indices_in_shape
    return arguments.verify(rule, "indices", indices, arrays.host_array(largest)) and mask is None


def _integers(indices: Tensor, result_dtype: str) -> tuple[Tensor, Tensor]:
    """Signed integers wide enough for the input and the result, and which ones are exact."""
    if not arrays.is_tensor(indices):
        fits = not indices.size or -INT32_MAX <= indices.min() <= indices.max() <= INT32_MAX
        indices = arguments.read_data("indices", indices.astype("int32" if fits else "int64"))
    indices, given = arrays.convert(indices), arrays.dtype(indices)
    wide = given in ("int64", "uint64") or (given in ("uint32", "float64") and arrays.has_64_bits())
    dtype = "int64" if wide else result_dtype
    if given in ("uint32", "uint64"):
        indices = arrays.cast(indices, dtype)
        return indices, indices >= 0
    if "float" not in given:
        return arrays.cast(indices, dtype), None
    integers = arrays.cast(
        arrays.select(abs(indices) < INTEGER_RANGE[dtype][1] + 1.0, indices), dtype
    )
    return integers, arrays.equal(arrays.cast(integers, given), indices)


def _ravel(
    indices: Tensor,
    whole: Tensor,
    axis: int,
    sizes: tuple[int, ...],
    largest: tuple[int, ...],
    strides: tuple[int, ...],
    mode: str,
    dtype: str,
) -> Tensor:
    def number(value: int) -> Tensor:
        return arrays.constant(value, arrays.dtype(indices))

    def column(x: Tensor, i: int) -> Tensor:
        return x[(*[slice(None)] * axis, i)]

    flat, checks = None, []
    for i, size in enumerate(sizes):
        coordinate = column(indices, i)
        if mode == "clip":
            coordinate = arrays.clip(coordinate, number(0), number(largest[i]))
        elif mode == "wrap" and size != -1:
            coordinate = coordinate % number(size)
        elif mode != "trust":
            checks += [coordinate >= 0, coordinate <= number(largest[i])]
        if whole is not None:
            checks.append(column(whole, i))
        term = coordinate if strides[i] == 1 else coordinate * number(strides[i])
        flat = term if flat is None else flat + term
    for check in checks[1:]:
        checks[0] = checks[0] & check
    return arrays.cast(arrays.select(checks[0], flat, -1) if checks else flat, dtype)


def _unravel(
    indices: Tensor,
    whole: Tensor,
    axis: int,
    sizes: tuple[int, ...],
    largest: int | None,
    order: Order,
    dtype: str,
) -> Tensor:
    inside = None
    if largest is not None:
        inside = (indices >= 0) & (indices <= arrays.constant(largest, arrays.dtype(indices)))
        inside = inside if whole is None else inside & whole
    # Narrowing first would wrap an index that needs 64 bits, though its coordinates do not.
    wide = abs(math.prod(sizes)) > INT32_MAX and arrays.dtype(indices) == "int64"
    rest, coordinates = indices if wide else arrays.cast(indices, dtype), []
    for size in sizes[:0:-1] if order == "C" else sizes[:-1]:
        divisor = arrays.constant(max(size, 1), arrays.dtype(rest))
        quotient = arrays.quotient(rest, divisor)
        coordinates.append(rest - quotient * divisor)
        rest = quotient
    coordinates = [arrays.select(inside, coordinate, -1) for coordinate in [*coordinates, rest]]
    return arrays.cast(
        arrays.stack(coordinates[::-1] if order == "C" else coordinates, axis), dtype
    )
