"""Recurrent layers. They run padded at the end and with no empty row, as cuDNN requires."""

from collections.abc import Callable
from typing import Any

import keras

from keras_seqops._backends import arrays
from keras_seqops._layout import INT32_MAX, Tensor, padded
from keras_seqops._models import private
from keras_seqops._models.graph.calls import Call, values_in
from keras_seqops._models.graph.flag import as_option
from keras_seqops._models.graph.twins import fixed, twin
from keras_seqops._models.program.frames import Run, from_rows, to_rows
from keras_seqops._models.program.steps import Slot
from keras_seqops._models.rules.planner import Planner
from keras_seqops._models.rules.table import Refusal, package_of, rule
from keras_seqops._primitives.move import reverse


def require_stateless(layer: Any) -> None:
    if getattr(layer, "stateful", False):
        raise ValueError(
            f"{layer.name} is stateful: its result depends on earlier batches, so no sequence has "
            "one of its own. Pass its state through `initial_state` and `return_state`."
        )


def _refusal(plan: Planner, call: Call) -> Refusal | None:
    x, mask = call.x, call.named.get("mask")
    require_stateless(call.operation)
    if not isinstance(x, Slot) or list(x.times) != [1] or x.has_fine_mask:
        return Refusal("does not take one tensor of (batch, time, features)")
    if mask is not None and not getattr(mask, "ones", False):
        return Refusal("takes a mask that may leave out real steps")
    if any(state.times for state in values_in(call.named.get("initial_state"))):
        return Refusal("has a state with steps")
    if plan.training and any(map(has_batch_statistics, private.layers_in(call.operation))):
        return Refusal("has statistics over the batch, at each step")
    return None


def has_batch_statistics(layer: Any) -> bool:
    return isinstance(layer, keras.layers.BatchNormalization) and layer.trainable


@rule("keras", "RNN SimpleRNN GRU LSTM")
def _recurrent(plan: Planner, call: Call) -> Any:
    if refusal := _refusal(plan, call):
        return refusal
    plan.remark("goes through the steps of all sequences at once")
    layer, timeline, options = call.operation, call.x.timeline, as_option(plan.training)
    has_own_cell = any(package_of(type(part)) != "keras" for part in private.layers_in(layer.cell))
    if layer.zero_output_for_mask and not layer.return_sequences:
        layer = twin(layer, zero_output_for_mask=fixed(False))

    def recur(run: Run, x: Tensor, start: Any) -> list[Tensor]:
        frame = run[timeline]
        width = arrays.at_least(frame.width, 1) if layer.unroll else frame.longest()
        steps = arrays.clip(frame.lengths, 1, INT32_MAX)
        x = frame.unpack(x, target=frame.at_the_end(width))
        mask = frame.mask(padded(frame.batch, width, 1, steps))
        if has_own_cell:  # which also runs on the padding, and may not be finite at 0
            x = arrays.select(mask, x, arrays.stop_gradient(x[:, :1]))
        results = layer(x, initial_state=start, mask=mask, **options)
        output, *states = keras.tree.flatten(results)
        start = layer.get_initial_state(frame.batch) if start is None else start
        start = [start] if not isinstance(start, (list, tuple)) else start

        def or_initial(x: Tensor, initial: Any) -> Tensor:
            initial = arrays.cast(arrays.convert(initial), arrays.dtype(x))
            return arrays.select(frame.lengths > 0, x, initial)

        if layer.return_sequences:
            skip = arrays.as_index(width) - steps if layer.go_backwards else None
            output = frame.pack(output, source=padded(frame.batch, width, 1)._replace(skip=skip))
        else:
            is_stacked = isinstance(layer.cell, keras.layers.StackedRNNCells)
            first = keras.tree.flatten(start[-1] if is_stacked else start)[0]
            output = or_initial(output, first if first.shape[1:] == output.shape[1:] else 0.0)
        return [output, *map(or_initial, states, keras.tree.flatten(start))]

    results = plan.emit(recur, call.x, call.named.get("initial_state"), like=call.outputs)
    if layer.return_sequences:
        keras.tree.flatten(results)[0].times = {1: timeline}
    return results


@rule("keras", "Bidirectional")
def _bidirectional(plan: Planner, call: Call) -> Any:
    if refusal := _refusal(plan, call):
        return refusal
    layer, x, start = call.operation, call.x, call.named.get("initial_state")
    half = None if start is None else len(start) // 2
    ahead, *states = keras.tree.flatten(
        plan.apply(layer.forward_layer, x, initial_state=start and start[:half])
    )
    back, *more = keras.tree.flatten(
        plan.apply(layer.backward_layer, x, initial_state=start and start[half:])
    )
    if layer.return_sequences and not back.is_packed:
        return Refusal("wraps a layer that has no rule")
    plan.remark("goes through the steps of all sequences at once")
    if layer.return_sequences:
        timeline = back.timeline
        back = plan.changed(
            back, lambda run, x: from_rows(reverse(to_rows(x), run[timeline].layout))
        )
    dtype = layer.compute_dtype
    outputs = [
        plan.changed(y, lambda _, y: arrays.cast(y, dtype), dtype=dtype) for y in (ahead, back)
    ]
    if layer.merge_mode is not None:
        merge, like = _MERGES[layer.merge_mode], keras.tree.flatten(call.outputs)[0]
        outputs = [plan.emit(lambda _, a, b: merge(a, b), *outputs, like=like, times=ahead.times)]
    return keras.tree.pack_sequence_as(call.outputs, [*outputs, *states, *more])


_MERGES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "concat": lambda a, b: arrays.concatenate([a, b], -1),
    "sum": lambda a, b: a + b,
    "ave": lambda a, b: (a + b) / 2,
    "mul": lambda a, b: a * b,
}
