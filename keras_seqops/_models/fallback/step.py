"""The step that runs unknown code: it chooses a way for each batch, and says if none is right."""

import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_seqops._backends import tracing
from keras_seqops._layout import Tensor
from keras_seqops._models import private
from keras_seqops._models.fallback import alone, doubts, in_graph, ways
from keras_seqops._models.fallback.doubts import Doubt
from keras_seqops._models.fallback.evidence import Demand
from keras_seqops._models.fallback.identity import Identity, Knowledge
from keras_seqops._models.fallback.job import Job
from keras_seqops._models.fallback.refusals import raise_unless_refusal
from keras_seqops._models.fallback.region import Region
from keras_seqops._models.fallback.samples import Roles
from keras_seqops._models.fallback.scopes import Held, Reads
from keras_seqops._models.fallback.ways import Way
from keras_seqops._models.program.frames import Run
from keras_seqops._models.program.steps import Program
from keras_seqops._stock import Layer

_EAGER_WAYS = (
    ways.ON_ROWS,
    ways.SIDE_BY_SIDE,
    ways.WITH_ZEROS,
    ways.WITH_STOCK_PADDING,
    ways.UNTOUCHED,
)
_TRACED_WAYS = *_EAGER_WAYS, ways.OPENED


class Outlook(NamedTuple):
    runs: str
    reason: str
    doubt: Doubt | None = None


