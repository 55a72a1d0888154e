"""Tracers and `jax.jit`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import keras
import numpy as np

from keras_seqops._backends import base
from keras_seqops._backends.jax import private
from keras_seqops._backends.jax.either import either
from keras_seqops._backends.jax.watch import watched
from keras_seqops._layout import Size, Tensor
from keras_seqops._overflow import Overflow
from keras_seqops._stock import causes

_NEEDS_VALUES = jax.errors.JAXTypeError, jax.errors.JAXIndexError


def split(arguments: Any) -> tuple[tuple, list]:
    """What is static in `arguments`, and their arrays."""
    leaves, tree = jax.tree.flatten(arguments)
    static = tuple(None if isinstance(leaf, jax.Array) else leaf for leaf in leaves)
    # 0.0 equals -0.0, and the two must not share a program.
    floats = tuple(leaf.hex() for leaf in static if isinstance(leaf, float))
    arrays = [leaf if isinstance(leaf, jax.Array) else None for leaf in leaves]
    return (tree, static, floats), arrays


def join(static: tuple, arrays: list) -> Any:
    tree, leaves, _ = static
    return tree.unflatten([s if a is None else a for s, a in zip(leaves, arrays, strict=True)])


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _call(function: Callable[..., Tensor], static: tuple, arrays: list) -> Tensor:
    return function(*join(static, arrays))


def _traced_or_eager(traced: Callable[..., Any], eager: Callable[..., Any], arguments: Any) -> Any:
    """Python that branches on values cannot be traced. Keras raises that as another class."""
    try:
        return traced(*arguments)
    except Exception as error:
        if not any(isinstance(cause, _NEEDS_VALUES) for cause in causes(error)):
            raise
    return eager(*arguments)


def _has_cudnn() -> bool:
    """An export may run anywhere."""
    return jax.default_backend() == "gpu" and not private.exporter_on_stack()


class Tracing(base.Tracing):
    def host_values(self, x: Tensor, wait: bool) -> np.ndarray | None:
        if isinstance(x, jax.core.Tracer) or not x.is_fully_addressable:
            return None
        on_host = all(device.platform == "cpu" for device in x.devices())
        return np.asarray(x) if wait or on_host else None

    def check_when_run(self, rule: Callable[..., None], name: str, values: Sequence[Any]) -> None:
        jax.debug.callback(lambda *arrays: rule(name, *map(np.asarray, arrays)), *values)

    def watch(self, counts: Tensor, limit: int, kind: Overflow) -> Tensor:
        return watched(counts, limit, kind.name) if isinstance(counts, jax.core.Tracer) else counts

    def exact_size(self, size: Tensor) -> Size | None:
        return None if isinstance(size, jax.core.Tracer) else int(size)

    def under_xla(self) -> bool:
        return True

    def masks_cost_cudnn(self, x: Tensor, dtype: str) -> bool:
        return dtype == "float32" and _has_cudnn()  # JAX's binding takes no other

    def fuses_attention(self, x: Tensor) -> bool:
        return _has_cudnn()  # on a TPU, Keras takes the first row's mask for all

    outside_traces = staticmethod(jax.core.eval_context)

    def if_run_here(
        self, native: Callable[..., Any], portable: Callable[..., Any], *arguments: Any
    ) -> Any:
        static, arrays = split(arguments)
        given, places = jax.tree.flatten(arrays)

        def on_arrays(form: Callable[..., Any]) -> Callable[..., list[Tensor]]:
            return lambda *given: list(form(*join(static, places.unflatten(given))))

        return either(on_arrays(native), on_arrays(portable), *given)

    def fused(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return _call(function, *split(arguments))

    def compiles_with_xla(self) -> bool:
        return True

    def compiled(
        self, function: Callable[..., Any], variables: Sequence[Any], is_frequent: bool = False
    ) -> Callable[..., Any]:
        @functools.partial(jax.jit, donate_argnums=1)
        def stateless(values: list[Tensor], *arguments: Any) -> Any:
            with keras.StatelessScope(zip(variables, values, strict=True)):
                return function(*arguments)

        return lambda *arguments: stateless([x.value for x in variables], *arguments)

    def compiles_each_shape(self) -> bool:
        return True

    def run_once(self, function: Callable[..., Any], *arguments: Any) -> Any:
        options = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
        return _traced_or_eager(jax.jit(function, compiler_options=options), function, arguments)

    def shapes_only(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return _traced_or_eager(functools.partial(jax.eval_shape, function), function, arguments)

    def compiles_each_op(self) -> bool:
        return True

    def has_other_processes(self) -> bool:
        return jax.distributed.is_initialized()  # counting them would start JAX too early

    def local_batches(self, model: Any, x: Any) -> list[Any] | None:
        return None if jax.process_count() > 1 else [x]

    def on_copies(self, function: Callable[..., Any], state: Any, *arguments: Any) -> Any:
        if jax.default_backend() != "cpu":  # where nothing raises, and memory is dear
            return function(state, *arguments)
        copies = jax.tree.map(lambda x: jax.device_put(x, may_alias=False), state)
        return jax.block_until_ready(function(copies, *arguments))
