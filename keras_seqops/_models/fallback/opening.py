"""Runs the user's `call` on symbolic tensors, so that the rules see each op inside.

It is for traces, where no width can follow the data. Each trace opens the code anew, with that
trace's weights and attributes, and only after a probe has agreed in values and gradients.
"""

import dataclasses
import math
from typing import Any

import keras

from keras_seqops._backends import arrays
from keras_seqops._layout import Tensor
from keras_seqops._models.fallback.refusals import raise_unless_refusal
from keras_seqops._models.graph.calls import (
    Call,
    Graph,
    StandIns,
    map_values,
    record,
    values_in,
)
from keras_seqops._models.graph.quiet import quietly
from keras_seqops._models.graph.twins import fixed, twin
from keras_seqops._models.program.frames import Run, to_rows
from keras_seqops._models.program.steps import Slot
from keras_seqops._models.rules.planner import Planner
from keras_seqops._models.rules.table import Refusal, has_rule, package_of
from keras_seqops._primitives.rows import widen
from keras_seqops._stock import Layer, is_from_keras


def holds_code(layer: Any) -> bool:
    """Whether the user may have written what it does."""
    if not isinstance(layer, Layer):
        return False
    is_wrapper = isinstance(layer, (keras.layers.Lambda, keras.layers.Activation, keras.Model))
    return is_wrapper or package_of(type(layer)) != "keras" or "call" in vars(layer)


def open_call(call: Call) -> Graph | None:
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

    opened = twin(
        layer,
        compute_output_spec=look_inside,
        add_loss=lambda _, loss: losses.append(loss),
        supports_masking=fixed(False),
    )
    # Symbolic tensors that `call` stores on itself must not reach the user's layer.
    object.__setattr__(opened, "__dict__", dict(layer.__dict__))
    try:
        with quietly():
            opened(*stand_ins.call.args, **stand_ins.call.kwargs)
    except Exception as error:  # code written for real tensors fails in any way
        raise_unless_refusal(error)
        return None
    return found[0]


def _any_width(slot: Slot) -> tuple[int | None, ...]:
    return tuple(None if axis in slot.times else size for axis, size in enumerate(slot.shape))


class Opener(Planner):
    """What it cannot open runs padded, and is listed in `refused`."""

    def __init__(self, training: bool | None, is_probe: bool) -> None:
        super().__init__(training)
        self._is_probe = is_probe

    def call(self, call: Call, key: Any = None) -> Any:
        if self._is_probe and isinstance(call.operation, Layer) and has_rule(call.operation):
            call = dataclasses.replace(call, kwargs={**call.kwargs, "training": False})
        return super().call(call, key)

    def unknown(self, call: Call, refusal: Refusal, key: Any) -> Any:
        graph = open_call(call)
        if graph is not None:
            return inside(self, call, graph)
        self.refused.append(call)
        if (total := self._over_all_steps(call)) is not None:
            return total
        results = self.run(call.mapped({x: self.padded_with_mask(x) for x in call.inputs}.get))
        times = next(x.times for x in call.inputs if x.times)

        def packed(slot: Slot) -> Slot:
            kept = {a: t for a, t in times.items() if a < slot.rank and slot.shape[a] is None}
            return self.packed(slot, kept)

        return keras.tree.map_structure(packed, results)

    def _over_all_steps(self, call: Call) -> Slot | None:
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
            frame, rows = run[timeline], widen(to_rows(x, axis))
            result = keras.ops.sum(arrays.select(frame.valid(), rows))
            if kind == "Mean":
                count = keras.ops.sum(frame.lengths) * math.prod(rows.shape[1:])
                result = result / arrays.cast(keras.ops.maximum(count, 1), arrays.dtype(result))
            return arrays.cast(result, call.outputs.dtype)

        return self.emit(total, x, like=call.outputs)


def inside(plan: Planner, call: Call, graph: Graph) -> Any:
    """Plans the graph that `open_call` gave."""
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
