"""Diagonals of matrices, and matrices from diagonals."""

from typing import Any

from keras_seqops._backends import arrays
from keras_seqops._core import arguments
from keras_seqops._core.arguments import is_symbolic
from keras_seqops._core.results import spec
from keras_seqops._core.symbolic import op
from keras_seqops._layout import Tensor


@op
def diag(x: Any, k: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """Builds a matrix from a vector, or extracts a diagonal from a tensor of higher rank.

    Args:
        x: A vector, or a tensor with two or more axes.
        k: The diagonal, counted up from the main one. One that misses a non-empty matrix is an
            error.
        axis1: The axis of the rows, when extracting.
        axis2: That of the columns.

    Returns:
        The matrix; or the other axes of `x`, and then the diagonal.

    Example:

    >>> import keras
    >>> from keras_seqops import ops
    >>> keras.ops.convert_to_numpy(ops.diag([1, 2], k=1)).tolist()
    [[0, 1, 0], [0, 0, 2], [0, 0, 0]]
    >>> keras.ops.convert_to_numpy(ops.diag([[1, 2, 3], [4, 5, 6]], k=1)).tolist()
    [2, 6]
    """
    x, k = arguments.read_data("x", x), arguments.read_shift("k", k)
    shape = arrays.static_shape(x)
    if len(shape) < 2:
        return _embed(x, k)
    first = arguments.read_axis("axis1", axis1, len(shape))
    second = arguments.read_axis("axis2", axis2, len(shape))
    if first == second:
        raise ValueError(f"`axis1` and `axis2` must differ; received {axis1} and {axis2}.")
    height, width = shape[first], shape[second]
    misses = (height is not None and k <= -height) or (width is not None and k >= width)
    if misses and height != 0 and width != 0:
        raise ValueError(
            f"`k` must lie strictly between -height and width, to leave a diagonal in a matrix of "
            f"shape ({height}, {width}); received {k}."
        )
    if not is_symbolic(x):
        return arrays.diagonal(x, k, first, second)
    others = [size for axis, size in enumerate(shape) if axis not in (first, second)]
    if height is None or width is None:
        return spec((*others, None), x.dtype)
    return spec((*others, max(min(height + min(k, 0), width - max(k, 0)), 0)), x.dtype)


@op
def diag_embed(x: Any, k: int = 0) -> Tensor:
    """Puts the last axis on a diagonal of new matrices.

    Args:
        x: (..., n).
        k: The diagonal, counted up from the main one.

    Returns:
        (..., n + |k|, n + |k|).

    Example:

    >>> import keras
    >>> from keras_seqops import ops
    >>> keras.ops.convert_to_numpy(ops.diag_embed([[1, 2], [3, 4]])).tolist()
    [[[1, 0], [0, 2]], [[3, 0], [0, 4]]]
    """
    return _embed(arguments.read_data("x", x), arguments.read_shift("k", k))


def _embed(x: Tensor, k: int) -> Tensor:
    if len(x.shape) == 0:
        raise ValueError("`x` must have at least one axis; received shape ().")
    if not is_symbolic(x):
        return arrays.diag_embed(x, k)
    side = None if x.shape[-1] is None else x.shape[-1] + abs(k)
    return spec((*x.shape[:-1], side, side), x.dtype)
