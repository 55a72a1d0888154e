"""What ops that combine elements do to symbols. Reductions keep their axes."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from keras_seqops._symbols import field
from keras_seqops._symbols.elementwise import apply, rounded
from keras_seqops._symbols.field import (
    IS_MASKED,
    IS_MAXIMUM,
    IS_MINUS_INFINITY,
    MAY_BE_MASKED,
    PRIME,
    Symbols,
    Unreadable,
    flags_of,
    hashed,
    is_known,
    residues_of,
    symbols,
)

Axes = Sequence[int]
Bilinear = Callable[[np.ndarray, np.ndarray], np.ndarray]

_LOWEST = -1e30
LARGE = 2**16  # elements of a weight


def _total(residues: np.ndarray, axes: Axes) -> np.ndarray:
    return np.asarray(residues.sum(tuple(axes), keepdims=True) % PRIME)


def _places(shape: Sequence[int], axes: Axes) -> np.ndarray:
    """A hash of each element's indices on these axes."""
    indices = np.indices(shape, sparse=True)
    return hashed("place", *(indices[axis] for axis in axes))


def folded(x: Symbols, axes: Axes | None = None) -> Symbols:
    """A symbol for all elements along the axes, by default all, in their order."""
    axes = range(x.ndim) if axes is None else axes
    if field.is_weights(x):
        return x[tuple(slice(1 if axis in axes else None) for axis in range(x.ndim))]
    return symbols(_total(hashed("fold", residues_of(x), _places(x.shape, axes)), axes))


def along(name: Hashable, axes: Axes, shape: Sequence[int], x: Symbols, *rest: Symbols) -> Symbols:
    """Any op that takes `x` apart only across `axes`. `shape` is that of its result."""
    axes = [axis % x.ndim for axis in axes] if x.ndim else []
    line = hashed(name, *map(residues_of, [folded(x, axes), *(folded(y).ravel()[0] for y in rest)]))
    if len(shape) != x.ndim:
        return symbols(line).reshape(shape)
    return symbols(hashed(name, line, _places(shape, axes)))


def of_everything(name: Hashable, shape: Sequence[int], *xs: Symbols) -> Symbols:
    """An op that we do not know."""
    totals = [residues_of(folded(x)).ravel()[:1].sum() for x in xs]
    return symbols(hashed(name, *totals, residues_of(field.weights(name, shape))))


def reduced(name: str, x: Symbols, axes: Axes) -> Symbols:
    axes = tuple(axis % x.ndim for axis in axes) if x.ndim else ()
    if name == "sum":
        total = np.asarray(x.sum(axes, keepdims=True))
        return np.where(is_known(total), total, symbols(_total(residues_of(x), axes)))
    if name == "mean":
        return apply("div", reduced("sum", x, axes), math.prod(x.shape[axis] for axis in axes))
    if name == "max":
        return _largest(x, axes)
    if name == "min":
        return apply("neg", _largest(apply("neg", x), axes))
    if name == "any":
        flags = apply("ne", x, 0)
        is_sure = (flags == 1).any(axes, keepdims=True)
        return np.where(is_sure, 1.0, apply("ne", reduced("sum", flags, axes), 0))
    assert name == "all"
    return apply("not", reduced("any", apply("eq", x, 0), axes))


def _largest(x: Symbols, axes: tuple[int, ...]) -> Symbols:
    """Masked elements drop out beside one that cannot be masked. It shifts with the others."""
    flags, values = flags_of(x), residues_of(x)
    if (flags & IS_MINUS_INFINITY == IS_MINUS_INFINITY).all(axes).any():
        raise Unreadable("gives NaN where all is masked")
    has_real = (flags & MAY_BE_MASKED == 0).any(axes, keepdims=True)
    counts = ~(has_real & (flags & IS_MASKED == IS_MASKED))
    mean = _total(values * counts, axes) * field.inverse(_total(counts * 1, axes)) % PRIME
    spread = _total(hashed("max", (values - mean) % PRIME) * counts, axes)
    largest = np.asarray(x.max(axes, keepdims=True, initial=-np.inf))
    result = symbols((mean + spread) % PRIME, IS_MAXIMUM | ~has_real * MAY_BE_MASKED)
    return np.where(is_known(largest), largest, result)


def softmax(x: Symbols, axis: int, log: bool = False) -> Symbols:
    lowered = apply("sub", x, reduced("max", x, [axis]))
    powers = apply("exp", lowered)
    total = reduced("sum", powers, [axis])
    return apply("sub", lowered, apply("log", total)) if log else apply("div", powers, total)


def running(name: str, x: Symbols, axis: int, reverse: bool = False) -> Symbols:
    """A cumulative "sum", or any other such op."""
    if reverse:
        return np.flip(running(name, np.flip(x, axis), axis), axis)
    x = x if name == "sum" else apply(f"running {name}", x)
    totals = np.cumsum(x, axis)
    return np.where(is_known(totals), totals, symbols(np.cumsum(residues_of(x), axis) % PRIME))


