"""Gives the calls that no rule covers to the fallback."""

from typing import Any

import keras
import numpy as np

from keras_seqops._backends import arrays
from keras_seqops._layout import Tensor
from keras_seqops._models import private
from keras_seqops._models.fallback.caveats import NO_BATCH
from keras_seqops._models.fallback.identity import Knowledge
from keras_seqops._models.fallback.parts import leaves_out_steps
from keras_seqops._models.fallback.samples import Role, sample_of
from keras_seqops._models.fallback.scopes import reading
from keras_seqops._models.fallback.step import Fallback
from keras_seqops._models.fallback.subgraph import Subgraph
from keras_seqops._models.graph.calls import Call, Value, is_tensor
from keras_seqops._models.graph.masks import with_mask
from keras_seqops._models.program.packing import to_rows
from keras_seqops._models.program.run import Run
from keras_seqops._models.program.steps import Slot
from keras_seqops._models.rules.planner import Decision, Planner
from keras_seqops._models.rules.table import Refusal


class LivePlanner(Planner):
    def __init__(self, training: bool | None, knowledge: Knowledge, exact: bool) -> None:
        super().__init__(training)
        self.knowledge, self.exact = knowledge, exact
        self.has_unknown_code = False

    def role(self, slot: Slot) -> Role:
        return Role()

    def examined(self, step: Fallback) -> None:
        """A subclass may learn from it where the padding is."""

    def unknown(self, call: Call, refusal: Refusal, key: Any) -> Any:
        subgraph = Subgraph(self, call)
        step = Fallback(subgraph, self.knowledge, self.role, self.training, self.exact)
        self.examined(step)
        sample = step.evidence.sample
        structure = call.outputs if call.outputs is not None else sample and sample.results
        if structure is None:
            return None
        self.decisions.append(Decision(call.name, step, refusal.reason))
        slots = self._results(step)
        count = len(slots) - len(subgraph.masked)
        for i, mask in zip(subgraph.masked, slots[count:], strict=True):
            if slots[i].times and mask.times:
                slots[i] = self._masked(step, i, slots[i], mask)
        leaves, results = keras.tree.flatten(structure), iter(slots)
        flat = [next(results) if is_tensor(x) else x for x in leaves]
        for index, slot in enumerate(flat):
            if isinstance(slot, Slot):
                slot.maker = call, index
        return keras.tree.pack_sequence_as(structure, flat)

    def materialized(self, slot: Slot) -> Slot:
        """A deferred slot as an output of the model, which only the padded batch can give."""
        assert slot.maker is not None
        layer = keras.layers.Identity(name=slot.maker[0].name, autocast=False)
        subgraph = Subgraph(self, Call(layer, (slot,), {}, Value(slot.shape, slot.dtype)))
        step = Fallback(subgraph, self.knowledge, self.role, self.training, self.exact)
        step.runs_as_stock = True
        step.caveat = None if step.evidence.is_constant(step.block) else NO_BATCH
        self.decisions.append(Decision(layer.name, step, ""))
        return self._emit(step)[0]

    def _emit(self, step: Fallback) -> list[Slot]:
        operands, self.has_unknown_code = step.subgraph.operands, True
        return self.emit(step, operands, [x.as_given for x in operands], like=step.block.specs)

    def _results(self, step: Fallback) -> list[Slot]:
        if step.block.times and all(times is None for times in step.block.times):
            return [Slot(x.shape, x.dtype, is_deferred=True) for x in step.block.specs]
        slots = self._emit(step)
        for slot, times in zip(slots, step.block.times, strict=True):
            slot.times, slot.is_deferred = times or {}, times is None
        return slots

    def _masked(self, step: Fallback, i: int, x: Slot, mask: Slot) -> Slot:
        """The result of code that makes Keras masks, which mostly only mark the padding again."""
        always = any(own.has_holes or own.mask_rank > 2 for own in step.subgraph.data)
        if mask.rank > 2 or always or i in step.holes or step.subgraph.masks_any_value:
            facts = {"times": x.times, "has_holes": mask.rank == 2}
            return self.emit(lambda _, x, mask: with_mask(x, mask), x, mask, like=x, **facts)
        timeline, is_doubtful = mask.timeline, step.evidence.has_doubtful_masks(step.block)

        def check(run: Run, mask: Tensor) -> None:
            left_out = run[timeline].count(~arrays.cast(to_rows(mask), "bool"))
            has_holes = leaves_out_steps(run, left_out, is_doubtful, step.subgraph.name)
            if has_holes and not private.is_building():
                step.evidence.has_holes.add(i)
                run.is_stale = True

        self.emit(check, mask)
        return x

    def lookups_inside(self, call: Call) -> dict[int, Any]:
        """The inputs of a plain call, by number, that reach an `Embedding` or `Masking`.

        Each comes with the value that such a layer takes for padding, or None.
        """
        subgraph, found = Subgraph(self, call), dict[int, Any]()
        with reading(subgraph):
            sample = sample_of(subgraph, self.role, list(filter(is_lookup, subgraph.layers())))
        for layer, x in sample.seen if sample else ():
            value = getattr(layer, "mask_value", 0 if getattr(layer, "mask_zero", False) else None)
            for i, own in enumerate(sample.operands[: len(call.inputs)] if sample else ()):
                is_same = own.values is not None and np.array_equal(own.values.astype(x.dtype), x)
                if is_same and found.get(i) is None:
                    found[i] = value
        return found


def is_lookup(layer: keras.Layer) -> bool:
    return isinstance(layer, (keras.layers.Embedding, keras.layers.Masking))
