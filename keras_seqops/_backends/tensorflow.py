"""Where TensorFlow departs from the `keras.ops` forms."""

import functools
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_seqops._backends.base import Backend, Function, Map
from keras_seqops._layout import Size, Tensor

_EXPORTERS = re.compile(
    r"keras\.src\..*export|tf2onnx\.|tensorflow\.lite\.|tensorflow\.python\.saved_model\.save"
)


def under_xla() -> bool:
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def exporting() -> bool:
    """Whether an exporter is tracing. Most trace before TensorFlow's own save context opens."""
    return not tf.executing_eagerly() and any(
        _EXPORTERS.match(frame.f_globals.get("__name__", ""))
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


class TensorFlowBackend(Backend):
    def dtype(self, x: Tensor) -> str:
        return x.dtype if isinstance(x.dtype, str) else x.dtype.name

    def shape(self, x: Tensor) -> tuple[Size, ...]:
        static = tuple(x.shape)
        return super().shape(x) if None in static else static

    def host_values(self, x: Tensor, wait: bool) -> np.ndarray | None:
        if isinstance(x, tf.__internal__.EagerTensor) and (wait or "CPU" in x.backing_device):
            return x.numpy()
        return None

    def check_when_run(self, rule: Callable[..., None], name: str, values: Sequence[Any]) -> None:
        if not under_xla() and not exporting():
            tf.numpy_function(functools.partial(rule, name), list(values), [], stateful=True)

    def exact_size(self, size: Tensor) -> Size | None:
        if tf.executing_eagerly():
            return int(size)
        return None if under_xla() else size

    under_xla = staticmethod(under_xla)

    def convert(self, x: Any, dtype: str | None = None) -> Tensor:
        if isinstance(x, (tf.RaggedTensor, tf.SparseTensor)):
            raise TypeError(
                f"Expected a dense tensor, received a {type(x).__name__}. Pass a RaggedTensor "
                "as `x.values` with `offsets=x.row_splits`."
            )
        if not isinstance(x, tf.Tensor) or dtype is not None:
            # Keras leaves a tf.Variable as it is, which custom gradients cannot take.
            x = tf.convert_to_tensor(super().convert(x, dtype))
        return x

    def constant(self, value: Any, dtype: str) -> Tensor:
        return tf.constant((value or "") if dtype == "string" else np.asarray(value, dtype))

    def as_written(self, function: Function) -> Function:
        return tf.autograph.experimental.do_not_convert(function)  # converting takes seconds

    def with_gradient(self, function: Map, gradient: Map, x: Tensor, *arguments: Any) -> Tensor:
        if not (x.dtype.is_floating or x.dtype.is_complex) or exporting():
            return function(x, *arguments)

        @tf.custom_gradient
        def apply(x: Tensor) -> tuple[Tensor, Map]:
            y = function(x, *arguments)
            return y, lambda cotangent: gradient(tf.convert_to_tensor(cotangent), y, *arguments)

        return apply(x)

    def where(self, condition: Tensor, a: Tensor, b: Any) -> Tensor:
        # keras.ops.where promotes, which narrows 64-bit types.
        if not (tf.is_tensor(a) and a.dtype.is_floating and exporting()):
            return tf.where(condition, a, b)
        # tf2onnx multiplies by the condition, which lets NaN and inf through, unless that is a
        # test for NaN and the data has at least 32 bits. A test of constants would be folded.
        wide = tf.float64 if a.dtype == tf.float64 else tf.float32
        sample = tf.cast(tf.reshape(a, [-1])[:1], wide)
        number = tf.reduce_sum(tf.cast(tf.math.is_nan(sample), tf.float32))
        condition = tf.math.is_nan(tf.where(condition, np.nan, number))
        return tf.cast(tf.where(condition, tf.cast(a, wide), tf.cast(b, wide)), a.dtype)

    def at_least_one(self, x: Tensor, axis: int) -> Tensor:
        if x.shape[axis] is not None:
            return super().at_least_one(x, axis)
        # A pad of nothing hands on its input without a copy.
        missing = tf.maximum(1 - tf.shape(x)[axis], 0)
        padding = [[0, missing if i == axis else 0] for i in range(x.shape.rank)]
        result = tf.pad(x, padding, constant_values="" if x.dtype == tf.string else 0)
        result.set_shape(x.shape)
        return result

    def take(self, x: Tensor, index: Tensor, axis: int = 0) -> Tensor:
        return tf.gather(x, index, axis=axis)

    def extreme(self, x: Tensor, axis: int, mode: str) -> Tensor:
        return (tf.reduce_max if mode == "max" else tf.reduce_min)(x, axis)

    def segment_reduce(self, x: Tensor, ids: Tensor, count: Size, mode: str) -> Tensor:
        reduce = getattr(tf.math, f"unsorted_segment_{mode}")
        if mode == "sum" or x.dtype != tf.int32 or not exporting():
            return reduce(x, ids, count)

        # tf2onnx has these for floats only, and float32 holds half an int32 exactly.
        def of_half(half: Tensor) -> Tensor:
            best = reduce(tf.cast(half, tf.float32), ids, count)
            return tf.cast(tf.clip_by_value(best, -65536, 65536), tf.int32)

        low = x % 65536
        high = (x - low) // 65536
        best = of_half(high)
        low = tf.where(high == tf.gather(best, ids), low, -1 if mode == "max" else 65536)
        return best * 65536 + of_half(low)

    def running_max(self, x: Tensor) -> Tensor:
        size = tf.shape(x)
        if under_xla() and not exporting():
            from tensorflow.compiler.tf2xla.python import xla

            larger = tf.function(tf.maximum).get_concrete_function(
                *[tf.TensorSpec((), x.dtype)] * 2
            )
            result = xla.reduce_window(x, 0, larger, size, [1], [1], [1], [[size[0] - 1, 0]])
            return tf.reshape(result, size)

        # Sound offsets, the usual kind, take no round at all.
        def look_back(x: Tensor, reach: Tensor) -> tuple[Tensor, Tensor]:
            earlier = tf.gather(x, tf.maximum(tf.range(tf.size(x)) - reach, 0))
            return tf.ensure_shape(tf.maximum(x, earlier), x.shape), 2 * reach

        return tf.while_loop(lambda x, _: tf.reduce_any(x[1:] < x[:-1]), look_back, (x, 1))[0]

    def diagonal(self, x: Tensor, k: int, axis1: int, axis2: int) -> Tensor:
        rank = x.shape.rank
        if min(axis1, axis2) < rank - 2 or not x.shape[-2] or not x.shape[-1] or exporting():
            return super().diagonal(x, k, axis1, axis2)
        return tf.linalg.diag_part(x, k=k if axis1 < axis2 else -k, padding_value=self._zero(x))

    def diag_embed(self, x: Tensor, k: int) -> Tensor:
        if x.shape[-1] == 0 or exporting():
            return super().diag_embed(x, k)
        return tf.linalg.diag(x, k=k, padding_value=self._zero(x))

    def _zero(self, x: Tensor) -> Tensor:
        return self.constant(0, x.dtype.name)


BACKEND = TensorFlowBackend()
