"""Which axes of unknown results are time, and how their lengths follow from the input's."""

import bisect
from collections.abc import Callable, Sequence
from typing import NamedTuple

from keras_seqops._models.program.timelines import Resize, Timeline

Shape = tuple[int, ...]
_WIDEST = 2**13


class Lineage(NamedTuple):
    """A timeline by the way to it from a root, so that it can be found again in another plan."""

    root: int
    resizes: tuple[Resize, ...]

    @classmethod
    def of(cls, timeline: Timeline, roots: list[Timeline]) -> "Lineage":
        if timeline.parent is None:
            return cls(roots.index(timeline), ())
        above = cls.of(timeline.parent, roots)
        return cls(above.root, (*above.resizes, timeline.resize))

    def found(self, roots: Sequence[Timeline]) -> Timeline:
        timeline = roots[self.root]
        for resize in self.resizes:
            timeline = timeline.resized(resize)
        return timeline

    def length(self, of_roots: Sequence[int]) -> int:
        n = of_roots[self.root]
        for resize in self.resizes:
            n = max(resize(n), 0) if n else 0
        return n


# By axis. A number stands for a timeline whose lengths only a run can tell. None has no batch axis.
Form = dict[int, Lineage | int] | None


class Observer(NamedTuple):
    """A width is a length of the first operand, with lengths of the roots to match."""

    tried_widths: list[int]
    lineages: list[Lineage]  # of the operands
    roots_at: Callable[[int], tuple[int, ...]]
    shapes_at: Callable[[int], list[Shape] | None]  # of the results for one sequence


def forms_of(
    observer: Observer, twice: list[Shape], stock: Sequence[Sequence[int | None]]
) -> list[Form]:
    """`twice` are the shapes for two of the widest sequence, and `stock` those in the graph."""
    seen = [observer.shapes_at(width) or [] for width in observer.tried_widths]
    irregular: dict[tuple[int, ...], int] = {}
    forms: list[Form] = []
    for i, shapes in enumerate(zip(*seen, strict=True)):
        ranks = {len(shape) for shape in shapes}
        if len(ranks) > 1 or shapes[-1][:1] != (1,) or twice[i] != (2, *shapes[-1][1:]):
            forms.append(None)
            continue
        forms.append(form := {})
        for axis in range(1, ranks.pop()):
            sizes = tuple(shape[axis] for shape in shapes)
            known = stock[i][axis] if len(stock[i]) == len(shapes[0]) else None
            if set(sizes) != {known} and (found := _follows(observer, i, axis, sizes)) is not False:
                form[axis] = found or irregular.setdefault(sizes, len(irregular))
    return forms


def _follows(
    observer: Observer, i: int, axis: int, sizes: tuple[int, ...]
) -> Lineage | bool | None:
    """False for a constant, and None for what no formula gives."""

    def holds(lineage: Lineage) -> bool:
        return sizes == tuple(
            lineage.length(observer.roots_at(width)) for width in observer.tried_widths
        )

    def size(width: int) -> int | None:
        shapes = observer.shapes_at(width)
        return shapes and shapes[i][axis]  # type: ignore[return-value]

    if found := next(filter(holds, observer.lineages), None):
        return found
    top = observer.tried_widths[-1]
    first = _next_jump(size, top)
    if first is None:
        return False if len(set(sizes)) == 1 else None
    second = _next_jump(size, first)
    if second is None:
        return None
    period, at_first, own = second - first, size(first) or 0, observer.lineages[0]
    jump = (size(second) or 0) - at_first
    # Counting the periods from the shortest sequence that has a result keeps the count positive.
    periods = max((at_first - 1) // jump + 1, (first - 1) // period + 1) if jump > 0 else 0
    resizes = Resize(1, periods * period - first, period), Resize(jump, at_first - periods * jump)
    fitted = Lineage(own.root, (*own.resizes, *resizes))
    return fitted if jump > 0 and holds(fitted) else None


def _next_jump(size: Callable[[int], int | None], start: int) -> int | None:
    """The least width beyond `start` at which the size is another."""
    before, low, step = size(start), start, 1
    while start + step <= _WIDEST:
        now = size(start + step)
        if now not in (None, before):
            widths = range(low + 1, start + step + 1)
            return widths[bisect.bisect(widths, False, key=lambda n: size(n) not in (None, before))]
        low, step = start + step if now is not None else low, step * 2
    return None
