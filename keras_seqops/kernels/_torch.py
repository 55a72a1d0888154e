"""Calls the kernels on torch tensors, through ctypes."""

import contextlib
import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from keras_seqops._backends import arrays
from keras_seqops._backends.torch.arrays import DTYPES
from keras_seqops._backends.torch.tracing import address, runs_eagerly
from keras_seqops._layout import Kind, Layout, Tensor
from keras_seqops.kernels import _abi
from keras_seqops.kernels._call import Call, CpuCall
from keras_seqops.kernels._library import Device, Library


def is_safe(operands: Sequence[Tensor]) -> bool:
    """Compilers, tracers, transforms and forward-mode autodiff cannot see through ctypes."""
    return runs_eagerly(operands)


def is_default_place() -> bool:
    return True


def device_of(x: Tensor) -> str:
    return "rocm" if x.is_cuda and torch.version.hip else x.device.type


@functools.cache
def sees_gpu() -> bool:
    return torch.cuda.is_available() and not torch.version.hip


def launch(library: Library, device: Device, call: Call) -> Sequence[Tensor]:
    x = call.input
    memory = _Memory(x.device)
    outputs = {
        name: memory.allocate((*call.leading, *call.row), DTYPES[dtype])
        for name, dtype in call.outputs.items()
    }
    real = getattr(_abi.Real, arrays.dtype(x), _abi.Real.not_real)
    fields = _abi.FAMILIES[call.family](
        rows=_abi.Rows(call.batch, math.prod(call.row), x.itemsize, real),
        **{name: memory.encode(value) for name, value in call.fields.items()},
        **{name: output.data_ptr() for name, output in outputs.items()},
    )
    entry, scratch_bytes = library.entries[device, call.family]
    with torch.cuda.device(x.device) if x.is_cuda else contextlib.nullcontext():
        context = _context(library)
        if x.is_cuda:
            context.stream = torch.cuda.current_stream().cuda_stream
        if size := scratch_bytes(ctypes.byref(fields)):
            context.scratch = memory.allocate((size,), torch.uint8).data_ptr()
        if error := entry(ctypes.byref(fields), ctypes.byref(context)):
            raise RuntimeError(f"A keras_seqops kernel failed: {library.cuda_error(error)}")
    return list(outputs.values())


def launch_on_cpu(library: Library, device: Device, call: CpuCall) -> Sequence[Tensor]:
    memory = _Memory(torch.device("cpu"))
    outputs = {name: memory.allocate(shape, torch.float32) for name, shape in call.outputs.items()}
    fields = _abi.CPU_FAMILIES[call.family](
        **{name: memory.encode(value) for name, value in call.fields.items()},
        **{name: output.data_ptr() for name, output in outputs.items()},
    )
    if library.on_cpu[call.family](ctypes.byref(fields), ctypes.byref(_context(library))):
        raise MemoryError("A kernel of keras_seqops ran out of memory.")
    return list(outputs.values())


LAUNCHERS = {Call: launch, CpuCall: launch_on_cpu}


def _context(library: Library) -> Any:
    return _abi.Context(parallel=_openmp(library), threads=torch.get_num_threads())


class _Memory:
    """The tensors of one call: dense, on its device, and alive until it is launched."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._alive: list[Tensor] = []

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        self._alive.append(torch.empty(shape, dtype=dtype, device=self._device))
        return self._alive[-1]

    def address(self, x: Tensor) -> int:
        self._alive.append(x.to(self._device).resolve_neg().contiguous())
        return address(self._alive[-1])

    def encode(self, value: Any) -> Any:
        if isinstance(value, Layout):
            return self._layout(value)
        return self.address(value) if isinstance(value, torch.Tensor) else value

    def _layout(self, layout: Layout) -> Any:
        result = _abi.Layout(
            kind=layout.kind,
            time_major=layout.axis == 0,
            backwards=layout.backwards,
            in_range=layout.in_range,
            capacity=layout.capacity,
        )
        if layout.kind is Kind.MASK:
            result.mask = self.address(layout.tensor)
        elif layout.tensor is not None:
            setattr(result, layout.kind.name.lower(), self._integers(layout.tensor))
        if layout.skip is not None:
            result.skip = self._integers(layout.skip)
        return result

    def _integers(self, x: Tensor) -> Any:
        return _abi.Integers(self.address(x), wide=x.dtype is torch.int64)


@functools.cache
def _openmp(library: Library) -> int | None:
    return ctypes.cast(library.core.seqops_openmp, ctypes.c_void_p).value
