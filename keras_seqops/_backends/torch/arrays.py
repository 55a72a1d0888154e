"""torch's array functions, where `keras.ops` does not serve.

Whatever touches data is torch's own, because `keras.ops` narrows the 64-bit tensors that it is
given. Any further reason stands beside its override.
"""

from typing import Any

import keras
import numpy as np
import torch

from keras_seqops._backends import base
from keras_seqops._backends.base.arrays import Combination, Extreme
from keras_seqops._backends.torch.tracing import is_exporting
from keras_seqops._layout import Size, Tensor

DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
# torch can store these types but has few kernels for them.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class Arrays(base.Arrays):
    def static_shape(self, x: Tensor) -> tuple[int | None, ...]:
        if isinstance(x, torch.Tensor) and torch.jit.is_tracing():
            return tuple(map(int, x.shape))  # the tracer makes tensors of them
        return tuple(x.shape)

    def require_dense(self, name: str, x: Tensor) -> None:
        if isinstance(x, torch.Tensor) and (x.is_nested or x.layout is not torch.strided):
            raise TypeError(
                f"`{name}` must be a dense tensor; received a nested or sparse one. "
                "`keras_seqops.data.pack` and `pad` convert a nested tensor."
            )

    def host_array(self, value: Any) -> Tensor:
        # torch.compile cannot follow NumPy's dtypes.
        return torch.as_tensor(value) if torch.compiler.is_compiling() else np.asarray(value)

    def convert(self, x: Any, dtype: str | None = None) -> Tensor:
        if isinstance(x, np.ndarray) and dtype in ("uint16", "uint32", "uint64"):
            x, dtype = torch.tensor(x), None
        if isinstance(x, torch.Tensor) and dtype is None:
            if x.dtype in _SIGNED:  # Keras would widen it
                return self.convert(x.view(_SIGNED[x.dtype])).view(x.dtype)
            dtype = self.dtype(x)
        return super().convert(x, dtype)

    def constant(self, value: Any, dtype: str) -> Tensor:
        value = int(value) if isinstance(value, bool) else value  # the tracer takes no bool
        return torch.full((), value, dtype=DTYPES[dtype], device=self.arange(0).device)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x if x.dtype is DTYPES[dtype] else x.to(DTYPES[dtype])

    def clip(self, x: Tensor, low: Any, high: Any) -> Tensor:
        if isinstance(high, torch.Tensor) and not isinstance(low, torch.Tensor):
            return torch.minimum(x.clamp(min=low), high.to(x.dtype))
        return x.clamp(low, high)

    broadcast_to = staticmethod(torch.broadcast_to)
    concatenate = staticmethod(torch.cat)
    equal = staticmethod(torch.eq)
    exp = staticmethod(torch.exp)
    log = staticmethod(torch.log)
    log_softmax = staticmethod(torch.log_softmax)
    sqrt = staticmethod(torch.sqrt)
    expand_dims = staticmethod(torch.unsqueeze)
    reshape = staticmethod(torch.reshape)
    sigmoid = staticmethod(torch.sigmoid)
    tanh = staticmethod(torch.tanh)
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

    def random_integers(self, shape: Any, bound: int, seed: Any) -> Tensor:
        # Keras would wait for the device to read the seed. Its dropout does not, if none was given.
        device = self.arange(0).device
        is_free = isinstance(seed, keras.random.SeedGenerator) and seed.get_config()["seed"] is None
        if is_free and device.type != "cpu":
            return torch.randint(bound, shape, dtype=torch.int32, device=device)
        return super().random_integers(shape, bound, seed)

    def cut(self, x: Tensor, ends: list[int]) -> tuple[Tensor, ...]:
        # keras.ops takes the ends to the device and back.
        return x.split(np.diff([0, *ends, len(x)]).tolist())

    def split(self, x: Tensor, parts: int) -> tuple[Tensor, ...]:
        return x.chunk(parts, 1)

    def convolve_row(
        self, x: Tensor, kernel: Tensor, bias: Tensor, before: int, after: int, dilation: int
    ) -> Tensor:
        # Only its 2D convolutions take the channels last, which halves their time.
        image = x.contiguous()[None, None].permute(0, 3, 1, 2)
        weights = kernel.permute(2, 1, 0).unsqueeze(2).clone(memory_format=torch.contiguous_format)
        most = max(before, after)
        y = torch.nn.functional.conv2d(image, weights, bias, 1, (0, most), (1, dilation))
        return y.permute(0, 2, 3, 1).flatten(0, 2).narrow(0, most - before, len(x))

    def alias(self, x: Tensor) -> Tensor:
        return x.view_as(x)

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

    def take_steps(self, x: Tensor, position: Tensor, axis: int) -> Tensor:
        if x.dtype in _SIGNED or x.is_cpu:
            return super().take_steps(x, position, axis)
        # On a GPU, the gradient of a flat take of narrow rows is several times slower.
        index = self.like(position.long(), x)
        return x.gather(axis, index.expand(position.shape + x.shape[2:]))

    def put_steps(self, x: Tensor, position: Tensor, steps: Tensor, in_place: bool) -> Tensor:
        index = self.like(position.long(), x).expand_as(steps)
        return x.scatter_(1, index, steps) if in_place else x.scatter(1, index, steps)

    def invert_steps(self, order: Tensor, axis: int) -> Tensor:
        # keras.ops.scatter accumulates, which is slow.
        position = self.arange(order.shape[axis]).unsqueeze(1 - axis).expand_as(order)
        return torch.zeros_like(order).scatter(axis, order.long(), position)

    def scatter(self, x: Tensor, index: Tensor, size: Size) -> Tensor:
        # Older Keras loops over the entries in Python.
        return x.new_zeros(size).scatter_add(0, index.long(), x)

    def offsets_from(self, lengths: Tensor) -> Tensor:
        # One op less than joining a zero, and the sum stays int32.
        return torch.constant_pad_nd(lengths, (1, 0)).cumsum(0, dtype=lengths.dtype)

    def sum(self, x: Tensor, axis: int) -> Tensor:
        # Left to itself, torch first copies int32 to int64.
        return x.sum(axis, dtype=x.dtype) if x.dtype is torch.int32 else x.sum(axis).to(x.dtype)

    def cumsum(self, x: Tensor, axis: int = 0) -> Tensor:
        return x.cumsum(axis, dtype=x.dtype)

    def extreme(self, x: Tensor, axis: int, mode: Extreme) -> Tensor:
        return (torch.amax if mode == "max" else torch.amin)(self.at_least_one(x, axis), axis)

    def segment_reduce(self, x: Tensor, ids: Tensor, count: Size, mode: Combination) -> Tensor:
        # keras.ops works in float32 whatever the dtype.
        index = self.like(ids.long(), x).expand_as(x)
        shape = (count, *x.shape[1:])
        if mode == "sum":
            return x.new_zeros(shape).scatter_add(0, index, x)
        limits = (torch.finfo if x.is_floating_point() else torch.iinfo)(x.dtype)
        low, high = (-torch.inf, torch.inf) if x.is_floating_point() else (limits.min, limits.max)
        start = x.new_full(shape, low if mode == "max" else high)
        return start.scatter_reduce(0, index, x, f"a{mode}")

    def running_max(self, x: Tensor) -> Tensor:
        # ONNX has neither this nor the diagonals.
        return super().running_max(x) if is_exporting() else x.cummax(0).values

    def smallest(self, a: Size, b: Size) -> Size:
        if not isinstance(a, torch.Tensor) and not isinstance(b, torch.Tensor):
            return torch.sym_max(torch.sym_min(a, b), 0)
        # Traced for ONNX, sizes are tensors, and must stay int64.
        return torch.minimum(torch.as_tensor(a), torch.as_tensor(b)).clamp(min=0)

    def diagonal(self, x: Tensor, k: int, axis1: int, axis2: int) -> Tensor:
        if is_exporting():
            return super().diagonal(x, k, axis1, axis2)
        return x.diagonal(k, axis1, axis2)

    def diag_embed(self, x: Tensor, k: int) -> Tensor:
        return super().diag_embed(x, k) if is_exporting() else torch.diag_embed(x, k)
