"""Goes through a graph, and turns each call into steps by its rule."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

import keras

from keras_seqops._models.graph.calls import (
    Call,
    Graph,
    StandIns,
    Value,
    inputs_of_graph,
    is_converted,
    map_values,
    record,
    values_in,
)
from keras_seqops._models.graph.flag import as_option, current_flag
from keras_seqops._models.graph.overrides import fixed, overridden
from keras_seqops._models.keras_versions import without_fixed_training
from keras_seqops._models.program.builder import Builder
from keras_seqops._models.program.steps import Slot
from keras_seqops._models.program.timelines import Timeline
from keras_seqops._models.rules.table import Refusal, Rule, package_of, rule_for
from keras_seqops._stock import Layer

_SUMS = keras.regularizers.L1, keras.regularizers.L2, keras.regularizers.L1L2


class Decision(NamedTuple):
    """How a call runs and why. For unknown code, `how` is a function that says so."""

    name: str
    how: Any
    why: str


class NoSearch:
    """What the planner tells a search for the padding of a model's inputs, where there is none."""

    def plain(self, call: Call, key: Call | None, run: Callable[[Call], Any]) -> Any:
        """Has `run` plan a call that sees no time axis."""
        return run(call)

    def arrived(self, slot: Any) -> Any:
        """The form in which later calls get a result."""
        return slot

    def ordered(self, graph: Graph, slots: dict[Value, Any]) -> Iterable[Call]:
        return graph.calls

    def inner_graph(self, call: Call, key: Call | None) -> Graph:
        return without_fixed_training(record(call.operation.inputs, call.operation.outputs))

    def looks_up(self, slot: Slot, marks: float | None) -> None:
        """A layer takes plain `slot` for tokens or steps. `marks` is its padding value, or None."""

    def marks_again(self, slot: Slot, value: float) -> None:
        """A layer masks the steps of packed `slot` that hold only `value`."""

    def adopts(self, slot: Slot, timeline: Timeline) -> bool:
        """Plain `slot` meets `timeline` step by step. Says whether its steps count positions."""
        return True

    def meet(self, *roots: Timeline) -> None:
        """A layer merges sequences that go back to these."""

    def takes_over(self, found: dict[Value, Any]) -> bool:
        """Whether it will plan again with the padding that a converted model inside brings."""
        return False


def refuse(plan: "Planner", call: Call, _: Refusal) -> Any:
    """Lists the call in `refused`. The plan then cannot run."""
    plan.refused.append(call)
    return plan.placeholders(call)


