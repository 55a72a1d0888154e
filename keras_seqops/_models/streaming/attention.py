"""Causal attention keeps the keys and values of the last `history` steps."""

from collections.abc import Sequence
from typing import Any

from keras_seqops._backends import arrays
from keras_seqops._layout import Tensor, padded
from keras_seqops._models.graph.calls import Call, Value
from keras_seqops._models.program.steps import Slot
from keras_seqops._models.rules import attention
from keras_seqops._models.streaming.chunks import Chunk, chunk_of
from keras_seqops._models.streaming.planner import StreamPlanner, form_of
from keras_seqops._overflow import Overflow
from keras_seqops._primitives.attention import on_padded, with_heads
from keras_seqops._primitives.attention.plan import Options


def _cache(plan: StreamPlanner, sides: Sequence[Slot], options: Options) -> tuple[int, list[Any]]:
    """How many steps it keeps, and the states for the keys and the values."""
    query, key, value = sides
    if not key.times and options.sees_all:
        return 0, []
    if not (options.causal and query.times and key.times):
        plan.refuse("attends to later steps. Only attention with a causal mask does not")
    if plan.history is None:
        plan.refuse("is causal attention, which needs `history`: the number of steps to keep")
    assert plan.history is not None
    kept, clock = min(plan.history, options.window or plan.history), key.timeline
    if (options.window or kept + 1) > kept:
        plan.each_step(lambda run: run.limit(run[clock].lengths, kept, Overflow.HISTORY))
    return kept, [plan.last_steps(key, kept, "keys"), plan.last_steps(value, kept, "values")]


def _recalled(chunk: Chunk, x: Tensor, state: int, kept: int) -> Tensor:
    return arrays.select(chunk.mask(kept), chunk.recalled(chunk.by_stream(x, 1), state))


@form_of(attention.attended)
def attended(
    plan: StreamPlanner, sides: Sequence[Slot], mask: Any, options: Options, like: Value, *_: Any
) -> Slot:
    if mask is not None:
        plan.refuse("takes a mask of its own")
    kept, states = _cache(plan, sides, options)
    clock = sides[0].timeline

    def attend(run: Any, query: Tensor, *others: Tensor) -> Tensor:
        chunk = chunk_of(run, clock)
        query, seen = chunk.by_stream(query, 1), arrays.full((1, 1, 1, 1), True, "bool")
        if states:
            others = tuple(
                _recalled(chunk, *pair, kept) for pair in zip(others, states, strict=True)
            )
            ours = arrays.reshape(chunk.places(), (chunk.batch, 1, chunk.width, 1))
            theirs = arrays.reshape(chunk.places(kept), (chunk.batch, 1, 1, chunk.width + kept))
            seen = options.sees(ours, theirs) & (theirs >= 0)
        side = padded(chunk.batch, arrays.shape(others[0])[1], 1)
        key, value = (with_heads(x, side, int(query.shape[2])) for x in others)
        y = on_padded.by_products(query, key, value, seen, options._replace(dropout=0), None, None)
        return chunk.packed(arrays.cast(y, like.dtype), 1)

    return plan.each_step(attend, *sides, like=like, times=sides[0].times)


@form_of(attention.single_head)
def _single_head(plan: StreamPlanner, call: Call, sides: Sequence[Slot]) -> Any:
    """The layer has no parts, so it runs on all that is kept, with queries of 0 for those steps."""
    layer, causal = call.operation, bool(call.named.get("use_causal_mask"))
    if call.named.get("return_attention_scores"):
        plan.refuse("returns its scores, which have a column for each step")
    kept, states = _cache(plan, sides, Options(1, causal))
    clock = sides[0].timeline

    def attend(run: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        chunk = chunk_of(run, clock)
        query = chunk.by_stream(query, 1)
        if not states:
            return chunk.packed(layer([query, value, key]), 1)
        key, value = (
            _recalled(chunk, *pair, kept) for pair in zip((key, value), states, strict=True)
        )
        zeros = arrays.full((chunk.batch, kept, query.shape[2]), 0, arrays.dtype(query))
        given = [arrays.concatenate([zeros, query], 1), value, key]
        y = layer(given, mask=[None, chunk.mask(kept)], use_causal_mask=True)
        return chunk.packed(y[:, kept:], 1)

    return plan.each_step(attend, *sides, like=call.outputs, times=sides[0].times)
