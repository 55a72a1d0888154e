"""The lengths for which a strategy is shown to be right. New batches add to them."""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from keras_seqops._models.fallback.alone import Traits
from keras_seqops._models.fallback.arrangement import Arrangement, Placing, RootLengths
from keras_seqops._models.fallback.block import Block
from keras_seqops._models.fallback.proofs import Prover, Reading, patterns_continue
from keras_seqops._models.fallback.scopes import reading
from keras_seqops._models.fallback.shapes import Shapes
from keras_seqops._models.fallback.strategies import ON_ROWS, Strategy
from keras_seqops._symbols import beyond, widths
from keras_seqops._symbols.field import Unreadable

ANY_ROWS = 2**20  # of a TensorFlow graph, for which code is only traced
_MOST_PAIRS = 2**22  # of steps, in a batch that attention is read on
_EXACT_ROWS = 512  # code that reads its width is read at each number of rows up to this


class Demand(NamedTuple):
    """The batch that a strategy is wanted for."""

    widths: RootLengths
    sequences: Sequence[RootLengths] | None  # None in a trace
    rows: int  # of the packed operands, with the spare ones
    has_spare_rows: bool
    has_any_width: bool = False  # then `widths` only stand for those to come


class Coverage:
    """Making or extending it raises `Unreadable` if the strategy is not shown to be right."""

    def __init__(
        self,
        block: Block,
        strategy: Strategy,
        placing: Placing,
        shapes: Shapes,
        prover: Prover,
        traits: Traits,
    ) -> None:
        self._strategy, self._placing, self._shapes = strategy, placing, shapes
        self._prover, self._traits = prover, traits
        lengths = self._first = shapes.first_lengths(block.subgraph)
        # The second sequence starts at an odd row, and the batch has a size of its own.
        arrangement = Arrangement(block.subgraph.roots, [lengths[0], *lengths, lengths[0]], placing)
        with reading(block.subgraph):
            if not strategy.applies(block):
                raise Unreadable("does not suit this strategy")
            self.script = prover.prove(block, strategy, arrangement, None, traits.losses)
            short, long = (prover.reading_alone(block, self.script, own) for own in lengths[-2:])
        self._trace, self._has_pairs = long.trace, beyond.has_pairs(short.trace, long.trace)
        window = strategy.attention and strategy.attention.window
        self._thresholds = {window} if window else set[int]()
        self._horizon = 0  # up to this many steps, a longer sequence may show something new
        self._look_ahead(block, short, long)
        if not self._is_stable:  # the ops may settle, as TensorFlow's do beyond small constants
            self._horizon = shapes.tried_widths[-1] + 1
        self._proven = set(lengths)  # on symbols
        self._lengths = set(lengths)  # those, and others at which the code runs the same ops

    def _look_ahead(self, block: Block, short: Reading, long: Reading) -> None:
        """Finds where the code may act otherwise while it runs the same ops as for these two."""
        a, b = (_steps(block, x.arrangement.sequences[0]) for x in (short, long))
        self._thresholds |= beyond.thresholds(short.numbers, long.numbers, b)
        self._is_stable = widths.have_same_ops(short.trace, long.trace)
        self._steady = set[beyond.Place]()
        if self._is_stable:
            self._steady = beyond.steady([short.trace, long.trace], short.numbers, long.numbers)
            self._horizon = max(self._horizon, beyond.reach(short.trace, long.trace, (a, b)) + 2)

    def is_outdated(self, block: Block) -> bool:
        """Whether the code now runs other ops."""
        try:
            with reading(block.subgraph):
                now = Prover().reading_alone(block, self.script, self._first[-1]).trace
        except Unreadable:
            return True
        return not widths.differ_only_in_factors(self._trace, now)

    def extend(self, block: Block, demand: Demand) -> None:
        """To the lengths of a batch, and to the width that the code sees in it."""
        reads_width, is_on_rows = self._traits.reads_width, self._strategy is ON_ROWS
        for lengths in self._new_lengths(demand):
            self._extend_to(block, lengths, is_real=True)
        if demand.has_any_width and self._horizon > self._shapes.tried_widths[-1]:
            far = self._shapes.roots_at(block.subgraph, self._horizon)
            if self._is_beyond(far):
                self._extend_to(block, far, is_real=False)
        if is_on_rows or (demand.has_any_width and not reads_width):
            seen = demand.rows
        elif self._placing is Placing.SIDE_BY_SIDE:
            seen = 2 * block.subgraph.timelines[0].length(demand.widths[0])
        else:
            return
        lengths = self._shapes.roots_at(block.subgraph, seen)
        is_exact = reads_width and is_on_rows and seen <= _EXACT_ROWS
        if seen and (lengths not in self._lengths if is_exact else self._is_beyond(lengths)):
            self._extend_to(block, lengths, is_real=False)

    def _new_lengths(self, demand: Demand) -> list[RootLengths]:
        if self._traits.reads_width:
            wanted = {demand.widths, *(demand.sequences or ())}
            return sorted(filter(all, wanted - self._lengths), reverse=True)
        # Code that reads no size cannot tell a sequence's length from the number of rows.
        by_rows = self._strategy is ON_ROWS and len(demand.widths) == 1
        is_new = not by_rows and all(demand.widths) and self._is_beyond(demand.widths)
        return [demand.widths] * is_new

    def _is_beyond(self, lengths: RootLengths) -> bool:
        return _exceeds(lengths, self._lengths)

    def _extend_to(self, block: Block, lengths: RootLengths, is_real: bool) -> None:
        steps, spread = _steps(block, lengths), self._shapes.spread(block.subgraph)
        reached = [n for n in self._thresholds if self._shapes.tried_widths[0] <= n <= steps]

        def to_the_horizon() -> RootLengths:
            return self._within(block, self._horizon + spread, lengths)

        with reading(block.subgraph):
            for width in (n + more for n in sorted(reached) for more in (0, 2 + spread)):
                self._prove(block, self._within(block, width, lengths))
            while _exceeds(to_the_horizon(), self._proven):  # a proof may move it
                self._prove(block, to_the_horizon())
            try:
                is_unknown = not self._is_stable and _exceeds(lengths, self._proven)
                if is_unknown or not self._is_like_a_proven_one(block, lengths):
                    self._prove(block, lengths)
            except Unreadable:
                # A sequence without a result of its own says nothing against the strategy.
                # But code that sees one step would not notice one that is too long.
                is_hidden = self._strategy.attention and self._is_beyond(lengths)
                if not is_real or is_hidden or self._shapes.has_result(block.subgraph, lengths):
                    raise
        self._lengths.add(lengths)

    def _within(self, block: Block, width: int, limits: RootLengths) -> RootLengths:
        return tuple(map(min, self._shapes.roots_at(block.subgraph, width), limits))

    def _prove(self, block: Block, lengths: RootLengths) -> None:
        """Beside a short sequence, and a long one that has padding too."""
        if lengths in self._proven:
            return
        subgraph, prover, steps = block.subgraph, self._prover, _steps(block, lengths)
        long = [self._within(block, steps - 1, lengths)] * (steps > self._shapes.tried_widths[-1])
        batch = Arrangement(subgraph.roots, [self._first[-2], *long, lengths], self._placing)
        pairs = max(math.prod(batch.shape(t)) * batch.lengths(t).max() for t in subgraph.timelines)
        if self._has_pairs and not batch.is_packed and pairs > _MOST_PAIRS:
            raise Unreadable("changes with the width, beyond any that can be read")
        prover.prove(block, self._strategy, batch, self.script, self._traits.losses)
        if long and _exceeds(lengths, self._proven):
            readings = (prover.reading_alone(block, self.script, x) for x in (*long, lengths))
            self._look_ahead(block, *readings)
        self._proven.add(lengths)

    def _is_like_a_proven_one(self, block: Block, lengths: RootLengths) -> bool:
        nearest = max([self._first[-1], *(x for x in self._proven if x <= lengths)])
        ours = self._prover.reading_alone(block, self.script, lengths, keeps=False)
        self._shapes.check([x.shape for x in ours.trace.outputs], lengths)
        theirs = self._prover.reading_alone(block, self.script, nearest)
        made = [t for times in block.times for t in (times or {}).values()]
        sizes = [
            (ours.arrangement.shape(t)[1], theirs.arrangement.shape(t)[1])
            for t in (*ours.timelines, *made)
            if t.root in block.subgraph.roots
        ]
        if not widths.are_alike(ours.trace, theirs.trace, sizes):
            return False
        # Our attention leaves the code's masks out, so they must hold nothing new.
        is_strict = bool(self._strategy.attention)
        return not self._is_beyond(lengths) or patterns_continue(
            block, theirs, ours, self._steady, is_strict
        )


def _steps(block: Block, lengths: RootLengths) -> int:
    """Of the longest of the first operands of each root."""
    return max(x.length(n) for x, n in zip(block.subgraph.first_timelines, lengths, strict=True))


def _exceeds(lengths: RootLengths, others: set[RootLengths]) -> bool:
    return any(map(operator.gt, lengths, map(max, zip(*others, strict=True))))
