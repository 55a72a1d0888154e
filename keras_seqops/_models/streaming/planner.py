"""Plans a graph for chunks. It takes a rule's steps only if they are known to keep steps apart."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import keras
import numpy as np

from keras_seqops._backends import arrays
from keras_seqops._layout import Tensor
from keras_seqops._models.graph.calls import Call, values_in
from keras_seqops._models.program.steps import Slot, Times
from keras_seqops._models.program.timelines import Resize, Timeline
from keras_seqops._models.rules.planner import Planner
from keras_seqops._models.rules.table import Refusal, Rule
from keras_seqops._models.streaming.chunks import Clock, StateSpec, chunk_of, steps_from
from keras_seqops._overflow import Overflow

_WHOLE = "takes all steps of a sequence together, and so needs those that are still to come"


class StreamPlanner(Planner):
    forms: ClassVar[dict[Callable[..., Any], Callable[..., Any]]] = {}

    def __init__(self, history: int | None) -> None:
        super().__init__(training=False)
        self.history = history
        self.states = [StateSpec("steps", (), "int32")]
        self.period = self.growth = 1  # for all clocks
        self._running: set[Slot] = set()  # results for the steps so far
        self._names: list[str] = []
        self._mixes_steps = False

    def refuse(self, reason: str, name: str | None = None) -> NoReturn:
        *outer, name = dict.fromkeys([*self._names[:-1], name or self._names[-1]])
        within = "".join(f" in {name!r}" for name in outer[::-1])
        raise ValueError(f"`stream` cannot run the layer {name!r}{within}: it {reason}.")

    def state(self, what: str, shape: Any, dtype: str) -> int:
        if None in shape:
            self.refuse(f"would need a state of the shape {tuple(shape)}, which is not static")
        self.states.append(StateSpec(f"{self._names[-1]}_{what}", tuple(shape), dtype))
        return len(self.states) - 1

    def last_steps(self, x: Slot, count: int, what: str = "history") -> int | None:
        """A state for `Chunk.recalled`."""
        features = [size for axis, size in enumerate(x.shape) if axis not in (0, x.axis)]
        return self.state(what, (count, *features), x.dtype) if count else None

    def clock_after(self, clock: Any, settled: Resize, total: Resize) -> Clock:
        result = clock if settled == total == Resize() else clock.after(settled, total)
        self.period = math.lcm(self.period, result.period)
        self.growth = max(self.growth, result.growth)
        return result

    def call(self, call: Call, key: Any = None) -> Any:
        self._names.append(call.name)
        results = super().call(call, key)
        self._names.pop()
        return results

    def decided(self, call: Call, key: Any) -> Any:
        stepped = [x for x in call.inputs if x.times]
        is_running = not self._running.isdisjoint(call.inputs)
        if stepped and is_running:
            self.refuse("hands a result over all steps back to the steps, which needs the future")
        if any(len(x.times) > 1 for x in stepped):
            self.refuse("takes a tensor with several time axes")
        if len({x.timeline for x in stepped}) > 1:
            in_step = self._in_step(stepped)
            call = call.mapped(lambda x: in_step.get(x, x))
        results = super().decided(call, key)
        if stepped or is_running:
            self._running.update(x for x in values_in(results) if not (x.times or x.is_deferred))
        return results

    def by_rule(self, rule: Rule, call: Call) -> Any:
        outer, self._mixes_steps = self._mixes_steps, False
        results = super().by_rule(rule, call)
        if self._mixes_steps and not isinstance(results, Refusal):
            self.refuse(_WHOLE)
        self._mixes_steps = outer
        return results

    def emit(self, function: Callable[..., Any], *arguments: Any, **facts: Any) -> Any:
        self._mixes_steps = True
        return self.each_step(function, *arguments, **facts)

    def padded(self, slot: Slot) -> Slot:
        self._mixes_steps |= bool(slot.times)
        return super().padded(slot)

    def adopts(self, slot: Slot, timeline: Timeline) -> bool:
        return False

    def regularize(self, layer: Any, slot: Slot) -> None:
        """A stream has no losses."""

    def _in_step(self, slots: list[Slot]) -> dict[Slot, Slot]:
        """On one clock: the branches that are ahead wait for the others."""
        clocks: list[Any] = list(dict.fromkeys(x.timeline for x in slots))
        tables, name = np.stack([clock.table for clock in clocks]), self._names[-1]
        agrees = (tables == tables[0]).all(0) & (tables[0] > 0)
        if not agrees[len(agrees) // 2 :].any():
            self.refuse("joins sequences whose lengths differ")
        settled = np.min([clock.settled for clock in clocks], 0)
        joint = Clock(table=tables.min(0), settled=settled, period=self.period, growth=self.growth)
        ahead = {clock: int((clock.settled - joint.settled).max()) for clock in clocks}

        def start(run: Any) -> None:
            first, *others = (chunk_of(run, clock) for clock in clocks)
            own = dataclasses.replace(first, width=first.width + ahead[clocks[0]])
            for clock, other in zip(clocks[1:], others, strict=True):
                if not agrees[tables[0] > 0].all():
                    difference = arrays.select(run.ends, abs(first.lengths - other.lengths))
                    run.limit(difference, 0, Overflow.MERGE, where=name)
                own.width = arrays.smallest(own.width, other.width + ahead[clock])
                own.before = keras.ops.minimum(own.before, other.before)
                own.lengths = keras.ops.minimum(own.lengths, other.lengths)
            run.frames[joint] = own

        self.each_step(start)
        return {x: self._delayed(x, joint, ahead[x.timeline]) for x in slots}

    def _delayed(self, slot: Slot, joint: Clock, kept: int) -> Slot:
        clock, axis, state = slot.timeline, slot.axis, self.last_steps(slot, kept, "waiting")

        def delay(run: Any, x: Tensor) -> Tensor:
            own, target = chunk_of(run, clock), chunk_of(run, joint)
            joined = own.recalled(own.by_stream(x, axis), state)
            start = target.before - own.before + kept
            return target.packed(steps_from(joined, start, target.width), axis)

        times: Times = {axis: joint}
        return self.changed(slot, delay, times=times)


def form_of(part: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Says how a part of a rule that `mixes_steps` runs on chunks."""
    return lambda form: StreamPlanner.forms.setdefault(part, form)
