"""An expression that has not become a step yet, and how each op treats the axes of its inputs.

A node is *flat* if it has at most one time axis and each step is a function of that step and its
position. It then runs on packed rows. Any other runs stream by stream, and each of its time axes
has a *side*: the steps of the chunk, or those that they attend to.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from keras_seqops._models.program.steps import filler
from keras_seqops._models.rules.arithmetic import ELEMENTWISE
from keras_seqops._models.rules.products import spelled_out
from keras_seqops._models.rules.stepwise import as_axes
from keras_seqops._models.streaming.chunked import Unstreamable


class Axis(enum.Enum):
    BATCH = enum.auto()
    TIME = enum.auto()
    ROWS = enum.auto()  # the batch and time in one
    MEMORY = enum.auto()  # of any size, in an input that does not come in chunks


class Folded(NamedTuple):
    """The batch and a fixed axis in one, as when each head counts as a sequence."""

    size: int


class Side(enum.Enum):
    QUERY = enum.auto()
    KEY = enum.auto()


Axes = tuple[Axis | Folded | int, ...]
Sides = tuple[Side, ...]

REDUCTIONS = {"Sum", "Mean", "Max", "Amax", "Min", "Amin", "Any", "All", "Logsumexp", "Prod"}
REDUCTIONS |= {"Var", "Std", "Norm", "Argmax", "Argmin"}
RESHAPES = {"Reshape", "ExpandDims", "Squeeze", "Identity"}
TRIANGLES = {"Tril", "Triu"}
_ALONG_AXIS = {"Concatenate", "Split", "Repeat", "Roll", "Flip", "Softmax", "LogSoftmax", "Sort"}
_ALONG_AXIS |= {"Argsort", "Cumsum", "Cumprod", "Normalize", "TakeAlongAxis", "Glu", *REDUCTIONS}
_ALONG_AXIS |= {"LayerNormalization", "RMSNormalization", "Take"}
_ALONG_LAST = {"Dense", "TopK", "Activation"}
_ANY_AXES = {"Transpose", "Broadcast", "Stack", "OneHot", "Embedding", "GetItem", *ELEMENTWISE}


@dataclasses.dataclass(eq=False)
class Node:
    kind: str  # the class of its op, or one of ours
    axes: Axes
    dtype: str
    content: Any = None  # its op or layer, slot, array, equation or order of axes
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    index: int | None = None  # among several results
    length: Any = None  # tells apart time axes of different lengths

    @functools.cached_property
    def inputs(self) -> list["Node"]:
        found = list[Node]()
        self.filled(found.append)
        return found

    @functools.cached_property
    def filled(self) -> Callable[[Callable[["Node"], Any]], Any]:
        """Gives its arguments, with what a function gives for each node among them."""
        return filler((self.args, self.kwargs), Node)

    @functools.cached_property
    def times(self) -> list[int]:
        return [i for i, axis in enumerate(self.axes) if axis in (Axis.TIME, Axis.ROWS)]

    @functools.cached_property
    def sources(self) -> frozenset[str]:
        """The kinds of the nodes without inputs that it comes of."""
        return frozenset().union(*(x.sources for x in self.inputs)) or frozenset([self.kind])

    @functools.cached_property
    def has_data(self) -> bool:
        return not self.sources.isdisjoint(["Packed", "Plain", "Carry"])

    @functools.cached_property
    def is_flat(self) -> bool:
        if len(self.times) > 1 or not all(x.is_flat for x in self.inputs):
            return False
        if self.times and ("Plain" in self.sources or Axis.MEMORY in self.axes):
            return False
        return not self.inputs or _keeps_apart(self)

    @property
    def has_lead(self) -> bool:
        """Whether its first axis can hold the streams."""
        return self.axes[:1] in ((Axis.BATCH,), (1,))

    @functools.cached_property
    def shift(self) -> float | None:
        """By how much it grows when all positions grow by 1. None if that is not one number."""
        if self.has_data or self.kind == "Table":
            return None
        if not self.inputs:
            return int(self.kind == "Positions" and bool(self.times))
        shifts = [x.shift if isinstance(x, Node) else 0 for x in self.args]
        if all(x.shift == 0 for x in self.inputs):
            return 0
        if None in shifts or len(self.inputs) > len(self.args):
            return None
        return _shifted(self, shifts)


def _shifted(node: Node, shifts: list[Any]) -> float | None:
    kind, first, last = node.kind, shifts[0], shifts[-1]
    if kind in (*RESHAPES, "Transpose", "Broadcast", "Cast", "ConvertToTensor"):
        return None if node.dtype == "bool" else first
    if kind in ("Greater", "GreaterEqual", "Less", "LessEqual", "Equal", "NotEqual"):
        return 0 if first == last else None
    return {"Add": first + last, "Subtract": first - last, "Negative": -first}.get(kind)


def varying(axes: Axes) -> list[Axis]:
    found = [Axis.BATCH if isinstance(x, Folded) else x for x in axes if not isinstance(x, int)]
    return [x for axis in found for x in ([Axis.BATCH, Axis.TIME] if axis is Axis.ROWS else [axis])]


def size_of(axis: Axis | Folded | int, sizes: dict[Any, Any]) -> Any:
    return sizes[Axis.BATCH] * axis.size if isinstance(axis, Folded) else sizes.get(axis, axis)


def _pattern(axes: Axes) -> list[Any]:
    """The varying axes, with the product of the fixed ones between them."""
    result: list[Any] = [1]
    for axis in axes:
        if isinstance(axis, int):
            result[-1] *= axis
        else:
            result += [x for own in varying((axis,)) for x in (own, 1)]
            result[-1] = getattr(axis, "size", 1)
    return result


def worked_along(node: Node) -> list[int]:
    """The axes of its first input."""
    rank = len(node.inputs[0].axes)
    axis = -1 if node.kind in _ALONG_LAST else getattr(node.content, "axis", None)
    return list(range(rank)) if axis is None else [own % max(rank, 1) for own in as_axes(axis)]


def _keeps_apart(node: Node) -> bool:
    """Whether the op leaves each step and each sequence to itself."""
    x = node.inputs[0]
    if not any(varying(each.axes) for each in (node, *node.inputs)):
        return True
    if node.kind in RESHAPES:
        return _pattern(x.axes) == _pattern(node.axes)
    if node.kind == "Einsum":
        terms, result = node.content
        pairs = (
            pair
            for term, x in zip(terms, node.inputs, strict=True)
            for pair in zip(term, x.axes, strict=True)
        )
        return all(letter in result for letter, axis in pairs if not isinstance(axis, int))
    if node.kind in _ALONG_AXIS | _ALONG_LAST:
        return all(isinstance(x.axes[axis], int) for axis in worked_along(node) if x.axes)
    return node.kind in _ANY_AXES


def equation_of(kind: str, operation: Any, inputs: list[Node]) -> tuple[list[str], str]:
    """The letters of each input of a product, and of its result."""
    ranks = [len(x.axes) for x in inputs]
    if kind == "Matmul":
        first, second = ("...ij" if ranks[0] > 1 else "j"), ("...jk" if ranks[1] > 1 else "j")
        equation = f"{first},{second}->..." + "i" * (ranks[0] > 1) + "k" * (ranks[1] > 1)
    else:
        equation = "i,j->ij" if kind == "Outer" else operation.subscripts
    found = spelled_out(equation, ranks)
    if found is None or any(
        len(set(t)) != n or len(t) != n for t, n in zip(found[0], ranks, strict=True)
    ):
        raise Unstreamable(f"has the equation {equation!r}, which we do not read")
    return found


def operands(node: Node, sides: Sides) -> Iterator[tuple[Node, Sides]]:
    """Of a node that is not flat: each input with its sides. An axis that it sums is the keys'."""
    by_axis = dict(zip(node.times, sides, strict=True))
    for number, x in enumerate(node.inputs):
        found = [
            by_axis.get(place, Side.KEY) if place is not None else Side.KEY
            for place in _places(node, number)
        ]
        if len(set(found)) < len(found) or Axis.ROWS in x.axes:
            raise Unstreamable(f"has the op `{node.kind}` over several time axes")
        yield x, tuple(found)


