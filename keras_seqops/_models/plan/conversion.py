"""The plans of one graph, for each value of `training`. They follow the layers' settings."""

import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Container, Hashable, Sequence
from typing import Any, NamedTuple

import keras

from keras_seqops._backends import arrays, tracing
from keras_seqops._layout import Tensor
from keras_seqops._models import private
from keras_seqops._models.fallback.scopes import DeferredUpdates
from keras_seqops._models.fallback.step import Fallback
from keras_seqops._models.fallback.strategies import SIDE_BY_SIDE
from keras_seqops._models.graph.calls import Graph, Value, values_in
from keras_seqops._models.graph.quiet import DROPPED_MASK, quietly
from keras_seqops._models.graph.settings import Settings
from keras_seqops._models.graph.watch import Watch
from keras_seqops._models.plan import second_axis
from keras_seqops._models.plan.outputs import Output, record
from keras_seqops._models.plan.padding import Padding, Uses
from keras_seqops._models.plan.placing import follow_input, placed, places_of
from keras_seqops._models.plan.search import Memory, PaddingSearch
from keras_seqops._models.program.run import Run
from keras_seqops._models.program.steps import Program
from keras_seqops._models.rules import every  # noqa: F401
from keras_seqops._models.rules.planner import Decision
from keras_seqops._models.rules.table import has_rule
from keras_seqops._overflow import Overflow

MODES = False, None, True


class Plan(NamedTuple):
    program: Program
    search: PaddingSearch

    @property
    def decisions(self) -> list[Decision]:
        return self.search.planner.decisions

    @property
    def fallbacks(self) -> list[Fallback]:
        """The steps that run code without a rule."""
        return [how for _, how, _ in self.decisions if isinstance(how, Fallback)]


