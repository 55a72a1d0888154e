"""Plans a whole model: packs each input where its padding is known, and looks for more of it."""

import dataclasses
from collections.abc import Callable, Container, Iterator
from typing import Any

import keras
import numpy as np

from keras_seqops._dtypes import INTEGER_RANGE
from keras_seqops._layout import Tensor
from keras_seqops._models import private
from keras_seqops._models.fallback.identity import Knowledge
from keras_seqops._models.fallback.samples import Role, sample_of
from keras_seqops._models.fallback.scopes import reading
from keras_seqops._models.fallback.step import Fallback
from keras_seqops._models.fallback.subgraph import Subgraph
from keras_seqops._models.fallback.unknown import UnknownCode
from keras_seqops._models.graph.calls import Call, Graph, Value, map_values, values_in
from keras_seqops._models.plan.padding import Padding
from keras_seqops._models.plan.rows import fit_bins_too, rows_for
from keras_seqops._models.program.packing import moved_axis
from keras_seqops._models.program.run import Run
from keras_seqops._models.program.steps import Program, Slot
from keras_seqops._models.program.timelines import Timeline
from keras_seqops._models.rules.planner import NoSearch, Planner
from keras_seqops._models.rules.table import Refusal, has_rule

# On a plain tensor these are known to leave the steps apart.
_KEEP_STEPS = {
    "Cast", "ConvertToTensor", "ExpandDims", "Identity", "IntegerLookup", "StringLookup",
    "TextVectorization", "WithMask", "Dense", "Rescaling", "Normalization",
}  # fmt: skip
_SAME_DATA = {"Cast", "ConvertToTensor", "Identity", "WithMask"}


@dataclasses.dataclass
class Memory:
    """What lasts from one plan of a model to the next."""

    exact: bool = False
    padding: dict[Value, Padding] = dataclasses.field(default_factory=dict)
    sizes: dict[Value, int] = dataclasses.field(default_factory=dict)
    knowledge: Knowledge = dataclasses.field(default_factory=Knowledge)
    graphs: dict[Call | int, Graph] = dataclasses.field(default_factory=dict)
    lookups: dict[Call | int, dict[int, Any]] = dataclasses.field(default_factory=dict)

    def size_for(self, inputs: list[Value]) -> int | None:
        return max((self.sizes[x] for x in inputs if x in self.sizes), default=None)


