"""JAX's array functions, where `keras.ops` does not serve."""

import jax
import jax.numpy as jnp
import keras

from keras_seqops._backends import base
from keras_seqops._backends.base.arrays import Combination, Extreme
from keras_seqops._layout import Size, Tensor


class Arrays(base.Arrays):
    def static_shape(self, x: Tensor) -> tuple[int | None, ...]:
        # An export traces with symbolic dimensions.
        return tuple(size if isinstance(size, int) else None for size in x.shape)

    def has_64_bits(self) -> bool:
        explicit = hasattr(keras.config, "x64_mode") and super().has_64_bits()
        return explicit or jax.config.jax_enable_x64

    def slide(self, x: Tensor, steps: int, axis: int) -> Tensor:
        # XLA joins two slices of bfloat16 up to three times as slowly as it pads.
        width = self.static_shape(x)[axis]
        if width is None or abs(steps) >= width:
            return super().slide(x, steps, axis)
        before, after = max(steps, 0), max(-steps, 0)
        kept = jax.lax.slice_in_dim(x, after, width - before, axis=axis)
        edges = [(before, after, 0) if i == axis else (0, 0, 0) for i in range(x.ndim)]
        return jax.lax.pad(kept, self.constant(0, self.dtype(x)), edges)

    def take(self, x: Tensor, index: Tensor, axis: int = 0) -> Tensor:
        return jnp.take(x, index, axis, mode="clip")  # the default tests each index, to give NaN

    def take_steps(self, x: Tensor, position: Tensor, axis: int) -> Tensor:
        # Unlike a flat take, this stays on its device when the batch is sharded.
        return jnp.take_along_axis(x, self.like(position, x), axis, mode="clip")

    def invert_steps(self, order: Tensor, axis: int) -> Tensor:
        # A scatter for each sequence stays on its device too.
        position = self.arange(order.shape[axis])

        def invert(row: Tensor) -> Tensor:
            return jnp.zeros_like(row).at[row].set(position, unique_indices=True)

        return jax.vmap(invert, 1 - axis, 1 - axis)(order)

    def extreme(self, x: Tensor, axis: int, mode: Extreme) -> Tensor:
        # keras.ops refuses an empty tensor even if `axis` is not, and jax.numpy an explicit int64.
        reduce = jax.lax.reduce_max if mode == "max" else jax.lax.reduce_min
        return reduce(self.at_least_one(x, axis), (axis % x.ndim,))

    def segment_reduce(self, x: Tensor, ids: Tensor, count: Size, mode: Combination) -> Tensor:
        # Older Keras has no segment_min.
        return getattr(jax.ops, f"segment_{mode}")(x, ids, count, indices_are_sorted=True)

    def smallest(self, a: Size, b: Size) -> Size:
        if isinstance(a, jax.Array) or isinstance(b, jax.Array):
            return super().smallest(a, b)
        return jax.core.max_dim(jax.core.min_dim(a, b), 0)  # a symbolic dimension stays one

    running_max = staticmethod(jax.lax.cummax)  # keras.ops has none

    def diagonal(self, x: Tensor, k: int, axis1: int, axis2: int) -> Tensor:
        return jnp.diagonal(x, k, axis1, axis2)  # exports, and transposes nothing
