"""Plans a graph for chunks. It takes a rule's steps only if they are known to keep steps apart."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, ClassVar, NoReturn

import keras
import numpy as np

from keras_seqops._backends import arrays
from keras_seqops._layout import Tensor
from keras_seqops._models.fallback.subgraph import ancestry
from keras_seqops._models.graph.calls import Call, Value, values_in
from keras_seqops._models.program.run import Run
from keras_seqops._models.program.steps import Slot, Times
from keras_seqops._models.program.timelines import Resize, Timeline
from keras_seqops._models.rules.planner import NoSearch, Planner
from keras_seqops._models.rules.table import Refusal, Rule
from keras_seqops._models.streaming.chunks import Clock, StateSpec, StreamRun, chunk_of, steps_from
from keras_seqops._overflow import Overflow
from keras_seqops._stock import Layer

_WHOLE = "takes all steps of a sequence together, and so needs those that are still to come"


class Unstreamable(Exception):
    """The reason follows the name of a layer and "it"."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.names: list[str] = []  # of the layers that it arose in, from the innermost

    def for_the_user(self, function: str) -> ValueError:
        name, *outer = dict.fromkeys(self.names)
        within = "".join(f" in {name!r}" for name in outer)
        return ValueError(f"`{function}` cannot run the layer {name!r}{within}: it {self}.")


class NeedsHistory(Unstreamable):
    pass


class _Fixed(NoSearch):
    def adopts(self, slot: Slot, timeline: Timeline) -> bool:
        """An input that does not come in chunks has no step for each of theirs."""
        return False