class PaddingSearch(NoSearch):
    """If it has `found` padding that it did not know, its plan is void."""

    def __init__(
        self, memory: Memory, training: bool | None, asks_for_tokens: bool = False
    ) -> None:
        self.code = UnknownCode(memory.knowledge, memory.exact, self._role, self._examined)
        self.planner = Planner(training, self._unknown, self)
        self._memory, self._asks_for_tokens = memory, asks_for_tokens
        self.padding = dict(memory.padding)
        self.found: dict[Value, Padding] = {}
        self.roots: dict[Padding, Timeline] = {}
        self.inputs: dict[Value, Slot] = {}  # before packing
        self.described: set[Value] = set()  # the inputs whose padding is known, now or later
        self.looked_up: set[Value] = set()
        # The calls that may mix steps before it is known, with the inputs behind them.
        self.before_padding: dict[Call, frozenset[Value]] = {}

    def program(self, graph: Graph, absent: Container[Value] = ()) -> Program:
        """For a call in which the `absent` inputs are None."""
        for x in graph.inputs:
            origins = frozenset([x] if x.rank > 1 else [])
            self.inputs[x] = Slot(x.shape, x.dtype, source=x, origins=origins)
        planner, inputs = self.planner, list(self.inputs.values())
        outputs = planner.graph(graph, [None if x.source in absent else x for x in inputs])
        if not (self.found or self._asks_for_tokens):
            outputs = map_values(
                lambda x: self.code.materialized(planner, x) if x.is_deferred else x, outputs
            )
        return Program(inputs, planner.steps, outputs)

    def _unknown(self, plan: Planner, call: Call, refusal: Refusal) -> Any:
        return plan.placeholders(call) if self.found else self.code(plan, call, refusal)

    def inner_graph(self, call: Call, key: Call | None) -> Graph:
        name = key or id(call.operation)
        if name not in self._memory.graphs:
            self._memory.graphs[name] = super().inner_graph(call, key)
        return self._memory.graphs[name]

    def _role(self, slot: Slot) -> Role:
        own = self.padding.get(slot.source) if slot.source else None
        kinds = {
            padding.kind for padding in self.padding.values() if padding.carrier is slot.source
        }
        return Role((own and own.value) or 0, "mask" in kinds, "lengths" in kinds, "ends" in kinds)

    def plain(self, call: Call, key: Call | None, run: Callable[[Call], Any]) -> Any:
        kind, inputs = type(call.operation).__name__, call.inputs
        origins = frozenset().union(*(x.origins for x in inputs))
        if origins and not self.found and not has_rule(call.operation):
            self._look_inside(call, key or id(call.operation))
        results = run(call)
        history = [earlier for x in inputs for earlier in x.history]
        if origins and kind not in _KEEP_STEPS:
            history.append(call)
        for slot in values_in(results):
            if slot.rank > 1 and kind != "RepeatVector" and (kind, slot.rank) != ("Dense", 2):
                slot.origins, slot.history = origins, tuple(dict.fromkeys(history))
            if kind in _SAME_DATA and has_rule(call.operation):
                slot.source, slot.offsets_of = inputs[0].source, inputs[0].offsets_of
        return results

    def _look_inside(self, call: Call, key: Call | int) -> None:
        """A layer within unknown code may mark the padding of an input."""
        parts = list(filter(_is_lookup, private.layers_in(call.operation)))
        marks = any(getattr(part, "mask_zero", True) for part in parts)
        if not marks and not (parts and self._asks_for_tokens):
            return
        if key not in self._memory.lookups:
            self._memory.lookups[key] = self._lookups_inside(call)
        for i, value in self._memory.lookups[key].items():
            if call.inputs[i].origins and call.inputs[i].rank > 1:
                self.looks_up(call.inputs[i], value)

    def _lookups_inside(self, call: Call) -> dict[int, Any]:
        """The inputs of a plain call, by number, that reach an `Embedding` or `Masking`.

        Each comes with the value that such a layer takes for padding, or None.
        """
        subgraph, found = Subgraph(self.planner, call), dict[int, Any]()
        with reading(subgraph):
            sample = sample_of(subgraph, self._role, list(filter(_is_lookup, subgraph.layers())))
        for layer, x in sample.seen if sample else ():
            value = getattr(layer, "mask_value", 0 if getattr(layer, "mask_zero", False) else None)
            for i, own in enumerate(sample.operands[: len(call.inputs)] if sample else ()):
                is_same = own.values is not None and np.array_equal(own.values.astype(x.dtype), x)
                if is_same and found.get(i) is None:
                    found[i] = value
        return found

    def looks_up(self, slot: Slot, marks: float | None) -> None:
        self.looked_up.update(slot.origins)
        if marks is not None and slot.source is not None and not self.found:
            self.found[slot.source] = Padding("anywhere", slot.source, marks)

    def marks_again(self, slot: Slot, value: float) -> None:
        """Steps that the model's own layer masks are padding, wherever they are."""
        own = self.padding.get(slot.source) if slot.source else None
        is_carrier = own and own.kind == "ends" and own.carrier is slot.source
        if own and is_carrier and np.array_equal(own.value, value) and not self.found:
            marked = Padding("anywhere", own.carrier, value)
            self.found = {x: marked for x, other in self.padding.items() if other == own}

    def takes_over(self, found: dict[Value, Padding]) -> bool:
        if any(
            padding.carrier not in self.inputs and (padding.carrier is not x or padding.also)
            for x, padding in found.items()
        ):
            return False
        self.found = self.found or found
        return True

    def adopts(self, slot: Slot, timeline: Timeline) -> bool:
        """The inputs behind `slot` have the padding of `timeline`."""
        padding = self._padding_of(timeline.root)
        if padding is not None and padding.carrier in self.inputs and not self.found:
            width = next(
                x.shape[own.axis_of(x)] for x, own in self.padding.items() if own == padding
            )
            alike = [x for x in slot.origins if x.shape[1] == width and None not in x.shape[2:]]
            self.found.update({x: padding for x in alike if x not in self.padding})
        return all(x.shape[1] == 1 for x in slot.origins)

    def _examined(self, step: Fallback) -> None:
        subgraph = step.subgraph
        if not step.evidence.tried_widths:
            for slot in subgraph.data:
                if not slot.times:
                    self.adopts(slot, subgraph.timelines[0])
        elif not step.evidence.lengths_may_differ:
            self.meet(*subgraph.roots[:2])
        if subgraph.takes_positions:
            self.described.update(
                x for slot in subgraph.data if not slot.times for x in slot.origins
            )

    def meet(self, *roots: Timeline) -> None:
        """Segment ids hold the padding value on real steps too, so the tokens decide."""
        a, b = sorted(map(self._padding_of, roots), key=lambda own: not _is_doubtful(own))
        if a is None or b is None or a == b or not _is_doubtful(a) or self.found:
            return
        if b.carrier in self.inputs and a.carrier.shape[1] == b.carrier.shape[1]:
            joint = dataclasses.replace(b, also=(*b.also, a.carrier, *a.also)) if b.is_guess else b
            self.found = {x: joint for x, own in self.padding.items() if own in (a, b)}

    def _padding_of(self, root: Timeline) -> Padding | None:
        return next((padding for padding, own in self.roots.items() if own is root), None)

    def ordered(self, graph: Graph, slots: dict[Value, Any]) -> Iterator[Call]:
        """Padding that a layer marks holds for the other branches with the same steps too."""
        made = set(values_in([call.outputs for call in graph.calls]))
        marked = [x for x in self.padding if x in made]
        first = graph.pruned(marked).calls
        yield from first
        for own in [slots[x] for x in marked if slots[x].times and not slots[x].history]:
            for x, slot in slots.items():
                is_plain = isinstance(slot, Slot) and not (slot.times or slot.history)
                if (
                    is_plain
                    and slot.origins & own.origins
                    and slot.shape[1] == own.shape[1]
                    and slot.dtype != "string"
                ):
                    slots[x] = self._packed(slot, self.padding[own.source])
        yield from (call for call in graph.calls if call not in first)

    def arrived(self, slot: Any) -> Any:
        if not isinstance(slot, Slot) or slot.times or slot.source not in self.padding:
            return slot
        return self._packed(slot, self.padding[slot.source])

    def _packed(self, slot: Slot, padding: Padding) -> Slot:
        if padding not in self.roots:
            self._start(padding, slot)
        root, is_carrier = self.roots[padding], slot.source is padding.carrier
        axis = padding.axis_of(slot)
        self.before_padding.update(dict.fromkeys(slot.history, slot.origins))
        self.described.update(slot.origins)

        def pack(run: Run, x: Tensor) -> Tensor:
            x = moved_axis(run.checked(moved_axis(x, axis, 1), root), 1, axis)
            return run[root].pack(x, axis, run[root].places)

        return self.planner.changed(
            slot,
            pack,
            times={axis: root},
            ones=is_carrier and padding.kind == "mask",
            never=padding.value if is_carrier and padding.kind == "anywhere" else None,
            is_input=True,
            as_given=slot,
        )

    def _start(self, padding: Padding, data: Slot) -> None:
        root = self.roots[padding] = Timeline()
        described = [x for x, own in self.padding.items() if own == padding]
        size = self._memory.size_for([*described, *data.origins, padding.carrier])
        slots = [
            self.inputs.get(padding.carrier, data),
            data,
            *(self.inputs[x] for x in padding.also),
        ]
        axes = [padding.axis_of(x) if x.rank > 2 else None for x in slots]

        def start(run: Run, tensors: list[Tensor]) -> None:
            given = [
                x if axis is None else moved_axis(x, axis, 1)
                for x, axis in zip(tensors, axes, strict=True)
            ]
            known = next((run.known[x] for x in described if x in run.known), None)
            places = padding.places(*given, known=known)
            rows = rows_for(padding, size)
            run.start(root, places, rows)
            run[root].fits_bins = not run[root].is_exact and fit_bins_too()

        self.planner.emit(start, slots)


def _is_lookup(layer: keras.Layer) -> bool:
    return isinstance(layer, (keras.layers.Embedding, keras.layers.Masking))


def _is_doubtful(padding: Padding | None) -> bool:
    return padding is not None and padding.is_guess and padding.carrier.dtype in INTEGER_RANGE
