"""What has been shown of a piece of code. Equal blocks of a model share it."""

import bisect
import collections
import contextlib
import dataclasses
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_seqops._backends import tracing
from keras_seqops._models.fallback import examples, hooks, proofs
from keras_seqops._models.fallback.alone import Traits
from keras_seqops._models.fallback.arrangement import Arrangement, Placing, RootLengths
from keras_seqops._models.fallback.block import Block
from keras_seqops._models.fallback.forms import Form, Lineage, Observer, Shape, forms_of
from keras_seqops._models.fallback.parts import Script
from keras_seqops._models.fallback.proofs import Prover
from keras_seqops._models.fallback.samples import Roles, sample_of
from keras_seqops._models.fallback.strategies import ON_ROWS, Strategy
from keras_seqops._models.fallback.subgraph import Subgraph
from keras_seqops._models.fallback.traits import traits_of
from keras_seqops._models.graph.calls import values_in
from keras_seqops._models.graph.flag import current_flag
from keras_seqops._models.graph.quiet import quietly
from keras_seqops._models.graph.settings import keeping_attributes
from keras_seqops._symbols import widths
from keras_seqops._symbols.field import Unreadable
from keras_seqops._symbols.trace import Trace

# The longest sequence of the first reading. Its size must not be that of any other axis.
_TOPS = 17, 19, 11, 7, 5, 67, 64, 16, 263, 1031, 4096
_WIDE = 160, 80, 40, 20  # for a trace that takes any width
ANY_ROWS = 2**20  # of a TensorFlow graph, for which code is only traced
_EXACT_ROWS = 512  # code that reads its width is read at each number of rows up to this


class Demand(NamedTuple):
    """The batch that a strategy is wanted for."""

    widths: RootLengths
    sequences: Sequence[RootLengths] | None  # None in a trace
    rows: int  # of the packed operands, with the spare ones
    has_spare_rows: bool


@dataclasses.dataclass
class _Proof:
    """That a strategy is right for some lengths."""

    strategy: Strategy
    placing: Placing
    script: Script
    first: Trace  # of one sequence alone
    evaluated: set[RootLengths]  # on symbols
    thresholds: set[int]
    lengths: set[RootLengths]  # those, and others at which the code runs the same ops

    def new_lengths(self, demand: Demand, reads_width: bool) -> list[RootLengths]:
        if reads_width:
            wanted = {demand.widths, *(demand.sequences or ())}
            return sorted(filter(all, wanted - self.lengths), reverse=True)
        return [demand.widths] * (all(demand.widths) and self.is_beyond(demand.widths))

    def is_beyond(self, lengths: RootLengths) -> bool:
        return any(map(operator.gt, lengths, map(max, zip(*self.lengths, strict=True))))


@contextlib.contextmanager
def reading(subgraph: Subgraph) -> Iterator[None]:
    """Runs eagerly even inside a trace, and leaves the user's attributes and flag as they were."""
    with (
        keeping_attributes(subgraph.layers()),
        tracing.outside_traces(),
        hooks.unhandled(),
        quietly(),
    ):
        flag = current_flag()
        try:
            yield
        finally:
            current_flag(training=flag)


