"""Emits the TensorFlow op, where that is known to be safe."""

import functools
from typing import Any, cast

import tensorflow as tf

from keras_seqops._backends import backend
from keras_seqops._backends.tensorflow import exporting, under_xla
from keras_seqops._layout import OFFSETS, TABLE, Layout, Tensor
from keras_seqops.kernels import _plan
from keras_seqops.kernels._derivatives import gradients
from keras_seqops.kernels._library import Library, load
from keras_seqops.kernels._plan import MODES, POOL, Plan, fill_pattern, form

_NOT_SAVEABLE = (
    "This function was traced with keras_seqops kernels in mode 'always', so it holds a custom op "
    "that other processes cannot load. Export a new tf.function that has not been called, or "
    "trace this one inside `keras_seqops.kernels.use('auto')`."
)


def is_safe(x: Tensor) -> bool:
    """XLA cannot compile the op, and an export that holds it loads nowhere else."""
    if tf.executing_eagerly():
        return True
    # Private names may go. Without them nothing is known to be safe.
    try:
        return bool(tf.compat.v1.get_default_graph().mark_as_unsaveable) and not (
            under_xla() or exporting()
        )
    except AttributeError:
        return False


def is_default_place() -> bool:
    """Eager code, or Keras's own step. Any other trace may later be reused by XLA or an export."""
    if tf.executing_eagerly():
        return True
    graph = tf.compat.v1.get_default_graph()
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    return graph.name.startswith(("one_step_on_data", "multi_step_on_data"))


def on_gpu(x: Tensor) -> bool:
    """TensorFlow places an op on a GPU wherever `x` is, unless a scope says otherwise."""
    return sees_gpu() and (tf.executing_eagerly() or "CPU" not in tf.no_op().device.upper())


@functools.cache
def sees_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


def run(plan: Plan, x: Tensor, other: Tensor = None) -> Tensor:
    if not tf.executing_eagerly():
        tf.compat.v1.get_default_graph().mark_as_unsaveable(_NOT_SAVEABLE)
    source, target, extra = plan.source, plan.target, plan.extra
    unused = _eager_nothing() if tf.executing_eagerly() else tf.zeros((0,), tf.int32)
    return cast(Library, load("tensorflow")).op(
        x,
        x if other is None else other,
        unused if source.tensor is None else source.tensor,
        unused if target.tensor is None else target.tensor,
        unused if extra is None else extra,
        target.shape,
        plan.operation,
        MODES.index(plan.mode),
        form(source),
        form(target),
        fill_pattern(plan.fill, x.dtype.name),
        int(plan.keep),
    )[0]


@functools.cache
def _eager_nothing() -> Tensor:
    return tf.zeros((0,), tf.int32)


@tf.RegisterGradient("SeqopsRows")
def _gradient(op: Any, cotangent: Tensor, _: Tensor) -> list[Tensor]:
    x, other, source_index, target_index, extra, _ = op.inputs
    operation, (y, winners) = op.get_attr("operation"), op.outputs
    plan = Plan(
        operation,
        _layout(op.get_attr("source"), x, source_index, extra),
        _layout(op.get_attr("target"), y, target_index, extra),
        MODES[op.get_attr("mode")],
        keep=bool(op.get_attr("keep")),
        winners=winners if operation == POOL else extra,
    )
    return [*gradients(run, plan, x, other, y, tf.convert_to_tensor(cotangent)), *[None] * 4]


def _layout(bits: int, data: Tensor, index: Tensor, extra: Tensor) -> Layout:
    """The inverse of `form`."""
    kind, axis = bits & _plan.KIND_BITS, 0 if bits & _plan.TIME_MAJOR else 1
    shape = backend.shape(data)[: 2 if kind < OFFSETS else 1]
    if kind == OFFSETS:
        batch = backend.shape(index)[0] - 1
    else:
        batch = 1 if kind == TABLE else shape[1 - axis]
    skip = extra if bits & _plan.SKIPS else None
    return Layout(kind, batch, shape, index, axis, False, bool(bits & _plan.BACKWARDS), skip)
