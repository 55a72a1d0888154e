"""Code without a rule streams if a probe shows that it keeps steps apart, or if its parts do."""

from collections.abc import Iterator
from typing import Any

import keras

from keras_seqops._backends import arrays
from keras_seqops._layout import Tensor
from keras_seqops._models.fallback import probe, ways
from keras_seqops._models.fallback.evidence import Demand, Evidence, probing
from keras_seqops._models.fallback.job import Job
from keras_seqops._models.fallback.opening import inside, open_call
from keras_seqops._models.fallback.region import Region
from keras_seqops._models.fallback.samples import Role, has_nan
from keras_seqops._models.fallback.scopes import Reads
from keras_seqops._models.graph.calls import Call, is_tensor
from keras_seqops._models.graph.settings import settings_of
from keras_seqops._models.program.builder import Direct
from keras_seqops._models.program.frames import moved_axis
from keras_seqops._models.program.steps import Slot
from keras_seqops._models.rules.table import Refusal
from keras_seqops._models.streaming.chunks import chunk_of, steps_from
from keras_seqops._models.streaming.planner import StreamPlanner

_PROBED = Demand((160,), None, 320, has_spare_rows=True, with_gradients=False)
_LONGEST_TABLE = 2**14


class CodePlanner(StreamPlanner):
    """`known` lasts from one plan to the next, and has what was found for each call in turn."""

    def __init__(self, history: int | None, known: list[tuple[Evidence, Any]]) -> None:
        super().__init__(history)
        self._known, self._turn = known, 0
        self.holds_values = False  # of weights, so that the plan is good for one call only

    def unknown(self, call: Call, refusal: Refusal, key: Any) -> Any:
        region = Region(self, call)
        if len(region.timelines) > 1 or call.outputs is None or region.masked:
            self.refuse(f"{refusal.reason}, with a mask of its own or steps of several kinds")
        if self._turn == len(self._known):
            with probing(region):
                evidence = Evidence(region, lambda _: Role(), False)
            self._known.append(
                (evidence, self._way(Job(region, evidence.sample, evidence.forms, False), evidence))
            )
        evidence, way = self._known[self._turn]
        job, self._turn = Job(region, evidence.sample, evidence.forms, False), self._turn + 1
        if way == "deferred":
            slots = [
                Slot(x.shape, x.dtype, is_deferred=True, maker=(call, i))
                for i, x in enumerate(job.specs)
            ]
        elif way is ways.OPENED:
            with Reads() as scope:
                graph = open_call(call)
            self.holds_values |= scope.has_read
            assert graph is not None
            return inside(self, call, graph._replace(outputs=[*graph.outputs[:2], []]))
        elif way is None:
            reason = f"{refusal.reason}, and a probe does not show that it works step by step"
            cure = "" if self.history else ". If it only adds positions, pass `history`"
            self.refuse(reason + cure, region.calls[0].name)
        else:
            slots = self._step_by_step(job, None if way is ways.ON_ROWS else way)
        found = iter(slots)
        return keras.tree.map_structure(lambda x: next(found) if is_tensor(x) else x, call.outputs)

    def _way(self, job: Job, evidence: Evidence) -> Any:
        """A number is the most steps of code that knows their positions."""
        if job.times and all(times is None for times in job.times):
            return "deferred"
        clock = job.region.timelines[0]
        if all(times and list(times.values()) == [clock] for times in job.times):
            programs = job.programs.values()
            if evidence.verdict(job, ways.ON_ROWS, _PROBED).values and all(
                isinstance(step.function, Direct) for x in programs if x for step in x.steps
            ):
                return ways.ON_ROWS
            if evidence.rungs and (limit := _last_position(job, self.history)):
                return limit
        is_opened = evidence.verdict(job, ways.OPENED, _PROBED._replace(widths=(0,), rows=0))
        return ways.OPENED if is_opened.values else None

    def _step_by_step(self, job: Job, limit: int | None) -> list[Slot]:
        """With a `limit`, the code gets each step at its place in a row of that many."""
        region, clock = job.region, job.region.timelines[0]
        axes = [next(iter(times or ())) for times in job.times]
        if limit:
            self.require_positions(clock, limit, region.name)

        def apply(run: Any, tensors: list[Tensor]) -> list[Tensor]:
            chunk = chunk_of(run, clock)

            def placed(slot: Slot, x: Tensor) -> Tensor:
                x = chunk.by_stream(chunk.made_safe(x, slot.axis), slot.axis)
                return moved_axis(steps_from(x, -chunk.before, limit) if limit else x, 1, slot.axis)

            def taken(x: Tensor, axis: int) -> Tensor:
                x = moved_axis(arrays.alias(x), axis, 1)
                return chunk.packed(steps_from(x, chunk.before, chunk.width) if limit else x, axis)

            pairs = zip(region.operands, tensors, strict=True)
            results = region([placed(slot, x) if slot.times else x for slot, x in pairs])
            return list(map(taken, results, axes))

        slots = self.each_step(apply, region.operands, like=job.specs)
        for slot, axis in zip(slots, axes, strict=True):
            slot.times = {axis: clock}
        return slots


def _last_position(job: Job, history: int | None) -> int | None:
    """The most steps, if each depends only on itself and its position. Without `history` that is
    the size of a table, which shows among the sizes that the layers hold.
    """
    region, sample = job.region, job.sample
    assert sample is not None

    def batch_of(width: int, count: int = 1) -> probe.Batch:
        return probe.Batch(region, sample, [(width,)] * count)

    def takes(width: int) -> bool:
        outcome = batch_of(width).alone(0)
        return outcome is not None and not any(map(has_nan, outcome.results))

    def knows_only_positions(width: int) -> bool:
        batches = batch_of(width, 3).with_each_switch()
        return all(probe.knows_only_positions(job, batch) for batch in batches)

    with probing(region):
        if not knows_only_positions(sample.width(region, region.timelines[0])):
            return None
        if history and takes(history):
            limit: int | None = history
        else:
            sizes = sorted({n for n in _sizes(region) if 1 < n <= (history or _LONGEST_TABLE)})
            limit = next((n for n in sizes if takes(n) and not takes(n + 1)), None)
        return limit if limit and knows_only_positions(limit) else None


def _sizes(region: Region) -> Iterator[int]:
    for layer in region.layers():
        for x in settings_of(layer).values():
            yield from [x] if type(x) is int else getattr(x, "shape", ())[:2]
