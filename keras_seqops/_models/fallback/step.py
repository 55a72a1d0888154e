"""The step that runs unknown code: it chooses a way for each batch, and says if none is right."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_seqops._backends import arrays, tracing
from keras_seqops._layout import Tensor
from keras_seqops._models import private
from keras_seqops._models.fallback import alone, ways
from keras_seqops._models.fallback.evidence import Demand, Evidence
from keras_seqops._models.fallback.identity import Identity, Knowledge
from keras_seqops._models.fallback.job import Job
from keras_seqops._models.fallback.region import Region
from keras_seqops._models.fallback.samples import Roles
from keras_seqops._models.fallback.scopes import Held
from keras_seqops._models.fallback.ways import Way
from keras_seqops._models.program.frames import Run

_EAGER_WAYS = ways.ON_ROWS, ways.WITH_ZEROS, ways.WITH_STOCK_PADDING, ways.UNTOUCHED
_TRACED_WAYS = *_EAGER_WAYS, ways.OPENED
_UNKNOWN_WIDTH = 160


class Doubt(NamedTuple):
    """Why padding may change a result, and the cure."""

    reason: str
    cure: str


_EAGERLY = "Compile with `jit_compile=False`, or call the model eagerly."
ONE_WIDTH = Doubt(
    "works at one width only, so it runs padded", "Pool over time before it, or give it a mask."
)
STATIC = Doubt("needs each sequence at its own length, which XLA and exports cannot give", _EAGERLY)
SIDE_EFFECTS = Doubt("has a loss or state that sees the padding under XLA", _EAGERLY)
STATISTICS = Doubt(
    "keeps statistics over the batch, so it runs padded", "Move its normalization out of the layer."
)
TOO_SHORT = Doubt("refuses a sequence at its own length, so that one runs padded", "Leave it out.")
NO_BATCH = Doubt(
    "gives an output without a batch axis, so it runs padded", "Keep the batch axis first."
)


def message(name: str, doubt: Doubt) -> str:
    return f"Padding may change the result of {name}, which {doubt.reason}. {doubt.cure}"


class Fallback:
    def __init__(
        self, region: Region, knowledge: Knowledge, roles: Roles, training: bool | None, exact: bool
    ) -> None:
        self.region, self._exact = region, exact
        self._identity = Identity(region)
        self._evidence: Callable[[], Evidence] = lambda: knowledge.about(
            self._identity, roles, training
        )
        self.evidence = self._evidence()
        self.job = Job(region, self.evidence.sample, self.evidence.forms, training)
        self.holes = set(self.evidence.has_holes)
        self.doubt = ONE_WIDTH if self.evidence.has_one_width else None  # in every batch
        self._version, self._told = self._identity.version, set[Doubt]()

    def __call__(self, run: Run, tensors: Sequence[Tensor], inputs: Sequence[Tensor]) -> Any:
        return tracing.uncompiled(self._checked)(run, tensors, inputs)

    def _checked(self, run: Run, tensors: Sequence[Tensor], inputs: Sequence[Tensor]) -> Any:
        if private.is_building() or tracing.infers_shapes_only(tensors[0]):
            return self._unprobed(run, tensors, inputs)
        if tracing.can_probe():
            self._refresh()
        results = None if self._is_stale() else self._run(run, tensors, inputs)
        run.is_stale = self._is_stale()
        return results

    def outlook(
        self, under_xla: bool, with_gradients: bool = False
    ) -> tuple[str, str, Doubt | None]:
        """How it will run and why, as far as the first probes can tell."""
        if self.doubt is not None:
            return "padded", self.doubt.reason, self.doubt
        demand = Demand((0,) * len(self.region.roots), None, 0, under_xla, with_gradients)
        if way := next(self._proven(demand, under_xla), None):
            return way.how, way.why, None
        if not under_xla:
            return "alone", "is not trusted" if self._exact else "depends on the padding", None
        doubt = SIDE_EFFECTS if next(self._proven(demand, True, values_only=True), None) else STATIC
        return "padded", doubt.reason, doubt

    def works_step_by_step(self) -> bool:
        return self.outlook(under_xla=True)[1] == ways.ON_ROWS.why

    def _refresh(self) -> None:
        self.evidence = self._evidence()
        self.job.sample = self.evidence.sample
        if self._version != self._identity.version:
            self._version = self._identity.version
            self.job.programs.clear()

    def _is_stale(self) -> bool:
        return self.evidence.forms != self.job.forms or self.evidence.has_holes != self.holes

    def _unprobed(self, run: Run, tensors: Sequence[Tensor], inputs: Sequence[Tensor]) -> Any:
        if self.doubt is ONE_WIDTH:
            return ways.at_full_width(self.job, run, tensors)
        return ways.as_stock(self.job, run, tensors, inputs)

    def _run(self, run: Run, tensors: Sequence[Tensor], inputs: Sequence[Tensor]) -> Any:
        if self.doubt is not None:
            return self._unprobed(run, tensors, inputs)
        roots = [run[root] for root in self.region.roots]
        known = [tracing.eager_counts(frame.lengths) for frame in roots]
        is_traced = any(lengths is None for lengths in known)
        demand = self._demand(run, None if is_traced else known)
        if self.region.takes_positions and next(self._proven(demand, is_traced), None):
            return ways.as_stock(self.job, run, tensors, inputs)
        can_split = not is_traced or tracing.can_call_eagerly()
        is_even = not is_traced and len(set(demand.sequences or ())) == 1
        for way in () if is_even else self._proven(demand, is_traced):
            if is_traced and can_split and self._needs_guard(way):
                results = self._guarded(way, demand, run, tensors)
            else:
                results = self._attempt(way, demand, run, tensors)
            if results is not None:
                return results
        if self._is_stale():
            return None
        has_statistics = self.evidence.traits(self.job).has_statistics
        if can_split and (is_even or not has_statistics):
            return self._alone(run, tensors)
        for way in self._proven(demand, is_traced, values_only=True):
            if (results := self._attempt(way, demand, run, tensors)) is not None:
                self._tell(STATISTICS if can_split else SIDE_EFFECTS, is_traced)
                return results
        self._tell(STATISTICS if can_split else STATIC, is_traced)
        return ways.as_stock(self.job, run, tensors, inputs)

    def _demand(self, run: Run, lengths: Sequence[Any] | None) -> Demand:
        first = run[self.region.roots[0]]
        has_spare_rows = not first.is_exact
        if lengths is not None:
            sequences = [tuple(row) for row in np.stack(lengths, 1).tolist()]
            widths = tuple(int(own.max(initial=0)) for own in lengths)
            return Demand(widths, sequences, int(lengths[0].sum()), has_spare_rows)
        sizes = [run[root].known_width for root in self.region.roots]
        widths = tuple(n if isinstance(n, int) else _UNKNOWN_WIDTH for n in sizes)
        rows = first.rows if isinstance(first.rows, int) else widths[0]
        return Demand(widths, None, rows, has_spare_rows)

    def _proven(self, demand: Demand, is_traced: bool, values_only: bool = False) -> Any:
        """The ways that have passed their probes, from the fastest."""
        if self._exact:
            return
        traits = self.evidence.traits(self.job)
        for way in _TRACED_WAYS if is_traced else _EAGER_WAYS:
            # In a graph the rows have no static size, though the stock model's width may have.
            if (
                way is ways.ON_ROWS
                and is_traced
                and traits.reads_width
                and not demand.has_spare_rows
            ):
                continue
            if way is ways.UNTOUCHED and traits.has_statistics and not values_only:
                continue
            verdict = self.evidence.verdict(self.job, way, demand)
            if self._is_stale():
                return
            if verdict.values and (verdict.side_effects or values_only):
                yield way

    def _attempt(self, way: Way, demand: Demand, run: Run, tensors: Sequence[Tensor]) -> Any:
        """Leaves nothing behind if the way turns out not to fit this batch."""
        script = self.evidence.script(self.job, way, demand)
        with Held() as scope:
            try:
                results = way.function(self.job, run, tensors, script, False)
            except Exception:  # if the stock model fails too, the last way raises that
                results = None
        if results is not None:
            scope.commit(self.region.layers() if scope.losses else [])
        return results

    def _needs_guard(self, way: Way) -> bool:
        traits = self.evidence.traits(self.job)
        return traits.reads_width and not (
            traits.has_statistics or self.job.irregular or way is ways.OPENED
        )

    def _guarded(self, way: Way, demand: Demand, run: Run, tensors: Sequence[Tensor]) -> Any:
        """A graph asks Python for each batch whether the way was tested on its lengths."""
        job, evidence, roots = self.job, self.evidence, self.region.roots
        widths = [run[root].width for root in roots]

        def is_proven(*given: Tensor) -> list[Tensor]:
            *lengths, widths = (keras.ops.convert_to_numpy(x) for x in given)
            sequences = [tuple(row) for row in np.stack(lengths, 1).tolist()]
            own = demand._replace(widths=tuple(widths.tolist()), sequences=sequences)
            return [arrays.convert(evidence.verdict(job, way, own).values)]

        sizes = arrays.stack([arrays.convert(width, "int32") for width in widths])
        (proven,) = tracing.call_eagerly(
            is_proven, [*(run[root].lengths for root in roots), sizes], [("bool", ())]
        )

        def branch(is_fast: bool) -> list[Tensor]:
            with Held() as scope:
                results = self._attempt(way, demand, run.viewed(), tensors) if is_fast else None
                if results is None:
                    results = self._alone(run.viewed(), tensors)
            scope.apply_updates()
            return [*(x for x in results if x is not None), _total(scope.losses)]

        *results, loss = keras.ops.cond(proven, lambda: branch(True), lambda: branch(False))
        if self.evidence.traits(job).losses:
            self._add_losses([loss])
        return [None if times is None else results.pop(0) for times in job.times]

    def _alone(self, run: Run, tensors: Sequence[Tensor]) -> Any:
        job, timelines = self.job, self.region.timelines
        given = [
            run.padded(x, slot.times) for slot, x in zip(self.region.operands, tensors, strict=True)
        ]
        lengths = [run[timeline].lengths for timeline in (*timelines, *self.region.roots)]
        if tracing.eager_counts(lengths[0]) is None:
            found = self._split_in_graph(given, lengths)
        else:
            found = self._split(given, lengths)
        if found is None:
            return None
        results, irregular, losses = found
        self._add_losses(losses)
        own = dict(zip(job.irregular.values(), irregular, strict=True))
        job.start_irregular(run, results, lambda timeline, _: own[timeline])
        return job.packed(run, results)

    def _split(self, given: Sequence[Tensor], lengths: Sequence[Tensor]) -> Any:
        """Padded results, the lengths of the irregular timelines, and the losses."""
        known = [keras.ops.convert_to_numpy(x) for x in lengths]
        count, traits = len(self.region.timelines), self.evidence.traits(self.job)
        outcome = alone.run(self.job, traits, given, known[:count], known[count:])
        if outcome.is_partly_padded:
            self._tell(TOO_SHORT, is_traced=False)
        for result, axis in outcome.surprises:
            self.evidence.contradict(result, axis)
        return None if outcome.surprises else (outcome.results, outcome.lengths, outcome.losses)

    def _split_in_graph(self, given: Sequence[Tensor], lengths: Sequence[Tensor]) -> Any:
        """The weights go in as arguments, which is how they get their gradients."""
        job, traits = self.job, self.evidence.traits(self.job)
        every = [*traits.variables, *(w for layer in self.region.layers() for w in layer.weights)]
        weights = list({id(w): w for w in every if "float" in w.dtype}.values())

        def eagerly(*tensors: Tensor) -> list[Tensor]:
            floats = [x for x in tensors if "float" in arrays.dtype(x)]
            # A gradient that is missing or sparse cannot go back into the graph.
            nothing = _total([arrays.reshape(x, (-1,))[:0] for x in floats])
            dense = [x * 1 if "float" in arrays.dtype(x) else x for x in tensors]
            with Held(zip(weights, dense[len(given) + len(lengths) :], strict=True)) as scope:
                found = self._split(dense[: len(given)], dense[len(given) :][: len(lengths)])
            scope.apply_updates()
            if found is None:
                raise ValueError(
                    f"{self.region.name} gave other lengths than in any batch before, which this "
                    "graph cannot hold. Compile the model again; it knows them now."
                )
            results, irregular, losses = found
            return [*(x for x in results if x is not None), *irregular, _total(losses) + nothing]

        specs = [
            (x.dtype, [None if a == 0 or a in times else n for a, n in enumerate(x.shape)])
            for x, times in zip(job.specs, job.times, strict=True)
            if times is not None
        ]
        specs += [*[("int32", [None])] * len(job.irregular), ("float32", [])]
        arguments = [*given, *lengths, *map(arrays.convert, weights)]
        *found, loss = tracing.call_eagerly(eagerly, arguments, specs)
        results = [None if times is None else found.pop(0) for times in job.times]
        return results, found, [loss] if traits.losses else []

    def _add_losses(self, losses: Sequence[Tensor]) -> None:
        for loss in losses:
            keras.Layer.add_loss(self.region.layers()[0], loss)

    def _tell(self, doubt: Doubt, is_traced: bool) -> None:
        text = message(self.region.name, doubt)
        if self._exact:
            raise ValueError(f"`unpad(exact=True)` cannot go on. {text}")
        if is_traced or doubt not in self._told:
            self._told.add(doubt)
            warnings.warn(f"`unpad`: {text}", stacklevel=2)


def _total(losses: Sequence[Tensor]) -> Tensor:
    start = arrays.full((), 0, "float32")
    return sum((keras.ops.sum(arrays.cast(loss, "float32")) for loss in losses), start)
