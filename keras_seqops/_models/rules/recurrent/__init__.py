"""Recurrent layers. On a CPU they run on packed rows, and elsewhere so that they have cuDNN."""

from collections.abc import Callable
from typing import Any

import keras

from keras_seqops._backends import arrays, loops, tracing
from keras_seqops._backends.base.loops import Shapes, Tensors
from keras_seqops._layout import Tensor
from keras_seqops._models import private
from keras_seqops._models.graph.calls import Call, values_in
from keras_seqops._models.program.packing import Packing, from_rows, to_rows
from keras_seqops._models.program.run import Run
from keras_seqops._models.program.steps import Slot
from keras_seqops._models.rules.planner import Planner
from keras_seqops._models.rules.recurrent import cells, on_cudnn, on_padded, on_rows
from keras_seqops._models.rules.stepwise import adds_loss
from keras_seqops._models.rules.table import Refusal, mixes_steps, rule
from keras_seqops._primitives.move import reverse
from keras_seqops._stock import Layer


def require_stateless(layer: keras.Layer) -> None:
    if getattr(layer, "stateful", False):
        raise ValueError(
            f"{layer.name} is stateful: its result depends on earlier batches, so no sequence has "
            "one of its own. Pass its state through `initial_state` and `return_state`."
        )


def refusal_of(plan: Planner, call: Call) -> Refusal | None:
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
    if any(adds_loss(x, False) for x in private.layers_in(getattr(call.operation, "cell", None))):
        return Refusal("adds a loss at each step")
    return None


def has_batch_statistics(layer: keras.Layer) -> bool:
    return isinstance(layer, keras.layers.BatchNormalization) and layer.trainable


def _why_padded(plan: Planner, call: Call) -> str | None:
    layer = call.operation
    own = [cell for cell in cells.cells_of(layer.cell) if not cells.is_stock(cell)]
    if not all(isinstance(cell, Layer) for cell in own):
        return "has a cell that is no layer"
    if own and (layer.unroll or call.x.shape[0] is not None):
        return "has a cell that may rely on a fixed batch, or on being unrolled"
    if any(map(cells.draws_numbers_inside, own)) and plan.training:
        return "has a cell that draws random numbers at each step"
    return None


def initial_states(layer: keras.Layer, given: Any, batch: Any) -> list[Any]:
    start = layer.get_initial_state(batch) if given is None else given
    start = list(start) if isinstance(start, (list, tuple)) else [start]
    dtype = getattr(layer.cell, "compute_dtype", layer.compute_dtype)
    return keras.tree.map_structure(lambda x: arrays.cast(arrays.convert(x), dtype), start)


def run_forward(
    layer: keras.Layer,
    packing: Packing,
    rows: Tensor,
    start: Any,
    training: bool | None,
    is_padded: bool,
    needs_states: bool,
) -> tuple[Tensor, Tensors]:
    """The outputs and the last states. This is the one place that chooses how a cell runs."""
    states, cell = keras.tree.flatten(start), layer.cell
    if cells.is_fusable(cell, training) and tracing.masks_cost_cudnn(rows, cell.compute_dtype):
        if packing.is_full and packing.known is not None and on_cudnn.may_run(cell, rows):
            rows, weights = on_rows.dropped(cell, packing, rows, training), cells.weights_of(cell)
            return on_cudnn.run(rows, packing.lengths, packing.known, states, weights)
        rows, memory = on_padded.without_mask(layer, packing, rows, states, training, needs_states)
        last = arrays.cast(on_rows.last_rows(packing, rows), arrays.dtype(states[0]))
        return rows, [arrays.select(packing.lengths > 0, last, states[0]), memory][: len(states)]
    is_symbolic = tracing.under_xla() and None in arrays.static_shape(rows)
    # LiteRT has the stock layer's loop only for a fixed batch.
    needs_our_loop = tracing.exports_to_litert() and not isinstance(packing.batch, int)
    if is_padded or is_symbolic or (loops.shapes(rows) is Shapes.NO_LOOP and not needs_our_loop):
        return on_padded.with_mask(layer, packing, rows, start, training)
    last_states: list[Tensor] = []
    for cell in cells.cells_of(layer.cell):
        strategy = on_rows.fused if cells.is_fusable(cell, training) else on_rows.step_by_step
        # A ConvLSTM's cell gives one size for its two states.
        count = None if cell is layer.cell else len(keras.tree.flatten(cell.state_size))
        own = states[len(last_states) :][:count]
        rows, own = strategy(cell, packing, rows, own, training)
        last_states += own
    return rows, last_states


def last_output(layer: keras.Layer, packing: Packing, rows: Tensor, start: Any) -> Tensor:
    """For an empty sequence it is the initial state, if that looks like an output."""
    output = on_rows.last_rows(packing, rows)
    first = keras.tree.flatten(start[-1] if cells.is_stack(layer.cell) else start)[0]
    if first.shape[1:] != output.shape[1:]:
        return output
    return arrays.select(packing.lengths > 0, output, arrays.cast(first, arrays.dtype(output)))


@rule("keras", "RNN SimpleRNN GRU LSTM ConvLSTM")
def _recurrent(plan: Planner, call: Call) -> Any:
    if refusal := refusal_of(plan, call):
        return refusal
    if reason := _why_padded(plan, call):
        plan.remark(reason)
    results = through_steps(plan, call, bool(reason))
    if call.operation.return_sequences:
        keras.tree.flatten(results)[0].times = dict(call.x.times)
    return results


@mixes_steps
def through_steps(plan: Planner, call: Call, is_padded: bool) -> Any:
    layer, timeline, training = call.operation, call.x.timeline, plan.training

    def recur(run: Run, x: Tensor, start: Any) -> list[Tensor]:
        packing, rows = run[timeline], to_rows(x)
        start = initial_states(layer, start, packing.batch)
        rows = reverse(rows, packing.layout) if layer.go_backwards else rows
        rows, states = run_forward(
            layer, packing, rows, start, training, is_padded, layer.return_state
        )
        y = from_rows(rows) if layer.return_sequences else last_output(layer, packing, rows, start)
        return [
            arrays.cast(x, layer.compute_dtype)
            for x in [y, *(states if layer.return_state else ())]
        ]

    return plan.emit(recur, call.x, call.named.get("initial_state"), like=call.outputs)


@rule("keras", "Bidirectional")
def _bidirectional(plan: Planner, call: Call) -> Any:
    if refusal := refusal_of(plan, call):
        return refusal
    layer, x, start = call.operation, call.x, call.named.get("initial_state")
    if not all(
        isinstance(own, keras.layers.RNN) for own in (layer.forward_layer, layer.backward_layer)
    ):
        return Refusal("wraps a layer that is no RNN")
    half = None if start is None else len(start) // 2
    ahead, *states = keras.tree.flatten(
        plan.apply(layer.forward_layer, x, initial_state=start and start[:half])
    )
    back, *more = keras.tree.flatten(
        plan.apply(layer.backward_layer, x, initial_state=start and start[half:])
    )
    if layer.return_sequences and not back.is_packed:
        return Refusal("wraps a layer that has no rule")
    if reason := _why_padded(plan, call.with_first(x, layer.forward_layer)):
        plan.remark(reason)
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
