"""What the rules say that one call does to the steps of its inputs."""

from collections.abc import Callable
from typing import Any

from keras_seqops._models.fallback.identity import Knowledge
from keras_seqops._models.fallback.inlining import Inliner
from keras_seqops._models.fallback.planner import LivePlanner
from keras_seqops._models.fallback.step import Fallback
from keras_seqops._models.graph.calls import Call, values_in
from keras_seqops._models.program.steps import Slot
from keras_seqops._models.program.timelines import Timeline
from keras_seqops._models.rules.planner import Planner
from keras_seqops._models.rules.table import has_rule

# These keep the number of steps, but not their order.
_REORDER = {"SequenceReverse", "SequenceShift", "SequenceAlign"}
_REORDER |= {"sequence_reverse", "sequence_shift", "sequence_align"}


class _Mixing(Planner):
    mixes = False

    def emit(self, function: Callable[..., Any], *arguments: Any, **facts: Any) -> Any:
        self.mixes = True
        return super().emit(function, *arguments, **facts)


def may_mix_steps(call: Call, knowledge: Knowledge) -> bool:
    """For a call on plain slots, whose axis 1 would be time."""
    planner, timeline = _Mixing(training=False), Timeline()
    slots = {
        x: Slot(x.shape, x.dtype, times={1: timeline} if x.origins else {}) for x in call.inputs
    }
    planner.call(call.mapped(slots.get))
    if not planner.refused:
        return planner.mixes
    tensors = [*(x for x in slots.values() if x.times), *values_in(call.outputs)]
    if len({x.shape[1:2] for x in tensors}) > 1 or any(x.dtype == "string" for x in tensors):
        return True  # it makes other steps of them
    reader = LivePlanner(False, knowledge, exact=False)
    reader.call(call.mapped(slots.get))
    steps = [how for _, how, _ in reader.decisions if isinstance(how, Fallback)]
    return not all(step.works_step_by_step() for step in steps)


class _Moving(Inliner):
    moves = False

    def decided(self, call: Call, key: Any) -> Any:
        operation, results = call.operation, super().decided(call, key)
        kind = getattr(operation, "function", type(operation).__name__)
        before = {timeline for x in call.inputs for timeline in x.times.values()}
        after = {timeline for x in values_in(results) for timeline in x.times.values()}
        reorders = has_rule(operation) and (kind in _REORDER or _reverses(call))
        self.moves |= bool(after) and (reorders or not after <= before)
        return results

    def apply(self, layer: Any, *args: Any, **kwargs: Any) -> Any:
        """`Bidirectional` turns the steps of its backward layer round again."""
        moves, results = self.moves, super().apply(layer, *args, **kwargs)
        self.moves = moves if getattr(layer, "go_backwards", False) else self.moves
        return results


def _reverses(call: Call) -> bool:
    if type(call.operation).__name__ != "Flip":
        return bool(getattr(call.operation, "go_backwards", False))
    axes = call.operation.axis
    axes = axes if isinstance(axes, (list, tuple)) else [axes]
    return any(axis is None or axis % call.x.rank in call.x.times for axis in axes)


def results_in_place(call: Call) -> Any:
    """The slots of a call's results, or None if it may take a step to another place."""
    planner = _Moving(training=False)
    results = planner.call(call)
    return None if planner.moves or planner.refused else results
