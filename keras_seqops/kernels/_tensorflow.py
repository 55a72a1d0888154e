"""Emits the TensorFlow ops, where that is known to be safe."""

import contextlib
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_seqops._backends.tensorflow import private, tracing
from keras_seqops._layout import Layout, Tensor
from keras_seqops.kernels import _abi
from keras_seqops.kernels._call import Call, CpuCall
from keras_seqops.kernels._library import Device, Library

_NOT_SAVEABLE = (
    "This function was traced with keras_seqops kernels in mode 'always', so it holds a custom op "
    "that other processes cannot load. Export a new tf.function that has not been called, or "
    "trace this one inside `keras_seqops.kernels.use('auto')`."
)

# The gradient belongs to the primitive, and is attached around the op.
for _family in (*_abi.FAMILIES, *_abi.CPU_FAMILIES):
    tf.no_gradient(f"Seqops{_family}")


def is_safe(operands: Sequence[Tensor]) -> bool:
    """XLA cannot compile the ops, and an export that holds one loads nowhere else."""
    if private.may_have_tangents(operands):
        return False  # in a graph, forward mode looks past a custom gradient and would find zeros
    return tf.executing_eagerly() or (tracing.takes_foreign_ops() and private.can_forbid_saving())


def is_default_place() -> bool:
    return not tracing.may_be_exported()


def device_of(x: Tensor) -> str:
    return "cuda" if tracing.on_gpu() else "cpu"


def sees_gpu() -> bool:
    return tracing.sees_gpu()


def launch(library: Library, device: Device, call: Call) -> Sequence[Tensor]:
    arguments: dict[str, Any] = {"shape": [*call.leading, *call.row]}
    for name, value in call.fields.items():
        arguments |= _layout(name, value) if isinstance(value, Layout) else {name: value}
    outputs = _emit(library, device, call.family, arguments)[: len(call.outputs)]
    for byproduct in outputs[1:]:
        byproduct.set_shape(outputs[0].shape)
    return outputs


def launch_on_cpu(library: Library, device: Device, call: CpuCall) -> Sequence[Tensor]:
    def encoded(value: Any) -> Any:
        if isinstance(value, Layout):
            return tf.cast(value.tensor, tf.int32)
        return 0 if value is None else value

    arguments = {name: encoded(x) for name, x in call.fields.items() if name not in _abi.SIZES}
    return _emit(library, device, call.family, arguments)


LAUNCHERS = {Call: launch, CpuCall: launch_on_cpu}


def _emit(library: Library, device: Device, family: str, arguments: dict[str, Any]) -> list[Tensor]:
    if not tf.executing_eagerly():
        private.forbid_saving(_NOT_SAVEABLE)
    op = getattr(library.ops, f"seqops_{_abi.entry_name(family)}")
    # Only the CPU kernel was approved, so TensorFlow must not move the op.
    with tf.device("CPU") if device == "cpu" and sees_gpu() else contextlib.nullcontext():
        return tf.nest.flatten(op(**arguments))


def _layout(name: str, layout: Layout) -> dict[str, Any]:
    fields = {
        "index": 0 if layout.tensor is None else layout.tensor,
        "skip": 0 if layout.skip is None else layout.skip,
        "kind": layout.kind,
        "time_major": layout.axis == 0,
        "backwards": layout.backwards,
        "in_range": layout.in_range,
    }
    return {f"{name}_{field}": value for field, value in fields.items()}
