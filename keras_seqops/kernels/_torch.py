"""Calls the kernels on torch tensors, through ctypes. Python time per call counts here."""

import ctypes
import functools
import math
import struct
from typing import Any, cast

import numpy as np
import torch
from torch.autograd import forward_ad

from keras_seqops._backends import backend
from keras_seqops._backends.torch import runs_eagerly
from keras_seqops._layout import Layout, Tensor
from keras_seqops.kernels._derivatives import gradients
from keras_seqops.kernels._library import Library, load
from keras_seqops.kernels._plan import (
    MODES,
    POOL,
    REALS,
    SOFTMAX,
    SOFTMAX_GRADIENT,
    Plan,
    fill_pattern,
    form,
)

# The two halves of `Call` in csrc/seqops.h: what shapes decide, and the pointers.
_pack_sizes, _pack_pointers = struct.Struct("14q").pack, struct.Struct("10Pq").pack


def is_safe(x: Tensor) -> bool:
    """Compilers, tracers and forward-mode autodiff cannot see through ctypes."""
    return runs_eagerly(x) and (x.is_cpu or x.is_cuda) and forward_ad._current_level < 0


def is_default_place() -> bool:
    return True


def on_gpu(x: Tensor) -> bool:
    return x.is_cuda


sees_gpu = functools.cache(torch.cuda.is_available)


def run(plan: Plan, x: Tensor, other: Tensor = None) -> Tensor:
    needs_gradient = x.requires_grad or (other is not None and other.requires_grad)
    if needs_gradient and torch.is_grad_enabled():
        return _apply(x, other, plan)
    return _launch(plan, x, other)[0]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, other: Tensor, plan: Plan) -> Tensor:
        y, winners = _launch(plan, x, other)
        context.plan = plan if winners is None else plan._replace(winners=winners)
        x = x if plan.operation == SOFTMAX_GRADIENT else None
        # The indices are saved too, so that torch notices if one is changed in place.
        indices = plan.source.tensor, plan.target.tensor, plan.extra
        context.save_for_backward(x, other, y if plan.operation == SOFTMAX else None, *indices)
        return y

    @staticmethod
    def backward(context: Any, cotangent: Tensor) -> tuple[Tensor, ...]:
        x, other, y = context.saved_tensors[:3]
        return *gradients(run, context.plan, x, other, y, cotangent), None


# `Function.apply` adds only the handling of `torch.func`, under which no kernel runs.
_apply = super(torch.autograd.Function, _Differentiable).apply


def _launch(plan: Plan, x: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    device = x.device
    if x.is_cuda and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return _launch(plan, x, other)
    operation, source, target, mode, fill, keep, _ = plan
    dtype = backend.dtype(x)
    sizes, shape = _prepare(
        (operation, mode, fill_pattern(fill, dtype), keep),
        *(_describe(source), _describe(target), x.shape, dtype),
    )
    y = x.new_empty(shape)
    has_winners = operation == POOL and mode in ("max", "min")
    winners = torch.empty_like(y, dtype=torch.int32) if has_winners else None
    inputs, pointers = [], []
    for tensor in source.tensor, target.tensor, x, other, plan.extra:
        if tensor is not None and (
            not tensor.is_contiguous() or tensor.is_neg() or tensor.device != device
        ):
            inputs.append(tensor := tensor.to(device).resolve_neg().contiguous())  # keeps it alive
        pointers.append(0 if tensor is None else tensor.data_ptr())
    function, parallel, context = _device(x)
    pointers += y.data_ptr(), 0 if winners is None else winners.data_ptr(), parallel, context
    result = function(sizes + _pack_pointers(*pointers, 0, 0))
    if result > 0:
        scratch = torch.empty(result, dtype=torch.uint8, device=device)
        result = function(sizes + _pack_pointers(*pointers, scratch.data_ptr(), result))
    if result != 0:
        raise RuntimeError(f"A keras_seqops kernel failed: {_library().cuda_error(-result)}")
    return y, winners


def _describe(layout: Layout) -> tuple:
    """A `Layout` of csrc/seqops.h, then the batch and the leading axes."""
    index_bytes = 0 if layout.tensor is None else layout.tensor.itemsize
    return form(layout), layout.capacity, index_bytes, layout.batch, layout.shape


@functools.lru_cache(maxsize=4096)
def _prepare(
    settings: tuple, source: tuple, target: tuple, shape: tuple[int, ...], dtype: str
) -> tuple[bytes, tuple[int, ...]]:
    """The first half of a call, and the shape of its output."""
    (operation, mode, fill, keep), features = settings, shape[len(source[4]) :]
    sizes = _pack_sizes(
        *(operation, MODES.index(mode), REALS.get(dtype, 0)),
        *(source[3], math.prod(features), np.dtype(dtype).itemsize),
        *(*source[:3], *target[:3], fill, keep),
    )
    return sizes, (*target[4], *features)


def _device(x: Tensor) -> tuple[Any, int, int]:
    """The function to call, and the `parallel` and `context` of its call."""
    core = _library().core
    if x.is_cuda:
        return core.seqops_run_cuda, 0, torch._C._cuda_getCurrentRawStream(x.get_device())
    return core.seqops_run_cpu, _openmp(core), torch.get_num_threads()


def _library() -> Library:
    return cast(Library, load("torch"))


@functools.cache
def _openmp(core: ctypes.CDLL) -> int:
    return ctypes.cast(core.seqops_openmp, ctypes.c_void_p).value or 0
