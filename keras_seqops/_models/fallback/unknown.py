"""Gives the calls that no rule covers to the fallback."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras

from keras_seqops._backends import arrays
from keras_seqops._layout import Tensor
from keras_seqops._models import private
from keras_seqops._models.fallback.caveats import NO_BATCH
from keras_seqops._models.fallback.identity import Knowledge
from keras_seqops._models.fallback.parts import leaves_out_steps
from keras_seqops._models.fallback.samples import Role, Roles
from keras_seqops._models.fallback.step import Fallback
from keras_seqops._models.fallback.subgraph import Subgraph
from keras_seqops._models.graph.calls import Call, Value, is_tensor
from keras_seqops._models.graph.masks import with_mask
from keras_seqops._models.program.packing import to_rows
from keras_seqops._models.program.run import Run
from keras_seqops._models.program.steps import Slot
from keras_seqops._models.rules.planner import Decision, Planner
from keras_seqops._models.rules.table import Refusal


@dataclasses.dataclass
class UnknownCode:
    """A planner's `unknown`, which makes a `Fallback` step of the call."""

    knowledge: Knowledge
    exact: bool = False
    roles: Roles = lambda _: Role()
    examined: Callable[[Fallback], None] = lambda _: None  # may learn where the padding is

    def __call__(self, plan: Planner, call: Call, refusal: Refusal) -> Any:
        subgraph = Subgraph(plan, call)
        step = Fallback(subgraph, self.knowledge, self.roles, plan.training, self.exact)
        self.examined(step)
        sample = step.evidence.sample
        structure = call.outputs if call.outputs is not None else sample and sample.results
        if structure is None:
            return None
        plan.decisions.append(Decision(call.name, step, refusal.reason))
        slots = _results(plan, step)
        count = len(slots) - len(subgraph.masked)
        for i, mask in zip(subgraph.masked, slots[count:], strict=True):
            if slots[i].times and mask.times:
                slots[i] = _masked(plan, step, i, slots[i], mask)
        leaves, results = keras.tree.flatten(structure), iter(slots)
        flat = [next(results) if is_tensor(x) else x for x in leaves]
        for index, slot in enumerate(flat):
            if isinstance(slot, Slot):
                slot.maker = call, index
        return keras.tree.pack_sequence_as(structure, flat)

    def materialized(self, plan: Planner, slot: Slot) -> Slot:
        """A deferred slot as an output of the model, which only the padded batch can give."""
        assert slot.maker is not None
        layer = keras.layers.Identity(name=slot.maker[0].name, autocast=False)
        subgraph = Subgraph(plan, Call(layer, (slot,), {}, Value(slot.shape, slot.dtype)))
        step = Fallback(subgraph, self.knowledge, self.roles, plan.training, self.exact)
        step.runs_as_stock = True
        step.caveat = None if step.evidence.is_constant(step.block) else NO_BATCH
        plan.decisions.append(Decision(layer.name, step, ""))
        return _emit(plan, step)[0]


def _emit(plan: Planner, step: Fallback) -> list[Slot]:
    operands = step.subgraph.operands
    return plan.emit(step, operands, [x.as_given for x in operands], like=step.block.specs)


def _results(plan: Planner, step: Fallback) -> list[Slot]:
    if step.block.times and all(times is None for times in step.block.times):
        return [Slot(x.shape, x.dtype, is_deferred=True) for x in step.block.specs]
    slots = _emit(plan, step)
    for slot, times in zip(slots, step.block.times, strict=True):
        slot.times, slot.is_deferred = times or {}, times is None
    return slots


def _masked(plan: Planner, step: Fallback, i: int, x: Slot, mask: Slot) -> Slot:
    """The result of code that makes Keras masks, which mostly only mark the padding again."""
    always = any(own.has_holes or own.mask_rank > 2 for own in step.subgraph.data)
    if mask.rank > 2 or always or i in step.holes or step.subgraph.masks_any_value:
        facts = {"times": x.times, "has_holes": mask.rank == 2}
        return plan.emit(lambda _, x, mask: with_mask(x, mask), x, mask, like=x, **facts)
    timeline, is_doubtful = mask.timeline, step.evidence.has_doubtful_masks(step.block)

    def check(run: Run, mask: Tensor) -> None:
        left_out = run[timeline].count(~arrays.cast(to_rows(mask), "bool"))
        has_holes = leaves_out_steps(run, left_out, is_doubtful, step.subgraph.name)
        if has_holes and not private.is_building():
            step.evidence.has_holes.add(i)
            run.is_stale = True

    plan.emit(check, mask)
    return x
