"""What probes have shown of a piece of code. Equal blocks of a model share it."""

import bisect
import contextlib
import dataclasses
import functools
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import keras

from keras_seqops._backends import tracing
from keras_seqops._models.fallback import hooks, probe
from keras_seqops._models.fallback.alone import Traits
from keras_seqops._models.fallback.forms import Form, Lineage, Observer, Shape, forms_of
from keras_seqops._models.fallback.job import Job
from keras_seqops._models.fallback.parts import Script
from keras_seqops._models.fallback.probe import Batch, RootLengths, Verdict
from keras_seqops._models.fallback.region import Region
from keras_seqops._models.fallback.samples import Roles, has_nan, sample_of
from keras_seqops._models.fallback.ways import ON_ROWS, Way
from keras_seqops._models.graph.calls import values_in
from keras_seqops._models.graph.flag import current_flag
from keras_seqops._models.graph.quiet import quietly
from keras_seqops._models.graph.settings import keeping_attributes

# The longest sequence of the first probe. Its size must not be that of any other axis.
_TOPS = 17, 19, 11, 7, 5, 67, 64, 16, 263, 1031, 4096
_WIDE = 160, 80, 40, 20  # for a trace that takes any width
_SPARE_ROWS = 9
_EXACT_ROWS = 512  # code that reads its width is tested on each number of rows up to this


class Demand(NamedTuple):
    """The batch that a way is wanted for."""

    widths: RootLengths
    sequences: Sequence[RootLengths] | None  # None in a trace
    rows: int  # of the first root
    has_spare_rows: bool
    with_gradients: bool = True  # a forecast saves their time


@dataclasses.dataclass
class _Trial:
    script: Script
    verdict: Verdict
    lengths: set[RootLengths]
    rows: set[int]

    def new_lengths(self, demand: Demand, reads_width: bool) -> list[RootLengths]:
        if reads_width:
            wanted = {demand.widths, *(demand.sequences or ())}
            return sorted(filter(all, wanted - self.lengths))
        widest = map(max, zip(*self.lengths, strict=True))
        is_wider = all(demand.widths) and any(map(operator.gt, demand.widths, widest))
        return [demand.widths] * is_wider

    def has_new_rows(self, demand: Demand, reads_width: bool) -> bool:
        if reads_width and 0 < demand.rows <= _EXACT_ROWS:
            return demand.rows not in self.rows
        return demand.rows > max(self.rows)


@contextlib.contextmanager
def probing(region: Region) -> Iterator[None]:
    """Runs eagerly even inside a trace, and leaves the user's attributes and flag as they were."""
    with (
        keeping_attributes(region.layers()),
        tracing.outside_traces(),
        hooks.unhandled(),
        quietly(),
    ):
        flag = current_flag()
        yield
        current_flag(training=flag)