class Conversion:
    def __init__(self, graph: Graph, exact: bool = False) -> None:
        self.graph = graph
        self._memory = Memory(exact)
        self._plans: dict[Hashable, Plan] = {}
        self._planning = threading.RLock()
        self.second_axes: second_axis.Axes = {}
        self._every_layer = [x for call in graph.calls for x in private.layers_in(call.operation)]
        stock = list(filter(has_rule, self._every_layer))
        self._watch = Watch(lambda: stock)
        self._settings: Settings = {}

    @property
    def padding(self) -> dict[Value, Padding]:
        return self._memory.padding

    @property
    def exact(self) -> bool:
        return self._memory.exact

    def given_sizes(self) -> dict[Padding, int]:
        found = {
            padding: self._memory.size_for(
                [padding.carrier, *(x for x, own in self.padding.items() if own == padding)]
            )
            for padding in self.padding.values()
        }
        return {padding: size for padding, size in found.items() if size is not None}

    def padding_for(self, slots: Sequence[Any]) -> dict[Value, Padding]:
        """Its padding, for the plain tensors of an outer model that it is called on."""
        given = dict(zip(self.graph.inputs, slots, strict=True))
        return {
            given[x].source: dataclasses.replace(
                padding,
                carrier=given[padding.carrier].source,
                also=tuple(given[other].source for other in padding.also),
            )
            for x, padding in self.padding.items()
            if given.get(x) and not given[x].times
        }

    @property
    def used_inputs(self) -> list[Value]:
        graph = self.graph
        return graph.inputs if graph.outputs is None else graph.pruned(graph.outputs).inputs

    def uses_bins(self, training: bool) -> bool:
        """Under XLA."""
        steps = self.plan_for(training).fallbacks
        return any(x.outlook(True).reason == SIDE_BY_SIDE.why for x in steps)

    def uses(self) -> Uses:
        """What the model's own layers do with its inputs."""
        search = PaddingSearch(self._memory, False, asks_for_tokens=True)
        search.program(self.graph)
        self.plan_for(False)
        marked = {x for x, padding in self.padding.items() if padding.carrier is x}
        return Uses(marked, search.looked_up | marked)

    def start(
        self,
        padding: dict[Value, Padding],
        sizes: dict[Value, int],
        modes: Sequence[bool | None] = MODES,
    ) -> None:
        """Plans all modes now, since `torch.compile` could not follow that later."""
        self._memory.padding, self._memory.sizes = dict(padding), sizes
        self._plans.clear()
        for training in modes:
            self.plan_for(training)
        self.second_axes = second_axis.second_axes(self.graph, self.padding)
        self._settings_changed()

    def plan_for(self, training: bool | None, absent: tuple[bool, ...] = ()) -> Plan:
        """`absent` says for each input whether it is None."""
        key = training, absent if any(absent) else ()
        while (plan := self._plans.get(key)) is None:
            with self._planning, tracing.outside_traces():
                plan = self._plans.get(key) or self._planned(*key)
                if plan.search.found:
                    assert not plan.search.found.items() <= self.padding.items()
                    self.padding.update(plan.search.found)
                    self._plans.clear()
                else:
                    self._plans[key] = plan
        return plan

    def _planned(self, training: bool | None, absent: tuple[bool, ...]) -> Plan:
        gone = {x for x, is_absent in zip(self.graph.inputs, absent, strict=False) if is_absent}
        kept = {
            x: own for x, own in self.padding.items() if gone.isdisjoint([own.carrier, *own.also])
        }
        search = PaddingSearch(dataclasses.replace(self._memory, padding=kept), training)
        return Plan(search.program(self.graph, gone), search)

    def _settings_changed(self) -> bool:
        before, self._settings = self._settings, self._watch.now().settings
        return before is not self._settings and before != self._settings

    def __call__(
        self, inputs: Sequence[Tensor], training: bool | None, known: Sequence[Tensor] | None = None
    ) -> Any:
        """The results, structured like the graph's. `known` has an input's lengths or mask."""
        pairs = zip(self.graph.inputs, known or (), strict=False)
        steps = {x: own for x, own in pairs if own is not None and len(own.shape) <= 2}
        real = self.real_on_second_axes(dict(zip(self.graph.inputs, inputs, strict=True)), steps)
        if not real or private.is_building():
            return self._run(inputs, training, steps)
        flags = arrays.as_index(second_axis.is_padded(real))
        if not second_axis.is_known_to_have_any(flags):
            return self._run(inputs, training, steps, flags)
        given = dict(zip(self.graph.inputs, inputs, strict=True))
        run = functools.partial(self._run, training=training, known={})
        results = second_axis.by_size(run, given, real, self._every_layer)
        record([])
        return results

    def real_on_second_axes(self, given: dict[Value, Tensor], known: Container[Value]) -> Any:
        """Sequences whose lengths are `known` come from `Batches`, which pads only time."""
        axes = {x: own for x, own in self.second_axes.items() if x not in known}
        return second_axis.real_places(axes, self.padding, given)

    def _run(
        self,
        inputs: Sequence[Tensor],
        training: bool | None,
        known: dict[Value, Tensor],
        has_second_padding: Tensor = None,
    ) -> Any:
        if tracing.can_run_eagerly() and self._settings_changed():
            self._plans.clear()
        training = training if training is None else bool(training)
        absent = tuple(x is None for x in inputs)
        while True:
            program, search = plan = self.plan_for(training, absent)
            run = Run()
            run.known = {x: own for x, own in known.items() if self._is_over_time(x)}
            if has_second_padding is not None:
                run.limit(has_second_padding, 0, Overflow.SECOND_AXIS)
            # Only unknown code can show a plan to be stale, and that run must leave no trace.
            scope = DeferredUpdates() if plan.fallbacks and tracing.can_run_eagerly() else None
            quiet = quietly(DROPPED_MASK) if tracing.can_run_eagerly() else contextlib.nullcontext()
            with quiet, scope or contextlib.nullcontext():
                results = program(run, inputs)
            if not run.is_stale:
                break
            self._plans.clear()
        if scope:
            scope.commit(self._every_layer)
        for timeline in {t for slot in values_in(program.outputs) for t in slot.times.values()}:
            follow_input(run, timeline)
        slots = keras.tree.flatten(program.outputs)
        results = [placed(run, slot, x) for slot, x in zip(slots, results, strict=True)]
        record([_described(run, search, *pair) for pair in zip(slots, results, strict=True)])
        return keras.tree.pack_sequence_as(program.outputs, results)

    def _is_over_time(self, x: Value) -> bool:
        return x in self.padding and self.padding[x].axis_of(x) == 1


def _described(run: Run, search: PaddingSearch, slot: Any, x: Tensor) -> Output:
    times = getattr(slot, "times", {})
    masks = {axis: run[t].mask(places_of(run[t])) for axis, t in times.items()}
    packing = run[slot.timeline] if len(times) == 1 and not slot.has_fine_mask else None
    tensor = weakref.ref(x) if times else lambda: None
    return Output(tensor, masks, set(times.values()) <= set(search.roots.values()), packing)
