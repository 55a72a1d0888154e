"""Nested models and subclassed layers, which are known by the calls inside them.

Opening a layer shows one path through its Python. It counts only if the path is the same at an
unknown width and at known ones, and whatever the weights are.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import keras

from keras_seqops._backends import arrays
from keras_seqops._layout import Tensor
from keras_seqops._models import unknown
from keras_seqops._models.added_table import add_table, adds_table
from keras_seqops._models.frames import Run
from keras_seqops._models.graph import (
    Call,
    Graph,
    Shape,
    Value,
    is_graph_model,
    values_in,
)
from keras_seqops._models.masks import mask_of, with_mask
from keras_seqops._models.opening import holds_constants, open_call, same_calls
from keras_seqops._models.program import Reach, Slot, Times, Unknown
from keras_seqops._models.table import package_of
from keras_seqops._models.timelines import Timeline

if TYPE_CHECKING:
    from keras_seqops._models.planner import Planner

_PROBE_WIDTHS = 7, 23, 4, 67, 131
_PROBE_BATCH = 2


class _Opened(NamedTuple):
    graph: Graph
    replaces_call: bool  # or else its constants hold only for these weights, or for this width


def may_open(layer: Any) -> bool:
    kind = type(layer)
    if not isinstance(layer, keras.Layer) or not kind.__call__.__module__.startswith("keras."):
        return False
    return package_of(kind) != "keras" or isinstance(layer, (keras.Model, keras.layers.Lambda))


def plan_block(plan: "Planner", call: Call, key: Any) -> Any:
    has_time = any(x.times for x in call.inputs)
    is_model = is_graph_model(call.operation)
    if not has_time and not is_model:
        return _plan_plain_block(plan, call, key)
    key = key, plan.training, tuple(tuple(x.times) for x in call.inputs)
    if key not in plan.openings:
        plan.openings[key] = _open_model(call) if is_model else _open_block(call)
    if plan.openings[key] is None:
        raise Unknown
    graph, replaces_call = plan.openings[key]
    # Only a real call gives its results their fine masks.
    has_fine_masks = any(x.mask_rank > 2 for x in values_in(call.outputs))
    if is_model or (replaces_call and not has_fine_masks):
        return _inline(plan, call, graph, in_block=not is_model)
    return _run_whole(plan, call, graph)


def is_stepwise(plan: "Planner", function: Any, like: Slot) -> bool:
    """Whether a function of one tensor, such as an activation, treats each step by itself."""
    key = id(function), like.shape[1:], tuple(like.times), plan.training
    if key not in plan.openings:
        call = Call(keras.layers.Activation(function, dtype=like.dtype), (like,), {}, like)
        opened = _open_block(call)
        reach = Reach.SEQUENCE if opened is None else _trial(plan, call, opened.graph)[0]
        plan.openings[key] = function, reach is Reach.STEP
    return plan.openings[key][1]


def _open_model(call: Call) -> _Opened | None:
    ranks = [len(x.shape) for x in call.operation.inputs]
    if sorted(x.rank for x in keras.tree.flatten(call.x)) != sorted(ranks):
        return None  # Keras would add or drop an axis behind the graph's back
    graph = open_call(call, lambda x: x.shape)
    return graph and _Opened(graph, True)


def _open_block(call: Call) -> _Opened | None:
    def at(width: int | None, shaken: bool = False) -> Graph | None:
        return open_call(call, lambda x: _shape_at(x, width), shaken)

    own = [x.shape[axis] for x in call.inputs for axis in x.times]
    widths = (
        (*_built_widths(call.operation), *_PROBE_WIDTHS) if None in own else (0, *_PROBE_WIDTHS)
    )
    probes = dict(
        itertools.islice(
            ((width, graph) for width in dict.fromkeys(widths) if (graph := at(width))), 2
        )
    )
    general = at(None) if probes else None
    if general and all(same_calls(general, graph) for graph in probes.values()):
        if not all(isinstance(x, Value) for x in keras.tree.flatten(general.outputs[0])):
            return None
        if not holds_constants(general) or not call.operation.weights:
            return _Opened(general, True)
        shaken = at(None, shaken=True)
        return shaken and _Opened(general, same_calls(general, shaken))
    if len(probes) < 2:
        return None
    # Weights that start as zeros would hide how a constant depends on the width.
    a, b = (at(width, shaken=True) for width in probes)
    if a and b and (same_calls(a, b, by_position=True) or same_calls(b, a, by_position=True)):
        return _Opened(next(iter(probes.values())), False)
    return None


def _built_widths(layer: keras.Layer) -> list[int]:
    """A `Sequential` inside takes no other known width than the one that it was built for."""
    shape = (layer.get_build_config() or {}).get("input_shape") or ()
    return [size for size in shape[1:2] if isinstance(size, int) and size > _PROBE_BATCH]


def _shape_at(slot: Slot, width: int | None) -> Shape:
    """A width of 0 stands for the stock model's."""
    if width is None:
        return unknown.probe_shape(slot, dict.fromkeys(slot.times.values()))
    widths = {t: width or slot.shape[axis] for axis, t in slot.times.items()}
    return unknown.probe_shape(slot, widths, _PROBE_BATCH)


