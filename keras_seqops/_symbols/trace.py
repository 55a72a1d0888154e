"""The ops of one run of some code, in a form that all backends share."""

import dataclasses
import enum
import itertools
import math
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_seqops._symbols import field, mixing
from keras_seqops._symbols.elementwise import apply
from keras_seqops._symbols.field import Symbols, Unreadable

Shape = tuple[int, ...]
Noise = Callable[[int, Shape], Symbols]  # by the number of the draw
Watch = Callable[[int, list[Symbols], list[Symbols]], None]  # a node's number, inputs and results

_UNKNOWN = field.fresh("unknown", ())


class Ref(NamedTuple):
    """A tensor. On torch it is a view, so that writing to it shows in the others."""

    key: Hashable
    shape: Shape | None  # None if only a run can tell
    view: tuple[int, int, Shape] | None = None  # the size of the memory, the offset and the strides


class Kind(enum.Enum):
    CONSTANT = enum.auto()
    ELEMENTWISE = enum.auto()
    NOISE = enum.auto()
    OTHER = enum.auto()


class Meaning(NamedTuple):
    """What an op does. Without a `function`, each result depends on all of its inputs."""

    function: Callable[..., Any] | None = None
    kind: Kind = Kind.OTHER
    axes: Sequence[int] = ()  # of its first input, along which it combines elements
    run: Callable[..., Sequence[np.ndarray]] | None = None  # the op itself, for known inputs
    reach: int = 0  # how far apart the elements that it combines may be, if its options say that


class Node(NamedTuple):
    name: str
    meaning: Meaning
    inputs: Sequence[Ref]
    outputs: Sequence[Ref]


NOISE = Meaning(kind=Kind.NOISE)


def elementwise(name: str | Callable[..., Symbols]) -> Meaning:
    return Meaning(name if callable(name) else lambda *xs: apply(name, *xs), Kind.ELEMENTWISE)


def reduction(name: str, axes: Sequence[int]) -> Meaning:
    return Meaning(lambda x, *_: mixing.reduced(name, x, axes), axes=axes)


def along(name: Hashable, axes: Sequence[int], outputs: Sequence[Ref]) -> Meaning:
    def function(*xs: Symbols) -> list[Symbols]:
        return [mixing.along((name, i), axes, _shape(y), *xs) for i, y in enumerate(outputs)]

    return Meaning(function, axes=axes)


def _shape(ref: Ref) -> Shape:
    if ref.shape is None:
        raise Unreadable("makes a tensor whose shape depends on the data")
    return ref.shape


@dataclasses.dataclass
class Trace:
    nodes: list[Node] = dataclasses.field(default_factory=list)
    inputs: list[Ref] = dataclasses.field(default_factory=list)
    outputs: list[Ref] = dataclasses.field(default_factory=list)
    updates: list[Ref] = dataclasses.field(default_factory=list)  # of state that Keras does not own

    def add(self, name: str, meaning: Meaning, inputs: Sequence[Ref], shape: Shape | None) -> Ref:
        self.nodes.append(Node(name, meaning, inputs, [ref := Ref(object(), shape)]))
        return ref

    def constant(self, values: Any) -> Ref:
        x = field.numbers(values)
        return self.add("constant", Meaning(lambda: x, Kind.CONSTANT), [], x.shape)

    def weights(self, name: Hashable, shape: Sequence[int], axes: Sequence[int] = ()) -> Ref:
        return self.add(
            "weights", Meaning(lambda: field.weights(name, shape, axes)), [], tuple(shape)
        )

    def evaluate(
        self, inputs: Sequence[Symbols], noise: Noise, watch: Watch | None = None
    ) -> list[Symbols]:
        """The outputs and then the updates."""
        memory, draws = _Memory(), itertools.count()
        memory.write(self.inputs, inputs)
        for i, node in self._in_order(memory):
            xs = list(map(memory.read, node.inputs))
            if node.meaning.kind is Kind.NOISE:
                results = [noise(next(draws), _shape(y)) for y in node.outputs]
                if node.meaning.function:
                    results = [node.meaning.function(y, *xs) for y in results]
            else:
                results = _results(node, xs)
            if watch:
                watch(i, xs, results)
            memory.write(node.outputs, results)
        return list(map(memory.read, [*self.outputs, *self.updates]))

    def evaluate_only(
        self, nodes: Container[int], inputs: Sequence[Symbols], wanted: Container[tuple[int, int]]
    ) -> Iterator[Symbols]:
        """The `wanted` inputs of nodes. What the other nodes would give is one unknown symbol."""
        memory = _Memory()
        memory.write(self.inputs, inputs)

        def read(ref: Ref) -> Symbols:
            is_there = ref.key in memory
            return memory.read(ref) if is_there else np.broadcast_to(_UNKNOWN, _shape(ref))

        for i, node in self._in_order(memory):
            yield from (read(x) for j, x in enumerate(node.inputs) if (i, j) in wanted)
            if i in nodes:
                if any(math.prod(_shape(y)) > field.MOST_ELEMENTS for y in node.outputs):
                    raise Unreadable("makes a tensor that is too large to read")
                memory.write(node.outputs, _results(node, list(map(read, node.inputs))))

    def _in_order(self, memory: "_Memory") -> Iterator[tuple[int, Node]]:
        """Each node with its number. A tensor leaves `memory` after its last use."""
        last_use = {x.key: i for i, node in enumerate(self.nodes) for x in node.inputs}
        last_use |= {x.key: -1 for x in (*self.outputs, *self.updates)}
        for i, node in enumerate(self.nodes):
            yield i, node
            for key in {x.key for x in node.inputs if last_use[x.key] == i}:
                memory.pop(key, None)


def _results(node: Node, xs: list[Symbols]) -> list[Symbols]:
    function, run = node.meaning.function, node.meaning.run
    with np.errstate(all="ignore"):
        if run and all(not field.is_weights(x) and field.is_known(x).all() for x in xs):
            return list(map(field.numbers, run(*xs)))
        results = function and function(*xs)
        if results is None:
            pairs = enumerate(node.outputs)
            return [mixing.of_everything((node.name, i), _shape(y), *xs) for i, y in pairs]
    return results if isinstance(results, list) else [results]


class _Memory(dict[Hashable, Symbols]):
    def read(self, ref: Ref) -> Symbols:
        if ref.view is None:
            return self[ref.key]
        size, offset, strides = ref.view
        if ref.key not in self:
            self[ref.key] = field.fresh("unwritten", [size]).copy()
        if 0 in _shape(ref):
            return np.zeros(_shape(ref))
        return np.ndarray(
            _shape(ref), "float64", self[ref.key], 8 * offset, [8 * n for n in strides]
        )

    def write(self, refs: Sequence[Ref], values: Sequence[Symbols]) -> None:
        for ref, x in zip(refs, map(np.asarray, values), strict=True):
            if ref.shape not in (None, x.shape):
                fits = x.size == math.prod(_shape(ref))
                x = x.reshape(_shape(ref)) if fits else np.broadcast_to(x, _shape(ref))
            if ref.view is None:
                self[ref.key] = x
                continue
            if ref.key not in self and x.size == ref.view[0]:
                self[ref.key] = np.empty(x.size)
            self.read(ref)[...] = x
