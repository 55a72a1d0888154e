"""Compares the traces of one piece of code at two widths, or at two times."""

from collections.abc import Iterator, Sequence

import numpy as np

from keras_seqops._symbols import field
from keras_seqops._symbols.field import Symbols
from keras_seqops._symbols.trace import Kind, Node, Ref, Trace

SIZES = 8  # a constant of so few elements may hold a shape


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
        return field.are_same(x, y) or (x.size <= SIZES and follow(x, y))

    if not have_same_ops(a, b):
        return False
    sizes: list[tuple[int, int]] = []
    for ours, theirs in zip(a.nodes, b.nodes, strict=True):
        if ours.meaning.kind is Kind.CONSTANT and not are_alike_constants(
            *constants_of(ours, theirs)
        ):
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
        and (ours.meaning.kind is not Kind.CONSTANT or agree(*constants_of(ours, theirs)))
        for ours, theirs in zip(a.nodes, b.nodes, strict=True)
    )


def constants_of(*nodes: Node) -> Iterator[Symbols]:
    return (node.meaning.function() for node in nodes if node.meaning.function)


def _counts(x: Symbols) -> bool:
    """Whether it is one number throughout, or a range."""
    return bool(np.all(np.diff(x.ravel()) == _step(x)))


def _step(x: Symbols) -> float:
    return float(np.diff(x.ravel()[:2]).sum())


def first_op_along_time(a: Trace, b: Trace) -> str | None:
    for ours, theirs in zip(a.nodes, b.nodes, strict=False):
        if ours.name != theirs.name:
            return None
        if ours.meaning.kind is not Kind.OTHER or not ours.inputs:
            continue
        x, y = ours.inputs[0], theirs.inputs[0]
        axes = {axis % max(len(x.shape or ()), 1) for axis in ours.meaning.axes}
        if axes & varying(x, y) or (not ours.meaning.function and varying(x, y)):
            return ours.name
    return None


def varying(a: Ref, b: Ref) -> set[int]:
    pairs = zip(a.shape or (), b.shape or (), strict=False)
    return {axis for axis, (m, n) in enumerate(pairs) if m != n}
