"""Attention keeps the keys and values that later queries may see."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_seqops._backends import arrays
from keras_seqops._dtypes import FLOAT_MAX
from keras_seqops._layout import Tensor
from keras_seqops._models.graph.calls import Call, Value
from keras_seqops._models.program.steps import Slot
from keras_seqops._models.rules import attention
from keras_seqops._models.streaming.caches import Cache, memory_of
from keras_seqops._models.streaming.chunked import StreamPlanner, Unstreamable, form_of
from keras_seqops._models.streaming.chunks import StreamRun, chunk_of
from keras_seqops._models.streaming.inlined import bounds
from keras_seqops._models.streaming.inlined.evaluation import BLIND
from keras_seqops._models.streaming.inlined.expressions import Expression, Root, node_of
from keras_seqops._models.streaming.inlined.nodes import Axis, Node, Side
from keras_seqops._primitives.attention.plan import Options
from keras_seqops._primitives.rows import widen

_FUTURE = (
    "attends to later steps. Only attention with a causal mask does not, or attention to an input "
    "of a fixed size"
)


def _root(x: Any, key: Slot) -> Root:
    """The last two axes of a mask are the queries and the keys."""
    node, rank = node_of(x), len(node_of(x).axes)
    sides = {rank - 2: Side.QUERY, rank - 1: Side.KEY}
    by_position = node.axes[-2:][: 1 + bool(key.times)]
    is_fixed = any(isinstance(n, int) and n > 1 for n in by_position)
    if rank < 2 or is_fixed or not set(node.times) <= set(sides) or Axis.BATCH in node.axes[1:]:
        raise Unstreamable("takes a mask that is not made for the steps at hand")
    return node, tuple(sides[axis] for axis in node.times)


def _both(mask: Node, by_key: Node) -> Node:
    """`by_key` is (batch, 1, keys)."""
    axes = (Axis.BATCH, *mask.axes[1:-2], mask.axes[-2], by_key.axes[-1])
    by_key = Node(
        "Reshape", (Axis.BATCH, *[1] * (len(axes) - 2), axes[-1]), by_key.dtype, None, (by_key,)
    )
    return Node("LogicalAnd", axes, "bool", keras.ops.logical_and, (mask, by_key))


@form_of(attention.attended)
def attended(
    plan: StreamPlanner,
    sides: Sequence[Slot],
    mask: Any,
    options: Options,
    like: Value,
    seed: Any = None,
    averages: bool = False,
    bias: Node | None = None,
) -> Slot:
    """The sides are (batch, time, heads, features). The keys may have fewer heads.

    `mask` may be a list, whose later entries are those of a memory.
    """
    query, key, value = sides
    if not query.times or (not key.times and not options.sees_all):
        plan.refuse(_FUTURE)
    masks = [node_of(x) for x in (mask if isinstance(mask, list) else [mask]) if x is not None]
    mask = functools.reduce(_both, masks) if masks else None
    roots = [x if x is None else _root(x, key) for x in (mask, bias)]
    expression = Expression(plan, list(filter(None, roots)), None, sides)
    is_watched, states = False, []
    if key.times:
        expression.keep([_window(plan, options, *roots), *expression.windows()])
        assert expression.cache is not None
        for what, x in ("keys", key), ("values", value):
            states.append(expression.cache.state(plan, object(), what, x.shape[2:], x.dtype))
        is_watched = not _sees_itself(*roots)

    def attend(run: StreamRun, tensors: list[Tensor]) -> Tensor:
        found = expression.on(run, tensors)
        chunk = chunk_of(run, expression.clock)
        cache = expression.cache
        query, others = chunk.by_stream(tensors[0], 1), tensors[1:3]
        mask, bias = (root and _of_rank_4(found.by_stream(*root)) for root in roots)
        if cache is None:
            memory = memory_of(run, sides[1:], others)
            there = None if memory is None else _of_rank_4(memory)
        else:
            pairs = zip(others, states, strict=True)
            others = [cache.recalled(chunk, chunk.by_stream(x, 1), state) for x, state in pairs]
            if ("there", options.window) not in found.shared:
                ours = arrays.expand_dims(arrays.expand_dims(found.places[Side.QUERY], 1), 3)
                theirs = _of_rank_4(found.places[Side.KEY])
                is_seen = options._replace(causal=True).sees(ours, theirs)
                found.shared["there", options.window] = is_seen & (theirs >= 0)
            there = found.shared["there", options.window]
        mask = None if mask is None else arrays.cast(mask, "bool")
        finds_best = is_watched or (cache is None and mask is not None)
        y, best = _by_groups(
            query, others[0], others[1], options.scale, there, mask, bias, finds_best
        )
        if is_watched:
            found.require_a_key(best > BLIND)
        elif best is not None and not averages:
            y = arrays.select(best > BLIND, y)
        return chunk.packed(arrays.cast(y, like.dtype), 1)

    result = plan.each_step(attend, expression.slots, like=like, times={1: expression.clock})
    plan.after_step(expression.slots, [result], skips_padding=True)
    return result


def _window(
    plan: StreamPlanner, options: Options, mask: Root | None, bias: Root | None
) -> int | None:
    if not (options.causal or mask or bias):
        plan.refuse(_FUTURE)

    def is_hidden(found: bounds.Bounds) -> Any:
        hidden = (
            np.False_ if options.sees_all else ~options.sees(found.queries[:, None], found.keys)
        )
        hidden = hidden | bounds.is_false(found.of(*mask)) if mask else hidden
        return hidden | (found.of(*bias)[1] <= bounds.LOW) if bias else hidden

    key = options._replace(scale=0), mask, bias  # the blocks of a model mostly share these
    if key not in plan.cached:
        plan.cached[key] = (
            bounds.window_of(is_hidden, plan.longest) if mask or bias else options.window
        )
    return plan.cached[key]


def _sees_itself(mask: Root | None, bias: Root | None) -> bool:
    found = bounds.on_diagonal()
    is_kept = mask is None or np.all(bounds.is_true(found.of(*mask)))
    return bool(is_kept and (bias is None or np.all(found.of(*bias)[0] > BLIND)))


def _of_rank_4(x: Tensor) -> Tensor:
    """(streams or 1, heads or 1, queries or 1, keys or 1)."""
    while len(x.shape) < 4:
        x = arrays.expand_dims(x, 1)
    return x


def _by_groups(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    there: Tensor,
    mask: Tensor,
    bias: Tensor,
    finds_best: bool,
) -> tuple[Tensor, Tensor]:
    """The attended values, and the best score of each (stream, query, head) if `finds_best`.

    The queries of the heads that share a key run as more queries of one head, which copies no key.
    """
    batch, width, heads, features = arrays.shape(query)
    count, own = arrays.shape(key)[1:3]
    query = arrays.transpose(widen(query) * scale, (0, 2, 1, 3))
    query = arrays.reshape(query, (batch, own, heads // own * width, features))
    key, value = (arrays.transpose(widen(x), (0, 2, 1, 3)) for x in (key, value))
    scores = arrays.reshape(arrays.matmul(query, key, turn_b=True), (batch, heads, width, count))
    dtype = arrays.dtype(scores)
    scores = scores if bias is None else scores + arrays.cast(bias, dtype)
    # A query whose keys are all masked gets the mean of the values that are there.
    for seen, share in (mask, 0.5), (there, 1):
        if seen is not None:
            scores = arrays.where(seen, scores, arrays.constant(-FLOAT_MAX[dtype] * share, dtype))
    weights = arrays.reshape(arrays.softmax_last(scores), (batch, own, heads // own * width, count))
    y = arrays.reshape(arrays.matmul(weights, value), (batch, heads, width, value.shape[3]))
    best = arrays.transpose(keras.ops.max(scores, 3), (0, 2, 1)) if finds_best else None
    return arrays.transpose(y, (0, 2, 1, 3)), best


@form_of(attention.single_head)
def _single_head(plan: StreamPlanner, call: Call, sides: Sequence[Slot]) -> Any:
    """The layer has no parts, so it runs on all that is kept, with queries of 0 for those steps."""
    layer, causal, (query, key, value) = call.operation, call.named.get("use_causal_mask"), sides
    if call.named.get("return_attention_scores"):
        plan.refuse("returns its scores, which have a column for each step")
    if not query.times or bool(causal) != bool(key.times):
        plan.refuse(_FUTURE)
    clock = query.timeline
    kept = Cache.of(plan, clock, None).kept if causal else 0
    states = [
        plan.last_steps(x, kept, what) for x, what in ((key, "keys"), (value, "values")) if causal
    ]

    def attend(run: StreamRun, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        chunk = chunk_of(run, clock)
        query = chunk.by_stream(query, 1)
        if not states:
            return chunk.packed(layer([query, value, key]), 1)
        key, value = (
            arrays.select(chunk.mask(kept), chunk.recalled(chunk.by_stream(x, 1), state))
            for x, state in zip((key, value), states, strict=True)
        )
        zeros = arrays.full((chunk.batch, kept, query.shape[2]), 0, arrays.dtype(query))
        given = [arrays.concatenate([zeros, query], 1), value, key]
        y = layer(given, mask=[None, chunk.mask(kept)], use_causal_mask=True)
        return chunk.packed(y[:, kept:], 1)

    return plan.each_step(attend, *sides, like=call.outputs, times=query.times)
