"""TensorFlow's array functions, where `keras.ops` does not serve.

Any graph but Keras's own steps may end up in an export, so it gets forms that survive one.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_seqops._backends import base
from keras_seqops._backends.base.arrays import Combination, Extreme
from keras_seqops._backends.tensorflow import private, tracing
from keras_seqops._layout import INT32_MAX, Size, Tensor

# From this many elements in a row, gathering it beats converting it to float32 and back.
_WIDE_ROW = 8
_SCAN_BLOCK = 16


class Arrays(base.Arrays):
    def with_shape(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        if x.shape.is_fully_defined() and all(isinstance(size, int) for size in shape):
            return x
        # A reshape compares only totals, so a size that differs becomes one that it refuses. The
        # further axis keeps TensorFlow from dropping a reshape from one vector to another.
        wanted = tf.stack(list(shape))
        sizes = tf.concat([[1], tf.where(tf.shape(x) == wanted, wanted, -2)], 0)
        checked = tf.squeeze(tf.reshape(x, sizes, name="sizes_must_match_the_data"), 0)
        checked.set_shape([size if isinstance(size, int) else None for size in shape])
        checked.set_shape(x.shape)
        return checked

    @property
    def index_dtype(self) -> str:
        # Outside XLA, a GPU hands int32 arithmetic to the host. On a CPU, int32 is the faster.
        return "int64" if tracing.sees_gpu() and not private.under_xla() else "int32"

    def require_dense(self, name: str, x: Tensor) -> None:
        if isinstance(x, (tf.RaggedTensor, tf.SparseTensor)):
            raise TypeError(
                f"`{name}` must be a dense tensor; received a {type(x).__name__}. Pass a "
                "RaggedTensor as `x.values` with `offsets=x.row_splits`."
            )
        if isinstance(x, tf.Tensor) and x.shape.rank is None:
            raise ValueError(
                f"`{name}` must have a known rank. State it with `tf.ensure_shape`, "
                f"as in `tf.ensure_shape({name}, [None])` for a vector."
            )

    def convert(self, x: Any, dtype: str | None = None) -> Tensor:
        if not isinstance(x, tf.Tensor) or dtype is not None:
            # Keras leaves a tf.Variable as it is, which custom gradients cannot take.
            x = tf.convert_to_tensor(super().convert(x, dtype))
        return x

    def constant(self, value: Any, dtype: str) -> Tensor:
        # keras.ops has no strings.
        return tf.constant((value or "") if dtype == "string" else np.asarray(value, dtype))

    def where(self, condition: Tensor, a: Tensor, b: Any) -> Tensor:
        # keras.ops.where promotes, which narrows 64-bit types.
        if "float8" in a.dtype.name:  # which TensorFlow cannot select
            wide = self.where(condition, tf.cast(a, tf.float32), tf.cast(b, tf.float32))
            return tf.cast(wide, a.dtype)
        if not (a.dtype.is_floating and tracing.may_be_exported()):
            return tf.where(condition, a, b)
        # tf2onnx multiplies by the condition, which lets NaN and inf through, unless that is a
        # test for NaN and the data has at least 32 bits. A test of constants would be folded.
        wide = tf.float64 if a.dtype == tf.float64 else tf.float32
        condition = tf.math.is_nan(tf.where(condition, np.nan, _unfolded_zero(a)))
        return tf.cast(tf.where(condition, tf.cast(a, wide), tf.cast(b, wide)), a.dtype)

    def select(self, valid: Tensor, x: Tensor, other: Any = 0) -> Tensor:
        is_half = x.dtype in (tf.float16, tf.bfloat16)
        if valid is None or not is_half or tf.is_tensor(other) or not tracing.may_be_exported():
            return super().select(valid, x, other)
        rank = valid.shape.rank
        if None in (row := tuple(x.shape[rank:])) or math.prod(row) < _WIDE_ROW:
            return super().select(valid, x, other)
        leading = self.shape(x)[:rank]
        count = math.prod(leading)
        rows = [self.full((1, *row), other, x.dtype.name), tf.reshape(x, (count, *row))]
        number = tf.reshape(self.arange(count) + 1, leading)
        return tf.gather(tf.concat(rows, 0), number * tf.cast(valid, number.dtype))

    def low_32_bits(self, x: Tensor) -> Tensor:
        return tf.bitwise.bitwise_and(x, 2**32 - 1)

    def count_quotient(self, counts: Tensor, divisor: Any) -> Tensor:
        dtype = tf.int32 if tracing.may_be_exported() else counts.dtype  # LiteRT divides no int64
        return tf.cast(tf.cast(counts, dtype) // tf.cast(divisor, dtype), counts.dtype)

    def at_least_one(self, x: Tensor, axis: int) -> Tensor:
        if x.shape[axis] is not None:
            return super().at_least_one(x, axis)
        shape = self.shape(x)
        missing = tf.maximum(1 - shape[axis], 0)
        if x.dtype == tf.int64:  # which a GPU cannot pad
            zeros = tf.zeros((*shape[:axis], missing, *shape[axis + 1 :]), x.dtype)
            result = tf.concat([x, zeros], axis)
        else:  # a pad of nothing hands on its input without a copy
            padding = [[0, missing if i == axis else 0] for i in range(x.shape.rank)]
            result = tf.pad(x, padding, constant_values="" if x.dtype == tf.string else 0)
        result.set_shape(x.shape)
        return result

    alias = staticmethod(tf.identity)  # keras.ops copies
    softmax_last = staticmethod(tf.nn.softmax)

    def convolve_row(
        self, x: Tensor, kernel: Tensor, bias: Tensor, before: int, after: int, dilation: int
    ) -> Tensor:
        padding = [[0, 0], [0, 0], [before, after], [0, 0]]
        y = tf.nn.conv2d(
            tf.expand_dims(tf.expand_dims(x, 0), 0),
            tf.expand_dims(kernel, 0),
            1,
            padding,
            dilations=[1, dilation],
        )
        return tf.squeeze(y if bias is None else tf.nn.bias_add(y, bias), (0, 1))

    def matmul(self, a: Tensor, b: Tensor, turn_a: bool = False, turn_b: bool = False) -> Tensor:
        return tf.matmul(a, b, transpose_a=turn_a, transpose_b=turn_b)

    def take(self, x: Tensor, index: Tensor, axis: int = 0) -> Tensor:
        return tf.gather(x, index, axis=axis)  # keras.ops first wraps negative indices

    def extreme(self, x: Tensor, axis: int, mode: Extreme) -> Tensor:
        # keras.ops asserts that the axis is not empty.
        return (tf.reduce_max if mode == "max" else tf.reduce_min)(x, axis)

    def segment_reduce(self, x: Tensor, ids: Tensor, count: Size, mode: Combination) -> Tensor:
        # Older Keras has no segment_min. LiteRT takes only int32 ids.
        reduce = getattr(tf.math, f"unsorted_segment_{mode}")
        ids = tf.cast(ids, tf.int32)
        if mode == "sum" or x.dtype != tf.int32 or not tracing.may_be_exported():
            return reduce(x, ids, count)

        # tf2onnx has these for floats only, and float32 holds either half of an int32 exactly.
        def of_half(half: Tensor) -> Tensor:
            best = reduce(tf.cast(half, tf.float32), ids, count)
            return self.as_index(tf.clip_by_value(best, -(2.0**31), INT32_MAX + 1.0 - 65536))

        x = self.as_index(x)
        low = (x % 65536 + 65536) % 65536  # tf2onnx gives a remainder the sign of `x`
        high = of_half(x - low)
        low = self.select(x - low == tf.gather(high, ids), low, 0 if mode == "max" else 65535)
        return tf.cast(high + of_half(low), tf.int32)

    def running_max(self, x: Tensor) -> Tensor:
        if private.under_xla() and x.shape[0] is not None:
            return _running_max_by_blocks(x)

        # Sound offsets, the usual kind, take no round at all.
        def look_back(x: Tensor, reach: Tensor) -> tuple[Tensor, Tensor]:
            earlier = tf.gather(x, tf.maximum(tf.range(tf.size(x)) - reach, 0))
            return tf.ensure_shape(tf.maximum(x, earlier), x.shape), 2 * reach

        return tf.while_loop(lambda x, _: tf.reduce_any(x[1:] < x[:-1]), look_back, (x, 1))[0]

    def diagonal(self, x: Tensor, k: int, axis1: int, axis2: int) -> Tensor:
        # Faster than a gather, but LiteRT lacks it.
        is_last = min(axis1, axis2) == x.shape.rank - 2
        if not (is_last and x.shape[-2] and x.shape[-1]) or tracing.may_be_exported():
            return super().diagonal(x, k, axis1, axis2)
        zero = self.constant(0, x.dtype.name)
        return tf.linalg.diag_part(x, k=k if axis1 < axis2 else -k, padding_value=zero)


def _running_max_by_blocks(x: Tensor) -> Tensor:
    """For `x` that is nowhere negative. XLA would fuse rounds of gathers into quadratic work."""
    size = x.shape[0]
    blocks = tf.reshape(tf.pad(x, [[0, -size % _SCAN_BLOCK]]), (-1, 1, _SCAN_BLOCK))
    result = tf.reduce_max(blocks * tf.constant(np.tri(_SCAN_BLOCK, dtype=int), x.dtype), 2)
    if size > _SCAN_BLOCK:
        before = _running_max_by_blocks(tf.pad(result[:-1, -1], [[1, 0]]))
        result = tf.maximum(result, tf.expand_dims(before, 1))
    return tf.reshape(result, [-1])[:size]


def _unfolded_zero(x: Tensor) -> Tensor:
    """A 0 that depends on `x` for all but XLA, where a second reader of `x` would undo a fusion."""
    sample = tf.math.is_nan(tf.cast(tf.reshape(x, [-1])[:1], tf.float32))
    count = tf.cast(tf.reduce_sum(tf.cast(sample, tf.float32)), tf.int64)
    return tf.cast(count < count, tf.float32)
