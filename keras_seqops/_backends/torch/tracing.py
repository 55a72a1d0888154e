"""Compilers, tracers and transforms."""

import contextlib
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import torch
from torch.autograd import forward_ad

from keras_seqops import _overflow
from keras_seqops._backends import base
from keras_seqops._backends.base.tracing import Function
from keras_seqops._backends.torch import constants, lookups, private, replay
from keras_seqops._layout import Size, Tensor
from keras_seqops._overflow import Overflow

_checks_run = torch.zeros((), device="cpu")
# Asking for an address to write to would carry out a lazy copy. Older versions know no other.
address = getattr(torch.Tensor, "const_data_ptr", torch.Tensor.data_ptr)
_in_torch_export = getattr(torch.compiler, "is_exporting", lambda: False)  # since 2.7


@torch.compiler.assume_constant_result
def _planned_ahead(step: Any) -> bool:
    if needs_one_graph := private.needs_one_graph():
        step.plan_ahead()
    return needs_one_graph


def _has_memory(x: Tensor) -> bool:
    """Not so for what is traced, or for the zero and batched tensors that autograd makes."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or replay.is_recording():
        return False
    if type(x) not in (torch.Tensor, torch.nn.Parameter) or x.is_meta:
        return False
    try:
        return address(x) != 0 or x.numel() == 0
    except RuntimeError:
        return False


def runs_eagerly(operands: Sequence[Tensor]) -> bool:
    """Whether they are known to be ordinary memory, with only reverse-mode autograd watching."""
    return (
        all(_has_memory(x) for x in operands)
        and private.is_intercepted() is False
        and all(forward_ad.unpack_dual(x).tangent is None for x in operands)
    )


def is_exporting() -> bool:
    return torch.jit.is_tracing() or _in_torch_export()


@torch.library.custom_op(
    "keras_seqops::check",
    mutates_args=["count"],
    schema="(str rule, str name, Tensor[] values, Tensor(a!) count) -> ()",
)
def _check(rule: str, name: str, values: list[torch.Tensor], count: torch.Tensor) -> None:
    pkgutil.resolve_name(rule)(name, *(value.cpu().numpy() for value in values))
    count += 1  # a compiler drops a call that changes nothing


@torch.library.custom_op("keras_seqops::watch", mutates_args=[])
def _watch(counts: torch.Tensor, limit: int, kind: str) -> torch.Tensor:
    if counts.numel() and counts.max() > limit:
        _overflow.report(kind, limit, int(counts.max()))
    return counts.clone()


_watch.register_fake(lambda counts, limit, kind: torch.empty_like(counts))


class Tracing(base.Tracing):
    def host_values(self, x: Tensor, wait: bool) -> np.ndarray | None:
        if not ((wait or x.is_cpu) and _has_memory(x)) or private.is_intercepted():
            return None
        x = x.float() if x.dtype is torch.bfloat16 else x  # which NumPy lacks
        try:
            return x.numpy(force=x.requires_grad or not x.is_cpu)
        except RuntimeError:  # under a transform that we could not see
            return None

    def is_constant(self, x: Tensor) -> bool:
        return constants.is_constant(x)

    def check_when_run(self, rule: Callable[..., None], name: str, values: Sequence[Any]) -> None:
        if torch.compiler.is_dynamo_compiling():
            tensors = [torch.as_tensor(value).detach() for value in values]
            _check(f"{rule.__module__}:{rule.__name__}", name, tensors, _checks_run)

    def watch(self, counts: Tensor, limit: int, kind: Overflow) -> Tensor:
        if not torch.compiler.is_dynamo_compiling() or is_exporting() or not counts.is_cpu:
            return counts
        return _watch(counts, limit, kind.name)

    def exact_size(self, size: Tensor) -> Size | None:
        if torch.compiler.is_compiling() or size.is_meta or replay.is_recording():
            return None
        return size.long() if torch.jit.is_tracing() else int(size)

    def runs_on_cpu(self, x: Tensor) -> bool:
        return x.is_cpu

    def masks_cost_cudnn(self, x: Tensor, dtype: str) -> bool:
        return x.is_cuda and not is_exporting()

    def packs_for_cudnn(self, x: Tensor) -> bool:
        return runs_eagerly([x])

    def checked_lookups(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if keras.ops.zeros(()).is_cpu else lookups.Checked()

    def fuses_attention(self, x: Tensor) -> bool:
        return x.is_cuda and x.dtype is not torch.float64 and not is_exporting()

    def convolves_rows(self, x: Tensor) -> bool:
        return x.is_cpu and runs_eagerly([x])

    def lies_by_column(self, x: Tensor) -> bool:
        is_matrix = x.ndim == 2 and x.is_cpu and runs_eagerly([x])
        return is_matrix and x.stride(0) == 1 and x.stride(1) > 1

    @contextlib.contextmanager
    def outside_traces(self) -> Iterator[None]:
        with torch.inference_mode(False), contextlib.ExitStack() as stack:
            if keras.ops.zeros(()).is_meta:
                stack.enter_context(keras.device("cpu"))
            yield

    def infers_shapes_only(self, x: Tensor) -> bool:
        return x.is_meta

    def compiled(
        self, function: Callable[..., Any], variables: Sequence[Any], is_frequent: bool = False
    ) -> Callable[..., Any]:
        return replay.replayed(function) if is_frequent else torch.no_grad()(function)

    def can_run_eagerly(self) -> bool:
        return not (torch.compiler.is_compiling() or is_exporting())

    def uncompiled(self, function: Function) -> Function:
        is_optional = torch.compiler.is_dynamo_compiling() and not is_exporting()
        return torch.compiler.disable(function) if is_optional else function

    def plans_ahead(self, step: Any) -> bool:
        return torch.compiler.is_dynamo_compiling() and _planned_ahead(step)

    def eager_counts(self, counts: Tensor) -> np.ndarray | None:
        """A mode that only watches, such as a counter of operations, must see the usual way."""
        return np.array(counts.tolist(), "int64") if _has_memory(counts) else None

    def has_other_processes(self) -> bool:
        is_started = torch.distributed.is_available() and torch.distributed.is_initialized()
        return is_started or super().has_other_processes()
