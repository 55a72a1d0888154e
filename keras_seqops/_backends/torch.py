"""Where torch departs from the `keras.ops` forms.

Whatever touches data is torch's own: `keras.ops` narrows the 64-bit tensors it is given, and its
segment reductions work in float32 whatever the dtype.
"""

import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.compiler import is_compiling

from keras_seqops._backends.base import Backend
from keras_seqops._layout import Size, Tensor

_DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
# torch can store these types but has few kernels for them.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
_HAS_ACCELERATOR = torch.accelerator.is_available()
_checks_run = torch.zeros((), device="cpu")


def runs_eagerly(x: Tensor) -> bool:
    """Whether `x` is ordinary memory, with no compiler, tracer or transform watching."""
    return (
        not is_compiling()
        and type(x) in (torch.Tensor, torch.nn.Parameter)
        and not (_is_tracing() or _are_functorch_transforms_active() or _len_torch_dispatch_stack())
    )


def _is_placed(x: Tensor) -> bool:
    """Whether `x` is where Keras puts tensors. Asking Keras takes as long as a small kernel."""
    if x.is_cuda:
        return x.get_device() == torch.cuda.current_device()
    return x.is_cpu and not _HAS_ACCELERATOR


@torch.library.custom_op("keras_seqops::check", mutates_args=["count"])
def _check(rule: str, name: str, values: list[torch.Tensor], count: torch.Tensor) -> None:
    pkgutil.resolve_name(rule)(name, *(value.cpu().numpy() for value in values))
    count += 1  # a compiler drops a call that changes nothing