class Fallback:
    def __init__(
        self, region: Region, knowledge: Knowledge, roles: Roles, training: bool | None, exact: bool
    ) -> None:
        self.region, self._exact = region, exact
        self._identity = Identity(region)
        self._look_up = functools.partial(knowledge.about, self._identity, roles, training)
        self.evidence = self._look_up()
        self.job = Job(region, self.evidence.sample, self.evidence.forms, training)
        self.holes = set(self.evidence.has_holes)
        self.doubt = doubts.ONE_WIDTH if self.evidence.has_one_width else None  # in every batch
        self._version, self._told = self._identity.version, set[Doubt]()
        self._ahead: Program | None = None

    def __call__(self, run: Run, tensors: Sequence[Tensor], inputs: Sequence[Tensor]) -> Any:
        """`inputs` has, for each operand that is an input of the model, that input as given."""
        if tracing.plans_ahead(self):
            assert self._ahead is not None
            return ways.run_opened(self.job, self._ahead, run, tensors)
        return tracing.uncompiled(self._with_fresh_evidence)(run, tensors, inputs)

    def plan_ahead(self) -> bool:
        """For a compiler that can neither trace a probe nor leave this step to Python."""
        if self._exact:
            return False
        self._refresh()
        widths = (self.evidence.wide(self.region),) * len(self.region.roots)
        verdict = self.evidence.verdict(self.job, ways.OPENED, Demand(widths, None, 0, True, True))
        if self._is_stale() or not (verdict.values and verdict.side_effects):
            return False
        with Reads() as scope:
            self._ahead = ways.plan_opened(self.job, is_probe=False)
        return self._ahead is not None and not scope.has_read

    def outlook(self, under_xla: bool, with_gradients: bool = False) -> Outlook:
        """How it will run and why, as far as the first probes can tell."""
        if self.doubt is not None:
            return Outlook("padded", self.doubt.reason, self.doubt)
        demand = Demand((0,) * len(self.region.roots), None, 0, under_xla, with_gradients)
        if way := next(self._proven(demand, under_xla), None):
            return Outlook(way.how, way.why)
        if not under_xla:
            return Outlook("alone", "is not tested" if self._exact else "depends on the padding")
        has_values = any(self._proven(demand, True, values_only=True))
        doubt = doubts.SIDE_EFFECTS if has_values else doubts.STATIC
        return Outlook("padded", doubt.reason, doubt)

    def works_step_by_step(self) -> bool:
        return self.outlook(under_xla=True).reason == ways.ON_ROWS.why

    @property
    def _traits(self) -> alone.Traits:
        return self.evidence.traits(self.job)

    def _is_stale(self) -> bool:
        return self.evidence.forms != self.job.forms or self.evidence.has_holes != self.holes

    def _refresh(self) -> None:
        self.evidence = self._look_up()
        self.job.sample = self.evidence.sample
        if self._version != self._identity.version:
            self._version = self._identity.version
            self.job.programs.clear()

    def _with_fresh_evidence(
        self, run: Run, tensors: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> Any:
        is_building = private.is_building() or tracing.infers_shapes_only(tensors[0])
        if tracing.can_probe() and not is_building:
            self._refresh()
        if self._is_stale():
            results = None
        elif self.doubt is doubts.ONE_WIDTH:
            results = ways.at_full_width(self.job, run, tensors)
        elif self.doubt is not None or is_building:
            results = ways.as_stock(self.job, run, tensors, inputs)
        else:
            results = self._best(run, tensors, inputs)
        run.is_stale = self._is_stale()
        return results

    def _best(self, run: Run, tensors: Sequence[Tensor], inputs: Sequence[Tensor]) -> Any:
        """The fastest proven way; else each sequence alone; else what we can, with a warning."""
        demand = self._demand(run)
        is_traced = demand.sequences is None
        if self.region.takes_positions and any(self._proven(demand, is_traced)):
            return ways.as_stock(self.job, run, tensors, inputs)
        can_split = not is_traced or tracing.can_call_eagerly()
        is_even = len(set(demand.sequences or ())) == 1  # then alone is what the stock model does
        for way in () if is_even else self._proven(demand, is_traced):
            is_guarded = is_traced and can_split and self._needs_guard()
            attempt = self._guarded if is_guarded else self._attempt
            if (results := attempt(way, demand, tensors, run)) is not None:
                return results
        if self._is_stale():
            return None
        if can_split and (is_even or not self._traits.has_statistics):
            return self._alone(tensors, run)
        for way in self._proven(demand, is_traced, values_only=True):
            if (results := self._attempt(way, demand, tensors, run)) is not None:
                self._tell(doubts.STATISTICS if can_split else doubts.SIDE_EFFECTS, is_traced)
                return results
        self._tell(doubts.STATISTICS if can_split else doubts.STATIC, is_traced)
        return ways.as_stock(self.job, run, tensors, inputs)

    def _demand(self, run: Run) -> Demand:
        frames = [run[root] for root in self.region.roots]
        known: list[Any] = [frame.known for frame in frames]
        has_spare_rows, rows = not frames[0].is_exact, frames[0].rows
        if all(lengths is not None for lengths in known):
            widths = tuple(int(lengths.max(initial=0)) for lengths in known)
            return Demand(widths, _by_sequence(known), int(known[0].sum()), has_spare_rows)
        sizes = [frame.known_width for frame in frames]
        widths = tuple(n if isinstance(n, int) else self.evidence.wide(self.region) for n in sizes)
        return Demand(widths, None, rows if isinstance(rows, int) else widths[0], has_spare_rows)

    def _proven(self, demand: Demand, is_traced: bool, values_only: bool = False) -> Iterator[Way]:
        """The ways that have passed their probes, from the fastest."""
        for way in () if self._exact else _TRACED_WAYS if is_traced else _EAGER_WAYS:
            # In a graph the rows have no static size, though the stock model's width may have.
            hides_width = way is ways.ON_ROWS and is_traced and not demand.has_spare_rows
            if hides_width and self._traits.reads_width:
                continue
            if way is ways.UNTOUCHED and self._traits.has_statistics and not values_only:
                continue
            verdict = self.evidence.verdict(self.job, way, demand)
            if self._is_stale():
                return
            if verdict.values and (verdict.side_effects or values_only):
                yield way

    def _attempt(self, way: Way, demand: Demand, tensors: Sequence[Tensor], run: Run) -> Any:
        """Leaves nothing behind if the way turns out not to fit this batch."""
        script = self.evidence.script(self.job, way, demand)
        with Held() as scope:
            try:
                results = way.function(self.job, run, tensors, script, False)
            except Exception as error:  # if the stock model fails too, the last way raises that
                raise_unless_refusal(error)
                results = None
        if results is not None:
            scope.commit(self.region.layers() if scope.losses else [])
        return results

    def _needs_guard(self) -> bool:
        traits = self._traits
        can_branch = not (traits.has_statistics or traits.has_state or self.job.irregular)
        return traits.reads_width and can_branch

    def _guarded(self, way: Way, demand: Demand, tensors: Sequence[Tensor], run: Run) -> Any:
        job, evidence = self.job, self.evidence

        def is_proven(lengths: list[np.ndarray], widths: np.ndarray) -> bool:
            own = demand._replace(widths=tuple(widths.tolist()), sequences=_by_sequence(lengths))
            return evidence.verdict(job, way, own).values

        fast = functools.partial(self._attempt, way, demand, tensors)
        safe = functools.partial(self._alone, tensors)
        results, loss = in_graph.guarded(job, run, is_proven, fast, safe)
        self._add_losses([loss] if self._traits.losses else [])
        return results

    def _alone(self, tensors: Sequence[Tensor], run: Run) -> Any:
        job, region = self.job, self.region
        given = [
            run.padded(x, slot.times) for slot, x in zip(region.operands, tensors, strict=True)
        ]
        lengths = [run[timeline].lengths for timeline in (*region.timelines, *region.roots)]
        if tracing.eager_counts(lengths[0]) is None:
            outcome = in_graph.alone(job, self._traits, self._alone_eagerly, given, lengths)
        else:
            outcome = self._alone_eagerly(given, lengths)
        if outcome.surprises:
            return None
        self._add_losses(outcome.losses)
        irregular = dict(zip(job.irregular.values(), outcome.lengths, strict=True))
        job.start_irregular(run, outcome.results, lambda timeline, _: irregular[timeline])
        return job.packed(run, outcome.results)

    def _alone_eagerly(self, given: Sequence[Tensor], lengths: Sequence[Tensor]) -> alone.Outcome:
        known: list[Any] = list(map(tracing.eager_counts, lengths))
        count = len(self.region.timelines)
        outcome = alone.run(self.job, self._traits, given, known[:count], known[count:])
        for result, axis in outcome.surprises:
            self.evidence.contradict(result, axis)
        return outcome

    def _add_losses(self, losses: Sequence[Tensor]) -> None:
        for loss in losses:
            Layer.add_loss(self.region.layers()[0], loss)

    def _tell(self, doubt: Doubt, is_traced: bool) -> None:
        text = doubt.about(self.region.name)
        if self._exact:
            raise ValueError(f"`unpad(exact=True)` cannot go on. {text}")
        if is_traced or doubt not in self._told:
            self._told.add(doubt)
            warnings.warn(f"`unpad`: {text}", stacklevel=2)


def _by_sequence(lengths: Sequence[np.ndarray]) -> list[tuple[int, ...]]:
    return [tuple(row) for row in np.stack(lengths, 1).tolist()]
