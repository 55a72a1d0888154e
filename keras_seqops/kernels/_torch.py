"""Calls the kernels on torch tensors, through ctypes. Python time per call counts here."""

import ctypes
import functools
import math
import struct
from typing import Any, cast

import torch
from torch.autograd import forward_ad

from keras_seqops._backends import backend
from keras_seqops._backends.torch import runs_eagerly
from keras_seqops._layout import Tensor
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

_pack_call = struct.Struct("6q 2qPq 2qPq 2q 8P q").pack  # `Call` in csrc/seqops.h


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
        return _Differentiable.apply(x, other, plan)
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


def _launch(plan: Plan, x: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    if x.is_cuda and x.get_device() != torch.cuda.current_device():
        with torch.cuda.device(x.device):
            return _launch(plan, x, other)
    source, target, dtype = plan.source, plan.target, backend.dtype(x)
    features = x.shape[len(source.shape) :]
    y = x.new_empty(target.shape + features)
    has_winners = plan.operation == POOL and plan.mode in ("max", "min")
    winners = torch.empty_like(y, dtype=torch.int32) if has_winners else None
    # The list keeps contiguous copies alive until the launch.
    tensors = [
        t if t is None else t.contiguous()
        for t in (source.tensor, target.tensor, x.resolve_neg(), other, plan.extra, y, winners)
    ]
    source_index, target_index, *pointers = [0 if t is None else t.data_ptr() for t in tensors]
    function, parallel, context = _device(x)
    fields = (
        *(plan.operation, MODES.index(plan.mode), REALS.get(dtype, 0)),
        *(source.batch, math.prod(features), x.itemsize),
        *(form(source), source.capacity, source_index, source_index and source.tensor.itemsize),
        *(form(target), target.capacity, target_index, target_index and target.tensor.itemsize),
        *(fill_pattern(plan.fill, dtype), plan.keep, *pointers, parallel, context),
    )
    result = function(_pack_call(*fields, 0, 0))
    if result > 0:
        scratch = x.new_empty((result,), dtype=torch.uint8)
        result = function(_pack_call(*fields, scratch.data_ptr(), result))
    if result != 0:
        raise RuntimeError(f"A keras_seqops kernel failed: {_library().cuda_error(-result)}")
    return y, winners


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
