"""Compares the traces of one piece of code at two widths, or at two times."""

import dataclasses
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence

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
    patterned: set[Hashable] = dataclasses.field(default_factory=set)  # tensors not made by filling

    def note(self, trace: Trace, number: int, xs: list[Symbols], results: list[Symbols]) -> None:
        known = {i: x for i, x in enumerate(xs) if x.size and _is_known(x)}
        if all(map(_is_known, map(np.asarray, results))):
            self.nodes.add(number)
            node = trace.nodes[number]
            if any(x.key in self.patterned for x in node.inputs) or any(
                np.size(x) > _SIZES and np.ptp(x) != 0 for x in results
            ):
                self.patterned.update(y.key for y in node.outputs)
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


def reach(short: Trace, long: Trace, widths: tuple[int, int]) -> int:
    """The distance over which the code may relate steps, which no shorter sequence would show.

    It comes of dilations, of steps that are added to the width, and of buffers of a fixed size.
    """
    a, b = widths

    def added(ours: Sequence[Ref], theirs: Sequence[Ref]) -> int:
        shapes = ((x.shape or (), y.shape or ()) for x, y in zip(ours, theirs, strict=False))
        sizes = (pair for x, y in shapes for pair in zip(x, y, strict=False))
        return max([0, *((m * b - n * a) // (n - m) for m, n in sizes if n > m)])

    total = 0
    for x, y in zip(short.nodes, long.nodes, strict=True):
        total += max(added(x.outputs, y.outputs) - added(x.inputs, y.inputs), y.meaning.reach)
        pairs = zip(map(_size, x.inputs), map(_size, y.inputs), strict=False)
        growing = [n for m, n in pairs if n > m]
        for ours, theirs in zip(x.outputs, y.outputs, strict=False) if len(growing) == 1 else ():
            if _room(ours) == _room(theirs) > growing[0]:
                total = max(total, _room(ours) * b // growing[0])
    return int(total)


def _size(x: Ref) -> int:
    return math.prod(x.shape or ())


def _room(x: Ref) -> int:
    return x.view[0] if x.view else _size(x)


def has_pairs(short: Trace, long: Trace) -> bool:
    """Whether some tensor has two time axes."""
    nodes = zip(short.nodes, long.nodes, strict=False)
    refs = (zip([*x.inputs, *x.outputs], [*y.inputs, *y.outputs], strict=False) for x, y in nodes)
    return any(len(_varying(*pair)) > 1 for own in refs for pair in own)


def patterns_continue(
    traces: Sequence[Trace], inputs: Iterable[Sequence[Symbols]], numbers: Numbers, is_strict: bool
) -> bool:
    """Whether the positions and masks of the second trace go on as they end in the first.

    That is narrower, and `numbers` are its own. A pattern without a regular end has shown nothing
    by being regular, and so passes, as does one that is too large. With `is_strict`, neither does
    if it has two time axes.
    """
    nodes = list(zip(*(trace.nodes for trace in traces), strict=True))
    of_data = (x.name for i, (x, _) in enumerate(nodes) if i not in numbers.nodes)
    if is_strict and not {"tril", "triu"}.isdisjoint(of_data):  # torch masks without a tensor
        return False
    axes = {}
    for i, j in sorted(numbers.uses):
        narrow, wide = (node.inputs[j] for node in nodes[i])
        own = sorted(_varying(narrow, wide))
        if (own and narrow.key in numbers.patterned) or (is_strict and len(own) > 1):
            axes[i, j] = own
    sizes = (_size(y) for i in numbers.nodes for y in nodes[i][1].outputs)
    if not axes or max(sizes, default=0) > field.MOST_ELEMENTS:
        return not (is_strict and axes)
    pairs = zip(traces, inputs, strict=True)
    found = (trace.evaluate_only(numbers.nodes, own, axes) for trace, own in pairs)
    for own, *both in zip(axes.values(), *found, strict=True):
        x, y = (np.moveaxis(each, own, range(len(own))) for each in both)
        if len(own) == 1:
            is_regular, goes_on = (
                _straight_from(x) <= len(x) // 2,
                _straight_from(y) <= _straight_from(x),
            )
        elif len(own) == 2 and x.shape[1] == len(x) and y.shape[1] == len(y):
            is_regular = len(np.unique(x)) <= 2 and _has_diagonals_of(x, x)
            goes_on = (is_regular or is_strict) and _has_diagonals_of(x, y)
        else:
            is_regular = goes_on = False
        if not goes_on and (is_regular or (is_strict and len(own) > 1)):
            return False
    return True


def _straight_from(x: Symbols) -> int:
    """The step from which on it is constant, or changes at a constant rate."""
    with np.errstate(invalid="ignore"):
        is_bent = abs(np.diff(x, 2, 0)) > 1e-6 * (abs(x[2:]) + abs(x[:-2]))
    is_bent |= np.isinf(x[2:]) != np.isinf(x[:-2])
    return int(np.nonzero(is_bent)[0].max(initial=-1)) + 1


def _has_diagonals_of(narrow: Symbols, wide: Symbols) -> bool:
    """Further out, it must repeat the outermost."""
    count, steps = len(narrow), np.arange(len(wide))
    diagonals = np.concatenate([narrow[:0:-1, 0], narrow[0]])
    ahead = np.clip(steps - steps[:, None], 1 - count, count - 1)
    return np.array_equal(wide, diagonals[ahead + count - 1])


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
