"""The shapes of the results of some code, as examples of a few lengths show them."""

import bisect
import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_seqops._models.fallback import examples, proofs
from keras_seqops._models.fallback.arrangement import Arrangement, RootLengths
from keras_seqops._models.fallback.forms import Form, Lineage, Observer, Shape, forms_of
from keras_seqops._models.fallback.samples import Roles, sample_of
from keras_seqops._models.fallback.subgraph import Subgraph
from keras_seqops._models.graph.calls import values_in

# The longest sequence of the first reading. Its size must not be that of any other axis.
_TOPS = 17, 19, 11, 7, 5, 67, 64, 16, 263, 1031, 4096


class Shapes:
    """Widths count the steps of the first operand. The code has a result at the `tried_widths`."""

    def __init__(self, subgraph: Subgraph, roles: Roles) -> None:
        self.sample = sample_of(subgraph, roles)
        self.tried_widths: list[int] = []
        self.lengths_may_differ = True  # between roots
        self.has_holes: set[int] = set()  # the results whose own masks leave out real steps
        self.forms = self._traced_forms(subgraph) or self._declared_forms(subgraph)
        if self.tried_widths and subgraph.masked:
            self.has_holes = self._guessed_holes(subgraph)

    def example(self, subgraph: Subgraph, lengths: RootLengths, count: int = 1) -> list[np.ndarray]:
        assert self.sample is not None
        batch = proofs.batch_of(
            subgraph, self.sample, Arrangement(subgraph.roots, [lengths] * count)
        )
        return proofs.examples_of(self.sample, batch)

    def _guessed_holes(self, subgraph: Subgraph) -> set[int]:
        """Each batch checks the others."""
        given = self.example(subgraph, self.roots_at(subgraph, self.tried_widths[-1]))
        for slot, x in zip(subgraph.operands, given, strict=True):
            x -= 0.5 * ("float" in slot.dtype and slot.rank > 2)
        masks = examples.values_of(
            subgraph, given, lambda results, _: results[-len(subgraph.masked) :]
        )
        return {i for i, x in zip(subgraph.masked, masks or (), strict=False) if not x.all()}

    @property
    def has_one_width(self) -> bool:
        return self.sample is not None and not self.tried_widths

    def contradict(self, result: int, axis: int) -> None:
        """A batch has shown that the lengths on this axis are others than we thought."""
        numbers = [n for form in self.forms for n in (form or {}).values() if isinstance(n, int)]
        form = self.forms[result]
        if axis and form is not None:
            form = dict(sorted({**form, axis: max(numbers, default=-1) + 1}.items()))
        self.forms = [*self.forms[:result], form if axis else None, *self.forms[result + 1 :]]

    def has_result(self, subgraph: Subgraph, lengths: RootLengths) -> bool:
        """For a sequence alone, whose shapes it also checks."""
        shapes = examples.shapes_of(subgraph, self.example(subgraph, lengths))
        if _has_steps(shapes):
            self.check(shapes or [], lengths)
        return _has_steps(shapes)

    def check(self, shapes: Sequence[Shape | None], lengths: RootLengths) -> None:
        """Corrects the forms that do not give these shapes for a sequence alone."""
        for i, shape in zip(range(len(self.forms)), shapes, strict=False):
            for axis, entry in (self.forms[i] or {}).items():
                if shape and isinstance(entry, Lineage) and shape[axis] != entry.length(lengths):
                    self.contradict(i, axis)

    def first_lengths(self, subgraph: Subgraph) -> list[RootLengths]:
        return [self.roots_at(subgraph, width) for width in self.tried_widths]

    def spread(self, subgraph: Subgraph) -> int:
        """By how many steps the other roots may be shorter than the first in `roots_at`."""
        return 3 * (len(subgraph.roots) - 1) * self.lengths_may_differ

    def roots_at(self, subgraph: Subgraph, width: int) -> RootLengths:
        lengths = []
        for i, own in enumerate(subgraph.first_timelines):
            wanted = max(width - i * (1 + width % 3) * self.lengths_may_differ, 1)
            lengths.append(bisect.bisect_left(range(2**31), wanted, key=own.length))
        return tuple(lengths)

    def _traced_forms(self, subgraph: Subgraph) -> list[Form] | None:
        sample = self.sample
        if sample is None:
            return None

        @functools.cache
        def shapes_for(lengths: RootLengths, copies: int) -> list[Shape] | None:
            return examples.shapes_of(subgraph, self.example(subgraph, lengths, copies))

        def shapes_at(width: int, copies: int = 1) -> list[Shape] | None:
            return shapes_for(self.roots_at(subgraph, width), copies)

        taken = {n for layer in subgraph.layers() for weight in layer.weights for n in weight.shape}
        taken |= {
            n
            for x, own in zip(subgraph.operands, sample.operands, strict=True)
            for a, n in enumerate(own.shape)
            if a not in x.times
        }
        own = sample.width(subgraph, subgraph.timelines[0])
        tops = [top for top in _TOPS if top not in taken and top <= max(4 * own, 67)]
        for apart in (True, False)[: len(subgraph.roots)]:
            self.lengths_may_differ = apart
            for top in [*tops, own]:
                if not _has_steps(shapes_at(top)):
                    continue
                tried_widths = sorted({1, max(top // 2, 1), top})
                self.tried_widths = [
                    width for width in tried_widths if _has_steps(shapes_at(width))
                ]
                if len(self.tried_widths) == 1:  # patches take the multiples of their size
                    divisors = (n for n in range(2, top // 2) if top % n == 0)
                    self.tried_widths[:0] = [n for n in divisors if _has_steps(shapes_at(n))][:2]
                twice = shapes_at(top, 2)
                if len(self.tried_widths) > 1 and twice is not None:
                    lineages = [
                        Lineage.of(timeline, subgraph.roots) for timeline in subgraph.timelines
                    ]
                    observer = Observer(
                        self.tried_widths,
                        lineages,
                        functools.partial(self.roots_at, subgraph),
                        shapes_at,
                    )
                    return forms_of(observer, twice, _stock_shapes(subgraph, twice))
        self.tried_widths = []
        return None

    def _declared_forms(self, subgraph: Subgraph) -> list[Form]:
        """From the shapes in the graph."""
        shapes = _stock_shapes(subgraph, [])
        if subgraph.call.outputs is None and self.sample is not None:
            shapes = [
                (None, *x.shape[1:])
                for x in keras.tree.flatten(self.sample.results)
                if x is not None
            ]
        first = next(x for x in subgraph.operands if x.times)
        axis, timeline = next(iter(first.times.items()))
        forms: list[Form] = []
        for i, shape in enumerate(shapes):
            form: dict[int, Any] = {
                a: 8 * i + a for a, size in enumerate(shape) if a and size is None
            }
            if len(shape) == first.rank > 2 and shape[axis] == first.shape[axis]:
                form[axis] = Lineage.of(timeline, subgraph.roots)
            forms.append(form if shape[:1] == first.shape[:1] else None)
        return forms


def _stock_shapes(subgraph: Subgraph, seen: list[Shape]) -> list[Any]:
    """A subclassed model has no graph, so a size that no example changes counts as fixed."""
    if subgraph.call.outputs is None:
        return seen
    shapes = [x.shape for x in values_in(subgraph.call.outputs)]
    return [*shapes, *(shapes[i][:rank] for i, rank in subgraph.masked.items())]


def _has_steps(shapes: list[Shape] | None) -> bool:
    return shapes is not None and all(0 not in shape for shape in shapes)
