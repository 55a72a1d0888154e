"""Computes nodes for one chunk.

A flat node has its own shape, with a batch of 1 and all rows on its time axis. Stream by stream, a
node has the streams first, in an axis of their own unless it `has_lead`. That axis may be 1.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_seqops._backends import arrays
from keras_seqops._dtypes import FLOAT_MAX
from keras_seqops._layout import Size, Tensor
from keras_seqops._models.program.builder import callable_of
from keras_seqops._models.program.packing import as_one_row, moved_axis, to_rows
from keras_seqops._models.rules.arithmetic import ELEMENTWISE
from keras_seqops._models.streaming.chunks import Chunk
from keras_seqops._models.streaming.inlined import nodes
from keras_seqops._models.streaming.inlined.nodes import Axis, Node, Side, Sides
from keras_seqops._overflow import Overflow

BLIND = -1e4  # a query whose best score is this low sees no key
# What an element must be for the op to give the same without it. None is for the lowest number.
NEUTRAL = {"Einsum": 0, "Sum": 0, "Any": 0, "All": 1}
NEUTRAL |= dict.fromkeys(["Softmax", "Max", "Amax", "Logsumexp"])  # type: ignore[arg-type]


@dataclasses.dataclass
class Evaluation:
    places: dict[Side, Tensor] = dataclasses.field(default_factory=dict)  # (streams or 1, steps)
    given: dict[Node, Tensor] = dataclasses.field(default_factory=dict)
    chunk: Chunk | None = None
    recall: dict[Node, Callable[[Tensor], Tensor]] = dataclasses.field(default_factory=dict)
    shared: dict[Any, Any] = dataclasses.field(default_factory=dict)  # with the other steps
    relative: "Evaluation | None" = None  # with places that count from the first key
    memory: Tensor = None  # (streams or 1, size): where the inputs without steps are not padding
    batch: Size = 1
    watched: frozenset[Node] = frozenset()  # the softmaxes in which a query may see no key

    def __post_init__(self) -> None:
        self._known: dict[Any, Any] = {}

    def _once(self, node: Node, key: Any, compute: Callable[[], Tensor]) -> Tensor:
        is_own = node.has_data or Axis.MEMORY in node.axes
        known = self._known if is_own else self.shared
        if (node, key) not in known:
            known[node, key] = compute()
        return known[node, key]

    def flat(self, node: Node, side: Side | None = None) -> Tensor:
        """On the rows of the chunk, or at the places of a side."""
        if node in self.given:
            x, times = self.given[node], node.times
            return as_one_row(to_rows(x, *times), *times) if node.kind == "Packed" else x
        side = side if node.times else None
        return self._once(node, side, lambda: self._flat(node, side))

    def _positions(self, side: Side | None) -> Tensor:
        if side is not None:
            return arrays.cast(arrays.flatten_steps(self.places[side]), "int32")
        assert self.chunk is not None
        if "rows" not in self.shared:
            self.shared["rows"] = self.chunk.positions()
        return self.shared["rows"]

    def _flat(self, node: Node, side: Side | None) -> Tensor:
        kind, content = node.kind, node.content
        if kind == "Positions":
            found = self._positions(side) if node.times else arrays.arange(*self._shape(node, side))
            return arrays.cast(found + content, node.dtype)
        if kind == "Table":
            return arrays.cast(
                _taken(arrays.convert(content), self._positions(side), *node.times), node.dtype
            )
        if kind == "Fresh":
            function, number = content
            if function not in self.shared:
                self.shared[function] = function()
            content = self.shared[function][number][tuple(map(slice, node.axes))]
        if not node.inputs:
            return arrays.cast(arrays.convert(content), node.dtype)
        inputs = [self.flat(x, side) for x in node.inputs]
        if kind in nodes.RESHAPES or kind == "Broadcast":
            shaped = arrays.reshape if kind != "Broadcast" else arrays.broadcast_to
            return shaped(inputs[0], self._shape(node, side))
        if kind == "Transpose":
            return arrays.transpose(inputs[0], content)
        if kind == "Einsum":
            return keras.ops.einsum(f"{','.join(content[0])}->{content[1]}", *inputs)
        return _called(node, inputs)

    def _shape(self, node: Node, side: Side | None) -> tuple[Size, ...]:
        sizes = {Axis.BATCH: self.batch, Axis.MEMORY: self._memory_size()}
        if node.times:
            chunk: Any = self.chunk
            rows = chunk.rows if side is None else arrays.shape(self._positions(side))[0]
            sizes |= {Axis.BATCH: 1, Axis.TIME: rows, Axis.ROWS: rows}
        return tuple(nodes.size_of(axis, sizes) for axis in node.axes)

    def _memory_size(self) -> Size:
        return -1 if self.memory is None else arrays.shape(self.memory)[1]

    def by_stream(self, node: Node, sides: Sides) -> Tensor:
        if self.relative and len(sides) > 1 and node.shift == 0:
            return self.relative.by_stream(node, sides)
        compute = self._from_flat if node.is_flat else self._computed
        return self._once(node, sides, lambda: compute(node, sides))

    def _from_flat(self, node: Node, sides: Sides) -> Tensor:
        if not sides:
            x = self.flat(node)
            return x if node.has_lead else arrays.expand_dims(x, 0)
        (side,), (axis,) = sides, node.times
        x = moved_axis(self.flat(node, None if node.has_data else side), axis, 0)
        x, axis = (arrays.squeeze(x, 1), axis) if node.has_lead else (x, axis + 1)
        if not node.has_data:
            x = arrays.reshape(x, (*arrays.shape(self.places[side]), *arrays.shape(x)[1:]))
        else:
            assert self.chunk is not None
            x = self.chunk.by_stream(as_one_row(x), 1)
            x = self.recall[node](x) if side is Side.KEY else x
        return moved_axis(x, 1, axis)

    def _dims(self, node: Node, sides: Sides) -> list[Size]:
        """After the streams."""
        lengths = (arrays.shape(self.places[side])[1] for side in sides)
        sizes: dict[Any, Size] = {Axis.BATCH: 1, Axis.MEMORY: self._memory_size()}
        found = [next(lengths) if x is Axis.TIME else nodes.size_of(x, sizes) for x in node.axes]
        return found[node.has_lead :]

    def _along(self, node: Node, axis: int, x: Tensor) -> Tensor:
        """(streams or 1, size), to broadcast along one axis of a node."""
        shape: list[Size] = [1] * (len(node.axes) + 1 - node.has_lead)
        shape[0], shape[axis + 1 - node.has_lead] = arrays.shape(x)
        return arrays.reshape(x, shape)

    def _places_in(self, node: Node, sides: Sides) -> list[Tensor]:
        pairs = zip(node.times, sides, strict=True)
        return [self._along(node, axis, self.places[side]) for axis, side in pairs]

    def _computed(self, node: Node, sides: Sides) -> Tensor:
        kind, rank = node.kind, len(node.axes) + 1 - node.has_lead
        if kind in ("Table", "Diagonals"):
            return self._looked_up(node, sides)
        pairs = list(nodes.operands(node, sides))
        inputs = [self._summable(node, i, *pair) for i, pair in enumerate(pairs)]
        x, first = inputs[0], pairs[0][0]
        streams = arrays.shape(x)[0]
        if kind in ELEMENTWISE:
            return _called(node, [_of_rank(x, rank) for x in inputs])
        if kind == "Broadcast":
            return arrays.broadcast_to(_of_rank(x, rank), (streams, *self._dims(node, sides)))
        if kind in nodes.TRIANGLES:
            rows, columns = self._places_in(node, sides)
            above = columns - rows - node.content.k
            kept = above <= 0 if kind == "Tril" else above >= 0
            return keras.ops.where(kept, x, keras.ops.zeros_like(x))
        if kind == "Softmax":
            return self._softmax(node, x, nodes.worked_along(node)[0] + 1 - node.has_lead)
        if kind == "Einsum":
            x = _product(node, inputs)
        elif kind == "Transpose":
            whole = arrays.expand_dims(x, 1) if first.has_lead else x
            x = arrays.transpose(whole, [0, *(axis + 1 for axis in node.content)])
        elif kind in nodes.REDUCTIONS:
            axes = [axis + 1 - first.has_lead for axis in nodes.worked_along(node)]
            x = getattr(keras.ops, kind.lower())(x, axis=axes[0] if len(axes) == 1 else tuple(axes))
        elif kind == "Embedding":
            x = _called(node, inputs)
        elif kind == "Take":
            x = _taken(self.flat(first), inputs[1], 0)
        return arrays.reshape(x, (arrays.shape(x)[0], *self._dims(node, sides)))

    def _looked_up(self, node: Node, sides: Sides) -> Tensor:
        table, (rows, columns) = node.content, self._places_in(node, sides)
        if node.kind == "Diagonals":
            found = _taken(arrays.convert(table), columns - rows + len(table) // 2, 0)
            return arrays.cast(found, node.dtype)
        shape, sizes = tuple(table.shape), [n if isinstance(n, int) else 1 for n in node.axes]
        first = np.ravel_multi_index(tuple(np.indices(sizes)), shape)
        index = arrays.as_index(arrays.convert(first.reshape(sizes[node.has_lead :]), "int32"))
        for x, axis in zip((rows, columns), node.times, strict=True):
            index = index + arrays.clip(x, 0, shape[axis] - 1) * math.prod(shape[axis + 1 :])
        found = arrays.take(arrays.reshape(arrays.convert(table), (-1,)), index)
        return arrays.cast(found, node.dtype)

    def _summable(self, node: Node, number: int, x: Node, sides: Sides) -> Tensor:
        """An input, in which later steps and padding count for nothing."""
        found = self.by_stream(x, sides)
        for axis in nodes.summed_axes(node, number):
            if x.axes[axis] is Axis.MEMORY:
                is_there = self._along(x, axis, self.memory)
            elif len(sides) == 2:
                places = dict(zip(sides, self._places_in(x, sides), strict=True))
                is_there = (places[Side.KEY] <= places[Side.QUERY]) & (places[Side.KEY] >= 0)
            else:
                continue
            neutral = NEUTRAL[node.kind]
            fill = arrays.constant(-FLOAT_MAX[x.dtype] if neutral is None else neutral, x.dtype)
            found = keras.ops.where(is_there, found, fill)
        return found

    def _softmax(self, node: Node, scores: Tensor, axis: int) -> Tensor:
        if node in self.watched:
            (own,) = (a + 1 - node.has_lead for a in node.times if a + 1 - node.has_lead != axis)
            best = keras.ops.max(scores, axis, keepdims=True)
            self.require_a_key(moved_axis(arrays.cast(best, "float32") > BLIND, own, 1))
        return keras.ops.softmax(scores, axis)

    def require_a_key(self, sees: Tensor) -> None:
        """(streams or 1, queries, ...). A query without a key would attend to the future."""
        assert self.chunk is not None
        sees = keras.ops.all(sees, tuple(range(2, len(sees.shape))))
        blind = arrays.sum(arrays.as_index(~sees & self.chunk.mask()), 1)
        self.chunk.run.limit(blind, 0, Overflow.BLIND)


def _of_rank(x: Tensor, rank: int) -> Tensor:
    shape = arrays.shape(x)
    if len(shape) == rank:
        return x
    return arrays.reshape(x, (shape[0], *[1] * (rank - len(shape)), *shape[1:]))


def _taken(table: Tensor, index: Tensor, axis: int) -> Tensor:
    """The places of padding may lie beyond the table."""
    return arrays.take(table, arrays.clip(index, 0, table.shape[axis] - 1), axis)


def _product(node: Node, inputs: list[Tensor]) -> Tensor:
    (terms, result), given = node.content, []
    streams = functools.reduce(
        lambda a, b: arrays.at_least(a, b) if isinstance(b, int) else b,
        (arrays.shape(x)[0] for x in inputs),
    )
    for term, own, x in zip(terms, node.inputs, inputs, strict=True):
        given.append(
            (f"Z{term[own.has_lead :]}", arrays.broadcast_to(x, (streams, *arrays.shape(x)[1:])))
        )
    letters = "".join(term for term, _ in given)
    equation = (
        f"{','.join(term for term, _ in given)}->Z{''.join(c for c in result if c in letters)}"
    )
    return keras.ops.einsum(equation, *(x for _, x in given))


def _called(node: Node, inputs: list[Tensor]) -> Tensor:
    operation = node.content
    if node.kind in ("Embedding", "Take") and not node.inputs[-1].has_data and node.times:
        size = operation.input_dim if node.kind == "Embedding" else inputs[0].shape[operation.axis]
        inputs = [*inputs[:-1], arrays.clip(inputs[-1], -size * (node.kind == "Take"), size - 1)]
    found = iter(inputs)
    args, kwargs = node.filled(lambda _: next(found))
    results = callable_of(operation)(*args, **kwargs)
    return results if node.index is None else keras.tree.flatten(results)[node.index]