def _inline(plan: "Planner", call: Call, graph: Graph, in_block: bool) -> Any:
    data, (results, masks) = call.inputs, graph.outputs
    # A mask that comes of masks alone only marks the padding.
    own_masks = [
        mask
        for mask in values_in(masks)
        if mask.rank == 2 and set(graph.pruned(mask).inputs) & set(graph.inputs[: len(data)])
    ]
    needed = graph.pruned([results, own_masks])._replace(inputs=graph.inputs)
    inputs = [*data, *(_mask_slot(plan, x) for x in data if x.mask_rank)]
    outer, plan.in_block = plan.in_block, in_block
    try:
        results, own_masks = plan.graph(needed, inputs)
    finally:
        plan.in_block = outer
    for mask in own_masks:
        if mask.times:
            plan.require_unmasked(mask, call.name)
    return results


def _mask_slot(plan: "Planner", x: Slot) -> Slot:
    is_padding = list(x.times) == [1] and x.mask_rank == 2
    return plan.ones(x.timeline, x.shape) if is_padding else _attached_mask(plan, x)


def _attached_mask(plan: "Planner", x: Slot) -> Slot:
    def read(_: Run, tensor: Tensor) -> Tensor:
        mask, shape = mask_of(tensor), arrays.shape(tensor)[: x.mask_rank]
        return arrays.full(shape, True, "bool") if mask is None else mask

    times = {axis: t for axis, t in x.times.items() if axis < x.mask_rank}
    like = Value(x.shape[: x.mask_rank], "bool")
    return plan.emit(read, x, like=like, reach=Reach.STEP, times=times)


@contextlib.contextmanager
def _discarded(plan: "Planner") -> Iterator[None]:
    with contextlib.suppress(Unknown), plan.attempt():
        yield
        raise Unknown


def _on_copies(call: Call) -> Call:
    """Slots learn their shapes from a graph, and those of a probe are not the model's."""
    return call.mapped({x: dataclasses.replace(x) for x in call.inputs}.__getitem__)


def _trial(plan: "Planner", call: Call, graph: Graph) -> tuple[Reach, Any]:
    """How far the calls inside reach, and their results."""
    reach, results, start = Reach.SEQUENCE, None, len(plan.steps)
    with _discarded(plan):
        results = _inline(plan, _on_copies(call), graph, in_block=True)
        reach = max((step.reach for step in plan.steps[start:]), default=Reach.STEP)
    return reach, results


def _run_whole(plan: "Planner", call: Call, graph: Graph) -> Any:
    """The layer itself runs, on rows or padded at the end, which is exact if steps stay apart."""
    reach, tried = _trial(plan, call, graph)
    if reach is Reach.SEQUENCE:
        raise Unknown
    if reach is Reach.POSITION and adds_table(call, graph):
        return add_table(plan, call)
    x, tried = next(x for x in call.inputs if x.times), keras.tree.flatten(tried)
    timeline, width = x.timeline, graph.inputs[call.inputs.index(x)].shape[x.axis]
    on_rows = reach is Reach.STEP and width is None and len(values_in(tried)) == len(tried)
    on_rows = on_rows and all(slot.is_packed for slot in [*call.inputs, *tried])
    if on_rows:
        given = {x: _masked_rows(plan, x) for x in call.inputs}
        results = plan.run(call.mapped(given.__getitem__))
    else:
        results = plan.run(unknown.with_padded_inputs(plan, call), Reach.POSITION)
    slots = []
    for slot, seen in zip(keras.tree.flatten(results), tried, strict=True):
        times = seen.times if isinstance(seen, Slot) else _times_of_constant(seen, width, timeline)
        slot.is_table = not isinstance(seen, Slot) and not times
        if on_rows:
            slot.times = times
        if slot.mask_rank == 2 and list(times) == [1]:
            mask = _attached_mask(plan, slot)
            plan.require_unmasked(mask if on_rows else plan.packed(mask, times), call.name)
        slots.append(plan.without_mask(slot) if on_rows else plan.packed(slot, times))
    return keras.tree.pack_sequence_as(results, slots)


def _times_of_constant(constant: Tensor, width: int | None, timeline: Timeline) -> Times:
    """Without a batch axis it stays plain, as a table by position."""
    times = {axis: timeline for axis, size in enumerate(constant.shape) if size == width}
    if len(times) > 1:
        raise Unknown
    return times if constant.shape[0] == _PROBE_BATCH else {}


def _masked_rows(plan: "Planner", x: Slot) -> Slot:
    x = plan.made_safe(x)
    if x.mask_rank != 2:
        return x
    return plan.changed(
        x, lambda _, x: with_mask(x, arrays.full(arrays.shape(x)[:2], True, "bool"))
    )


def _plan_plain_block(plan: "Planner", call: Call, key: Any) -> Any:
    """It runs as it is, unless a layer inside marks the padding of an input."""
    masks_itself = any(x.mask_rank > 1 for x in values_in(call.outputs))
    if any(x.origins for x in call.inputs):
        if key not in plan.openings:
            shapes = (
                lambda x, n=n: tuple(size or n for size in x.shape) for n in _PROBE_WIDTHS[:3]
            )
            plan.openings[key] = next(
                filter(None, (open_call(call, shape) for shape in shapes)), None
            )
        if plan.openings[key]:
            with plan.looking_for_padding_of(call.inputs), _discarded(plan):
                _inline(plan, _on_copies(call), plan.openings[key], in_block=False)
    if masks_itself and not any(x.mask_rank for x in call.inputs) and plan.roots:
        raise Unknown
    return plan.run_plain(call)
