"""Compares the traces of one piece of code at two widths, or at two times."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from keras_seqops._symbols import field
from keras_seqops._symbols.field import Symbols
from keras_seqops._symbols.trace import Kind, Node, Ref, Shape, Trace

_SIZES = 8  # a constant of so few elements may hold a shape


@dataclasses.dataclass
class Numbers:
    """Where a run of a trace on symbols met known numbers, such as positions and masks."""

    nodes: set[int] = dataclasses.field(default_factory=set)  # whose results are all known
    # The known inputs of the other nodes, by node and place.
    uses: set[tuple[int, int]] = dataclasses.field(default_factory=set)
    # For each elementwise node: the shape of each known input, and its one value or None.
    operands: dict[int, list[tuple[Shape, float | None]]] = dataclasses.field(default_factory=dict)

    def note(self, trace: Trace, number: int, xs: list[Symbols], results: list[Symbols]) -> None:
        known = {i: x for i, x in enumerate(xs) if x.size and _is_known(x)}
        if all(map(_is_known, map(np.asarray, results))):
            self.nodes.add(number)
        else:
            self.uses.update((number, i) for i in known)
        if trace.nodes[number].meaning.kind is Kind.ELEMENTWISE and len(xs) > 1:
            values = [(x.shape, x.flat[0] if np.ptp(x) == 0 else None) for x in known.values()]
            self.operands[number] = values


def _is_known(x: Symbols) -> bool:
    return not field.is_weights(x) and bool(field.is_known(x).all())


def have_same_ops(a: Trace, b: Trace) -> bool:
    return [node.name for node in a.nodes] == [node.name for node in b.nodes]


def are_alike(a: Trace, b: Trace, widths: Sequence[tuple[int, int]]) -> bool:
    """Whether they differ only in sizes, and each size follows one of the widths."""

    def follow(x: np.ndarray, y: np.ndarray) -> bool:
        fits = x == y
        for m, n in widths:
            fits |= (x * n == y * m) | (x * n * n == y * m * m) | (abs(y - x) == abs(n - m))
        return bool(fits.all())

    def are_alike_constants(x: Symbols, y: Symbols) -> bool:
        if x.shape != y.shape:
            return _counts(x) and _counts(y) and _step(x) == _step(y)
        return field.are_same(x, y) or (x.size <= _SIZES and follow(x, y))

    if not have_same_ops(a, b):
        return False
    sizes: list[tuple[int, int]] = []
    for ours, theirs in zip(a.nodes, b.nodes, strict=True):
        if ours.meaning.kind is Kind.CONSTANT and not are_alike_constants(*_values(ours, theirs)):
            return False
        for x, y in zip(
            [*ours.inputs, *ours.outputs], [*theirs.inputs, *theirs.outputs], strict=False
        ):
            sizes += zip(x.shape or (), y.shape or (), strict=False)
    return follow(*np.array(sizes, "float64").reshape(-1, 2).T)


def differ_only_in_factors(a: Trace, b: Trace) -> bool:
    """At one width. Whole numbers may be compared or index, so those must be equal."""

    def agree(x: Symbols, y: Symbols) -> bool:
        return field.are_same(x, y) or (x.size == y.size == 1 and bool(x % 1 > 0 < y % 1))

    return have_same_ops(a, b) and all(
        [x.shape for x in ours.inputs] == [x.shape for x in theirs.inputs]
        and (ours.meaning.kind is not Kind.CONSTANT or agree(*_values(ours, theirs)))
        for ours, theirs in zip(a.nodes, b.nodes, strict=True)
    )


def _values(*nodes: Node) -> Iterator[Symbols]:
    return (node.meaning.function() for node in nodes if node.meaning.function)


def _counts(x: Symbols) -> bool:
    """Whether it is one number throughout, or a range."""
    return bool(np.all(np.diff(x.ravel()) == _step(x)))


def _step(x: Symbols) -> float:
    return float(np.diff(x.ravel()[:2]).sum())


def thresholds(short: Numbers, long: Numbers, read_up_to: int) -> set[int]:
    """The constants that meet a width or a position. Beyond one, the code may act otherwise."""
    a, b = short.operands, long.operands
    found = set[int]()
    for number in a.keys() & b.keys():
        pairs = list(zip(a[number], b[number], strict=False))
        # Arrays of positions have shown what lies within those that were read.
        least = 1 if all(math.prod(shape) == 1 for shape, _ in b[number]) else read_up_to
        for (_, x), (_, y) in pairs if a[number] != b[number] else ():
            if x and x == y and least < (size := max(abs(x), 1 / abs(x))) < 2**31:
                found.add(round(size))
    return found


def masks_continue(
    traces: Sequence[Trace], inputs: Iterable[Sequence[Symbols]], numbers: Numbers
) -> bool:
    """Whether each mask of the second trace goes on as it ends in the first, which is narrower.

    A mask is any known tensor with two time axes. `numbers` are those of the first trace.
    """
    nodes = list(zip(*(trace.nodes for trace in traces), strict=True))
    axes = {(i, j): _varying(*(node.inputs[j] for node in nodes[i])) for i, j in numbers.uses}
    wanted = sorted(place for place, own in axes.items() if len(own) > 1)
    for i, pair in enumerate(nodes):  # on torch these mask the data without a tensor
        if pair[0].name in ("tril", "triu") and i not in numbers.nodes:
            return False
    if not wanted:
        return True
    if any(math.prod(nodes[i][1].inputs[j].shape or ()) > field.MOST_ELEMENTS for i, j in wanted):
        return False
    pairs = zip(traces, inputs, strict=True)
    found = (trace.evaluate_only(numbers.nodes, own, wanted) for trace, own in pairs)
    for place, *masks in zip(wanted, *found, strict=True):
        narrow, wide = (np.moveaxis(x, sorted(axes[place])[-2:], (0, 1)) for x in masks)
        count, steps = len(narrow), np.arange(len(wide))
        if len(axes[place]) > 2 or narrow.shape[1] != count or wide.shape[1] != len(wide):
            return False
        diagonals = np.concatenate([narrow[:0:-1, 0], narrow[0]])
        ahead = np.clip(steps - steps[:, None], 1 - count, count - 1)
        if not np.array_equal(wide, diagonals[ahead + count - 1]):
            return False
    return True


def first_op_along_time(a: Trace, b: Trace) -> str | None:
    for ours, theirs in zip(a.nodes, b.nodes, strict=False):
        if ours.name != theirs.name:
            return None
        if ours.meaning.kind is not Kind.OTHER or not ours.inputs:
            continue
        x, y = ours.inputs[0], theirs.inputs[0]
        axes = {axis % max(len(x.shape or ()), 1) for axis in ours.meaning.axes}
        if axes & _varying(x, y) or (not ours.meaning.function and _varying(x, y)):
            return ours.name
    return None


def _varying(a: Ref, b: Ref) -> set[int]:
    pairs = zip(a.shape or (), b.shape or (), strict=False)
    return {axis for axis, (m, n) in enumerate(pairs) if m != n}
