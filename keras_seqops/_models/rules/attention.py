"""Attention layers: on packed rows where their masks allow it, or else exactly on padded data."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_seqops._backends import arrays
from keras_seqops._layout import INT32_MAX, Kind, Layout, Tensor, packed, padded
from keras_seqops._models import private
from keras_seqops._models.graph.calls import Call, Value, map_values
from keras_seqops._models.graph.masks import mask_of, with_mask
from keras_seqops._models.keras_versions import masked_query_averages
from keras_seqops._models.program.packing import Packing, as_one_row, from_rows, to_rows
from keras_seqops._models.program.run import Run
from keras_seqops._models.program.steps import Slot
from keras_seqops._models.program.timelines import Timeline
from keras_seqops._models.rules.arithmetic import broadcast
from keras_seqops._models.rules.planner import Planner
from keras_seqops._models.rules.stepwise import as_axes
from keras_seqops._models.rules.table import Refusal, has_rule, mixes_steps, package_of, rule
from keras_seqops._primitives import reduce
from keras_seqops._primitives.attention import attend, with_heads
from keras_seqops._primitives.attention.plan import Options
from keras_seqops._primitives.move import move

_MASKS = ("query_mask", "value_mask", "key_mask")
_OWN_MASKS = Refusal("takes a mask that may leave out real steps")


@rule("keras", "MultiHeadAttention GroupedQueryAttention", sees_pairs=True)
@rule("keras_hub", "CachedMultiHeadAttention", sees_pairs=True)
def _attention(plan: Planner, call: Call) -> Any:
    layer, given = call.operation, call.named
    config = layer.get_config()
    if not all(map(has_rule, private.layers_in(layer)[1:])):
        return Refusal("has parts of its own")
    if given.get("cache") is not None or as_axes(config.get("attention_axes") or 1) != (1,):
        return Refusal("has a cache, or attends over other axes")
    own = {
        name: x
        for name in _MASKS
        if (x := given.get(name)) is not None and not getattr(x, "ones", False)
    }
    # A stream has the masks of a memory apart from it.
    is_memory = not (plan.pads_attention or given["value"].times or "query_mask" in own)
    if own and not is_memory:
        return _OWN_MASKS
    key = given["value"] if given.get("key") is None else given["key"]
    if isinstance(sides := _sides(plan, call, given["query"], key, given["value"]), Refusal):
        return sides
    query, key, _ = sides
    mask = _read_mask(plan, given.get("attention_mask"), query, key, call.name)
    if isinstance(mask, Refusal):
        return mask
    if is_memory:
        by_key = own.values() or [plan.keras_mask(x) for x in sides[1:] if x.mask_rank]
        mask = [
            mask,
            *(
                plan.each_step(
                    lambda _, x: arrays.expand_dims(x, 1),
                    x,
                    like=Value((None, 1, x.shape[1]), x.dtype),
                )
                for x in dict.fromkeys(by_key)
            ),
        ]
    parts, scale = private.attention_parts(layer), private.attention_scale(layer)
    if package_of(type(layer)) == "keras_hub":  # whose `call` uses neither
        config, parts = {**config, "sliding_window": None}, parts and parts._replace(gate=None)
    causal, dropout = bool(given.get("use_causal_mask")), config["dropout"] * bool(plan.training)
    options = Options(scale or 0, causal, config.get("sliding_window"), dropout)
    if reason := _why_padded(
        call,
        sides[: 1 if is_memory else 3],
        mask if plan.pads_attention else None,
        options,
        parts is not None and scale is not None,
    ):
        plan.remark(reason)
        return _on_padded(plan, call, sides, mask, causal)
    assert parts is not None
    q, k, v = map(plan.apply, parts[:3], sides)
    like = Value((*q.shape[:-1], v.shape[-1]), v.dtype)
    averages = mask is not None and not config["dropout"] and masked_query_averages()
    result = attended(plan, (q, k, v), mask, options, like, parts.seed, averages)
    if parts.gate is not None:
        gate = plan.apply(parts.gate, query)
        result = plan.each_step(lambda _, x, gate: x * gate, result, gate, like=like, times=q.times)
    return plan.apply(parts.output, result)


def _why_padded(
    call: Call, sides: Sequence[Slot], mask: Any, options: Options, has_parts: bool
) -> str | None:
    """The one place that chooses between packed and padded attention."""
    if not has_parts:
        return "hides its parts in this version of Keras"
    if call.named.get("return_attention_scores"):
        return "returns its scores"
    if any(x.mask_rank and not x.times for x in sides):
        return "takes a Keras mask on a tensor without padding"
    if mask is not None and not (options.sees_all and _is_by_key(mask)):
        return "has a mask that differs from query to query"
    return None


def _sides(plan: Planner, call: Call, query: Any, key: Any, value: Any) -> Any:
    """Each is plain, or packed on axis 1; the key like the value."""
    for x in query, key, value:
        if not isinstance(x, Slot) or x.rank != 3 or list(x.times) not in ([], [1]):
            return Refusal("takes tensors that are not (batch, time, features)")
    if not (key.times or value.times):
        return query, key, value
    found = broadcast(plan, [value, key], 3, call.name)
    return found if isinstance(found, Refusal) else (query, *found[0][::-1])


def _read_mask(plan: Planner, mask: Any, query: Slot, key: Slot, name: str) -> Any:
    """None if it only marks the padding. Its last two axes are the queries and the keys."""
    if not isinstance(mask, Slot):
        return mask
    if mask.ones:
        return None
    if mask.rank < 3 or any(axis < mask.rank - 2 for axis in mask.times):
        return _OWN_MASKS
    for axis, side in (mask.rank - 2, query), (mask.rank - 1, key):
        if axis in mask.times and mask.times[axis] is not side.times.get(1):
            if not (mask.is_packed and side.times):
                return _OWN_MASKS
            mask = plan.aligned(mask, side.timeline, name)
        has_steps = axis not in mask.times and mask.shape[axis] != 1 and side.times
        if has_steps and not plan.search.adopts(mask, side.timeline):
            return _OWN_MASKS
    return mask


def _is_by_key(mask: Any) -> bool:
    is_packed = isinstance(mask, Slot) and list(mask.times) == [mask.rank - 1]
    return is_packed and set(mask.shape[1:-1]) == {1}


@mixes_steps
def attended(
    plan: Planner,
    sides: Sequence[Slot],
    mask: Any,
    options: Options,
    like: Value,
    seed: Any,
    averages: bool,
) -> Slot:
    """If `averages`, a sequence whose keys are all masked gets the mean of its values."""
    q, k, v = sides
    ours, theirs = q.times.get(1), k.times.get(1)

    def side(run: Run, timeline: Timeline | None, x: Tensor) -> tuple[Tensor, Layout]:
        if timeline is None:
            return x, padded(arrays.shape(x)[0], arrays.shape(x)[1], 1)
        return to_rows(x), run[timeline].layout

    def attend_rows(run: Run, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        q, queries = side(run, ours, q)
        k, keys = side(run, theirs, k)
        v, _ = side(run, theirs, v)
        if mask is not None and theirs is not None:
            packing = run[theirs]
            kept = arrays.cast(arrays.reshape(mask, (packing.rows,)), "bool") & packing.valid()
            if averages:  # keys of 0 get equal weights
                sees = reduce.spread(packing.count(kept), packing.layout) > 0
                k, kept = arrays.select(sees, k), kept | (~sees & packing.valid())
            (k, v), keys = _selected(packing, kept, [k, v])
        k, v = (with_heads(x, keys, int(q.shape[-2])) for x in (k, v))
        bounds: list[Any] = [run[t].bound if t else None for t in (ours, theirs)]
        longest = None if None in bounds else max(bounds)
        result = attend(q, k, v, queries, keys, options, longest, seed)
        return from_rows(result) if ours else result

    return plan.emit(attend_rows, q, k, v, mask, like=like, times=q.times)


def _selected(packing: Packing, kept: Tensor, tensors: list[Tensor]) -> tuple[list[Tensor], Layout]:
    """Just the rows where `kept` is true."""
    source = Layout(Kind.MASK, 1, (1, packing.rows), as_one_row(kept))
    rows = [to_rows(move(as_one_row(x), source, padded(1, packing.rows, 1))) for x in tensors]
    offsets = arrays.offsets_from(arrays.as_index(packing.count(kept)))
    return rows, packed(packing.batch, packing.rows, offsets)


def _seen_keys(packing: Packing) -> Tensor:
    """An empty sequence gets one key, since a softmax of nothing may give NaN."""
    return packing.mask(
        padded(packing.batch, packing.width, 1, arrays.clip(packing.lengths, 1, INT32_MAX))
    )


def _on_padded(plan: Planner, call: Call, sides: Sequence[Slot], mask: Any, causal: bool) -> Any:
    layer, (query, key, _) = call.operation, sides
    options = {n: call.named[n] for n in ("training", "return_attention_scores") if n in call.named}
    ours, theirs = query.times.get(1), key.times.get(1)

    def attend_padded(run: Run, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Any:
        batch, queries, keys = *arrays.shape(query)[:2], arrays.shape(key)[1]
        seen = _seen_keys(run[theirs]) if theirs else arrays.full((batch, keys), True, "bool")
        if mask is not None and theirs:
            value = _padded_with_mean(value, seen)
        seen = arrays.broadcast_to(arrays.expand_dims(seen, 1), (batch, queries, keys))
        if causal:
            seen = seen & (arrays.arange(queries)[None, :, None] >= arrays.arange(keys)[None, None])
        if mask is not None:
            mask = arrays.cast(arrays.convert(mask), "bool")
            seen = (arrays.expand_dims(seen, 1) if len(mask.shape) == 4 else seen) & mask
        return layer(query, value, key, attention_mask=seen, **options)

    results = plan.emit(attend_padded, *map_values(plan.padded, [*sides, mask]), like=call.outputs)
    return _packed_results(plan, results, ours, theirs)


def _padded_with_mean(x: Tensor, real: Tensor) -> Tensor:
    """A query that sees no key may average over all of them, and the padding must not count."""
    count = arrays.sum(arrays.cast(real, arrays.dtype(x)), 1)
    mean = arrays.expand_dims(arrays.sum(x / arrays.like(count, x), 1), 1)
    return with_mask(arrays.select(real, x, mean), mask_of(x))


def _packed_results(
    plan: Planner, results: Any, ours: Timeline | None, theirs: Timeline | None
) -> Any:
    output, *scores = keras.tree.flatten(results)
    slots = [plan.packed(output, {1: ours} if ours else {})]
    for x in scores:
        axes = {x.rank - 2: ours, x.rank - 1: theirs}
        slots.append(plan.packed(x, {axis: t for axis, t in axes.items() if t}))
    return keras.tree.pack_sequence_as(results, slots)


@rule("keras", "Attention AdditiveAttention")
def _single_head(plan: Planner, call: Call) -> Any:
    query, value, *others = call.x
    if isinstance(sides := _sides(plan, call, query, (*others, value)[0], value), Refusal):
        return sides
    if not all(
        x is None or getattr(x, "ones", False) for x in keras.tree.flatten(call.named.get("mask"))
    ):
        return _OWN_MASKS
    return single_head(plan, call, sides)


@mixes_steps
def single_head(plan: Planner, call: Call, sides: Sequence[Slot]) -> Any:
    layer, (query, key, value) = call.operation, sides
    plan.remark("has no form for packed rows")
    options = {name: x for name, x in call.named.items() if name not in ("inputs", "mask")}
    ours, theirs = query.times.get(1), key.times.get(1)

    def attend_padded(run: Run, inputs: list[Tensor]) -> Any:
        mask = [mask_of(inputs[0]), _seen_keys(run[theirs]) if theirs else mask_of(inputs[1])]
        return layer(inputs, mask=mask, **options)

    results = plan.emit(
        attend_padded, map_values(plan.padded, [query, value, key]), like=call.outputs
    )
    return _packed_results(plan, results, ours, theirs)
