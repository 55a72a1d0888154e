"""Makes one node of each op of several recordings, whose sizes show what each axis is."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import keras
import numpy as np

from keras_seqops._backends import arrays
from keras_seqops._models.fallback.samples import to_numpy
from keras_seqops._models.graph.calls import Call, Value, values_in
from keras_seqops._models.graph.overrides import class_behind
from keras_seqops._models.graph.settings import describe, settings_of
from keras_seqops._models.rules.arithmetic import ELEMENTWISE
from keras_seqops._models.streaming.chunked import Unstreamable
from keras_seqops._models.streaming.inlined import nodes
from keras_seqops._models.streaming.inlined.nodes import Axes, Axis, Folded, Node
from keras_seqops._models.streaming.inlined.recording import Source
from keras_seqops._stock import Layer

BATCHES, MEMORIES = (2, 3, 2), (17, 19, 17)  # in each recording; the last has the most steps
_FOLLOWS_LENGTH = "has the op `{}` with a number that follows the length, which needs the future"
_MOVES = "Transpose", "Swapaxes", "Moveaxis", "Permute"
_LEFT_AS_IS = "Dropout", "Identity", "GaussianNoise", "GaussianDropout", "WithMask"


def kind_of(operation: keras.Operation) -> str:
    return (
        operation.kind if isinstance(operation, Source) else class_behind(type(operation)).__name__
    )


@dataclasses.dataclass
class Merger:
    steps: Sequence[int]  # in each recording
    shared: dict[Hashable, Any]  # the nodes without data, so that equal blocks compute them once
    fresh: Callable[[], list[Any]] | None = None  # gives the constants, if weights are among them
    limit: int | None = None  # of the steps, if a constant has an entry for each

    def __post_init__(self) -> None:
        self._constants = 0

    def axes(self, values: Sequence[Value]) -> Axes:
        return tuple(map(self._axis, zip(*(x.shape for x in values), strict=True)))

    def _axis(self, sizes: tuple[Any, ...]) -> Axis | Folded | int:
        first, second, last = sizes
        if None in sizes:
            raise Unstreamable("makes a tensor whose size Keras cannot tell")
        if first == last != second and first * BATCHES[1] == second * BATCHES[0]:
            return Axis.BATCH if sizes == BATCHES else Folded(first // BATCHES[0])
        if first == last:
            return first if first == second else Axis.MEMORY
        is_rows = sizes == tuple(b * n for b, n in zip(BATCHES, self.steps, strict=True))
        return Axis.ROWS if is_rows else Axis.TIME

    def length(self, values: Sequence[Value]) -> Any:
        sizes = zip(*(x.shape for x in values), strict=True)
        found = {own for own in sizes if self._axis(own) is Axis.TIME}
        if len(found) > 1:
            raise Unstreamable("relates steps to others of another length")
        return found.pop() if found else tuple(self.steps)

    def node(self, kind: str, like: Node, content: Any = None, *args: Any, **kwargs: Any) -> Node:
        """With the axes and dtype of `like`."""
        node = dataclasses.replace(like, kind=kind, content=content, args=args, kwargs=kwargs)
        if node.has_data or kind == "Fresh":
            return node
        leaves = keras.tree.flatten_with_path((args, kwargs))
        given = tuple((path, x if isinstance(x, Node) else describe(x)) for path, x in leaves)
        key = kind, like.axes, like.dtype, like.index, like.length, _described(content), given
        return self.shared.setdefault(key, node)

    def like(self, values: Sequence[Value], index: int | None = None) -> Node:
        return Node("", self.axes(values), values[0].dtype, index=index, length=self.length(values))

    def has_fixed_options(self, calls: Sequence[Call]) -> bool:
        """Whether the recordings agree in all that is not a tensor."""

        def options(call: Call) -> Any:
            leaves = keras.tree.flatten_with_path((call.args, call.kwargs))
            return _described(call.operation), [
                (p, isinstance(x, Value) or describe(x)) for p, x in leaves
            ]

        return all(options(call) == options(calls[0]) for call in calls[1:])

    def merged(self, calls: Sequence[Call], call: Call) -> list[Node]:
        """`call` is the first of `calls`, with a node for each tensor."""
        kind, operation = kind_of(call.operation), call.operation
        results = list(zip(*(values_in(own.outputs) for own in calls), strict=True))
        like = self.like(results[0])
        if kind == "Constant":
            return [self._constant([own.operation.content for own in calls], like)]
        if found := self._sized(kind, calls, call.args[0] if call.args else None, like):
            return [found]
        if kind in ("GetItem", "Slice") and nodes.varying(call.args[0].axes):
            raise Unstreamable(f"has the op `{kind}` along time or the batch")
        if not self.has_fixed_options(calls):
            raise Unstreamable(_FOLLOWS_LENGTH.format(kind))
        if isinstance(operation, Source):
            return [self.node(kind, like, operation.content)]
        if found := self._standard(kind, call, like):
            return [found]
        numbers = (
            [None] if len(results) == 1 and isinstance(call.outputs, Value) else range(len(results))
        )
        return [
            self.node(kind, self.like(own, index), operation, *call.args, **call.kwargs)
            for index, own in zip(numbers, results, strict=True)
        ]

    def _standard(self, kind: str, call: Call, like: Node) -> Node | None:
        """One form for the ops that do the same."""
        operation, inputs = call.operation, Node("", (), "", None, call.args, call.kwargs).inputs
        x = inputs[0]
        if kind in ("Einsum", "Matmul", "Outer"):
            return self.node("Einsum", like, nodes.equation_of(kind, operation, inputs), *inputs)
        if kind in _MOVES:
            numbers = keras.KerasTensor(tuple(range(1, len(x.axes) + 1)))
            order = [n - 1 for n in operation.compute_output_spec(numbers).shape]
            return self.node("Transpose", like, order, x)
        if kind == "Take" and operation.axis is None and len(inputs) == 2:
            if nodes.varying(x.axes):
                raise Unstreamable("has the op `Take` over all steps and sequences")
            flat = self.node("Reshape", Node("", (math.prod(x.axes),), x.dtype), None, x)  # type: ignore[arg-type]
            return self.node(kind, like, _Take(0), flat, inputs[1])
        if kind == "Softmax" and len(inputs) > 1:
            kept, flags = inputs[1], dataclasses.replace(inputs[1], dtype="bool", index=None)
            if kept.dtype != "bool":
                kept = self.node("Greater", flags, _is_greater, kept, 0.5)
            x = self.node(
                "Where", like, keras.ops.where, kept, x, -3e4 if x.dtype == "float16" else -1e9
            )
            return self.node(kind, like, operation, x)
        if isinstance(operation, Layer) and kind in ELEMENTWISE and kind != "ReLU":
            raise Unstreamable(f"hands the layer `{kind}` a tensor without steps or a batch")
        return None

    def _sized(self, kind: str, calls: Sequence[Call], x: Any, like: Node) -> Node | None:
        """For an op whose options are sizes."""
        if kind in (*_LEFT_AS_IS, *nodes.RESHAPES, "BroadcastTo"):
            x = x[0] if kind == "WithMask" else x
            own = "Broadcast" if kind == "BroadcastTo" else "Reshape"
            return x if x.axes == like.axes else self.node(own, like, None, x)
        if kind in ("Tile", "Repeat"):
            padded = (1,) * (len(like.axes) - len(x.axes)) + x.axes
            fits = len(padded) == len(like.axes) and all(
                a in (1, b) for a, b in zip(padded, like.axes, strict=True)
            )
            return self.node("Broadcast", like, None, x) if fits else None
        if kind in ("GetItem", "Slice"):
            return self._indexed([_key_of(call) for call in calls], x, like)
        return None

    def _indexed(self, keys: list[list[Any] | None], x: Node, like: Node) -> Node | None:
        """Each varying axis is taken whole. A fixed one may be a table, taken up to the length."""
        if None in keys:
            return None
        entries, key = list(zip(*keys, strict=True)), list[Any]()
        if x.kind == "Weight" and len(like.times) == 2:  # a mask that is kept as a weight
            is_corner = all(isinstance(own[0], slice) and not own[0].start for own in entries)
            is_whole = all(a in (b, Axis.TIME) for a, b in zip(like.axes, x.axes, strict=False))
            return (
                self.node("Table", like, x.content)
                if is_corner and is_whole and not x.content.trainable
                else None
            )
        for own in entries:
            axis = sum(k is not None for k in key)
            is_same = all(k == own[0] for k in own)
            if own[0] is None or (is_same and isinstance(x.axes[axis], int)):
                key.append(own[0])
                continue
            place = sum(not isinstance(k, int) for k in key)
            if not all(
                isinstance(k, slice) and k.step in (None, 1) and k.start == own[0].start
                for k in own
            ):
                return None
            if (
                isinstance(x.axes[axis], int)
                and like.axes[place] is Axis.TIME
                and (own[0].start or 0) >= 0
            ):
                steps = self.node(
                    "Positions",
                    Node("", (Axis.TIME,), "int32", length=like.length),
                    own[0].start or 0,
                )
                axes = (*x.axes[:axis], Axis.TIME, *x.axes[axis + 1 :])
                x = self.node(
                    "Take", Node("", axes, x.dtype, length=like.length), _Take(axis), x, steps
                )
            elif (
                own[0].start
                or x.axes[axis] != like.axes[place]
                or (x.axes[axis] is Axis.TIME and x.length != like.length)
            ):
                return None
            key.append(slice(None))
        if all(k is None or k == slice(None) for k in key):
            return x if x.axes == like.axes else self.node("Reshape", like, None, x)
        return self.node("GetItem", like, _Index(tuple(key)), x)

    def _constant(self, tensors: list[Any], like: Node) -> Node:
        number, self._constants = self._constants, self._constants + 1
        if self.fresh and like.times:
            raise Unstreamable("makes a table with raw ops on its weights")
        found, axes = list(map(_on_host, tensors)), list(like.axes)
        for axis, own in enumerate(axes):
            if not isinstance(own, int) and all((x == x.take([0], axis)).all() for x in found):
                found, axes[axis] = [x.take([0], axis) for x in found], 1
        table, small = found[-1], dataclasses.replace(like, axes=tuple(axes))
        agree = all(
            np.allclose(x, table[tuple(map(slice, x.shape))], atol=1e-6, equal_nan=True)
            for x in found
        )
        if set(nodes.varying(small.axes)) - {Axis.TIME} or len(small.times) > 2 or not agree:
            raise Unstreamable("computes with its length, or with random numbers")
        if self.fresh:
            node = self.node("Fresh", small, (self.fresh, number))
        elif (diagonals := _diagonals(table, small.times)) is not None:
            node = self.node("Diagonals", small, diagonals)
        else:
            self.limit = self.steps[-1] if small.times else self.limit
            node = self.node("Table" if small.times else "Constant", small, table)
        return node if node.axes == like.axes else self.node("Broadcast", like, None, node)


def _is_greater(x: Any, bound: float) -> Any:
    return arrays.cast(x, "float32") > bound


@dataclasses.dataclass(frozen=True)
class _Take:
    axis: int

    def __call__(self, table: Any, index: Any) -> Any:
        return arrays.take(table, index, self.axis)


@dataclasses.dataclass
class _Index:
    key: tuple[Any, ...]

    def __call__(self, x: Any) -> Any:
        return x[self.key]


def _key_of(call: Call) -> list[Any] | None:
    """With an entry for each axis, and None for each new one."""
    x, key = call.args
    if kind_of(call.operation) == "Slice":
        sizes = (
            zip(key, call.outputs.shape, strict=True)
            if isinstance(key, (list, tuple))
            else [(key, 0)]
        )
        key = [slice(start, start + size) if type(start) is int else start for start, size in sizes]
    key = list(key) if isinstance(key, (tuple, list)) else [key]
    if not all(k is None or k is ... or type(k) in (int, slice) for k in key):
        return None
    at = key.index(...) if ... in key else len(key)
    key[at : at + 1] = [slice(None)] * (x.rank - sum(type(k) in (int, slice) for k in key))
    return key


def _on_host(x: Any) -> np.ndarray:
    if isinstance(x, np.ndarray):
        return x
    return to_numpy(arrays.cast(x, "float32") if "16" in arrays.dtype(x) else x)


def _diagonals(table: np.ndarray, times: list[int]) -> np.ndarray | None:
    """Of a matrix that has one value on each, and the same on all that are far from the middle."""
    if len(times) != 2 or table.size != (count := table.shape[times[0]]) ** 2:
        return None
    table = table.reshape(count, count)
    found = np.concatenate([table[:0:-1, 0], table[0]])
    is_level = all((x == x[0]).all() for x in (found[: count // 2], found[-(count // 2) :]))
    return found if is_level and (table[1:, 1:] == table[:-1, :-1]).all() else None


def _described(content: Any) -> Hashable:
    if isinstance(content, np.ndarray):
        return content.shape, content.dtype.name, content.tobytes()
    if isinstance(content, Source):
        return content.kind, None if content.kind == "Constant" else _described(content.content)
    if isinstance(content, Layer):
        return id(vars(content))
    if isinstance(content, keras.Variable):
        return id(content)
    return describe(settings_of(content)) if isinstance(content, keras.Operation) else repr(content)
