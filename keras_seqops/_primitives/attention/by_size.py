"""Attention for static shapes. A short sequence is one block, of the least size that holds it.

Tiles that ignore where sequences begin compute three times the scores that short ones need. So
each size has a loop over its own sequences, and only the longer ones are left to `by_tile`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from keras_seqops._backends import arrays, loops
from keras_seqops._backends.base.autodiff import Gradient, Keeps
from keras_seqops._backends.base.loops import Tensors
from keras_seqops._layout import Layout, Size, Tensor
from keras_seqops._primitives.attention import block, by_tile
from keras_seqops._primitives.attention.plan import Plan
from keras_seqops._primitives.dispatch import Primitive, apply
from keras_seqops._primitives.rows import lengths_of

# Each one adds to the time of compiling.
SIZES = (32, 64, 96, 128)


class _Sized(NamedTuple):
    plan: Plan
    sizes: tuple[int, ...]


class _Window(NamedTuple):
    """`size` rows from the start of a sequence. Those past its end read as 0."""

    start: Size
    length: Size
    size: int

    def steps(self) -> Tensor:
        return arrays.arange(self.size)

    def real(self) -> Tensor:
        return self.steps() < self.length

    def _rows(self, x: Tensor) -> Tensor:
        return keras.ops.slice(x, self._corner(x), (self.size, *x.shape[1:]))

    def _corner(self, x: Tensor) -> list[Any]:
        return [self.start, *[0 * self.start] * (len(x.shape) - 1)]

    def of(self, x: Tensor) -> Tensor:
        return block.swapped(arrays.select(self.real(), self._rows(x)))

    def written(self, x: Tensor, rows: Tensor) -> Tensor:
        rows = arrays.select(self.real(), rows, self._rows(x))
        return keras.ops.slice_update(x, self._corner(x), rows)


def attend(plan: Plan, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    bounds = [max(plan.queries.capacity, plan.keys.capacity)] if _is_static(plan) else []
    bound = min(bounds if plan.longest is None else [*bounds, plan.longest], default=None)
    sizes = SIZES if bound is None else tuple(sorted({min(size, max(bound, 1)) for size in SIZES}))

    def roomy(x: Tensor) -> Tensor:
        return None if x is None else arrays.pad_rows(x, 0, sizes[-1])

    sized = plan._replace(query_noise=roomy(plan.query_noise), key_noise=roomy(plan.key_noise))
    operands = map(roomy, (query * plan.options.scale, key, value))
    result = apply(BY_SIZE, _Sized(sized, sizes), *operands)[: plan.queries.capacity]
    result = result * plan.options.gain if plan.options.dropout else result
    if bound is not None and bound <= sizes[-1]:
        return result
    return result + by_tile.attend(plan, query, key, value, _longer_side(plan) > sizes[-1])


def _is_static(plan: Plan) -> bool:
    return isinstance(plan.queries.capacity, int) and isinstance(plan.keys.capacity, int)


def _longer_side(plan: Plan) -> Tensor:
    ours, theirs = lengths_of(plan.queries), lengths_of(plan.keys)
    return arrays.where(ours > theirs, ours, theirs)


def _for_each(
    sized: _Sized, turn: Callable[[_Window, _Window, Tensors], Tensors], like: Tensors
) -> Tensors:
    plan, lengths = sized.plan, arrays.at_least_one(_longer_side(sized.plan), 0)
    order = keras.ops.argsort(lengths)
    state: Tensors = [arrays.full(arrays.shape(x), 0, arrays.dtype(x)) for x in like]
    start = arrays.sum(arrays.as_index(lengths < 1), 0)
    for size in sized.sizes:

        def window(side: Layout, b: Any, size: int = size) -> _Window:
            return _Window(side.tensor[b], side.tensor[b + 1] - side.tensor[b], size)

        def step(i: Any, state: Tensors, window: Any = window) -> Tensors:
            return turn(window(plan.queries, order[i]), window(plan.keys, order[i]), state)

        stop = arrays.sum(arrays.as_index(lengths <= size), 0)
        state, start = loops.fold(step, start, stop, state), stop
    return state


def _forward(sized: _Sized, *operands: Tensor) -> Tensors:
    query, _, value = operands

    def turn(queries: _Window, keys: _Window, state: Tensors) -> Tensors:
        return [queries.written(state[0], block.forward(sized.plan, queries, keys, operands))]

    shape = (*arrays.shape(query)[:2], value.shape[2])
    return _for_each(sized, turn, [arrays.full(shape, 0, arrays.dtype(query))])


def _backward(sized: _Sized, dy: Tensor, *operands: Tensor) -> Tensors:
    def turn(queries: _Window, keys: _Window, state: Tensors) -> Tensors:
        parts = block.backward(sized.plan, queries, keys, dy, operands)
        return list(map(_Window.written, (queries, keys, keys), state, parts))

    return _for_each(sized, turn, operands)


BY_SIZE = Primitive(_forward, Gradient(_backward, Keeps.OPERANDS, loops=True), kernel=None)