def _places(node: Node, number: int) -> list[int | None]:
    """For each time axis of an input, the axis of the result that it becomes."""
    x, kind = node.inputs[number], node.kind
    if kind in ELEMENTWISE or kind in ("Broadcast", *TRIANGLES):
        return [axis + len(node.axes) - len(x.axes) for axis in x.times]
    if kind == "Transpose":
        return [node.content.index(axis) for axis in x.times]
    if kind == "Einsum":
        terms, result = node.content
        letters = dict(zip(terms[number], x.axes, strict=True))
        if all(c in result for c, axis in letters.items() if Axis.BATCH in varying((axis,))):
            return [
                result.index(c) if c in result else None
                for c in (terms[number][a] for a in x.times)
            ]
    elif kind in REDUCTIONS or kind == "Softmax":
        gone = worked_along(node)
        if Axis.BATCH not in varying(tuple(x.axes[axis] for axis in gone)):
            rest = iter(node.times)
            return [None if axis in gone and kind != "Softmax" else next(rest) for axis in x.times]
    elif kind in RESHAPES and _keeps_apart(node):
        return list(node.times)
    elif kind == "Embedding" or (
        kind == "Take" and not varying(node.inputs[0].axes) and worked_along(node) == [0]
    ):
        return list(x.times)
    raise Unstreamable(f"has the op `{kind}` along time or the batch, which needs the future")


def summed_axes(node: Node, number: int) -> list[int]:
    """The axes of an input, among those of time and memory, that the op combines."""
    x = node.inputs[number]
    if node.kind == "Einsum":
        gone = [i for i, c in enumerate(node.content[0][number]) if c not in node.content[1]]
    else:
        gone = worked_along(node) if node.kind in REDUCTIONS or node.kind == "Softmax" else []
    return [axis for axis in gone if x.axes[axis] in (Axis.TIME, Axis.MEMORY)]


def walk(node: Node, sides: Sides) -> Iterator[tuple[Node, Sides]]:
    """It and all nodes behind it, down to the flat ones. Each comes once."""
    todo, seen = [(node, sides)], set()
    while todo:
        if (pair := todo.pop()) not in seen:
            seen.add(pair)
            yield pair
            todo += [] if pair[0].is_flat else operands(*pair)


def leaves(node: Node) -> list[Node]:
    """The nodes without inputs that it comes of."""
    todo, seen = [node], dict[Node, None]()
    while todo:
        if (x := todo.pop()) not in seen:
            seen[x] = None
            todo += x.inputs
    return [x for x in seen if not x.inputs]
