"""Shows which keys a query may depend on, by bounds on masks and scores that hold for any data."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_seqops._backends import arrays
from keras_seqops._models.streaming.chunked import Unstreamable
from keras_seqops._models.streaming.inlined import nodes
from keras_seqops._models.streaming.inlined.evaluation import Evaluation
from keras_seqops._models.streaming.inlined.nodes import Axis, Node, Side, Sides

Interval = tuple[Any, Any]  # the least and the largest value, each for (queries, keys)
Hidden = Callable[["Bounds"], Any]  # for (queries, keys)

REACH = 2**16  # the most steps by which a mask is followed ahead and back
LOW = -9e3  # a score that a mask has lowered by 10,000
_FREE = {"bool": (0.0, 1.0), "int": (0.0, 2.0**31), "float": (-1e3, 1e3)}
_SAME = {*nodes.RESHAPES, "Transpose", "Broadcast", "ConvertToTensor", "Copy", "StopGradient"}
_FUTURE = "attends to later steps. Only attention with a causal mask does not"


@dataclasses.dataclass
class Bounds:
    """Unless it `is_exact`, it looks only at what is the same wherever the queries are."""

    queries: np.ndarray
    keys: np.ndarray
    is_exact: bool

    def __post_init__(self) -> None:
        sides = {Side.QUERY: self.queries, Side.KEY: self.keys}
        places = {
            side: arrays.as_index(arrays.convert(x[None], "int32")) for side, x in sides.items()
        }
        self._evaluation, self._known = Evaluation(places), dict[Any, Interval]()

    def of(self, node: Any, sides: Sides) -> Interval:
        if not isinstance(node, Node):
            number = np.clip(np.asarray(node, "float64"), -1e30, 1e30)
            return number.min(), number.max()
        if (node, sides) not in self._known:
            self._known[node, sides] = self._of(node, sides)
        return self._known[node, sides]

    def _of(self, node: Node, sides: Sides) -> Interval:
        free = _FREE[next(kind for kind in _FREE if kind in node.dtype)]
        is_fixed = node.sources <= {"Positions", "Table", "Diagonals", "Constant"}
        if is_fixed and (self.is_exact or node.shift == 0) and _is_pointwise(node, sides):
            return self._values(node, sides)
        if not node.inputs or node.is_flat:
            return (-(2.0**31), 2.0**31) if is_fixed and node.dtype != "bool" else free
        found = (self.of(*pair) for pair in nodes.operands(node, sides))
        given = [
            next(found) if isinstance(x, Node) else self.of(x, ())
            for x in (*node.args, *node.kwargs.values())
            if isinstance(x, (Node, int, float))
        ]
        if node.kind in nodes.TRIANGLES:
            above = (self.keys - self.queries[:, None]) * (1 if sides[0] is Side.QUERY else -1)
            kept = above <= node.content.k if node.kind == "Tril" else above >= node.content.k
            return given[0][0] * kept, given[0][1] * kept
        is_free = all(np.ndim(low) == np.ndim(high) == 0 for low, high in given)
        if is_free and node.kind not in ("FullLike", *_SAME):
            return free
        return _combined(node, given, free)

    def _values(self, node: Node, sides: Sides) -> Interval:
        x = arrays.cast(self._evaluation.by_stream(node, sides), "float32")
        x = np.nan_to_num(keras.ops.convert_to_numpy(x).astype("float64"), nan=1e30).clip(
            -1e30, 1e30
        )
        own = {side: axis + 1 - node.has_lead for side, axis in zip(sides, node.times, strict=True)}
        x = np.moveaxis(x, [own[side] for side in Side if side in own], range(len(own)))
        x = x.reshape(*x.shape[: len(own)], -1)
        missing = [i for i, side in enumerate(Side) if side not in own and own]
        return np.expand_dims(x.min(-1), missing), np.expand_dims(x.max(-1), missing)


def _is_pointwise(node: Node, sides: Sides) -> bool:
    return not any(
        Axis.MEMORY in x.axes or any(nodes.summed_axes(x, i) for i in range(len(x.inputs)))
        for x, _ in nodes.walk(node, sides)
    )


def is_false(x: Interval) -> Any:
    return (np.asarray(x[0]) == 0) & (x[1] == 0)


def is_true(x: Interval) -> Any:
    return (np.asarray(x[0]) > 0) | (x[1] < 0)


def _truth(sure: Any, never: Any) -> Interval:
    return sure * 1.0, 1.0 - never


def _combined(node: Node, given: list[Interval], free: Interval) -> Interval:
    kind, a, b = node.kind, given[0], given[-1]
    if kind == "Cast" and node.dtype == "bool":
        return _truth(is_true(a), is_false(a))
    if kind in _SAME or kind == "Cast":
        return (np.floor(a[0]), np.ceil(a[1])) if "int" in node.dtype else a
    if kind == "FullLike":
        return b
    if kind in ("Add", "Minimum", "Maximum"):
        function = getattr(np, kind.lower())
        return function(a[0], b[0]), function(a[1], b[1])
    if kind in ("Subtract", "Negative"):
        a = (0, 0) if kind == "Negative" else a
        return a[0] - b[1], a[1] - b[0]
    if kind in ("Divide", "TrueDivide") and np.all(is_true(b)):
        kind, b = "Multiply", (1 / b[1], 1 / b[0])
    if kind == "Multiply":
        corners = np.broadcast_arrays(*(x * y for x, y in itertools.product(a, b)))
        return np.min(corners, 0), np.max(corners, 0)
    if kind == "Where":
        x, y = given[1:]
        either = np.minimum(x[0], y[0]), np.maximum(x[1], y[1])
        low, high = (
            np.where(is_true(a), p, np.where(is_false(a), q, r))
            for p, q, r in zip(x, y, either, strict=True)
        )
        return low, high
    if kind in ("Equal", "NotEqual"):
        same, apart = (a[0] == b[1]) & (a[1] == b[0]), (a[0] > b[1]) | (a[1] < b[0])
        return _truth(same, apart) if kind == "Equal" else _truth(apart, same)
    if kind in ("Greater", "Less"):
        a, b = (a, b) if kind == "Greater" else (b, a)
        return _truth(a[0] > b[1], a[1] <= b[0])
    if kind == "LogicalAnd":
        return _truth(is_true(a) & is_true(b), is_false(a) | is_false(b))
    if kind == "LogicalOr":
        return _truth(is_true(a) | is_true(b), is_false(a) & is_false(b))
    if kind in ("LogicalNot", "Invert"):
        return _truth(is_false(a), is_true(a))
    is_zero = {"Exp": a[1] < -200, "Softmax": a[1] <= LOW}.get(kind, False)
    if kind in ("Divide", "TrueDivide", "DivideNoNan", "Square", "Relu"):
        is_zero = is_false(a)
    return np.where(is_zero, 0, free[0]), np.where(is_zero, 0, free[1])


def on_diagonal() -> Bounds:
    return Bounds(np.array([REACH]), np.array([REACH]), is_exact=False)


def window_of(is_hidden: Hidden, longest: int) -> int | None:
    """How many steps a query may see, with its own; None for all. Raises if it sees a later one."""
    keys = np.arange(2 * REACH + 1)
    seen = ~np.broadcast_to(is_hidden(Bounds(keys[[REACH]], keys, False)), (1, len(keys)))[0]
    if not seen[REACH + 1 :].any():
        return None if seen[0] else int(REACH + 1 - np.append(seen[:REACH], True).argmax())
    for bounds in _blocks(longest):
        if (~is_hidden(bounds) & (bounds.keys > bounds.queries[:, None])).any():
            raise Unstreamable(_FUTURE)
    return None


def _blocks(count: int) -> Iterator[Bounds]:
    for start in range(0, count, 2**8):
        yield Bounds(np.arange(start, min(start + 2**8, count)), np.arange(count), True)