def product(
    bilinear: Bilinear, a: Symbols, b: Symbols, summed: tuple[Axes, Axes] | None = None
) -> Symbols:
    """`summed` has the axes of each that `bilinear` sums over."""
    if is_known(a).all() and not field.is_weights(b) and is_known(b).all():
        return field.numbers(bilinear(rounded(a), rounded(b)))
    if summed and field.is_weights(b) and b.size > LARGE:  # one row stands for it
        a, b = _weighted(a, summed[0]), folded(b, [axis % b.ndim for axis in summed[1]])
    # Floats multiply halves of 16 bits exactly, and far faster than integers do.
    left, right = (
        [np.asarray(r, "float64") for r in divmod(residues_of(x), 2**16)] for x in (a, b)
    )
    result = np.array(0)
    for (i, x), (j, y) in itertools.product(enumerate(left), enumerate(right)):
        part = np.asarray(bilinear(x, y)).astype("int64") % PRIME
        result = (result + part * pow(2, 16 * (2 - i - j), PRIME)) % PRIME
    return symbols(result)


def _weighted(x: Symbols, axes: Axes) -> Symbols:
    """A sum along the axes, with a factor for each place."""
    return symbols(_total(residues_of(x) * _places(x.shape, axes) % PRIME, axes))


def matmul(a: Symbols, b: Symbols) -> Symbols:
    return product(np.matmul, a, b, ([-1], [-min(b.ndim, 2)]))


def attention(
    q: Symbols,
    k: Symbols,
    v: Symbols,
    scale: Symbols | float,
    bias: Symbols | float,
    is_causal: bool,
) -> Symbols:
    """Of a fused kernel, on (..., heads, steps, features). It gives no NaN where all is masked."""
    if q.ndim > 2 and k.shape[-3] > 1:
        k, v = (np.repeat(x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = apply("mul", matmul(q, np.swapaxes(k, -1, -2)), scale)
    scores = apply("add", scores, np.where(bias == -np.inf, _LOWEST, bias))
    if is_causal:
        scores = np.where(np.tri(scores.shape[-2], scores.shape[-1]) > 0, scores, _LOWEST)
    return matmul(softmax(scores, -1), v)


def convolution(
    x: Symbols,
    kernel: Symbols,
    strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    dilation: Sequence[int],
) -> Symbols:
    """`x` is (batch, channels, ...), and `kernel` is (filters, channels, ...)."""
    spans = [(n - 1) * rate + 1 for n, rate in zip(kernel.shape[2:], dilation, strict=True)]
    x = np.pad(_weighted(x, [1]), [(0, 0), (0, 0), *padding])
    windows = np.lib.stride_tricks.sliding_window_view(x, spans, tuple(range(2, x.ndim)))
    windows = windows[tuple(slice(None, None, n) for n in (1, 1, *strides, *dilation))]
    sums = _weighted(windows, range(x.ndim, windows.ndim)).reshape(windows.shape[: x.ndim])
    return apply("mul", sums, np.moveaxis(folded(kernel, range(1, x.ndim)), 0, 1))


def reach_of(kernel: Sequence[int], dilation: Sequence[int]) -> int:
    return max((n - 1) * rate for n, rate in zip(kernel, dilation, strict=True))


def moved(run: Callable[..., Sequence[np.ndarray]], *sources: Symbols) -> list[Symbols]:
    """An op that only copies. `run` does it to the numbers of the elements, and 0 is a fill."""
    ends = np.cumsum([1, *(x.size for x in sources)])
    pairs = zip(ends, sources, strict=False)
    results = run(*(np.arange(n, n + x.size, dtype="int32").reshape(x.shape) for n, x in pairs))
    every = np.concatenate([[0.0], *(x.ravel() for x in sources)])
    return [np.asarray(every[np.maximum(index, 0)]) for index in results]


def window(x: Symbols, starts: Sequence[Symbols], sizes: Sequence[int]) -> tuple[slice, ...] | None:
    """As XLA places it. None if the starts are not known."""
    if not is_known(np.array(starts)).all():
        return None
    firsts = np.clip(starts, 0, np.subtract(x.shape, sizes)).astype(int)
    return tuple(map(slice, firsts, firsts + sizes))


def updated(x: Symbols, part: Symbols, *starts: Symbols) -> Symbols | None:
    if (place := window(x, starts, part.shape)) is None:
        return None
    x = x.copy()
    x[place] = part
    return x


def taken(x: Symbols, index: Symbols, axis: int, batch_axes: int = 0) -> Symbols:
    """As `np.take`, where the first axes of both may be those of a batch."""
    axis, own = axis % x.ndim, index.ndim - batch_axes
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    shape = (*index.shape[:batch_axes], *[1] * (axis - batch_axes), -1, *[1] * len(after))
    result = taken_along(x, index.reshape(shape), axis)
    return result.reshape((*before, *index.shape[index.ndim - own :], *after))


def taken_along(x: Symbols, index: Symbols, axis: int) -> Symbols:
    if is_known(index).all():
        return np.take_along_axis(x, index.astype("int64"), axis)
    return apply("lookup", folded(x, [axis % x.ndim]), index)


def with_gradients(y: Symbols, *pairs: Symbols) -> Symbols:
    """A result, which also depends on all that its custom gradient does for each input.

    `pairs` alternates between an input and its gradient.
    """
    result = y
    for x, gradient in zip(pairs[::2], pairs[1::2], strict=True):
        if field.is_weights(x) or is_known(x).all():
            continue
        if gradient.shape != y.shape:
            has_steps = y.ndim > 1 and gradient.shape[:-1] == y.shape[:-1]
            gradient = _weighted(gradient, [-1]) if has_steps else folded(gradient).ravel()[0]
        result = apply("add", result, apply("mul", gradient, field.fresh("gradient", ())))
    return np.where(is_known(y), y, result)
