"""Where code that runs the same ops may still act otherwise, beyond the widths that were read."""

import dataclasses
import math
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from keras_seqops._symbols import field
from keras_seqops._symbols.field import Symbols
from keras_seqops._symbols.trace import Kind, Ref, Shape, Trace
from keras_seqops._symbols.widths import SIZES, constants_of, varying

Place = tuple[int, int]  # the number of a node, and that of one of its inputs


@dataclasses.dataclass
class Numbers:
    """Where a run of a trace on symbols met known numbers, such as positions and masks."""

    nodes: set[int] = dataclasses.field(default_factory=set)  # whose results are all known
    uses: set[Place] = dataclasses.field(default_factory=set)  # the known inputs of the other nodes
    # For each elementwise node, by place: the shape of a known input, and its one value or None.
    operands: dict[int, dict[int, tuple[Shape, float | None]]] = dataclasses.field(
        default_factory=dict
    )
    patterned: set[Hashable] = dataclasses.field(default_factory=set)  # tensors not made by filling

    def note(self, trace: Trace, number: int, xs: list[Symbols], results: list[Symbols]) -> None:
        known = {i: x for i, x in enumerate(xs) if x.size and _is_known(x)}
        if all(map(_is_known, map(np.asarray, results))):
            self.nodes.add(number)
            node = trace.nodes[number]
            if any(x.key in self.patterned for x in node.inputs) or any(
                np.size(x) > SIZES and np.ptp(x) != 0 for x in results
            ):
                self.patterned.update(y.key for y in node.outputs)
        else:
            self.uses.update((number, i) for i in known)
        if trace.nodes[number].meaning.kind is Kind.ELEMENTWISE and len(xs) > 1:
            self.operands[number] = {
                i: (x.shape, x.flat[0] if np.ptp(x) == 0 else None) for i, x in known.items()
            }


def _is_known(x: Symbols) -> bool:
    return not field.is_weights(x) and bool(field.is_known(x).all())


def thresholds(short: Numbers, long: Numbers, read_up_to: int) -> set[int]:
    """The constants that meet a width or a position. Beyond one, the code may act otherwise."""
    a, b = short.operands, long.operands
    found = set[int]()
    for number in a.keys() & b.keys():
        pairs = list(zip(a[number].values(), b[number].values(), strict=False))
        # Arrays of positions have shown what lies within those that were read.
        least = 1 if all(math.prod(shape) == 1 for shape, _ in b[number].values()) else read_up_to
        for (_, x), (_, y) in pairs if a[number] != b[number] else ():
            if x and x == y and least < (size := max(abs(x), 1 / abs(x))) < 2**31:
                found.add(round(size))
    return found


def steady(traces: Sequence[Trace], short: Numbers, long: Numbers) -> set[Place]:
    """The numbers that are made of the width, and yet are equal at these two, as behind a clip."""
    moving, found = set[Hashable](), set[Place]()
    for i, (x, y) in enumerate(zip(*(trace.nodes for trace in traces), strict=True)):
        pairs = zip(x.inputs, y.inputs, strict=False)
        places = [j for j, (a, b) in enumerate(pairs) if b.key in moving or varying(a, b)]
        is_constant = y.meaning.kind is Kind.CONSTANT
        if i in long.nodes and (
            places or (is_constant and not field.are_same(*constants_of(x, y)))
        ):
            moving.update(ref.key for ref in y.outputs)
        for j in places:
            own = long.operands.get(i, {}).get(j, ((), None))
            if own[1] is not None and own == short.operands.get(i, {}).get(j):
                found.add((i, j))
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
    return any(len(varying(*pair)) > 1 for own in refs for pair in own)


def patterns_continue(
    traces: Sequence[Trace],
    inputs: Iterable[Sequence[Symbols]],
    numbers: Numbers,
    steady: set[Place],
    is_strict: bool,
) -> bool:
    """Whether the positions and masks of the second trace go on as they end in the first.

    That is narrower, and `numbers` are its own. The `steady` numbers must stay as they are. A
    pattern without a regular end has shown nothing by being regular, and so passes, as does a mask
    that is too large to compute. With `is_strict`, no mask passes unchecked.
    """
    nodes = list(zip(*(trace.nodes for trace in traces), strict=True))
    of_data = (x.name for i, (x, _) in enumerate(nodes) if i not in numbers.nodes)
    if is_strict and not {"tril", "triu"}.isdisjoint(of_data):  # torch masks without a tensor
        return False
    axes: dict[Place, list[int]] = {place: [] for place in steady}
    for i, j in numbers.uses:
        narrow, wide = (node.inputs[j] for node in nodes[i])
        own = sorted(varying(narrow, wide))
        if (own and narrow.key in numbers.patterned) or (is_strict and len(own) > 1):
            axes[i, j] = own
    axes = dict(sorted(axes.items()))
    refs = [*traces[1].inputs, *(y for i in numbers.nodes for y in nodes[i][1].outputs)]
    if not axes or max(map(_size, refs)) > field.MOST_ELEMENTS:
        return not axes or (max(map(len, axes.values())) > 1 and not is_strict)
    pairs = zip(traces, inputs, strict=True)
    found = (trace.evaluate_only(numbers.nodes, own, axes) for trace, own in pairs)
    for own, *both in zip(axes.values(), *found, strict=True):
        x, y = (np.moveaxis(each, own, range(len(own))) for each in both)
        if not own:
            is_regular, goes_on = True, field.are_same(x, y)
        elif len(own) == 1:
            start = _straight_from(x)
            is_regular, goes_on = start <= len(x) // 2, _straight_from(y) <= start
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
