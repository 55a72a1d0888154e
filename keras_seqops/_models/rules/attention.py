"""Attention layers: on packed rows where their masks allow it, or else exactly on padded data."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_seqops._backends import arrays
from keras_seqops._layout import INT32_MAX, Kind, Layout, Tensor, packed, padded
from keras_seqops._models import private
from keras_seqops._models.frames import Frame, Run, as_one_row, from_rows, to_rows
from keras_seqops._models.graph import Call, Value, map_values
from keras_seqops._models.masks import mask_of
from keras_seqops._models.planner import Planner
from keras_seqops._models.program import Slot, Unknown
from keras_seqops._models.rules.arithmetic import broadcast
from keras_seqops._models.rules.stepwise import as_axes
from keras_seqops._models.table import package_of, rule
from keras_seqops._models.timelines import Timeline
from keras_seqops._primitives.attention import attend, with_heads
from keras_seqops._primitives.attention.plan import Options
from keras_seqops._primitives.move import move

_MASKS = ("query_mask", "value_mask", "key_mask")


@rule("keras_seqops", "CausalMask")
def _causal_mask(plan: Planner, call: Call) -> Any:
    x, mask = call.args
    if mask is not None and not isinstance(mask, Slot):
        raise Unknown
    return plan.changed(mask or plan.ones(x.timeline, x.shape), lambda _, x: x, causal=True)


@rule("keras", "MultiHeadAttention GroupedQueryAttention")
@rule("keras_hub", "CachedMultiHeadAttention")
def _attention(plan: Planner, call: Call) -> Any:
    layer, given = call.operation, call.named
    config, mask = layer.get_config(), given.get("attention_mask")
    key = given["value"] if given.get("key") is None else given["key"]
    query, key, value = _sides(plan, call, given["query"], key, given["value"])
    if given.get("cache") is not None or as_axes(config.get("attention_axes") or 1) != (1,):
        raise Unknown
    if not all(given.get(name) is None or getattr(given[name], "ones", False) for name in _MASKS):
        raise Unknown
    causal = bool(given.get("use_causal_mask")) or getattr(mask, "causal", False)
    mask = _read_mask(plan, mask, query, key, call.name)
    parts = private.attention_parts(layer)
    if package_of(type(layer)) == "keras_hub":  # whose `call` uses neither
        config, parts = {**config, "sliding_window": None}, parts and parts._replace(gate=None)
    dropout = config["dropout"] * plan.training
    options = Options(0, causal, config.get("sliding_window"), dropout)
    selects_keys = options.sees_all and _is_by_key(mask)
    has_own_mask = any(x.mask_rank and not x.times for x in (query, key, value))
    if (
        parts is None
        or given.get("return_attention_scores")
        or has_own_mask
        or not (mask is None or selects_keys)
    ):
        return _on_padded(plan, call, (query, key, value), mask, causal)
    q, k, v = map(plan.apply, parts[:3], (query, key, value))
    options = options._replace(scale=q.shape[-1] ** -0.5)
    like = Value((*q.shape[:-1], v.shape[-1]), v.dtype)
    result = _on_rows(plan, q, k, v, mask, options, parts.seed, like)
    if parts.gate is not None:
        gate = plan.apply(parts.gate, query)
        result = plan.emit(lambda _, x, gate: x * gate, result, gate, like=like, times=q.times)
    return plan.apply(parts.output, result)


def _sides(plan: Planner, call: Call, query: Any, key: Any, value: Any) -> tuple[Slot, Slot, Slot]:
    """Each is plain, or packed on axis 1; the key like the value."""
    for x in query, key, value:
        if not isinstance(x, Slot) or x.rank != 3 or list(x.times) not in ([], [1]):
            raise Unknown
    if key.times or value.times:
        (value, key), _ = broadcast(plan, [value, key], 3, call.name)
    return query, key, value


def _read_mask(plan: Planner, mask: Any, query: Slot, key: Slot, name: str) -> Any:
    """None if it only marks the padding. Its last two axes are the queries and the keys."""
    if not isinstance(mask, Slot):
        return mask
    if mask.ones:
        return None
    if mask.rank < 3:
        raise Unknown
    for axis, side in (mask.rank - 2, query), (mask.rank - 1, key):
        if axis in mask.times and mask.times[axis] is not side.times.get(1):
            mask = plan.aligned(mask, side.timeline, name)
        elif axis not in mask.times and mask.shape[axis] != 1 and side.times:
            plan.adopt(mask, side.timeline)
    if any(axis < mask.rank - 2 for axis in mask.times):
        raise Unknown
    return mask


def _is_by_key(mask: Any) -> bool:
    is_packed = isinstance(mask, Slot) and list(mask.times) == [mask.rank - 1]
    return is_packed and set(mask.shape[1:-1]) == {1}


def _on_rows(
    plan: Planner, q: Slot, k: Slot, v: Slot, mask: Any, options: Options, seed: Any, like: Value
) -> Slot:
    ours, theirs = q.times.get(1), k.times.get(1)

    def side(run: Run, timeline: Timeline | None, x: Tensor) -> tuple[Tensor, Layout]:
        if timeline is None:
            return x, padded(arrays.shape(x)[0], arrays.shape(x)[1], 1)
        return to_rows(x), run[timeline].layout

    def attend_rows(run: Run, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        (q, queries), (k, keys), (v, _) = (
            side(run, ours, q),
            side(run, theirs, k),
            side(run, theirs, v),
        )
        if mask is not None and theirs is not None:
            (k, v), keys = _selected(run[theirs], mask, [k, v])
        k, v = (with_heads(x, keys, int(q.shape[-2])) for x in (k, v))
        widths = [run[t].known_width for t in (ours, theirs) if t and not run[t].is_exact]
        is_bounded = widths and all(isinstance(width, int) for width in widths)
        longest = max(widths) if is_bounded and ours and theirs else None  # type: ignore[type-var]
        result = attend(q, k, v, queries, keys, options, longest, seed)
        return from_rows(result) if ours else result

    return plan.emit(attend_rows, q, k, v, mask, like=like, times=q.times)


def _selected(frame: Frame, mask: Tensor, tensors: list[Tensor]) -> tuple[list[Tensor], Layout]:
    """Just the rows where `mask` is true."""
    kept = arrays.cast(arrays.reshape(mask, (frame.rows,)), "bool") & frame.valid()
    source = Layout(Kind.MASK, 1, (1, frame.rows), as_one_row(kept))
    rows = [to_rows(move(as_one_row(x), source, padded(1, frame.rows, 1))) for x in tensors]
    offsets = arrays.offsets_from(arrays.as_index(frame.count(kept)))
    return rows, packed(frame.batch, frame.rows, offsets)


def _seen_keys(frame: Frame) -> Tensor:
    """An empty sequence gets one key, since a softmax of nothing may give NaN."""
    return frame.mask(padded(frame.batch, frame.width, 1, arrays.clip(frame.lengths, 1, INT32_MAX)))


def _on_padded(plan: Planner, call: Call, sides: Sequence[Slot], mask: Any, causal: bool) -> Any:
    layer, (query, key, _) = call.operation, sides
    options = {n: call.named[n] for n in ("training", "return_attention_scores") if n in call.named}
    ours, theirs = query.times.get(1), key.times.get(1)

    def attend_padded(run: Run, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Any:
        batch, queries, keys = *arrays.shape(query)[:2], arrays.shape(key)[1]
        seen = _seen_keys(run[theirs]) if theirs else arrays.full((batch, keys), True, "bool")
        seen = arrays.broadcast_to(arrays.expand_dims(seen, 1), (batch, queries, keys))
        if causal:
            seen = seen & (arrays.arange(queries)[None, :, None] >= arrays.arange(keys)[None, None])
        if mask is not None:
            mask = arrays.cast(arrays.convert(mask), "bool")
            seen = (arrays.expand_dims(seen, 1) if len(mask.shape) == 4 else seen) & mask
        return layer(query, value, key, attention_mask=seen, **options)

    results = plan.emit(attend_padded, *map_values(plan.padded, [*sides, mask]), like=call.outputs)
    return _packed_results(plan, results, ours, theirs)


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
    layer, (query, value, *others) = call.operation, call.x
    query, key, value = _sides(plan, call, query, (*others, value)[0], value)
    if not all(
        x is None or getattr(x, "ones", False) for x in keras.tree.flatten(call.named.get("mask"))
    ):
        raise Unknown
    options = {name: x for name, x in call.named.items() if name not in ("inputs", "mask")}
    ours, theirs = query.times.get(1), key.times.get(1)

    def attend_padded(run: Run, inputs: list[Tensor]) -> Any:
        mask = [mask_of(inputs[0]), _seen_keys(run[theirs]) if theirs else mask_of(inputs[1])]
        return layer(inputs, mask=mask, **options)

    results = plan.emit(
        attend_padded, map_values(plan.padded, [query, value, key]), like=call.outputs
    )
    return _packed_results(plan, results, ours, theirs)
