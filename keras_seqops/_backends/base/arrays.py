"""The array functions of the portable path, written in `keras.ops`.

A backend overrides one only where this form is slow, loses precision or does not export.
"""

from collections.abc import Sequence
from typing import Any, Literal

import keras
import numpy as np
from keras import ops

from keras_seqops._layout import INT32_MAX, Size, Tensor

Extreme = Literal["max", "min"]
Combination = Literal["sum", "max", "min"]


class Arrays:
    # Looking at tensors

    is_tensor = staticmethod(ops.is_tensor)

    def dtype(self, x: Tensor) -> str:
        return keras.backend.standardize_dtype(x.dtype)

    def static_shape(self, x: Tensor) -> tuple[int | None, ...]:
        """The shape to check arguments against, with None where it is unknown."""
        return tuple(x.shape)

    def shape(self, x: Tensor) -> tuple[Size, ...]:
        """The shape to compute with."""
        return ops.shape(x) if any(size is None for size in x.shape) else tuple(x.shape)

    def require_dense(self, name: str, x: Tensor) -> None:
        """Raises, with the cure, for a kind of tensor that the ops cannot take."""

    def has_64_bits(self) -> bool:
        return not hasattr(keras.config, "x64_mode") or keras.config.x64_mode() != "off"

    def host_array(self, value: Any) -> Tensor:
        """A list or number as an array that can be inspected."""
        return np.asarray(value)

    def with_shape(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        """`x`. If sizes that are unknown while tracing differ from `shape`, the program fails."""
        known = None not in self.static_shape(x) and all(isinstance(size, int) for size in shape)
        return x if known else self.reshape(x, shape)

    # Indices

    @property
    def index_dtype(self) -> str:
        """The dtype to compute row numbers in. They always fit int32."""
        return "int32"

    def as_index(self, x: Any) -> Any:
        """An integer tensor or a size, ready for arithmetic with other indices."""
        return self.cast(x, self.index_dtype) if self.is_tensor(x) else x

    def arange(self, size: Size, dtype: str | None = None) -> Tensor:
        return ops.arange(size, dtype=dtype or self.index_dtype)

    def indices(self, shape: Sequence[Size], value: int) -> Tensor:
        return self.full(shape, value, self.index_dtype)

    # Making tensors

    def convert(self, x: Any, dtype: str | None = None) -> Tensor:
        return ops.convert_to_tensor(x, dtype)

    def constant(self, value: Any, dtype: str) -> Tensor:
        return self.convert(np.asarray(value, dtype), dtype)

    def full(self, shape: Sequence[Size], value: Any, dtype: str) -> Tensor:
        return self.broadcast_to(self.constant(value, dtype), shape)

    # Elementwise and shape operations

    broadcast_to = staticmethod(ops.broadcast_to)
    cast = staticmethod(ops.cast)
    clip = staticmethod(ops.clip)
    concatenate = staticmethod(ops.concatenate)
    exp = staticmethod(ops.exp)
    log = staticmethod(ops.log)
    sqrt = staticmethod(ops.sqrt)
    sigmoid = staticmethod(ops.sigmoid)
    tanh = staticmethod(ops.tanh)
    expand_dims = staticmethod(ops.expand_dims)
    reshape = staticmethod(ops.reshape)
    squeeze = staticmethod(ops.squeeze)
    stack = staticmethod(ops.stack)
    stop_gradient = staticmethod(ops.stop_gradient)
    transpose = staticmethod(ops.transpose)
    where = staticmethod(ops.where)
    equal = staticmethod(ops.equal)
    nonzero = staticmethod(ops.nonzero)

    def random_integers(self, shape: Any, bound: int, seed: Any) -> Tensor:
        return keras.random.randint(shape, 0, bound, "int32", seed)

    def cut(self, x: Tensor, ends: list[int]) -> Sequence[Tensor]:
        """Along the first axis."""
        return ops.split(x, ends)

    def split(self, x: Tensor, parts: int) -> Sequence[Tensor]:
        """The columns of a matrix, in equal parts."""
        return ops.split(x, parts, 1)

    def quotient(self, x: Tensor, divisor: Any) -> Tensor:
        """Integer division, where `x` is not negative."""
        return x // divisor

    def low_32_bits(self, x: Tensor) -> Tensor:
        """Of int64."""
        return x & (2**32 - 1)

    def count_quotient(self, counts: Tensor, divisor: Any) -> Tensor:
        """The same for indices that int32 can hold."""
        return self.quotient(counts, divisor)

    def at_least_one(self, x: Tensor, axis: int) -> Tensor:
        """`x`, with a step of zeros if `axis` is empty, so that index 0 can be read."""
        shape = self.shape(x)
        if not isinstance(shape[axis], int) or shape[axis] > 0:
            return x
        zeros = self.full((*shape[:axis], 1, *shape[axis + 1 :]), 0, self.dtype(x))
        return self.concatenate([x, zeros], axis)

    def slide(self, x: Tensor, steps: int, axis: int) -> Tensor:
        """`x`, moved `steps` along `axis`. The places that it leaves may hold anything."""
        before, shape = (slice(None),) * axis, self.shape(x)
        distance = self.smallest(abs(steps), shape[axis])
        cut = shape[axis] - distance if steps > 0 else distance
        parts = [x[(*before, slice(cut, None))], x[(*before, slice(cut))]]
        return self.with_shape(self.concatenate(parts, axis), shape)

    def like(self, per_row: Tensor, x: Tensor) -> Tensor:
        """`per_row` with axes of size 1 added, to broadcast over the features of `x`."""
        extra = len(x.shape) - len(per_row.shape)
        return self.reshape(per_row, (*self.shape(per_row), *[1] * extra)) if extra else per_row

    def select(self, valid: Tensor, x: Tensor, other: Any = 0) -> Tensor:
        """The `valid` rows of `x` (all, if None), and `other` elsewhere."""
        if valid is None:
            return x
        if not self.is_tensor(other):
            other = self.constant(other, self.dtype(x))
        valid = self.like(valid, x)
        if self.dtype(x) == "bool":  # onnxruntime has no `where` for it
            return (valid & x) | (~valid & other)
        return self.where(valid, x, other)

    def alias(self, x: Tensor) -> Tensor:
        """Another object with the same values, and so without the Keras mask of `x`."""
        return ops.copy(x)

    def matmul(self, a: Tensor, b: Tensor, turn_a: bool = False, turn_b: bool = False) -> Tensor:
        """Of stacks of matrices, either of which may be transposed first."""
        return (a.swapaxes(-1, -2) if turn_a else a) @ (b.swapaxes(-1, -2) if turn_b else b)

    def convolve_row(
        self, x: Tensor, kernel: Tensor, bias: Tensor, before: int, after: int, dilation: int
    ) -> Tensor:
        """Along (rows, channels), with so many zeros around it. Where `tracing.convolves_rows`."""
        raise NotImplementedError

    def pad_rows(self, x: Tensor, before: Size, after: Size) -> Tensor:
        """With rows of zeros around it."""
        if isinstance(before, int) and isinstance(after, int) and before == after == 0:
            return x
        row, dtype = self.shape(x)[1:], self.dtype(x)
        first, last = (self.full((count, *row), 0, dtype) for count in (before, after))
        return self.concatenate([first, x, last], 0)

    # Gathers. Every index is in range.

    def take(self, x: Tensor, index: Tensor, axis: int = 0) -> Tensor:
        return ops.take(x, index, axis=axis)

    def flatten_steps(self, x: Tensor) -> Tensor:
        if None in (sizes := self.static_shape(x))[:2] and all(sizes[2:]):
            return self.reshape(x, (-1, *sizes[2:]))  # a graph then needs no ops for the sizes
        first, second, *features = self.shape(x)
        return self.reshape(x, (first * second, *features))

    def take_padded(self, x: Tensor, sequence: Tensor, position: Tensor, axis: int) -> Tensor:
        """The rows of padded `x` at each pair of `sequence` and `position` in time."""
        outer, inner = (sequence, position) if axis == 1 else (position, sequence)
        return self.take(self.flatten_steps(x), outer * self.as_index(self.shape(x)[1]) + inner)

    def take_steps(self, x: Tensor, position: Tensor, axis: int) -> Tensor:
        """The same, where `position` is laid out like padded data of the same batch."""
        sequence = self.expand_dims(self.arange(self.shape(x)[1 - axis]), axis)
        return self.take_padded(x, sequence, position, axis)

    def put_steps(self, x: Tensor, position: Tensor, steps: Tensor, in_place: bool) -> Tensor:
        """(batch, time, ...) with `steps` at these places of each row, which must all differ."""
        rows = self.broadcast_to(
            self.expand_dims(self.arange(self.shape(x)[0]), 1), self.shape(position)
        )
        index = self.stack([self.flatten_steps(own) for own in (rows, position)], 1)
        return ops.scatter_update(x, index, self.flatten_steps(steps))

    def invert_steps(self, order: Tensor, axis: int) -> Tensor:
        """The inverse of the permutation that `order` holds for each sequence."""
        first, second = shape = self.shape(order)
        sequence = self.expand_dims(self.arange(shape[1 - axis]), axis)
        position = self.broadcast_to(self.expand_dims(self.arange(shape[axis]), 1 - axis), shape)
        outer, inner = (sequence, order) if axis == 1 else (order, sequence)
        rows = first * second
        row = self.reshape(outer * self.as_index(second) + inner, (rows,))
        return self.reshape(self.scatter(self.reshape(position, (rows,)), row, rows), shape)

    def scatter(self, x: Tensor, index: Tensor, size: Size) -> Tensor:
        """A vector of zeros, to which each entry of `x` is added at its `index`."""
        return ops.scatter(self.cast(self.expand_dims(index, 1), "int32"), x, (size,))

    # Reductions

    sum = staticmethod(ops.sum)

    def cumsum(self, x: Tensor, axis: int = 0) -> Tensor:
        return ops.cumsum(x, axis=axis)

    def offsets_from(self, lengths: Tensor) -> Tensor:
        return self.cumsum(self.concatenate([self.indices((1,), 0), lengths], 0))

    def extreme(self, x: Tensor, axis: int, mode: Extreme) -> Tensor:
        """Along `axis`. An empty axis gives any value."""
        return (ops.max if mode == "max" else ops.min)(self.at_least_one(x, axis), axis)

    def softmax(self, x: Tensor, axis: int) -> Tensor:
        peak = self.expand_dims(self.extreme(self.stop_gradient(x), axis, "max"), axis)
        weights = self.exp(x - peak)
        return weights / self.expand_dims(self.sum(weights, axis), axis)

    def softmax_last(self, x: Tensor) -> Tensor:
        """The same over the last axis, for which frameworks have fused kernels."""
        return self.softmax(x, len(x.shape) - 1)

    def log_softmax(self, x: Tensor, axis: int) -> Tensor:
        shifted = x - self.expand_dims(self.extreme(self.stop_gradient(x), axis, "max"), axis)
        return shifted - self.expand_dims(self.log(self.sum(self.exp(shifted), axis)), axis)

    def segment_reduce(self, x: Tensor, ids: Tensor, count: Size, mode: Combination) -> Tensor:
        """Combines rows by sorted `ids`, each below `count`."""
        return getattr(ops, f"segment_{mode}")(x, ids, count)

    def segment_indices(self, x: Tensor, ids: Tensor, count: Size, mode: Combination) -> Tensor:
        """The same for indices, which GPUs can do only in int32."""
        return self.as_index(self.segment_reduce(self.cast(x, "int32"), ids, count, mode))

    def running_max(self, x: Tensor) -> Tensor:
        """Cumulative maximum of a vector. Each round looks eight times as far back."""
        size = self.shape(x)[0]
        position = self.expand_dims(self.arange(size), 1)
        reach = 1
        while reach < (size if isinstance(size, int) else INT32_MAX):
            back = self.convert([min(i * reach, INT32_MAX) for i in range(8)], self.index_dtype)
            x = self.extreme(self.take(x, self.clip(position - back, 0, INT32_MAX)), 1, "max")
            reach *= 8
        return x

    # Diagonals. `keras.ops.diagonal` does not export, and may transpose the whole input.

    def diagonal(self, x: Tensor, k: int, axis1: int, axis2: int) -> Tensor:
        if axis1 > axis2:
            k, axis1, axis2 = -k, axis2, axis1
        shape = self.shape(x)
        height, width = shape[axis1], shape[axis2]
        between: Size = 1
        for size in shape[axis1 + 1 : axis2]:
            between = between * size
        top, left = max(-k, 0), max(k, 0)
        count = self.smallest(height - top, width - left)
        step = self.arange(count, "int32")
        middle = self.expand_dims(self.arange(between, "int32"), 1)
        index = ((step + top) * between + middle) * width + step + left
        before, after = shape[:axis1], shape[axis2 + 1 :]
        merged = self.reshape(x, (*before, height * between * width, *after))
        picked = self.take(merged, self.reshape(index, (between * count,)), axis1)
        picked = self.reshape(picked, (*before, *shape[axis1 + 1 : axis2], count, *after))
        if not after:
            return picked
        others = [axis for axis in range(len(shape) - 1) if axis != axis2 - 1]
        return self.transpose(picked, (*others, axis2 - 1))

    def diag_embed(self, x: Tensor, k: int) -> Tensor:
        *leading, count = self.shape(x)
        dtype, step = self.dtype(x), self.arange(count + abs(k))
        if k:
            zeros = self.full((*leading, abs(k)), 0, dtype)
            x = self.concatenate([zeros, x] if k > 0 else [x, zeros], len(leading))
        on_diagonal = self.equal(self.expand_dims(step, 1) + k, self.expand_dims(step, 0))
        on_diagonal = self.reshape(on_diagonal, (*[1] * len(leading), *self.shape(on_diagonal)))
        return self.where(on_diagonal, self.expand_dims(x, len(leading)), self.constant(0, dtype))

    def smallest(self, a: Size, b: Size) -> Size:
        """The smaller of two sizes, and at least 0."""
        if isinstance(a, int) and isinstance(b, int):
            return max(min(a, b), 0)
        return ops.maximum(ops.minimum(a, b), 0)

    def at_least(self, size: Size, low: int) -> Size:
        return self.smallest(size - low, size - low) + low
