"""The step that runs unknown code: it chooses a strategy for each batch."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_seqops._backends import tracing
from keras_seqops._layout import Tensor
from keras_seqops._models import private
from keras_seqops._models.fallback import alone, caveats, in_graph, strategies
from keras_seqops._models.fallback.block import Block
from keras_seqops._models.fallback.caveats import Caveat
from keras_seqops._models.fallback.coverage import ANY_ROWS, Demand
from keras_seqops._models.fallback.identity import Identity, Knowledge
from keras_seqops._models.fallback.parts import Script
from keras_seqops._models.fallback.refusals import NeedsOwnLength, raise_unless_refusal
from keras_seqops._models.fallback.samples import Roles
from keras_seqops._models.fallback.scopes import DeferredUpdates, Reads
from keras_seqops._models.fallback.strategies import Strategy
from keras_seqops._models.fallback.subgraph import Subgraph
from keras_seqops._models.graph.settings import Snapshot
from keras_seqops._models.program.run import Run
from keras_seqops._models.program.steps import Program
from keras_seqops._stock import Layer


class Outlook(NamedTuple):
    runs: str
    reason: str
    caveat: Caveat | None = None


class Fallback:
    def __init__(
        self,
        subgraph: Subgraph,
        knowledge: Knowledge,
        roles: Roles,
        training: bool | None,
        exact: bool,
    ) -> None:
        self.subgraph, self._exact = subgraph, exact
        self._identity = Identity(subgraph)
        self._look_up = functools.partial(knowledge.about, self._identity, roles)
        self.evidence = self._look_up()
        self.block = Block(subgraph, self.evidence.sample, self.evidence.forms, training)
        self.holes = set(self.evidence.has_holes)
        is_fixed = any(x.shape[axis] for x in subgraph.operands for axis in x.times)
        self.caveat = caveats.ONE_WIDTH if is_fixed and self.evidence.has_one_width else None
        self.runs_as_stock = False  # for an output without a batch axis
        self._version = self._identity.version
        self._state: Snapshot | None = None  # at the last call
        self._ahead: Program | None = None

    def __call__(self, run: Run, tensors: Sequence[Tensor], inputs: Sequence[Tensor]) -> Any:
        """`inputs` has, for each operand that is an input of the model, that input as given."""
        if tracing.plans_ahead(self):
            assert self._ahead is not None
            return strategies.run_inlined(self.block, self._ahead, run, tensors)
        return tracing.uncompiled(self._with_fresh_evidence)(run, tensors, inputs)

    def plan_ahead(self) -> None:
        """For a compiler that can neither read the code nor leave this step to Python."""
        self._refresh()
        widths = (self.evidence.wide(self.block),) * len(self.subgraph.roots)
        demand = Demand(widths, None, 0, has_spare_rows=True)
        script = (
            None if self._exact else self.evidence.script(self.block, strategies.INLINED, demand)
        )
        with Reads() as scope:
            is_proven = script is not None and not self._is_stale()
            self._ahead = strategies.plan_inlined(self.block) if is_proven else None
        if self._ahead is None or scope.has_read:
            raise ValueError(
                f"{self.subgraph.name} has code without a rule for each op, which cannot be part "
                "of one graph. Compile without `fullgraph=True`."
            )

    def outlook(self, under_xla: bool) -> Outlook:
        """How it will run and why, as far as the first reading can tell."""
        if self.caveat is not None:
            return Outlook("padded", self.caveat.reason, self.caveat)
        if self.runs_as_stock:
            return Outlook("padded", "gives the same for any batch")
        self.evidence = self._look_up()
        demand = Demand((0,) * len(self.subgraph.roots), None, 0, under_xla)
        for strategy, _ in self._proven(demand, under_xla):
            return Outlook(strategy.how, strategy.why)
        cost = ", so the whole model runs without XLA" if under_xla else ""
        return Outlook("alone", self._obstacle() + cost)

    def _obstacle(self) -> str:
        return "is not read, as `exact` asks" if self._exact else self.evidence.obstacle(self.block)

    def works_step_by_step(self) -> bool:
        demand = Demand((160,) * len(self.subgraph.roots), None, 0, True, has_any_width=True)
        return self.evidence.works_step_by_step(self.block, demand)

    @property
    def traits(self) -> alone.Traits:
        return self.evidence.traits(self.block)

    def _is_stale(self) -> bool:
        return self.evidence.forms != self.block.forms or self.evidence.has_holes != self.holes

    def _refresh(self) -> None:
        self.evidence = self._look_up()
        before, self._state = self._state, self._identity.snapshot
        may_differ = self._identity.volatile and self._state is not before
        if may_differ and self.evidence.is_outdated(self.block):
            self._identity.volatile = {}
            self.evidence = self._look_up()
        self.block.sample = self.evidence.sample
        if self._version != self._identity.version:
            self._version = self._identity.version
            self.block.programs.clear()

    def _with_fresh_evidence(
        self, run: Run, tensors: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> Any:
        is_building = private.is_building() or tracing.infers_shapes_only(tensors[0])
        if tracing.can_run_eagerly() and not is_building:
            self._refresh()
        if self._is_stale():
            results = None
        elif self.caveat is caveats.ONE_WIDTH:
            results = strategies.at_full_width(self.block, run, tensors)
        elif self.runs_as_stock or is_building:
            results = strategies.as_stock(self.block, run, tensors, inputs)
        else:
            results = self._best(run, tensors, inputs)
        run.is_stale = self._is_stale()
        return results

    def _best(self, run: Run, tensors: Sequence[Tensor], inputs: Sequence[Tensor]) -> Any:
        """The fastest strategy that is shown to be right, or else each sequence alone."""
        demand = self._demand(run)
        is_traced = demand.sequences is None
        if self.subgraph.takes_positions and any(self._proven(demand, is_traced)):
            return strategies.as_stock(self.block, run, tensors, inputs)
        can_split = not is_traced or tracing.can_call_eagerly()
        is_even = len(set(demand.sequences or ())) == 1  # then alone is what the stock model does
        for strategy, script in () if is_even else self._proven(demand, is_traced):
            is_guarded = is_traced and can_split and self._needs_guard()
            attempt = self._guarded if is_guarded else self._attempt
            if (results := attempt(strategy, script, tensors, run)) is not None:
                return results
        if self._is_stale():
            return None
        name = self.subgraph.name
        if not can_split:
            raise NeedsOwnLength(
                f"{name} {self._obstacle()}, so each sequence must run at its own length, which a "
                "compiled function or an export cannot do. Call the model eagerly, or through "
                "`fit`, `evaluate` or `predict`."
            )
        if self.traits.has_statistics and not is_even:
            raise ValueError(
                f"{name} keeps statistics over the batch, which would count the padding. Move its "
                "normalization out of the layer."
            )
        return self._alone(tensors, run)

    def _demand(self, run: Run) -> Demand:
        packings = [run[root] for root in self.subgraph.roots]
        known: list[Any] = [packing.known for packing in packings]
        if all(lengths is not None for lengths in known):
            widths, sequences = tuple(int(n.max(initial=0)) for n in known), _by_sequence(known)
        else:
            sizes, sequences = [packing.known_width for packing in packings], None
            widths = tuple(
                n if isinstance(n, int) else self.evidence.wide(self.block) for n in sizes
            )
        counts = [run[timeline].rows for timeline in self.subgraph.timelines]
        most = ANY_ROWS if tracing.can_call_eagerly() else max(widths)
        rows = max(n if isinstance(n, int) else most for n in counts)
        is_free = sequences is None and not all(isinstance(x.known_width, int) for x in packings)
        return Demand(widths, sequences, rows, not packings[0].is_exact, is_free)

    def _proven(self, demand: Demand, is_traced: bool) -> Iterator[tuple[Strategy, Script]]:
        """The strategies that are shown to be right, from the fastest."""
        if self._exact:
            return
        for strategy in strategies.from_the_fastest(self.traits.attention, is_traced):
            # In a graph the rows have no static size, though the stock model's width may have.
            hides_width = strategy is strategies.ON_ROWS and is_traced and not demand.has_spare_rows
            if hides_width and self.traits.reads_width:
                continue
            # Our attention leaves the code's masks out, so no width may go unchecked.
            if strategy.attention and demand.has_any_width and not self._checks_each_width():
                continue
            script = self.evidence.script(self.block, strategy, demand)
            if self._is_stale():
                return
            if script is not None:
                yield strategy, script

    def _attempt(
        self, strategy: Strategy, script: Script, tensors: Sequence[Tensor], run: Run
    ) -> Any:
        """Leaves nothing behind if the strategy turns out not to fit this batch."""
        with DeferredUpdates() as scope:
            try:
                results = strategy.function(strategy, self.block, run, tensors, script)
            except (
                Exception
            ) as error:  # if the stock model fails too, the last strategy raises that
                raise_unless_refusal(error)
                results = None
        if results is not None:
            scope.commit(self.subgraph.layers() if scope.losses else [])
        return results

    def _checks_each_width(self) -> bool:
        """Of a trace that takes any: by a guard, or by a reading at the most that it can have."""
        return tracing.can_call_eagerly() and (self._needs_guard() or not self.traits.reads_width)

    def _needs_guard(self) -> bool:
        traits = self.traits
        can_branch = not (traits.has_statistics or traits.has_state or self.block.irregular)
        return traits.reads_width and can_branch

    def _guarded(
        self, strategy: Strategy, script: Script, tensors: Sequence[Tensor], run: Run
    ) -> Any:
        block, demand = self.block, self._demand(run)

        def is_proven(lengths: list[np.ndarray], widths: np.ndarray) -> bool:
            own = demand._replace(widths=tuple(widths.tolist()), sequences=_by_sequence(lengths))
            return self._look_up().script(block, strategy, own) == script

        fast = functools.partial(self._attempt, strategy, script, tensors)
        safe = functools.partial(self._alone, tensors)
        results, loss = in_graph.guarded(block, run, is_proven, fast, safe)
        self._add_losses([loss] if self.traits.losses else [])
        return results

    def _alone(self, tensors: Sequence[Tensor], run: Run) -> Any:
        block, subgraph = self.block, self.subgraph
        given = [
            run.padded(x, slot.times) for slot, x in zip(subgraph.operands, tensors, strict=True)
        ]
        timelines = *subgraph.timelines, *subgraph.roots
        known: list[Any] = [run[timeline].known for timeline in timelines]
        if any(x is None for x in known):
            lengths = [run[timeline].lengths for timeline in timelines]
            outcome = in_graph.alone(block, self.traits, self._alone_eagerly, given, lengths)
        else:
            outcome = self._alone_eagerly(given, known)
        if outcome.surprises:
            return None
        self._add_losses(outcome.losses)
        irregular = dict(zip(block.irregular.values(), outcome.lengths, strict=True))
        block.start_irregular(run, outcome.results, lambda timeline, _: irregular[timeline])
        return block.packed(run, outcome.results)

    def _alone_eagerly(self, given: Sequence[Tensor], known: Sequence[np.ndarray]) -> alone.Results:
        count = len(self.subgraph.timelines)
        mixes = functools.partial(self.evidence.mixes_sequences, self.block)
        outcome = alone.run(self.block, self.traits, mixes, given, known[:count], known[count:])
        for result, axis in outcome.surprises:
            self.evidence.contradict(result, axis)
        return outcome

    def _add_losses(self, losses: Sequence[Tensor]) -> None:
        for loss in losses:
            Layer.add_loss(self.subgraph.layers()[0], loss)


def _by_sequence(lengths: Sequence[np.ndarray]) -> list[tuple[int, ...]]:
    return [tuple(row) for row in np.stack(lengths, 1).tolist()]
