"""What the rules say that one call does to the steps of its inputs."""

from typing import Any

from keras_seqops._models.fallback.identity import Knowledge
from keras_seqops._models.fallback.inlining import inline
from keras_seqops._models.fallback.step import Fallback
from keras_seqops._models.fallback.unknown import UnknownCode
from keras_seqops._models.graph.calls import Call, values_in
from keras_seqops._models.program.steps import Slot
from keras_seqops._models.program.timelines import Timeline
from keras_seqops._models.rules.planner import Planner
from keras_seqops._models.rules.table import has_rule

# These keep the number of steps, but not their order.
_REORDER = {"SequenceReverse", "SequenceShift", "SequenceAlign"}
_REORDER |= {"sequence_reverse", "sequence_shift", "sequence_align"}


def may_mix_steps(call: Call, knowledge: Knowledge) -> bool:
    """For a call on plain slots, whose axis 1 would be time."""
    planner, timeline = Planner(training=False), Timeline()
    slots = {
        x: Slot(x.shape, x.dtype, times={1: timeline} if x.origins else {}) for x in call.inputs
    }
    planner.call(call.mapped(slots.get))
    if not planner.refused:
        return planner.mixes_steps
    tensors = [*(x for x in slots.values() if x.times), *values_in(call.outputs)]
    if len({x.shape[1:2] for x in tensors}) > 1 or any(x.dtype == "string" for x in tensors):
        return True  # it makes other steps of them
    reader = Planner(False, UnknownCode(knowledge))
    reader.call(call.mapped(slots.get))
    steps = [how for _, how, _ in reader.decisions if isinstance(how, Fallback)]
    return not all(step.works_step_by_step() for step in steps)


def _moves(call: Call, results: Any, is_part: bool) -> bool:
    operation = call.operation
    if is_part and getattr(operation, "go_backwards", False):
        return False  # `Bidirectional` turns the steps of its backward layer round again
    kind = getattr(operation, "function", type(operation).__name__)
    before = {timeline for x in call.inputs for timeline in x.times.values()}
    after = {timeline for x in values_in(results) for timeline in x.times.values()}
    reorders = has_rule(operation) and (kind in _REORDER or _reverses(call))
    return bool(after) and (reorders or not after <= before)


def _reverses(call: Call) -> bool:
    if type(call.operation).__name__ != "Flip":
        return bool(getattr(call.operation, "go_backwards", False))
    axes = call.operation.axis
    axes = axes if isinstance(axes, (list, tuple)) else [axes]
    return any(axis is None or axis % call.x.rank in call.x.times for axis in axes)


def results_in_place(call: Call) -> Any:
    """The slots of a call's results, or None if it may take a step to another place."""
    planner = Planner(False, inline)
    results = planner.call(call, key=call)
    return None if planner.refused or any(_moves(*x) for x in planner.planned) else results
