"""XLA's loops."""

from collections.abc import Callable
from typing import Any

import jax

from keras_seqops._backends import base
from keras_seqops._backends.base.loops import Scanned, Shapes, Tensors
from keras_seqops._layout import Size, Tensor


class Loops(base.Loops):
    def shapes(self, x: Tensor) -> Shapes:
        return Shapes.STATIC if jax.default_backend() == "cpu" else Shapes.NO_LOOP

    def fold(
        self, turn: Callable[[Any, Tensors], Tensors], start: Size, stop: Size, state: Tensors
    ) -> Tensors:
        return jax.lax.fori_loop(start, stop, lambda i, state: list(turn(i, state)), list(state))

    def scan(
        self, turn: Scanned, state: Tensors, inputs: Tensors, dtypes: list[str]
    ) -> tuple[Tensors, Tensors]:
        return jax.lax.scan(turn, list(state), list(inputs))

    def stack(self, turn: Callable[[Any], Tensors], count: Size) -> Tensors:
        return jax.lax.map(turn, jax.numpy.arange(count))

    def added_at(self, x: Tensor, index: Any, row: Tensor) -> Tensor:
        return jax.lax.dynamic_update_index_in_dim(x, x[index] + row, index, 0)
