"""Goes through a graph, and turns each call into steps by its rule."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import keras

from keras_seqops._models.graph.calls import (
    Call,
    Graph,
    StandIns,
    Value,
    is_converted,
    is_graph_model,
    map_values,
    record,
    stock_of,
    values_in,
)
from keras_seqops._models.graph.flag import as_option, current_flag
from keras_seqops._models.graph.overrides import fixed, overridden
from keras_seqops._models.keras_versions import models_override_training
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


class Planner(Builder):
    """Knows only the rules. A call that has none is listed in `refused`, and cannot run."""

    forms: ClassVar[dict[Any, Any]] = {}  # its own, for parts of rules that mix steps
    pads_attention = True  # if its mask differs from query to query

    def __init__(self, training: bool | None) -> None:
        super().__init__()
        self.training = training
        self.refused: list[Call] = []
        self.decisions: list[Decision] = []
        self._remarks: list[str] = []  # of the rule that is at work

    def graph(self, graph: Graph, inputs: list[Any]) -> Any:
        slots = {x: self.arrived(slot) for x, slot in zip(graph.inputs, inputs, strict=True)}
        for call in self.ordered(graph, slots):
            results = self.call(call.mapped(slots.__getitem__), key=call)
            if call.outputs is None:  # a subclassed model, whose results only a run can show
                return results
            outputs = keras.tree.flatten(call.outputs)
            for x, slot in zip(outputs, keras.tree.flatten(results), strict=True):
                if isinstance(x, Value):
                    if isinstance(slot, Slot):
                        slot.stands_for(x)
                    slots[x] = self.arrived(slot)
        return map_values(slots.__getitem__, graph.outputs)

    def apply(self, layer: Any, *args: Any, **kwargs: Any) -> Any:
        """A call that is not in the graph."""
        call = Call(layer, args, kwargs)
        call.outputs = StandIns.of(call).outputs()
        return self.call(call)

    def call(self, call: Call, key: Any = None) -> Any:
        outer = self.training
        if isinstance(call.operation, Layer):
            given = call.named.get("training")
            self.training = outer if given is None else bool(given)
            if "training" in call.kwargs or "training" not in call.named:
                kwargs = {**call.kwargs, **as_option(self.training)}
                call = dataclasses.replace(call, kwargs=kwargs)
        results = self._nested(call, key) if self._runs_its_graph(call) else None
        if results is None:
            results = self.decided(call, key)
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

    # What a subclass that knows more overrides.

    def unknown(self, call: Call, refusal: Refusal, key: Any) -> Any:
        self.refused.append(call)
        return self.placeholders(call)

    def plain(self, call: Call, key: Any = None) -> Any:
        """A call that sees no time axis."""
        return self.run(call)

    def arrived(self, slot: Any) -> Any:
        return slot

    def ordered(self, graph: Graph, slots: dict[Value, Any]) -> Any:
        return graph.calls

    def looks_up(self, slot: Slot, marks: Any) -> None:
        """A layer takes plain `slot` for tokens or steps. `marks` is its padding value, or None."""

    def adopts(self, slot: Slot, timeline: Timeline) -> bool:
        """Plain `slot` meets `timeline` step by step. Says whether its steps count positions."""
        return True

    def takes_over(self, found: dict[Value, Any]) -> bool:
        """Whether it will plan again with the padding that a converted model inside brings."""
        return False

    def marks_again(self, slot: Slot, value: Any) -> None:
        """A layer masks the steps of packed `slot` that hold only `value`."""

    def inner_graph(self, call: Call, key: Any) -> Graph:
        graph = record(call.operation.inputs, call.operation.outputs)
        return without_fixed_training(graph)

    def placeholders(self, call: Call) -> Any:
        return self.emit(lambda _: None, like=call.outputs)

    def _runs_its_graph(self, call: Call) -> bool:
        model = stock_of(call.operation)
        if not is_graph_model(model) or model.activity_regularizer is not None:
            return False
        masks = values_in(call.named.get("mask"))
        if any(x.is_deferred for x in call.inputs) or not all(mask.ones for mask in masks):
            return False
        # Otherwise Keras would add or drop an axis behind the graph's back.
        given = _inputs_of(call)
        return len(given) == len(model.inputs) and all(
            slot is None or (isinstance(slot, Slot) and slot.rank == len(x.shape))
            for slot, x in zip(given, model.inputs, strict=True)
        )

    def _nested(self, call: Call, key: Any) -> Any:
        """None for a converted model that must find its padding by itself."""
        conversion = call.operation._runner().conversion if is_converted(call.operation) else None
        graph = conversion.graph if conversion else self.inner_graph(call, key)
        size = len(self.steps)
        inputs = [
            slot if slot is None or slot.dtype == x.dtype else self._cast(slot, x.dtype)
            for slot, x in zip(_inputs_of(call), graph.inputs, strict=True)
        ]
        if found := conversion and conversion.padding_for(inputs):
            del self.steps[size:]
            return self.placeholders(call) if self.takes_over(found) else None
        return keras.tree.pack_sequence_as(call.outputs, self.graph(graph, inputs))

    def _cast(self, slot: Slot, dtype: str) -> Slot:
        stand_in = keras.Input(batch_shape=slot.shape, dtype=slot.dtype)
        return self.graph(record([stand_in], keras.ops.cast(stand_in, dtype)), [slot])

    def decided(self, call: Call, key: Any) -> Any:
        rule = rule_for(call.operation)
        if any(x.is_deferred for x in call.inputs):
            return self.unknown(call, Refusal("takes a tensor that has no batch axis"), key)
        has_time = any(x.times for x in call.inputs)
        if not has_time and not (isinstance(rule, Rule) and rule.sees_plain):
            return self.plain(call, key)
        sizes = len(self.steps), len(self.refused), len(self.decisions)
        outer, self._remarks = self._remarks, []
        results = rule if isinstance(rule, Refusal) else self.by_rule(rule, call)
        remarks, self._remarks = self._remarks, outer
        if isinstance(results, Refusal):
            del self.steps[sizes[0] :], self.refused[sizes[1] :], self.decisions[sizes[2] :]
            return self.unknown(call, results, key)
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

    def regularize(self, layer: Any, slot: Slot) -> None:
        """Keras adds the loss itself. A sum is right with zeros in the padding."""
        if type(layer.activity_regularizer) in _SUMS:
            self.run(Call(_only_regularizing(layer), (self.padded(slot),), {}))
            return
        call = Call(_only_regularizing(layer), (slot,), {}, Value(slot.shape, slot.dtype))
        if slot.times:
            self.unknown(call, Refusal("has an activity regularizer of its own"), None)
        else:
            self.run(call)


def without_fixed_training(graph: Graph) -> Graph:
    for call in graph.calls:
        if "training" in call.kwargs and models_override_training():
            del call.kwargs["training"]
    return graph


def _inputs_of(call: Call) -> list[Any]:
    names = [x.name for x in call.operation.inputs]
    is_by_name = isinstance(call.x, dict) and set(names) <= set(call.x)
    if is_by_name and not isinstance(getattr(call.operation, "input", None), dict):
        return [call.x[name] for name in names]
    return keras.tree.flatten(call.x)


def _only_marks_padding(masks: Any) -> bool:
    slots = [mask for mask in keras.tree.flatten(masks) if mask is not None]
    return bool(slots) and all(getattr(mask, "ones", False) for mask in slots)


def _only_regularizing(layer: Any) -> keras.Layer:
    """Passes its input on, and hands `layer` the loss of its activity regularizer."""
    regularizer = layer.activity_regularizer
    result = _Regularized(activity_regularizer=regularizer, name=layer.name, autocast=False)
    result.add_loss = layer.add_loss
    return result


class _Regularized(keras.layers.Layer):
    def call(self, inputs: Any) -> Any:
        return inputs