class Planner(Builder):
    """Gives each call to its rule, and one that has none to `unknown`."""

    forms: ClassVar[dict[Callable[..., Any], Callable[..., Any]]] = {}  # see `mixes_steps`
    pads_attention = True  # if its mask differs from query to query

    def __init__(
        self,
        training: bool | None,
        unknown: Callable[[Any, Call, Refusal], Any] = refuse,
        search: NoSearch | None = None,
    ) -> None:
        super().__init__()
        self.training, self._unknown, self.search = training, unknown, search or NoSearch()
        self.refused: list[Call] = []
        self.decisions: list[Decision] = []
        # Each call with its results, and whether a rule made it as a part of another.
        self.planned: list[tuple[Call, Any, bool]] = []
        self._remarks: list[str] = []  # of the rule that is at work

    def graph(self, graph: Graph, inputs: list[Any]) -> Any:
        slots = {x: self.search.arrived(slot) for x, slot in zip(graph.inputs, inputs, strict=True)}
        for call in self.search.ordered(graph, slots):
            results = self.call(call.mapped(slots.__getitem__), key=call)
            if call.outputs is None:  # a subclassed model, whose results only a run can show
                return results
            outputs = keras.tree.flatten(call.outputs)
            for x, slot in zip(outputs, keras.tree.flatten(results), strict=True):
                if isinstance(x, Value):
                    if isinstance(slot, Slot):
                        slot.stands_for(x)
                    slots[x] = self.search.arrived(slot)
        return map_values(slots.__getitem__, graph.outputs)

    def apply(self, layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        """A call that is not in the graph."""
        call = Call(layer, args, kwargs)
        call.outputs = StandIns.of(call).outputs()
        return self.call(call)

    def call(self, call: Call, key: Call | None = None) -> Any:
        """`key` is the call as a graph has it, which lasts from one plan to the next."""
        outer = self.training
        if isinstance(call.operation, Layer):
            given = call.named.get("training")
            self.training = outer if given is None else bool(given)
            if "training" in call.kwargs or "training" not in call.named:
                kwargs = {**call.kwargs, **as_option(self.training)}
                call = dataclasses.replace(call, kwargs=kwargs)
        results = self._nested(call, key)
        if results is None:
            results = self.decided(call, key)
            self.planned.append((call, results, key is None))
            for index, slot in enumerate(keras.tree.flatten(results)):
                if isinstance(slot, Slot) and slot not in call.inputs and not slot.is_deferred:
                    slot.maker = call, index
        if outer is None and self.training is not None:  # Keras would keep it for later layers
            self.each_step(lambda _: current_flag(training=None))
        self.training = outer
        return results

    def remark(self, reason: str) -> None:
        """A rule says why its call runs padded."""
        self._remarks.append(reason)

    def unknown(self, call: Call, refusal: Refusal) -> Any:
        return self._unknown(self, call, refusal)

    def require_same(self, ours: Timeline, theirs: Timeline, name: str) -> None:
        self.search.meet(ours.root, theirs.root)
        super().require_same(ours, theirs, name)

    def placeholders(self, call: Call) -> Any:
        return self.emit(lambda _: None, like=call.outputs)

    def _nested(self, call: Call, key: Call | None) -> Any:
        """None unless the call is that of a model whose graph can stand in its place."""
        given = inputs_of_graph(call)
        if given is None or call.operation.activity_regularizer is not None:
            return None
        masks = values_in(call.named.get("mask"))
        if any(x.is_deferred for x in call.inputs) or not all(mask.ones for mask in masks):
            return None
        conversion = call.operation._runner().conversion if is_converted(call.operation) else None
        graph = conversion.graph if conversion else self.search.inner_graph(call, key)
        size = len(self.steps)
        inputs = [
            slot if slot is None or slot.dtype == x.dtype else self._cast(slot, x.dtype)
            for slot, x in zip(given, graph.inputs, strict=True)
        ]
        if found := conversion and conversion.padding_for(inputs):
            del self.steps[size:]  # a converted model may have to find its padding by itself
            return self.placeholders(call) if self.search.takes_over(found) else None
        return keras.tree.pack_sequence_as(call.outputs, self.graph(graph, inputs))

    def _cast(self, slot: Slot, dtype: str) -> Slot:
        stand_in = keras.Input(batch_shape=slot.shape, dtype=slot.dtype)
        return self.graph(record([stand_in], keras.ops.cast(stand_in, dtype)), [slot])

    def decided(self, call: Call, key: Call | None) -> Any:
        rule = rule_for(call.operation)
        if any(x.is_deferred for x in call.inputs):
            return self.unknown(call, Refusal("takes a tensor that has no batch axis"))
        has_time = any(x.times for x in call.inputs)
        if not has_time and not (isinstance(rule, Rule) and rule.sees_plain):
            return self.search.plain(call, key, self.run)
        sizes = len(self.steps), len(self.refused), len(self.decisions)
        outer, self._remarks = self._remarks, []
        results = rule if isinstance(rule, Refusal) else self.by_rule(rule, call)
        remarks, self._remarks = self._remarks, outer
        if isinstance(results, Refusal):
            del self.steps[sizes[0] :], self.refused[sizes[1] :], self.decisions[sizes[2] :]
            return self.unknown(call, results)
        if has_time:
            # The parts of a layer are listed only if they are unknown code.
            parts = [part for part in self.decisions[sizes[2] :] if part.how != "packed"]
            how = ("padded", remarks[0]) if remarks else ("packed", "has a rule")
            self.decisions[sizes[2] :] = [Decision(call.name, *how), *parts]
        return results

    def by_rule(self, rule: Rule, call: Call) -> Any:
        layer = call.operation
        if not rule.sees_pairs and any(len(x.times) > 1 for x in call.inputs):
            return Refusal("takes a tensor with several time axes")
        if not isinstance(layer, Layer) or not any(x.times for x in call.inputs):
            return rule.function(self, call)
        if any(x.has_holes for x in call.inputs):
            if len(call.inputs) > 1 or any("mask" in name for name in call.parameters):
                return Refusal("takes a Keras mask that leaves out real steps")
            results = self._regularized(rule, call)
            for slot in values_in(results):
                slot.has_holes = slot.mask_rank == 2
            return results
        return self._regularized(rule, call)

    def _regularized(self, rule: Rule, call: Call) -> Any:
        layer = call.operation
        if _only_marks_padding(call.kwargs.get("mask")) and package_of(type(layer)) == "keras":
            call = dataclasses.replace(call, kwargs={**call.kwargs, "mask": None})
        if layer.activity_regularizer is None:
            return rule.function(self, call)
        without = overridden(layer, activity_regularizer=fixed(None))
        results = rule.function(self, dataclasses.replace(call, operation=without))
        for slot in values_in(results):
            self.regularize(layer, slot)
        return results

    def regularize(self, layer: keras.Layer, slot: Slot) -> None:
        """Keras adds the loss itself. A sum is right with zeros in the padding."""
        if type(layer.activity_regularizer) in _SUMS:
            self.run(Call(_only_regularizing(layer), (self.padded(slot),), {}))
            return
        call = Call(_only_regularizing(layer), (slot,), {}, Value(slot.shape, slot.dtype))
        if slot.times:
            self.unknown(call, Refusal("has an activity regularizer of its own"))
        else:
            self.run(call)


def _only_marks_padding(masks: Any) -> bool:
    slots = [mask for mask in keras.tree.flatten(masks) if mask is not None]
    return bool(slots) and all(getattr(mask, "ones", False) for mask in slots)


def _only_regularizing(layer: keras.Layer) -> keras.Layer:
    """Passes its input on, and hands `layer` the loss of its activity regularizer."""
    regularizer = layer.activity_regularizer
    result = _Regularized(activity_regularizer=regularizer, name=layer.name, autocast=False)
    result.add_loss = layer.add_loss
    return result


class _Regularized(keras.layers.Layer):
    def call(self, inputs: Any) -> Any:
        return inputs