class Evidence:
    def __init__(self, region: Region, roles: Roles, training: bool | None) -> None:
        self.sample = sample_of(region, roles)
        self.rungs: list[int] = []
        self.lengths_may_differ = True  # between roots
        self.has_holes: set[int] = set()  # the results whose own masks leave out real steps
        self._wide: int | None = None
        self._traits: dict[bool | None, Traits] = {}
        self._trials: dict[Hashable, _Trial] = {}
        self._batches: dict[bool | None, Batch] = {}
        self.forms = self._probed_forms(region) or self._declared_forms(region)
        if self.sample is not None and self.rungs:
            self._look_at_values(region, training)

    def _look_at_values(self, region: Region, training: bool | None) -> None:
        assert self.sample is not None
        self.sample.takes_negatives = True
        outcome = self._first_batch(region, training).alone(0)
        if outcome is None or any(map(has_nan, outcome.results)):
            self.sample.takes_negatives = False
            self._batches.clear()
        outcome = (
            self._first_batch(region, training).alone(len(self.rungs)) if region.masked else None
        )
        if outcome is not None:
            masks = outcome.results[-len(region.masked) :]
            self.has_holes = {i for i, x in zip(region.masked, masks, strict=True) if not x.all()}

    def _first_batch(self, region: Region, training: bool | None) -> Batch:
        assert self.sample is not None
        if training not in self._batches or self._batches[training].region is not region:
            rungs = self.rungs[0], *self.rungs, self.rungs[0]  # the last starts at an odd row
            sequences = [self._roots_at(region, rung) for rung in rungs]
            self._batches[training] = Batch(region, self.sample, sequences)
        return self._batches[training]

    @property
    def has_one_width(self) -> bool:
        return self.sample is not None and not self.rungs

    def wide(self, region: Region) -> int:
        """A width for the probe of a trace that takes any. A table of positions may limit it."""

        def takes(width: int) -> bool:
            assert self.sample is not None
            with probing(region):
                found = Batch(region, self.sample, [(width,) * len(region.roots)]).alone(0)
            return found is not None and not any(map(has_nan, found.results))

        if self._wide is None:
            can_ask = self.sample is not None and tracing.can_probe()
            self._wide = next(filter(takes, _WIDE), 1) if can_ask else _WIDE[0]
        return self._wide

    def contradict(self, result: int, axis: int) -> None:
        """A batch has shown that the lengths on this axis are others than we thought."""
        numbers = [n for form in self.forms for n in (form or {}).values() if isinstance(n, int)]
        form = self.forms[result]
        if axis and form is not None:
            form = dict(sorted({**form, axis: max(numbers, default=-1) + 1}.items()))
        self.forms = [*self.forms[:result], form if axis else None, *self.forms[result + 1 :]]
        self._trials.clear()

    def traits(self, job: Job) -> Traits:
        if job.training not in self._traits:
            region, found = job.region, Traits()
            if self.sample is not None and self.rungs:
                with probing(region):
                    found = probe.traits_of(self._first_batch(region, job.training))
            self._traits[job.training] = found
        return self._traits[job.training]

    def script(self, job: Job, way: Way, demand: Demand) -> Script:
        return self._trials[_key(job, way, demand)].script

    def verdict(self, job: Job, way: Way, demand: Demand) -> Verdict:
        """Probes again wherever `demand` goes beyond what was tested."""
        if self.sample is None or not self.rungs:
            return probe.FAILED
        region, traits = job.region, self.traits(job)
        key = _key(job, way, demand)
        spare = _SPARE_ROWS if key[-1] else None
        if key not in self._trials:
            script = Script()
            with probing(region):
                batch = self._first_batch(region, job.training)
                rows = range(len(batch.sequences))
                verdict = probe.judge(
                    job, way, script, traits, batch, rows, spare, demand.with_gradients
                )
            total = sum(lengths[0] for lengths in batch.sequences)
            self._trials[key] = _Trial(script, verdict, set(batch.sequences), {total})
        trial = self._trials[key]
        if trial.verdict.values and not traits.is_random and tracing.can_probe():
            self._extend(job, way, trial, demand, spare)
        return trial.verdict

    def _extend(self, job: Job, way: Way, trial: _Trial, demand: Demand, spare: int | None) -> None:
        region, traits = job.region, self.traits(job)
        new = trial.new_lengths(demand, traits.reads_width)
        short = self._roots_at(region, self.rungs[-2])
        # Each batch comes with the rows of it that are compared.
        tests = [([short, *new], list(range(len(new) + 1)))] if new else []
        if way is ON_ROWS and trial.has_new_rows(demand, traits.reads_width):
            whole = list(demand.sequences or _filling(short, demand))
            ends = min(filter(all, whole), default=whole[0]), max(whole)
            tests.append((whole, sorted({whole.index(own) for own in ends})))
        for sequences, rows in tests:
            assert self.sample is not None
            with probing(region):
                batch = Batch(region, self.sample, sequences)
                verdict = probe.judge(job, way, trial.script, traits, batch, rows, spare, False)
                if not verdict.values:
                    trial.verdict = verdict
                    return self._check_forms(job, batch, rows)
        trial.lengths.update(new)
        trial.rows.add(demand.rows)

    def _check_forms(self, job: Job, batch: Batch, rows: Sequence[int]) -> None:
        for row in rows:
            outcome = batch.alone(row)
            for i, x in enumerate(outcome.results if outcome else ()):
                for axis, entry in (self.forms[i] or {}).items():
                    if (
                        isinstance(entry, Lineage)
                        and x is not None
                        and x.shape[axis] != entry.length(batch.sequences[row])
                    ):
                        self.contradict(i, axis)

    def _roots_at(self, region: Region, rung: int) -> RootLengths:
        lengths = []
        for i, root in enumerate(region.roots):
            wanted = max(rung - i * (1 + rung % 3) * self.lengths_may_differ, 1)
            own = next(timeline for timeline in region.timelines if timeline.root is root)
            lengths.append(bisect.bisect_left(range(2**31), wanted, key=own.length))
        return tuple(lengths)

    def _probed_forms(self, region: Region) -> list[Form] | None:
        sample = self.sample
        if sample is None:
            return None

        @functools.cache
        def shapes_at(rung: int, apart: bool, copies: int = 1) -> list[Shape] | None:
            batch = Batch(region, sample, [self._roots_at(region, rung)] * copies)
            return probe.shapes_of(region, batch.arrays)

        taken = {n for layer in region.layers() for weight in layer.weights for n in weight.shape}
        taken |= {n for x in region.operands for a, n in enumerate(x.shape) if a not in x.times}
        own = sample.width(region, region.timelines[0])
        tops = [top for top in _TOPS if top not in taken and top <= max(4 * own, 67)]
        for apart in (True, False)[: len(region.roots)]:
            self.lengths_may_differ = apart
            for top in [*tops, own]:
                if not _has_steps(shapes_at(top, apart)):
                    continue
                rungs = sorted({1, max(top // 2, 1), top})
                self.rungs = [rung for rung in rungs if _has_steps(shapes_at(rung, apart))]
                twice = shapes_at(top, apart, 2)
                if len(self.rungs) > 1 and twice is not None:
                    lineages = [Lineage.of(timeline, region.roots) for timeline in region.timelines]
                    observer = Observer(
                        self.rungs,
                        lineages,
                        functools.partial(self._roots_at, region),
                        functools.partial(shapes_at, apart=apart),
                    )
                    return forms_of(observer, twice, _stock_shapes(region, twice))
        self.rungs = []
        return None

    def _declared_forms(self, region: Region) -> list[Form]:
        """Without a probe, from the shapes in the graph."""
        shapes = _stock_shapes(region, [])
        if region.call.outputs is None and self.sample is not None:
            shapes = [
                (None, *x.shape[1:])
                for x in keras.tree.flatten(self.sample.results)
                if x is not None
            ]
        first = next(x for x in region.operands if x.times)
        axis, timeline = next(iter(first.times.items()))
        forms: list[Form] = []
        for i, shape in enumerate(shapes):
            form: dict[int, Any] = {
                a: 8 * i + a for a, size in enumerate(shape) if a and size is None
            }
            if len(shape) == first.rank > 2 and shape[axis] == first.shape[axis]:
                form[axis] = Lineage.of(timeline, region.roots)
            forms.append(form if shape[:1] == first.shape[:1] else None)
        return forms


def _key(job: Job, way: Way, demand: Demand) -> tuple[Any, ...]:
    """A traced probe has spare rows, and what is right with them is right without."""
    return (
        way,
        job.training,
        demand.with_gradients,
        demand.has_spare_rows or tracing.compiles_each_op(),
    )


def _stock_shapes(region: Region, seen: list[Shape]) -> list[Any]:
    """A subclassed model has no graph, so a size that no probe changes counts as fixed."""
    if region.call.outputs is None:
        return seen
    shapes = [x.shape for x in values_in(region.call.outputs)]
    return [*shapes, *(shapes[i][:rank] for i, rank in region.masked.items())]


def _has_steps(shapes: list[Shape] | None) -> bool:
    return shapes is not None and all(0 not in shape for shape in shapes)


def _filling(short: RootLengths, demand: Demand) -> list[RootLengths]:
    return [short, *[demand.widths] * -(-demand.rows // demand.widths[0])]
