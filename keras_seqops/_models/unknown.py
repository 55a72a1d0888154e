"""Runs a call that no rule knows on padded data, and finds the time axes of its results."""

from typing import Any

import keras

from keras_seqops._models.builder import Builder
from keras_seqops._models.graph import Call, Shape, StandIns, values_in
from keras_seqops._models.program import Reach, Slot, Times
from keras_seqops._models.timelines import Timeline

_PROBE_WIDTHS = (41, 58), (5, 8)


def run_padded(plan: Builder, call: Call) -> Any:
    plan.unknown.append(call.name)
    results = plan.run(with_padded_inputs(plan, call), Reach.SEQUENCE)
    is_lost = any(x.lost for x in call.inputs)
    found = None if is_lost else _time_axes(call)
    slots = keras.tree.flatten(results)
    for i, slot in enumerate(slots):
        times = None if found is None else found[i]
        if times is None:
            slot.lost = (
                slot.rank > 2 or None in slot.shape[1:] or (found is not None and slot.rank > 1)
            )
        elif 0 in times:
            slot.lost = True
        else:
            slots[i] = plan.packed(slot, times)
    return keras.tree.pack_sequence_as(results, slots)


def with_padded_inputs(plan: Builder, call: Call) -> Call:
    is_layer = isinstance(call.operation, keras.Layer)
    padded = {x: (plan.padded_with_mask if is_layer else plan.padded)(x) for x in call.inputs}
    return call.mapped(padded.__getitem__)


def probe_shape(slot: Slot, widths: dict[Timeline, Any], batch: int | None = None) -> Shape:
    sizes = [widths[slot.times[i]] if i in slot.times else n for i, n in enumerate(slot.shape)]
    return (sizes[0] or batch, *sizes[1:]) if sizes else ()


def _time_axes(call: Call) -> list[Times | None] | None:
    """For each result, the axes that follow a timeline; None if one changes in another way."""
    timelines = list(dict.fromkeys(t for x in call.inputs for t in x.times.values()))
    for pair in _PROBE_WIDTHS:
        # Timelines get different widths if the layer allows it.
        for apart in (1, 0) if len(timelines) > 1 else (0,):
            probes = [{t: width + apart * i for i, t in enumerate(timelines)} for width in pair]
            try:
                narrow, wide = (_shapes_at(call, widths) for widths in probes)
            except Exception:  # the layer's own refusal, of whatever class
                continue
            return [_follows(a, b, probes) for a, b in zip(narrow, wide, strict=True)]
    return None


def _shapes_at(call: Call, widths: dict[Timeline, int]) -> list[Shape]:
    outputs = StandIns.of(call, lambda x: probe_shape(x, widths)).outputs()
    return [x.shape if values_in(x) else () for x in keras.tree.flatten(outputs)]


def _follows(narrow: Shape, wide: Shape, probes: list[dict[Timeline, int]]) -> Times | None:
    times = {}
    for axis, sizes in enumerate(zip(narrow, wide, strict=True)):
        matches = [t for t in probes[0] if sizes == (probes[0][t], probes[1][t])]
        if matches:
            times[axis] = matches[0]
        elif sizes[0] != sizes[1] or (axis > 0 and sizes[0] is None):
            return None
    return times
