"""Runs the user's `call` on symbolic tensors, so that the rules see each op inside.

It is for traces, where no width can follow the data. Each trace inlines the code anew, with that
trace's weights and attributes, and only after the graph is shown to do what the code does.
"""

import math
from collections.abc import Sequence
from typing import Any

import keras

from keras_seqops._backends import arrays
from keras_seqops._layout import Tensor
from keras_seqops._models.fallback import hooks
from keras_seqops._models.fallback.refusals import raise_unless_refusal
from keras_seqops._models.fallback.subgraph import Subgraph
from keras_seqops._models.graph.calls import (
    Call,
    Graph,
    StandIns,
    Value,
    map_values,
    record,
    values_in,
)
from keras_seqops._models.graph.flag import as_option
from keras_seqops._models.graph.masks import mask_or_ones, with_mask
from keras_seqops._models.graph.overrides import fixed, overridden
from keras_seqops._models.graph.quiet import quietly
from keras_seqops._models.program.packing import to_rows
from keras_seqops._models.program.run import Run
from keras_seqops._models.program.steps import Slot
from keras_seqops._models.rules.planner import Planner, refuse
from keras_seqops._models.rules.table import Refusal, has_rule, package_of
from keras_seqops._primitives.rows import widen
from keras_seqops._stock import Layer, is_from_keras
from keras_seqops._symbols.field import Unreadable


def holds_code(layer: keras.Layer) -> bool:
    """Whether the user may have written what it does."""
    if not isinstance(layer, Layer):
        return False
    is_wrapper = isinstance(layer, (keras.layers.Lambda, keras.layers.Activation, keras.Model))
    return is_wrapper or package_of(type(layer)) != "keras" or "call" in vars(layer)


def graph_of(call: Call) -> Graph | None:
    """None if a graph cannot hold it.

    The inputs are those of `StandIns`. The outputs are the results, the layer's own masks, and
    its losses.
    """
    layer, found, losses = call.operation, [], list[Any]()
    if not holds_code(layer):
        return None
    stand_ins = StandIns.of(call, _any_width)

    def look_inside(self: Any, *args: Any, **kwargs: Any) -> Any:
        results, masks = self.call(*args, **kwargs), None
        if isinstance(layer, keras.layers.Lambda) or not is_from_keras(type(layer).compute_mask):
            masks = self.compute_mask(args[0] if args else None, kwargs.get("mask"))
        found.append(record(stand_ins.tensors, [results, masks, keras.tree.flatten(losses)]))
        return keras.KerasTensor(())

    inlined = overridden(
        layer,
        compute_output_spec=look_inside,
        add_loss=lambda _, loss: losses.append(loss),
        supports_masking=fixed(False),
    )
    # Symbolic tensors that `call` stores on itself must not reach the user's layer.
    object.__setattr__(inlined, "__dict__", dict(layer.__dict__))
    try:
        with quietly():
            inlined(*stand_ins.call.args, **stand_ins.call.kwargs)
    except Exception as error:  # code written for real tensors fails in any way
        raise_unless_refusal(error)
        return None
    return found[0]


def _any_width(x: Value) -> tuple[int | None, ...]:
    times = x.times if isinstance(x, Slot) else ()
    return tuple(None if axis in times else size for axis, size in enumerate(x.shape))


def inline(plan: Planner, call: Call, refusal: Refusal) -> Any:
    """Plans a call without a rule by the ops inside, or else refuses it."""
    if (graph := graph_of(call)) is not None:
        return inside(plan, call, graph)
    return _over_all_steps(plan, call) or refuse(plan, call, refusal)


def _over_all_steps(plan: Planner, call: Call) -> Slot | None:
    """A sum or mean over the whole batch, as a loss takes it."""
    kind, operation, x = type(call.operation).__name__, call.operation, call.inputs[0]
    if (
        kind not in ("Sum", "Mean")
        or not has_rule(operation)
        or not x.is_packed
        or call.outputs.rank
    ):
        return None
    timeline, axis = x.timeline, x.axis

    def total(run: Run, x: Tensor) -> Tensor:
        packing, rows = run[timeline], widen(to_rows(x, axis))
        result = keras.ops.sum(arrays.select(packing.valid(), rows))
        if kind == "Mean":
            count = keras.ops.sum(packing.lengths) * math.prod(rows.shape[1:])
            result = result / arrays.cast(keras.ops.maximum(count, 1), arrays.dtype(result))
        return arrays.cast(result, call.outputs.dtype)

    return plan.emit(total, x, like=call.outputs)


def inside(plan: Planner, call: Call, graph: Graph) -> Any:
    """Plans the graph that `graph_of` gave."""
    # Slots learn their shapes from a graph, and these are the model's.
    data = [plan.changed(x, lambda _, x: x) for x in call.inputs]
    results, masks, losses = graph.outputs
    # A mask that comes of masks alone only marks the padding.
    own_masks = [
        mask
        for mask in values_in(masks)
        if mask.rank == 2 and set(graph.pruned(mask).inputs) & set(graph.inputs[: len(data)])
    ]
    needed = graph.pruned([results, own_masks, losses])._replace(inputs=graph.inputs)
    inputs = [*data, *(plan.keras_mask(x) for x in data if x.mask_rank)]
    results, own_masks, losses = plan.graph(needed, inputs)
    if losses:
        plan.emit(
            lambda _, losses: call.operation.add_loss(losses), map_values(plan.padded, losses)
        )
    for mask in own_masks:
        if mask.times:
            plan.require_unmasked(mask, call.name)
    return results


def replay_inlined(subgraph: Subgraph, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Runs the graph that `inline` would plan, op by op, on sequences without padding."""
    (call,) = subgraph.calls

    def replay(call: Call, given: dict[Value, Tensor], training: bool | None) -> Any:
        if isinstance(call.operation, Layer) and call.named.get("training") is None:
            call.kwargs = {**call.kwargs, **as_option(training)}
        training = call.kwargs.get("training", training)
        is_code = not has_rule(call.operation) and any(
            None in _any_width(x)[1:] for x in call.inputs
        )
        with hooks.unhandled():
            graph = graph_of(call) if is_code else None
        if graph is None and call is subgraph.call:
            raise Unreadable("takes no symbolic tensors")
        if graph is None:
            args, kwargs = map_values(given.get, (call.args, call.kwargs))
            if type(call.operation).__name__ == "Reshape" and not isinstance(call.operation, Layer):
                sizes = zip(
                    call.outputs.shape, (*args[0].shape[:2], *call.outputs.shape[2:]), strict=False
                )
                return arrays.reshape(
                    args[0], tuple(a or b for a, b in sizes)
                )  # as its rule reads None
            return call.operation(*args, **kwargs)
        data = [given[x] for x in call.inputs]
        masks = [mask_or_ones(given[x], x.mask_rank) for x in call.inputs if x.mask_rank]
        known = dict(zip(graph.inputs, [*data, *masks], strict=True))
        for inner in graph.pruned(graph.outputs[::2]).calls:
            results = keras.tree.flatten(replay(inner, known, training))
            known.update(zip(keras.tree.flatten(inner.outputs), results, strict=True))
        results, losses = map_values(known.get, graph.outputs[::2])
        for loss in losses:
            Layer.add_loss(call.operation, loss)
        return results

    given = {
        x: with_mask(own, mask_or_ones(own, 2) if x.mask_rank else None)
        for x, own in zip(call.inputs, tensors, strict=True)
    }
    results = subgraph.tensors_in(replay(call, given, None))
    return [*results, *(mask_or_ones(results[i], rank) for i, rank in subgraph.masked.items())]
