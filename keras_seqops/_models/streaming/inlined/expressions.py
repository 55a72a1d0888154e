"""Makes steps of nodes: finds what their attention must keep, and hands them their tensors."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_seqops._backends import arrays
from keras_seqops._layout import Tensor
from keras_seqops._models.graph.calls import Value
from keras_seqops._models.program.packing import from_rows, moved_axis, to_rows
from keras_seqops._models.program.steps import Slot
from keras_seqops._models.streaming.caches import Cache, memory_of
from keras_seqops._models.streaming.chunked import StreamPlanner, Unstreamable
from keras_seqops._models.streaming.chunks import StreamRun, chunk_of
from keras_seqops._models.streaming.inlined import bounds, nodes
from keras_seqops._models.streaming.inlined.evaluation import BLIND, NEUTRAL, Evaluation
from keras_seqops._models.streaming.inlined.nodes import Axis, Node, Side, Sides

Root = tuple[Node, Sides]
_OVER_ALL = "has the op `{}` over all steps, which needs the future"


def node_of(x: Any) -> Node:
    """Of a slot, or of a constant."""
    if isinstance(x, Node):
        return x
    if not isinstance(x, Slot):
        x = x if hasattr(x, "shape") else np.asarray(x)
        return Node("Constant", tuple(x.shape), arrays.dtype(arrays.convert(x)), x)
    axes = [Axis.TIME if i in x.times else n or Axis.MEMORY for i, n in enumerate(x.shape)]
    return Node("Packed" if x.times else "Plain", (Axis.BATCH, *axes[1:]), x.dtype, x)


def value_of(node: Node) -> Value:
    return Value(tuple(n if isinstance(n, int) else None for n in node.axes), node.dtype)


class Expression:
    """The nodes of one step. `slots` are its arguments, and `others` come first among them."""

    def __init__(
        self, plan: StreamPlanner, roots: Sequence[Root], clock: Any, others: Sequence[Slot] = ()
    ) -> None:
        self._plan, self._roots = plan, roots
        self._leaves = [
            x for root, _ in roots for x in nodes.leaves(root) if isinstance(x.content, Slot)
        ]
        self._given = [*others, *(x.content for x in self._leaves)]
        self.slots = plan.in_step(self._given)
        self.clock = next((x.timeline for x in self.slots if x.times), clock)
        self.cache: Cache | None = None
        self._states: dict[Node, int] = {}
        self._watched: set[Node] = set()

    def _walk(self) -> list[Root]:
        return [pair for root in self._roots for pair in nodes.walk(*root)]

    def windows(self) -> list[int | None]:
        """Of each op that combines keys."""
        found = []
        for node, sides in self._walk():
            pairs = [] if node.is_flat else list(nodes.operands(node, sides))
            axes = [
                [x.axes[a] for a in nodes.summed_axes(node, i)] for i, (x, _) in enumerate(pairs)
            ]
            if any(axes) and node.kind not in NEUTRAL:
                raise Unstreamable(_OVER_ALL.format(node.kind))
            if summed := [pair for pair, own in zip(pairs, axes, strict=True) if Axis.TIME in own]:
                found.append(self._window(node, sides, summed))
        return found

    def _window(self, node: Node, sides: Sides, summed: list[Root]) -> int | None:
        is_over_keys = (
            node.kind != "Softmax"
            or sides[node.times.index(nodes.worked_along(node)[0])] is Side.KEY
        )
        if (
            Side.QUERY not in sides
            or not is_over_keys
            or (node.kind != "Softmax" and len(sides) > 1)
        ):
            raise Unstreamable(_OVER_ALL.format(node.kind))
        neutral = NEUTRAL[node.kind]

        def is_hidden(found: bounds.Bounds) -> Any:
            each = [found.of(*pair) for pair in summed]
            if neutral is None:
                return np.asarray(each[0][1] <= bounds.LOW)
            test = bounds.is_true if neutral else bounds.is_false
            return functools.reduce(np.logical_or, map(test, each))

        if node.kind == "Softmax" and np.any(bounds.on_diagonal().of(*summed[0])[0] <= BLIND):
            self._watched.add(node)
        return bounds.window_of(is_hidden, self._plan.longest)

    def keep(self, windows: Sequence[int | None]) -> None:
        """Gives it a cache for these, and a state for each node of which it takes the keys."""
        window = None if None in windows else max(n or 0 for n in windows)
        self.cache = Cache.of(self._plan, self.clock, window)
        for node, sides in self._walk():
            if node.is_flat and node.has_data and sides == (Side.KEY,):
                dims = [
                    nodes.size_of(n, {Axis.BATCH: 1})
                    for n in node.axes[node.has_lead :]
                    if n is not Axis.TIME
                ]
                self._states[node] = self.cache.state(self._plan, node, "past", dims, node.dtype)

    def on(self, run: StreamRun, tensors: Sequence[Tensor]) -> Evaluation:
        given = dict(zip(self._leaves, tensors[len(tensors) - len(self._leaves) :], strict=True))
        memory = memory_of(run, self._given, tensors)
        if self.clock is None:
            return Evaluation({}, given, memory=memory, batch=arrays.shape(tensors[0])[0])
        chunk, cache = chunk_of(run, self.clock), self.cache
        shared = chunk.shared.setdefault(cache, {})
        if "places" not in shared:
            shared["places"] = {Side.QUERY: chunk.places()} | (
                {Side.KEY: cache.places(chunk)} if cache else {}
            )
        result = Evaluation(
            shared["places"],
            given,
            chunk,
            {},
            shared,
            None,
            memory,
            chunk.batch,
            frozenset(self._watched),
        )
        if cache is not None:
            result.recall = {
                x: functools.partial(cache.recalled, chunk, state=i)
                for x, i in self._states.items()
            }
        if cache is not None and cache.slides:
            keys = arrays.expand_dims(arrays.arange(cache.kept + chunk.width), 0)
            places = {Side.QUERY: keys[:, cache.kept :], Side.KEY: keys}
            result.relative = Evaluation(places, shared=shared.setdefault("relative", {}))
        return result


def as_slot(plan: StreamPlanner, node: Node, clock: Any) -> Slot:
    """For a node with at most one time axis, and its batch first if it has one."""
    if isinstance(node.content, Slot):
        return node.content
    sides = (Side.QUERY,) * len(node.times)
    expression = Expression(plan, [(node, sides)], clock if sides else None)
    if windows := expression.windows():
        expression.keep(windows)
    axis = node.times[0] + 1 - node.has_lead if sides else 0

    def compute(run: StreamRun, tensors: list[Tensor]) -> Tensor:
        evaluation = expression.on(run, tensors)
        if node.is_flat:
            x = evaluation.flat(node)
            x = x if node.has_lead else arrays.expand_dims(x, 0)
            return from_rows(to_rows(x, axis), axis) if sides else x
        x = arrays.cast(evaluation.by_stream(node, sides), node.dtype)
        x = arrays.broadcast_to(x, (evaluation.batch, *arrays.shape(x)[1:]))
        return chunk_of(run, expression.clock).packed(moved_axis(x, axis, 1), axis) if sides else x

    like = Value((None, *value_of(node).shape[node.has_lead :]), node.dtype)
    times = {axis: expression.clock} if sides else {}
    slot = plan.each_step(compute, expression.slots, like=like, times=times)
    plan.after_step(expression.slots, [slot], skips_padding=Axis.MEMORY not in node.axes)
    return slot
