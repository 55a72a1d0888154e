"""Goes through a graph, and turns each call into steps by its rule."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import keras

from keras_seqops._layout import Tensor
from keras_seqops._models import blocks, unknown
from keras_seqops._models.builder import Builder
from keras_seqops._models.frames import Run
from keras_seqops._models.graph import Call, Graph, StandIns, Value, map_values, values_in
from keras_seqops._models.padding import Padding
from keras_seqops._models.program import Reach, Slot, Unknown
from keras_seqops._models.table import package_of, rule_for
from keras_seqops._models.timelines import Timeline
from keras_seqops._models.twins import fixed, twin

# On a plain tensor these are known to leave the steps apart.
_KEEP_STEPS = {
    "Cast", "ConvertToTensor", "ExpandDims", "Identity", "IntegerLookup", "StringLookup",
    "TextVectorization", "WithMask", "Dense", "Rescaling", "Normalization",
}  # fmt: skip
_SAME_DATA = {"Cast", "ConvertToTensor", "Identity", "WithMask"}


class FoundPadding(Exception):
    """Tensors that were taken for plain have padding, so planning starts again."""

    def __init__(self, found: dict[Value, Padding]) -> None:
        self.found = found


def _only_marks_padding(masks: Any) -> bool:
    slots = [mask for mask in keras.tree.flatten(masks) if mask is not None]
    return bool(slots) and all(getattr(mask, "ones", False) for mask in slots)


class Planner(Builder):
    def __init__(
        self,
        padding: dict[Value, Padding],
        sizes: dict[Value, int],
        openings: dict[Any, Any],
        training: bool,
    ) -> None:
        super().__init__()
        self.padding, self.sizes, self.openings, self.training = padding, sizes, openings, training
        self.roots: dict[Padding, Timeline] = {}
        self.plain: dict[Value, Slot] = {}  # the inputs, before packing
        self.described: set[Value] = set()
        self.in_block = False

    def enter(self, inputs: list[Value]) -> list[Slot]:
        """The slots that a program is given."""
        for x in inputs:
            origins = frozenset([x] if x.rank > 1 else [])
            self.plain[x] = Slot(x.shape, x.dtype, source=x, origins=origins)
        return list(self.plain.values())

    def graph(self, graph: Graph, inputs: list[Slot]) -> Any:
        slots = {x: self._declared(slot) for x, slot in zip(graph.inputs, inputs, strict=True)}
        for call in graph.calls:
            results = self.call(call.mapped(slots.__getitem__), key=call)
            for x, slot in zip(*map(keras.tree.flatten, (call.outputs, results)), strict=True):
                if isinstance(x, Value):
                    slot.stands_for(x)
                    slots[x] = self._declared(slot)
        return map_values(slots.__getitem__, graph.outputs)

    def apply(self, layer: Any, *args: Any, **kwargs: Any) -> Any:
        """A call that is not in the graph."""
        call = Call(layer, args, kwargs)
        call.outputs = StandIns.of(call).outputs()
        return self.call(call)

    def call(self, call: Call, key: Any = None) -> Any:
        outer = self.training
        if isinstance(call.operation, keras.Layer):
            given = call.named.get("training")
            self.training = outer if given is None else bool(given)
            if "training" in call.kwargs or "training" not in call.named:
                kwargs = {**call.kwargs, "training": self.training}
                call = Call(call.operation, call.args, kwargs, call.outputs)
        try:
            with self.attempt():
                return self._known(call, key or call)
        except Unknown:
            is_bare = not isinstance(call.operation, keras.Layer)
            if (is_bare and self.in_block) or any(x.causal for x in call.inputs):
                raise
            return unknown.run_padded(self, call)
        finally:
            self.training = outer

    def _known(self, call: Call, key: Any) -> Any:
        layer, rule = call.operation, rule_for(call.operation)
        has_time = any(x.times for x in call.inputs)
        if any(x.lost for x in call.inputs):
            raise Unknown
        if not (has_time or (rule.sees_plain if rule else blocks.may_open(layer))):
            return self.run_plain(call)
        if (
            rule
            and _only_marks_padding(call.kwargs.get("mask"))
            and package_of(type(layer)) == "keras"
        ):
            call = dataclasses.replace(call, kwargs={**call.kwargs, "mask": None})
        regularizes = has_time and getattr(layer, "activity_regularizer", None) is not None
        if regularizes:
            call = dataclasses.replace(
                call, operation=twin(layer, activity_regularizer=fixed(None))
            )
        if rule is None and not blocks.may_open(layer):
            raise Unknown
        results = rule.function(self, call) if rule else blocks.plan_block(self, call, key)
        for slot in values_in(results) if regularizes else ():
            self._regularize(layer, slot)
        return results

    def run_plain(self, call: Call) -> Any:
        """A call that sees no time axis."""
        kind, inputs = type(call.operation).__name__, call.inputs
        results = self.run(call)
        history = [name for x in inputs for name in x.history]
        origins = frozenset().union(*(x.origins for x in inputs))
        if origins and kind not in _KEEP_STEPS:
            history.append(call.name)
        for slot in values_in(results):
            if slot.rank > 1 and kind != "RepeatVector" and (kind, slot.rank) != ("Dense", 2):
                slot.origins, slot.history = origins, tuple(dict.fromkeys(history))
            if kind in _SAME_DATA and rule_for(call.operation):
                slot.source, slot.offsets_of = inputs[0].source, inputs[0].offsets_of
        return results

    def found_padding(self, slot: Slot, value: Any) -> FoundPadding:
        """A layer marks the steps of plain `slot` that hold only `value`."""
        assert slot.source is not None
        return FoundPadding({slot.source: Padding("anywhere", slot.source, value)})

    @contextlib.contextmanager
    def looking_for_padding_of(self, slots: list[Slot]) -> Iterator[None]:
        """Padding that is found only further inside a block leaves the block unknown."""
        try:
            yield
        except FoundPadding as news:
            if set(news.found) <= {x.source for x in slots}:
                raise
            raise Unknown from None

    def adopt(self, slot: Slot, timeline: Timeline) -> None:
        """Plain `slot` meets `timeline` step by step, so the inputs behind it have its padding.

        If this returns, there are no such inputs, and its steps count positions.
        """
        for padding, root in self.roots.items():
            if root is timeline.root and padding.carrier in self.plain:
                width = next(x.shape[1] for x, own in self.padding.items() if own == padding)
                found = [x for x in slot.origins if x.shape[1] == width and None not in x.shape[2:]]
                if found := [x for x in found if x not in self.padding]:
                    raise FoundPadding(dict.fromkeys(found, padding))
        if any(x.shape[1] != 1 for x in slot.origins):
            raise Unknown

    def _declared(self, slot: Slot) -> Slot:
        padding = None if slot.times or slot.source is None else self.padding.get(slot.source)
        if padding is None:
            return slot
        if padding not in self.roots:
            self._start(padding, slot)
        root, is_carrier = self.roots[padding], slot.source is padding.carrier
        self.unknown.extend(slot.history)
        self.described.update(slot.origins)

        def pack(run: Run, x: Tensor) -> Tensor:
            return run[root].pack(run.fitted(x, root), source=run[root].places)

        return self.changed(
            slot,
            pack,
            times={1: root},
            ones=is_carrier and padding.kind == "mask",
            never=padding.value if is_carrier and padding.kind == "anywhere" else None,
        )

    def _start(self, padding: Padding, data: Slot) -> None:
        root = self.roots[padding] = Timeline()
        described = [x for x, own in self.padding.items() if own == padding]
        described += [*data.origins, padding.carrier]
        size = max((self.sizes[x] for x in described if x in self.sizes), default=None)
        self.emit(
            lambda run, carrier, x: run.start(root, padding.places(carrier, x), size),
            self.plain.get(padding.carrier, data),
            data,
        )

    def _regularize(self, layer: Any, slot: Slot) -> None:
        """Keras adds the loss itself, on the result with zeros in its padding."""
        identity = twin(
            layer,
            call=lambda _, x, **__: x,
            input_spec=fixed(None),
            supports_masking=fixed(False),
        )
        self.emit(lambda _, x: identity(x), self.padded(slot), reach=Reach.SEQUENCE)
