"""Emits XLA custom calls, for attention alone: XLA fuses the other ops with their neighbours."""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from keras_seqops._layout import Tensor
from keras_seqops.kernels import _abi
from keras_seqops.kernels._call import AttentionCall
from keras_seqops.kernels._library import Device, Library

_ATTRIBUTES = {
    "scale": np.float32,
    "causal": bool,
    "window": np.int64,
    "threshold": np.int32,
    "gain": np.float32,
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


def launch_attention(library: Library, device: Device, call: AttentionCall) -> Sequence[Tensor]:
    fields = call.fields
    indices = [fields[side].tensor for side in ("queries", "keys")]
    indices += [fields[noise] for noise in ("query_noise", "key_noise")]
    function = jax.ffi.ffi_call(
        _registered(library, call.family),
        [jax.ShapeDtypeStruct(shape, "float32") for shape in call.outputs.values()],
    )
    return function(
        *(np.zeros(0, "int32") if x is None else x.astype("int32") for x in indices),
        *(fields[name] for name in ("query", "key", "value", "cotangent") if name in fields),
        **{name: kind(fields[name]) for name, kind in _ATTRIBUTES.items()},
    )


LAUNCHERS = {AttentionCall: launch_attention}


@functools.cache
def _registered(library: Library, family: str) -> str:
    """The name of the custom call."""
    name = f"seqops_xla_{_abi.entry_name(family)}"
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library.core[name]), platform="cpu")
    return name