class Evidence:
    def __init__(self, subgraph: Subgraph, roles: Roles) -> None:
        self.sample = sample_of(subgraph, roles)
        self.rungs: list[int] = []
        self.lengths_may_differ = True  # between roots
        self.has_holes: set[int] = set()  # the results whose own masks leave out real steps
        self._wide: int | None = None
        self._traits: dict[bool | None, Traits] = {}
        self._proofs: dict[tuple[Strategy, bool | None, Placing], _Proof | None] = {}
        self._provers: dict[bool | None, Prover] = collections.defaultdict(Prover)
        self._mixes: dict[bool | None, bool] = {}
        self.forms = self._traced_forms(subgraph) or self._declared_forms(subgraph)
        if self.rungs and subgraph.masked:
            self.has_holes = self._guessed_holes(subgraph)

    def example(self, subgraph: Subgraph, lengths: RootLengths, count: int = 1) -> list[np.ndarray]:
        assert self.sample is not None
        batch = proofs.batch_of(
            subgraph, self.sample, Arrangement(subgraph.roots, [lengths] * count)
        )
        return proofs.examples_of(self.sample, batch)

    def _guessed_holes(self, subgraph: Subgraph) -> set[int]:
        """Each batch checks the others."""
        given = self.example(subgraph, self._roots_at(subgraph, self.rungs[-1]))
        for slot, x in zip(subgraph.operands, given, strict=True):
            x -= 0.5 * ("float" in slot.dtype and slot.rank > 2)
        masks = examples.values_of(
            subgraph, given, lambda results, _: results[-len(subgraph.masked) :]
        )
        return {i for i, x in zip(subgraph.masked, masks or (), strict=False) if not x.all()}

    @property
    def has_one_width(self) -> bool:
        return self.sample is not None and not self.rungs

    def takes(self, subgraph: Subgraph, width: int) -> bool:
        """A table of positions may be too short, which on JAX gives NaN."""
        given = self.example(subgraph, (width,) * len(subgraph.roots))
        with reading(subgraph):
            found = examples.values_of(subgraph, given, lambda results, _: results)
        return found is not None and not any((x != x).any() for x in found)

    def wide(self, subgraph: Subgraph) -> int:
        """A width that stands for all, in a trace that takes any."""
        if self._wide is None:
            can_ask = self.sample is not None and tracing.can_run_eagerly()
            self._wide = next((n for n in _WIDE if not can_ask or self.takes(subgraph, n)), 1)
        return self._wide

    def contradict(self, result: int, axis: int) -> None:
        """A batch has shown that the lengths on this axis are others than we thought."""
        numbers = [n for form in self.forms for n in (form or {}).values() if isinstance(n, int)]
        form = self.forms[result]
        if axis and form is not None:
            form = dict(sorted({**form, axis: max(numbers, default=-1) + 1}.items()))
        self.forms = [*self.forms[:result], form if axis else None, *self.forms[result + 1 :]]
        self._proofs.clear()

    def traits(self, block: Block) -> Traits:
        if block.training not in self._traits:
            found = Traits()
            if self.rungs:
                with reading(block.subgraph):
                    found = traits_of(block, self._provers[block.training], self._top(block))
            self._traits[block.training] = found
        return self._traits[block.training]

    def mixes_sequences(self, block: Block) -> bool:
        """Whether a sequence's result may depend on others of its own length."""
        if block.training not in self._mixes:
            self._mixes[block.training] = True
            with reading(block.subgraph), contextlib.suppress(Unreadable):
                if self.rungs:
                    _, keeps_apart = self._provers[block.training].script_of(
                        block, self._top(block)
                    )
                    self._mixes[block.training] = not keeps_apart
        return self._mixes[block.training]

    def obstacle(self, block: Block) -> str:
        """Why no strategy is right, as the end of a sentence about the layer."""
        if not self.rungs:
            return "takes no example that we can make"
        prover, lengths = self._provers[block.training], self._first_lengths(block)[-2:]
        try:
            with reading(block.subgraph):
                script, _ = prover.script_of(block, lengths[-1])
                traces = [prover.reading_alone(block, script, own).trace for own in lengths]
        except Unreadable as error:
            return error.reason
        op = widths.first_op_along_time(*traces)
        return f"has the op `{op}` along time" if op else "depends on the width or the padding"

    def script(self, block: Block, strategy: Strategy, demand: Demand) -> Script | None:
        """None unless the strategy is shown to be right for this batch."""
        if not self.rungs:
            return None
        placing = strategy.placing
        if strategy is ON_ROWS and (demand.has_spare_rows or tracing.compiles_each_op()):
            placing = Placing.WITH_SPARE_ROWS
        key = strategy, block.training, placing
        try:
            if key not in self._proofs:
                self._proofs[key] = self._first_proof(block, strategy, placing)
            if (proof := self._proofs[key]) and tracing.can_run_eagerly():
                self._extend(block, proof, demand)
        except Unreadable:
            self._proofs[key] = proof = None
        return proof.script if proof else None

    def is_outdated(self, block: Block) -> bool:
        """For code that changes its own attributes: whether it now runs other ops."""
        proofs_of_mode = (x for key, x in self._proofs.items() if x and key[1] == block.training)
        if (proof := next(proofs_of_mode, None)) is None:
            return False
        try:
            with reading(block.subgraph):
                now = Prover().reading_alone(block, proof.script, self._top(block)).trace
        except Unreadable:
            return True
        return not widths.differ_only_in_factors(proof.first, now)

    def _top(self, block: Block) -> RootLengths:
        return self._roots_at(block.subgraph, self.rungs[-1])

    def _first_lengths(self, block: Block) -> list[RootLengths]:
        return [self._roots_at(block.subgraph, rung) for rung in self.rungs]

    def _first_proof(self, block: Block, strategy: Strategy, placing: Placing) -> _Proof:
        with reading(block.subgraph):
            if not strategy.applies(block):
                raise Unreadable("does not suit this strategy")
        prover, lengths, losses = (
            self._provers[block.training],
            self._first_lengths(block),
            self.traits(block).losses,
        )
        # The second sequence starts at an odd row, and the batch has a size of its own.
        arrangement = Arrangement(block.subgraph.roots, [lengths[0], *lengths, lengths[0]], placing)
        with reading(block.subgraph):
            script = prover.prove(block, strategy, arrangement, None, losses)
            short, long = (prover.reading_alone(block, script, own) for own in lengths[-2:])
        thresholds = widths.thresholds(short.operands, long.operands, self.rungs[-1])
        return _Proof(strategy, placing, script, long.trace, set(lengths), thresholds, set(lengths))

    def _extend(self, block: Block, proof: _Proof, demand: Demand) -> None:
        """To the lengths of a batch, and to the width that the code sees in it."""
        reads_width = self.traits(block).reads_width
        # Code that reads no size cannot tell a sequence's length from the number of rows.
        by_rows = proof.strategy is ON_ROWS and not reads_width and len(demand.widths) == 1
        for lengths in () if by_rows else proof.new_lengths(demand, reads_width):
            self._extend_to(block, proof, lengths, is_real=True)
        has_any_width = demand.rows == ANY_ROWS and not reads_width
        seen = 2 * block.subgraph.timelines[0].length(demand.widths[0])
        seen = demand.rows if proof.strategy is ON_ROWS or has_any_width else seen
        lengths = self._roots_at(block.subgraph, seen)
        is_exact = reads_width and proof.strategy is ON_ROWS and seen <= _EXACT_ROWS
        is_new = lengths not in proof.lengths if is_exact else proof.is_beyond(lengths)
        if (has_any_width or proof.placing is not Placing.PADDED) and seen and is_new:
            self._extend_to(block, proof, lengths, is_real=False)

    def _extend_to(self, block: Block, proof: _Proof, lengths: RootLengths, is_real: bool) -> None:
        subgraph, prover = block.subgraph, self._provers[block.training]

        def rung_of(own: RootLengths) -> int:
            return subgraph.timelines[0].length(own[0])

        def at(rung: int) -> RootLengths:
            return tuple(map(min, self._roots_at(subgraph, rung), lengths))

        def evaluate(own: RootLengths) -> None:
            """Beside a short sequence, and a long one that has padding too."""
            if own not in proof.evaluated:
                long = [at(rung_of(own) - 1)] * (rung_of(own) > self.rungs[-1])
                sequences = [self._first_lengths(block)[-2], *long, own]
                arrangement = Arrangement(subgraph.roots, sequences, proof.placing)
                prover.prove(
                    block, proof.strategy, arrangement, proof.script, self.traits(block).losses
                )
                proof.evaluated.add(own)

        with reading(subgraph):
            try:
                for n in sorted(proof.thresholds):
                    for rung in (n, n + 2) if self.rungs[0] <= n <= rung_of(lengths) else ():
                        evaluate(at(rung))
                nearest = max([self._top(block), *(x for x in proof.evaluated if x <= lengths)])
                ours = prover.reading_alone(block, proof.script, lengths, keeps=False)
                theirs = prover.reading_alone(block, proof.script, nearest)
                made = [t for times in block.times for t in (times or {}).values()]
                sizes = [
                    (ours.arrangement.shape(t)[1], theirs.arrangement.shape(t)[1])
                    for t in (*ours.timelines, *made)
                    if t.root in subgraph.roots
                ]
                if not widths.are_alike(ours.trace, theirs.trace, sizes):
                    evaluate(lengths)
            except Unreadable:
                shapes = (
                    examples.shapes_of(subgraph, self.example(subgraph, lengths))
                    if is_real
                    else None
                )
                if not is_real or _has_steps(shapes):  # or else such a sequence has no result
                    self._check_forms(shapes or [], lengths)
                    raise
        proof.lengths.add(lengths)

    def _check_forms(self, shapes: Sequence[Shape], lengths: RootLengths) -> None:
        for i, shape in enumerate(shapes):
            for axis, entry in (self.forms[i] or {}).items():
                if isinstance(entry, Lineage) and shape[axis] != entry.length(lengths):
                    self.contradict(i, axis)

    def _roots_at(self, subgraph: Subgraph, rung: int) -> RootLengths:
        lengths = []
        for i, root in enumerate(subgraph.roots):
            wanted = max(rung - i * (1 + rung % 3) * self.lengths_may_differ, 1)
            own = next(timeline for timeline in subgraph.timelines if timeline.root is root)
            lengths.append(bisect.bisect_left(range(2**31), wanted, key=own.length))
        return tuple(lengths)

    def _traced_forms(self, subgraph: Subgraph) -> list[Form] | None:
        sample = self.sample
        if sample is None:
            return None

        @functools.cache
        def shapes_for(lengths: RootLengths, copies: int) -> list[Shape] | None:
            return examples.shapes_of(subgraph, self.example(subgraph, lengths, copies))

        def shapes_at(rung: int, copies: int = 1) -> list[Shape] | None:
            return shapes_for(self._roots_at(subgraph, rung), copies)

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
                rungs = sorted({1, max(top // 2, 1), top})
                self.rungs = [rung for rung in rungs if _has_steps(shapes_at(rung))]
                twice = shapes_at(top, 2)
                if len(self.rungs) > 1 and twice is not None:
                    lineages = [
                        Lineage.of(timeline, subgraph.roots) for timeline in subgraph.timelines
                    ]
                    observer = Observer(
                        self.rungs,
                        lineages,
                        functools.partial(self._roots_at, subgraph),
                        shapes_at,
                    )
                    return forms_of(observer, twice, _stock_shapes(subgraph, twice))
        self.rungs = []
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
