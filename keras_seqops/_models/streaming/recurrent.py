"""A recurrent layer hands its states from one chunk to the next."""

from typing import Any

import keras

from keras_seqops._backends import arrays, tracing
from keras_seqops._layout import Tensor
from keras_seqops._models.graph.calls import Call
from keras_seqops._models.program.packing import Packing, from_rows, to_rows
from keras_seqops._models.rules import recurrent
from keras_seqops._models.streaming.chunked import StreamPlanner, form_of
from keras_seqops._models.streaming.chunks import StreamRun, chunk_of


@form_of(recurrent.through_steps)
def _through_steps(plan: StreamPlanner, call: Call, is_padded: bool) -> Any:
    layer, clock = call.operation, call.x.timeline
    if layer.go_backwards:
        plan.refuse("runs backwards, so it needs the end of a sequence first")
    if layer.unroll and is_padded:
        plan.refuse("is unrolled over a cell of its own, which may count the steps")
    with tracing.outside_traces():
        specs = keras.tree.flatten(recurrent.initial_states(layer, None, 1))
    states = [plan.state("state", x.shape[1:], arrays.dtype(x)) for x in specs]
    like = keras.tree.flatten(call.outputs)[0]
    last = None if layer.return_sequences else plan.state("output", like.shape[1:], like.dtype)

    def recur(run: StreamRun, x: Tensor, given: Any) -> list[Tensor]:
        chunk = chunk_of(run, clock)
        first, has_begun = recurrent.initial_states(layer, given, chunk.batch), chunk.before > 0
        pairs = zip(states, keras.tree.flatten(first), strict=True)
        start = [arrays.select(has_begun, run.state[state], x) for state, x in pairs]
        packing = Packing(
            chunk.counts, chunk.batch, chunk.width, chunk.rows, tracing.runs_on_cpu(x)
        )
        rows = to_rows(packing.pack(chunk.by_stream(x, 1)))
        nested = keras.tree.pack_sequence_as(first, start)
        rows, now = recurrent.run_forward(layer, packing, rows, nested, False, is_padded, True)
        for state, x, spec in zip(states, now, start, strict=True):
            run.changed[state] = arrays.select(
                chunk.lengths > 0, arrays.cast(x, arrays.dtype(spec))
            )
        if last is None:
            y = chunk.packed(packing.unpack(from_rows(rows)), 1)
        else:
            y = arrays.cast(recurrent.last_output(layer, packing, rows, first), like.dtype)
            y = arrays.select((chunk.counts > 0) | ~has_begun, y, run.state[last])
            run.changed[last] = arrays.select(chunk.lengths > 0, y)
        return [
            arrays.cast(x, layer.compute_dtype) for x in [y, *now[: len(now) * layer.return_state]]
        ]

    return plan.each_step(recur, call.x, call.named.get("initial_state"), like=call.outputs)
