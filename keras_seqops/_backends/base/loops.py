"""Loops whose counts depend on data. Here they are Python's, as suits an eager backend."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

from keras import ops

from keras_seqops._layout import Size, Tensor

Tensors = Sequence[Tensor]
Scanned = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]  # gives the state, then outputs


class Shapes(enum.Enum):
    """What the turns of a loop may work on."""

    ANY = enum.auto()
    STATIC = enum.auto()
    NO_LOOP = enum.auto()  # on an accelerator launches would dominate, or it would not export


class Loops:
    def shapes(self, x: Tensor) -> Shapes:
        return Shapes.ANY

    def counters(self, indices: Tensor) -> Any:
        """A vector whose entries can bound loops and slices."""
        return indices.tolist()

    def either(self, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        return then() if condition else otherwise()

    def fold(
        self, turn: Callable[[Any, Tensors], Tensors], start: Size, stop: Size, state: Tensors
    ) -> Tensors:
        for i in range(start, stop):
            state = turn(i, state)
        return state

    def join(self, turn: Callable[[Any], Tensors], count: Size, like: Tensors) -> Tensors:
        """The results of one or more turns, end to end. They have the rows of `like`."""
        return [self._concatenate(parts) for parts in zip(*map(turn, range(count)), strict=True)]

    def scan(
        self, turn: Scanned, state: Tensors, inputs: Tensors, dtypes: list[str]
    ) -> tuple[Tensors, Tensors]:
        """A turn for each entry of the `inputs`. Gives the last state, and all outputs stacked."""
        every = []
        for given in zip(*inputs, strict=True):
            state, outputs = turn(state, given)
            every.append(outputs)
        return state, [self._stack(parts) for parts in zip(*every, strict=True)]

    def stack(self, turn: Callable[[Any], Tensors], count: Size) -> Tensors:
        """The same along a new axis. Only backends with static loops have this and the next."""
        raise NotImplementedError

    def added_at(self, x: Tensor, index: Any, row: Tensor) -> Tensor:
        raise NotImplementedError

    _concatenate = staticmethod(ops.concatenate)
    _stack = staticmethod(ops.stack)
