"""Where JAX departs from the `keras.ops` forms."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from keras_seqops._backends.base import Backend, Map
from keras_seqops._layout import Size, Tensor


def _split(arguments: tuple) -> tuple[tuple, list]:
    """What is static in `arguments`, and their arrays."""
    leaves, tree = jax.tree.flatten(arguments)
    static = tuple(None if isinstance(leaf, jax.Array) else leaf for leaf in leaves)
    return (tree, static), [leaf if isinstance(leaf, jax.Array) else None for leaf in leaves]


def _join(static: tuple, arrays: list) -> tuple:
    tree, leaves = static
    return tree.unflatten([s if a is None else a for s, a in zip(leaves, arrays, strict=True)])


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _call(function: Map, static: tuple, arrays: list) -> Tensor:
    return function(*_join(static, arrays))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _differentiable(function: Map, gradient: Map, static: tuple, arrays: list, x: Tensor) -> Tensor:
    return function(x, *_join(static, arrays))


@_differentiable.defjvp
def _jvp(function: Map, gradient: Map, static: tuple, primals: tuple, tangents: tuple) -> tuple:
    # custom_vjp would rule out forward mode. So the tangent is the transpose of `gradient`, which
    # reverse mode transposes back.
    y, arguments = _differentiable(function, gradient, static, *primals), _join(static, primals[0])
    transposed = jax.linear_transpose(lambda cotangent: gradient(cotangent, y, *arguments), y)
    return y, transposed(tangents[1])[0]


class JaxBackend(Backend):
    def static_shape(self, x: Tensor) -> tuple[int | None, ...]:
        # An export traces with symbolic dimensions.
        return tuple(size if isinstance(size, int) else None for size in x.shape)

    def has_64_bits(self) -> bool:
        explicit = hasattr(keras.config, "x64_mode") and super().has_64_bits()
        return explicit or jax.config.jax_enable_x64

    def host_values(self, x: Tensor, wait: bool) -> np.ndarray | None:
        if isinstance(x, jax.core.Tracer) or not x.is_fully_addressable:
            return None
        on_host = all(device.platform == "cpu" for device in x.devices())
        return np.asarray(x) if wait or on_host else None

    def check_when_run(self, rule: Callable[..., None], name: str, values: Sequence[Any]) -> None:
        jax.debug.callback(lambda *arrays: rule(name, *map(np.asarray, arrays)), *values)

    def exact_size(self, size: Tensor) -> Size | None:
        return None if isinstance(size, jax.core.Tracer) else int(size)

    def under_xla(self) -> bool:
        return True

    def fused(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        return _call(function, *_split(arguments))

    def with_gradient(self, function: Map, gradient: Map, x: Tensor, *arguments: Any) -> Tensor:
        if not jnp.issubdtype(x.dtype, jnp.inexact):
            return function(x, *arguments)
        return _differentiable(function, gradient, *_split(arguments), x)

    def take(self, x: Tensor, index: Tensor, axis: int = 0) -> Tensor:
        return jnp.take(x, index, axis, mode="clip")

    def take_steps(self, x: Tensor, position: Tensor, axis: int, valid: Tensor) -> Tensor:
        # Unlike a flat take, this stays on its device when the batch is sharded.
        return self.select(valid, jnp.take_along_axis(x, self.like(position, x), axis, mode="clip"))

    def invert_steps(self, order: Tensor, axis: int) -> Tensor:
        position = self.arange(order.shape[axis])

        def invert(row: Tensor) -> Tensor:
            return jnp.zeros_like(row).at[row].set(position, unique_indices=True)

        return jax.vmap(invert, 1 - axis, 1 - axis)(order)

    def extreme(self, x: Tensor, axis: int, mode: str) -> Tensor:
        return getattr(jnp, mode)(self.at_least_one(x, axis), axis)

    def segment_reduce(self, x: Tensor, ids: Tensor, count: Size, mode: str) -> Tensor:
        return getattr(jax.ops, f"segment_{mode}")(x, ids, count, indices_are_sorted=True)

    running_max = staticmethod(jax.lax.cummax)

    def diagonal(self, x: Tensor, k: int, axis1: int, axis2: int) -> Tensor:
        return jnp.diagonal(x, k, axis1, axis2)


BACKEND = JaxBackend()
