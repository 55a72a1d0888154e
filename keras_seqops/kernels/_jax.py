"""Emits XLA custom calls, for attention and recurrence: XLA fuses the other ops."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from keras_seqops._layout import Layout, Tensor
from keras_seqops.kernels import _abi
from keras_seqops.kernels._call import CpuCall
from keras_seqops.kernels._library import Device, Library

_ATTRIBUTES = {
    "scale": np.float32,
    "causal": bool,
    "window": np.int64,
    "threshold": np.int32,
    "gain": np.float32,
    "gates": np.int64,
}


def is_safe(operands: Sequence[Tensor]) -> bool:
    """Other exports, and several devices, show only when the program is lowered."""
    return all(isinstance(size, int) for x in operands for size in x.shape)


def is_default_place() -> bool:
    return True


def device_of(x: Tensor) -> str:
    return jax.default_backend()


def sees_gpu() -> bool:
    return False  # none that a kernel serves


def launch_on_cpu(library: Library, device: Device, call: CpuCall) -> Sequence[Tensor]:
    def encoded(value: Any) -> Tensor:
        if isinstance(value, Layout):
            return value.tensor.astype("int32")
        return np.zeros(0, "int32") if value is None else value

    fields = {name: x for name, x in call.fields.items() if name not in _abi.SIZES}
    function = jax.ffi.ffi_call(
        _registered(library, call.family),
        [jax.ShapeDtypeStruct(shape, "float32") for shape in call.outputs.values()],
    )
    return function(
        *(encoded(x) for name, x in fields.items() if name not in _ATTRIBUTES),
        **{name: _ATTRIBUTES[name](x) for name, x in fields.items() if name in _ATTRIBUTES},
    )


LAUNCHERS = {CpuCall: launch_on_cpu}


@functools.cache
def _registered(library: Library, family: str) -> str:
    """The name of the custom call."""
    name = f"seqops_xla_{_abi.entry_name(family)}"
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library.core[name]), platform="cpu")
    return name