class TorchBackend(Backend):
    def is_tensor(self, x: Any) -> bool:
        return isinstance(x, torch.Tensor)

    def dtype(self, x: Tensor) -> str:
        return _DTYPE_NAMES[x.dtype] if isinstance(x, torch.Tensor) else super().dtype(x)

    def static_shape(self, x: Tensor) -> tuple[int | None, ...]:
        if isinstance(x, torch.Tensor) and torch.jit.is_tracing():
            return tuple(map(int, x.shape))
        return tuple(x.shape)

    def shape(self, x: Tensor) -> tuple[Size, ...]:
        return tuple(x.shape)

    def are_ready(self, x: Any, index: Any) -> bool:
        return (
            runs_eagerly(x)
            and type(index) is torch.Tensor
            and x.device == index.device
            and _is_placed(x)
        )

    def host_array(self, value: Any) -> Tensor:
        return torch.as_tensor(value) if is_compiling() else np.asarray(value)

    def host_values(self, x: Tensor, wait: bool) -> np.ndarray | None:
        if (x.is_cpu or (wait and not x.is_meta)) and runs_eagerly(x):
            return x.numpy(force=x.requires_grad or not x.is_cpu)
        return None

    def check_when_run(self, rule: Callable[..., None], name: str, values: Sequence[Any]) -> None:
        if torch.compiler.is_dynamo_compiling():
            tensors = [torch.as_tensor(value).detach() for value in values]
            _check(f"{rule.__module__}:{rule.__name__}", name, tensors, _checks_run)

    def exact_size(self, size: Tensor) -> Size | None:
        if is_compiling() or size.is_meta:
            return None
        return size.long() if _is_tracing() else int(size)

    def infers_shapes_only(self, x: Tensor) -> bool:
        return x.is_meta

    def convert(self, x: Any, dtype: str | None = None) -> Tensor:
        if dtype is None and runs_eagerly(x) and _is_placed(x):
            return x
        if isinstance(x, np.ndarray) and dtype in ("uint16", "uint32", "uint64"):
            x, dtype = torch.tensor(x), None
        if isinstance(x, torch.Tensor) and dtype is None:
            if x.dtype in _SIGNED:  # Keras would widen it
                return self.convert(x.view(_SIGNED[x.dtype])).view(x.dtype)
            dtype = _DTYPE_NAMES[x.dtype]
        return super().convert(x, dtype)

    def constant(self, value: Any, dtype: str) -> Tensor:
        value = int(value) if isinstance(value, bool) else value  # the tracer takes no bool
        return torch.full((), value, dtype=_DTYPES[dtype], device=self.arange(0).device)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x if x.dtype is _DTYPES[dtype] else x.to(_DTYPES[dtype])

    def clip(self, x: Tensor, low: Any, high: Any) -> Tensor:
        if isinstance(high, torch.Tensor) and not isinstance(low, torch.Tensor):
            return torch.minimum(x.clamp(min=low), high.to(x.dtype))
        return x.clamp(low, high)

    broadcast_to = staticmethod(torch.broadcast_to)
    concatenate = staticmethod(torch.cat)
    equal = staticmethod(torch.eq)
    exp = staticmethod(torch.exp)
    expand_dims = staticmethod(torch.unsqueeze)
    reshape = staticmethod(torch.reshape)
    softmax = staticmethod(torch.softmax)
    stack = staticmethod(torch.stack)
    stop_gradient = staticmethod(torch.detach)
    transpose = staticmethod(torch.permute)

    def at_least_one(self, x: Tensor, axis: int) -> Tensor:
        if not torch.jit.is_tracing() or self.static_shape(x)[axis] != 0:
            return super().at_least_one(x, axis)
        # ONNX is traced with unknown sizes set to 1, and one offset describes no sequence.
        missing = (1 - x.shape[axis]).clamp(min=0)
        return torch.cat([x, x.new_zeros((*x.shape[:axis], missing, *x.shape[axis + 1 :]))], axis)

    def quotient(self, x: Tensor, divisor: Any) -> Tensor:
        # Inductor on a CPU leaves the tail of `arange(n) // divisor` unwritten (seen on 2.13).
        return torch.div(x, divisor, rounding_mode="trunc")

    def squeeze(self, x: Tensor, axis: int) -> Tensor:
        # Traced for ONNX, a squeeze of an unknown dimension becomes a branch.
        return x.reshape((*x.shape[:axis], *x.shape[axis + 1 :]))

    def where(self, condition: Tensor, a: Any, b: Any) -> Tensor:
        if isinstance(a, torch.Tensor) and a.dtype in _SIGNED:
            signed = _SIGNED[a.dtype]
            return torch.where(condition, a.view(signed), b.view(signed)).view(a.dtype)
        return torch.where(condition, a, b)

    def take(self, x: Tensor, index: Tensor, axis: int = 0) -> Tensor:
        if x.dtype in _SIGNED:
            return self.take(x.view(_SIGNED[x.dtype]), index, axis).view(x.dtype)
        picked = x.index_select(axis, index.flatten().long())
        return picked.reshape((*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]))

    def take_steps(self, x: Tensor, position: Tensor, axis: int, valid: Tensor) -> Tensor:
        if x.dtype in _SIGNED or x.is_cpu:
            return super().take_steps(x, position, axis, valid)
        # On a GPU, the gradient of a flat take of narrow rows is several times slower.
        index = self.like(position.long(), x)
        return self.select(valid, x.gather(axis, index.expand(position.shape + x.shape[2:])))

    def invert_steps(self, order: Tensor, axis: int) -> Tensor:
        position = self.arange(order.shape[axis]).unsqueeze(1 - axis).expand_as(order)
        return torch.zeros_like(order).scatter(axis, order.long(), position)

    def offsets_from(self, lengths: Tensor) -> Tensor:
        return torch.constant_pad_nd(lengths, (1, 0)).cumsum(0, dtype=lengths.dtype)

    def sum(self, x: Tensor, axis: int) -> Tensor:
        return x.sum(axis).to(x.dtype)

    def cumsum(self, x: Tensor, axis: int = 0) -> Tensor:
        return x.cumsum(axis, dtype=x.dtype)

    def extreme(self, x: Tensor, axis: int, mode: str) -> Tensor:
        return (torch.amax if mode == "max" else torch.amin)(self.at_least_one(x, axis), axis)

    def segment_reduce(self, x: Tensor, ids: Tensor, count: Size, mode: str) -> Tensor:
        index = self.like(ids.long(), x).expand_as(x)
        shape = (count, *x.shape[1:])
        if mode == "sum":
            return x.new_zeros(shape).scatter_add(0, index, x)
        limits = (torch.finfo if x.is_floating_point() else torch.iinfo)(x.dtype)
        low, high = (-torch.inf, torch.inf) if x.is_floating_point() else (limits.min, limits.max)
        start = x.new_full(shape, low if mode == "max" else high)
        return start.scatter_reduce(0, index, x, f"a{mode}")

    def running_max(self, x: Tensor) -> Tensor:
        return super().running_max(x) if _exporting() else x.cummax(0).values

    def smallest(self, a: Size, b: Size) -> Size:
        if not isinstance(a, torch.Tensor) and not isinstance(b, torch.Tensor):
            return torch.sym_max(torch.sym_min(a, b), 0)
        # Traced for ONNX, sizes are tensors, and must stay int64.
        return torch.minimum(torch.as_tensor(a), torch.as_tensor(b)).clamp(min=0)

    def diagonal(self, x: Tensor, k: int, axis1: int, axis2: int) -> Tensor:
        if _exporting():
            return super().diagonal(x, k, axis1, axis2)
        return x.diagonal(k, axis1, axis2)

    def diag_embed(self, x: Tensor, k: int) -> Tensor:
        return super().diag_embed(x, k) if _exporting() else torch.diag_embed(x, k)


def _exporting() -> bool:
    return torch.jit.is_tracing() or torch.compiler.is_exporting()


BACKEND = TorchBackend()
