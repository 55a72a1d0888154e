"""Weighted sums, means and variances, made of the other primitives."""

from keras_seqops._backends import arrays
from keras_seqops._layout import Layout, Tensor
from keras_seqops._primitives.move import fill_padding
from keras_seqops._primitives.reduce import total
from keras_seqops._primitives.rows import rows_of, widen


def moment(x: Tensor, layout: Layout, mode: str, weights: Tensor = None) -> Tensor:
    """`mode` is sum, mean, var or std. `weights` has the shape of the layout, or is None."""
    dtype, x = arrays.dtype(x), widen(x)
    if weights is not None:
        weights = arrays.like(fill_padding(arrays.cast(weights, arrays.dtype(x)), layout), x)
    if mode == "sum":
        return arrays.cast(total(x * weights, layout), dtype)
    if mode == "mean":
        return arrays.cast(mean(x, layout, weights), dtype)
    result = mean_and_variance(x, layout, weights)[1]
    return arrays.cast(result if mode == "var" else _root(result), dtype)


def mean(x: Tensor, layout: Layout, weights: Tensor = None, zeroed: bool = False) -> Tensor:
    """The padding of `weights` holds 0, and if `zeroed` so does that of `x`."""
    if weights is None:
        return total(x, layout, "mean", zeroed)
    weight, sums = total(weights, layout), total(x * weights, layout, zeroed=zeroed)
    counts = ~arrays.equal(weight, 0)
    return arrays.select(counts, sums / arrays.select(counts, weight, 1))


def mean_and_variance(x: Tensor, layout: Layout, weights: Tensor = None) -> tuple[Tensor, Tensor]:
    """Around a first estimate of the mean, whose error is then taken out, so nothing cancels."""
    estimate = arrays.stop_gradient(mean(arrays.stop_gradient(x), layout, weights))
    centred = fill_padding(x - rows_of(layout).spread(estimate), layout)
    error = mean(centred, layout, weights, zeroed=True)
    squares = mean(centred * centred, layout, weights, zeroed=True)
    variance = squares - error * error
    # What rounding leaves of that difference is no variance, and its root would have a gradient.
    return estimate + error, arrays.select(~(variance < 1e-6 * squares), variance)


def _root(x: Tensor) -> Tensor:
    """With a gradient of 0, not infinity, at 0."""
    nonzero = ~arrays.equal(x, 0)
    return arrays.select(nonzero, arrays.sqrt(arrays.select(nonzero, x, 1)))