class StreamPlanner(Planner):
    """The planner, with the state and the clocks that chunks need."""

    forms: ClassVar[dict[Callable[..., Any], Callable[..., Any]]] = {}
    pads_attention = False

    def __init__(self, history: int | None, unknown: Callable[[Any, Call, Refusal], Any]) -> None:
        super().__init__(False, unknown, _Fixed())
        self.history = history
        self.longest = history or 2**9  # up to which a mask must be causal, if that varies
        self.states = [StateSpec("steps", (), "int32")]
        self.period = self.growth = 1  # for all clocks
        self.cached: dict[Any, Any] = {}  # what steps share
        self.modes: dict[Any, bool] = {}  # in which some code may be recorded
        self.limits: list[tuple[Timeline, int, str]] = []  # of tables of positions
        self.mixing_steps = 0  # the later steps keep no state, and stay on their clock
        self.skip_padding: set[int] = set()  # the steps that take `run.known` for a memory
        self._running: set[Slot] = set()  # results for the steps so far
        self._names: list[str] = []
        self._is_mixing = False

    def refuse(self, reason: str) -> NoReturn:
        raise Unstreamable(reason)

    @contextlib.contextmanager
    def attempt(self, longest: int) -> Iterator[None]:
        """For code that takes so many steps. If it is refused, the plan is as before."""
        outer, self.longest = self.longest, min(self.longest, longest)
        lists: tuple[list[Any], ...] = self.steps, self.states, self.limits, self._names
        sizes, before = list(map(len, lists)), (dict(self.cached), set(self.skip_padding))
        flags = self.mixing_steps, self.mixes_steps, self.training
        try:
            yield
        except Unstreamable:
            for own, size in zip(lists, sizes, strict=True):
                del own[size:]
            self.cached, self.skip_padding = before
            self.mixing_steps, self.mixes_steps, self.training = flags
            raise
        finally:
            self.longest = outer

    def is_new(self, key: Hashable) -> bool:
        """True the first time."""
        is_new, self.cached[key] = key not in self.cached, True
        return is_new

    def require_positions(self, timeline: Timeline, count: int, name: str) -> None:
        name = self._names[-1] if name == "stream" else name
        self.limits.append((timeline, count, name))
        super().require_positions(timeline, count, name)

    def state(self, what: str, shape: Any, dtype: str) -> int:
        if None in shape:
            self.refuse(f"would need a state of the shape {tuple(shape)}, which is not static")
        self.states.append(StateSpec(f"{self._names[-1]}_{what}", tuple(shape), dtype))
        self._is_mixing = True
        return len(self.states) - 1

    def last_steps(self, x: Slot, count: int, what: str = "history") -> int | None:
        """A state for `Chunk.recalled`."""
        features = [size for axis, size in enumerate(x.shape) if axis not in (0, x.axis)]
        return self.state(what, (count, *features), x.dtype) if count else None

    def clock_after(self, clock: Any, settled: Resize, total: Resize) -> Clock:
        result = clock if settled == total == Resize() else clock.after(settled, total)
        self._is_mixing |= result is not clock
        self.period = math.lcm(self.period, result.period)
        self.growth = max(self.growth, result.growth)
        return result

    def call(self, call: Call, key: Call | None = None) -> Any:
        self._names.append(call.name)
        try:
            results = super().call(call, key)
        except Unstreamable as error:
            error.names.append(call.name)
            raise
        self._names.pop()
        return results

    def decided(self, call: Call, key: Call | None) -> Any:
        given = ancestry(call.inputs, lambda x: x.is_deferred)[1]
        in_step = {a: b for a, b in zip(given, self.in_step(given), strict=True) if a is not b}
        call = self._with_slots(call, in_step) if in_step else call
        count, outer = len(self.steps), self.mixes_steps
        results = super().decided(call, key)
        if any(len(x.times) > 1 for x in values_in(results)):  # scores, or a mask for them
            del self.steps[count:]
            self.mixes_steps = outer
            return self.deferred(call)
        self.after_step(given, values_in(results))
        return results

    def _with_slots(self, call: Call, slots: dict[Slot, Slot]) -> Call:
        """Also in the calls that make its deferred inputs."""
        for x in call.inputs:
            if x.is_deferred and x not in slots:
                maker, index = x.maker
                slots[x] = dataclasses.replace(x, maker=(self._with_slots(maker, slots), index))
        return call.mapped(lambda x: slots.get(x, x))

    def deferred(self, call: Call) -> Any:
        """Results that each call which takes them makes anew."""
        leaves = enumerate(keras.tree.flatten(call.outputs))
        slots = [
            Slot(x.shape, x.dtype, is_deferred=True, maker=(call, i)) if isinstance(x, Value) else x
            for i, x in leaves
        ]
        return keras.tree.pack_sequence_as(call.outputs, slots)

    def in_step(self, slots: Sequence[Slot]) -> list[Slot]:
        """As the arguments of one step."""
        stepped = [x for x in slots if x.times]
        if stepped and not self._running.isdisjoint(slots):
            self.refuse("hands a result over all steps back to the steps, which needs the future")
        if any(len(x.times) > 1 for x in stepped):
            self.refuse("takes a tensor with several time axes")
        delayed = self._on_one_clock(stepped) if len({x.timeline for x in stepped}) > 1 else {}
        return [delayed.get(x, x) for x in slots]

    def after_step(
        self, given: Sequence[Slot], results: Sequence[Slot], skips_padding: bool = False
    ) -> None:
        if any(x.times or x in self._running for x in given):
            self._running.update(x for x in results if not (x.times or x.is_deferred))
        if self._is_mixing:
            self.mixing_steps, self._is_mixing = len(self.steps), False
        if skips_padding:
            self.skip_padding.add(len(self.steps) - 1)

    def by_rule(self, rule: Rule, call: Call) -> Any:
        outer, self.mixes_steps = self.mixes_steps, False
        results = super().by_rule(rule, call)
        has_pairs = any(len(x.times) > 1 for x in values_in(results))
        is_kept = has_pairs and not isinstance(call.operation, Layer)
        if self.mixes_steps and not (isinstance(results, Refusal) or is_kept):
            self.refuse(_WHOLE)
        self.mixes_steps = outer
        return results

    def padded(self, slot: Slot) -> Slot:
        self.mixes_steps |= bool(slot.times)
        return super().padded(slot)

    def regularize(self, layer: keras.Layer, slot: Slot) -> None:
        """A stream has no losses."""

    def _on_one_clock(self, slots: list[Slot]) -> dict[Slot, Slot]:
        """On one clock: the branches that are ahead wait for the others."""
        clocks: list[Any] = list(dict.fromkeys(x.timeline for x in slots))
        tables, name = np.stack([clock.table for clock in clocks]), self._names[-1]
        agrees = (tables == tables[0]).all(0) & (tables[0] > 0)
        if not agrees[len(agrees) // 2 :].any():
            self.refuse("joins sequences whose lengths differ")
        settled = np.min([clock.settled for clock in clocks], 0)
        joint = Clock(table=tables.min(0), settled=settled, period=self.period, growth=self.growth)
        ahead = {clock: int((clock.settled - joint.settled).max()) for clock in clocks}

        def start(run: StreamRun) -> None:
            first, *others = (chunk_of(run, clock) for clock in clocks)
            own = dataclasses.replace(first, width=first.width + ahead[clocks[0]], size=None)
            for clock, other in zip(clocks[1:], others, strict=True):
                if not agrees[tables[0] > 0].all():
                    difference = arrays.select(run.ends, abs(first.lengths - other.lengths))
                    run.limit(difference, 0, Overflow.MERGE, where=name)
                own.width = arrays.smallest(own.width, other.width + ahead[clock])
                own.before = keras.ops.minimum(own.before, other.before)
                own.lengths = keras.ops.minimum(own.lengths, other.lengths)
            run.packings[joint] = own

        self.each_step(start)
        self._is_mixing = True
        return {x: self._delayed(x, joint, ahead[x.timeline]) for x in slots}

    def _delayed(self, slot: Slot, joint: Clock, kept: int) -> Slot:
        clock, axis, state = slot.timeline, slot.axis, self.last_steps(slot, kept, "waiting")

        def delay(run: Run, x: Tensor) -> Tensor:
            own, target = chunk_of(run, clock), chunk_of(run, joint)
            joined = own.recalled(own.by_stream(x, axis), state)
            start = target.before - own.before + kept
            return target.packed(steps_from(joined, start, target.width), axis)

        times: Times = {axis: joint}
        return self.changed(slot, delay, times=times)


def form_of(part: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Says how a part of a rule that `mixes_steps` runs on chunks."""
    return lambda form: StreamPlanner.forms.setdefault(part, form)
