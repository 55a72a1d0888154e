"""Graphs, XLA and devices."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_seqops._backends import base
from keras_seqops._backends.base.tracing import Function
from keras_seqops._backends.tensorflow import private
from keras_seqops._backends.tensorflow.watch import watched
from keras_seqops._layout import Size, Tensor
from keras_seqops._overflow import Overflow


@functools.cache
def sees_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


def on_gpu() -> bool:
    """TensorFlow places an op on a GPU wherever its inputs are, unless a scope says otherwise."""
    if not sees_gpu():
        return False
    if tf.executing_eagerly():
        return "CPU" not in tf.zeros((0,)).device
    return not private.in_dataset() and "CPU" not in tf.no_op().device.upper()


def on_accelerator() -> bool:
    has_tpu_strategy = isinstance(tf.distribute.get_strategy(), tf.distribute.TPUStrategy)
    return on_gpu() or has_tpu_strategy or bool(tf.config.get_visible_devices("TPU"))


def may_be_exported() -> bool:
    """TensorFlow reuses traces, so an exporter or XLA may later get any graph but Keras's own."""
    return not tf.executing_eagerly() and not private.in_keras_step()


def takes_foreign_ops() -> bool:
    """Whether a kernel or a callback may run here. XLA and exports can hold neither."""
    return private.under_xla() is False and not private.exporter_on_stack()


def _as_float(dtype: tf.DType) -> tf.DType:
    """The gradient of `py_function` fails on integers and booleans."""
    return tf.float64 if dtype.is_integer or dtype.is_bool else dtype


class Tracing(base.Tracing):
    def host_values(self, x: Tensor, wait: bool) -> np.ndarray | None:
        if tf.executing_eagerly():
            x = tf.convert_to_tensor(x)  # reads a variable
        if not isinstance(x, tf.Tensor) or tf.is_symbolic_tensor(x):
            return None
        return x.numpy() if wait or "CPU" in private.memory_device(x) else None

    def check_when_run(self, rule: Callable[..., None], name: str, values: Sequence[Any]) -> None:
        if takes_foreign_ops():
            tf.numpy_function(functools.partial(rule, name), list(values), [], stateful=True)

    def watch(self, counts: Tensor, limit: int, kind: Overflow) -> Tensor:
        if tf.executing_eagerly() or not takes_foreign_ops() or on_gpu():
            return counts
        return watched(counts, limit, kind.name)

    def exact_size(self, size: Tensor) -> Size | None:
        if tf.executing_eagerly():
            return int(size)
        return None if self.under_xla() else tf.cast(size, tf.int32)

    def under_xla(self) -> bool:
        return bool(private.under_xla())

    def runs_on_cpu(self, x: Tensor) -> bool:
        return not on_accelerator()

    def convolves_rows(self, x: Tensor) -> bool:
        return not (on_accelerator() or self.under_xla() or may_be_exported())

    def hides_bad_lookups(self) -> bool:
        return on_accelerator()

    def exports_to_litert(self) -> bool:
        return private.exporter_on_stack(private.LITERT)

    outside_traces = staticmethod(tf.init_scope)

    def as_written(self, function: Function) -> Function:
        return tf.autograph.experimental.do_not_convert(function)  # converting takes seconds

    def can_call_eagerly(self) -> bool:
        return takes_foreign_ops()

    def call_eagerly(
        self, function: Callable[..., list[Tensor]], tensors: Sequence[Tensor], specs: Sequence[Any]
    ) -> list[Tensor]:
        dtypes = [_as_float(tf.as_dtype(dtype)) for dtype, _ in specs]
        originals = [x.dtype for x in tensors]

        def in_floats(*given: Tensor) -> list[Tensor]:
            return list(map(tf.cast, function(*map(tf.cast, given, originals)), dtypes))

        # The reshape gives a gradient its shape.
        floats = [
            tf.reshape(x, tf.shape(x))
            if x.dtype.is_floating
            else tf.stop_gradient(tf.cast(x, _as_float(x.dtype)))
            for x in tensors
        ]
        results = tf.py_function(self.as_written(in_floats), floats, dtypes)
        pairs = zip(results, specs, strict=True)
        return [tf.cast(tf.ensure_shape(x, shape), dtype) for x, (dtype, shape) in pairs]

    def compiles_with_xla(self) -> bool:
        return sees_gpu()

    def compiled(
        self, function: Callable[..., Any], variables: Sequence[Any], is_frequent: bool = False
    ) -> Callable[..., Any]:
        return tf.function(
            lambda *arguments: function(*arguments), autograph=False, jit_compile=is_frequent
        )

    def compiles_each_shape(self) -> bool:
        return True

    def has_other_processes(self) -> bool:
        return "TF_CONFIG" in os.environ

    def local_batches(self, model: Any, x: Any) -> list[Any] | None:
        return list(model.distribute_strategy.experimental_local_results(x))
