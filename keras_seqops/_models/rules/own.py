"""Our own layers and ops, in a model that was made safe by hand."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from keras_seqops import ops
from keras_seqops._backends import arrays
from keras_seqops._core import cuts
from keras_seqops._layout import Tensor, packed
from keras_seqops._models.graph.calls import Call, Value, map_values, values_in
from keras_seqops._models.program.packing import from_rows, to_rows
from keras_seqops._models.program.run import Run
from keras_seqops._models.program.steps import Slot, Times
from keras_seqops._models.rules.arithmetic import broadcast
from keras_seqops._models.rules.planner import Planner
from keras_seqops._models.rules.table import Refusal, mixes_steps, rule
from keras_seqops._primitives import reduce
from keras_seqops._primitives.move import move
from keras_seqops._stock import Layer

_WHERE: tuple[str, ...] = ("lengths", "mask", "offsets")
_UNREAD = Refusal("is given its sequences in a form that has no rule")


class Given(NamedTuple):
    """A call on one input's sequences, of a layer or of its op."""

    function: Callable[..., Any]  # (a pair or [x, mask], **extras)
    x: Slot
    where: dict[str, Any]
    extras: dict[str, Any]  # the weights


def _read(call: Call) -> Given:
    operation = call.operation
    if isinstance(operation, Layer):
        x, where, _ = operation._given(call.x, call.named.get("mask"))
        weights = call.x.get("weights") if isinstance(call.x, dict) else None
        return Given(operation, x, where, {} if weights is None else {"weights": weights})
    options = {name: x for name, x in call.kwargs.items() if x is not None}
    where = {n: options.pop(n) for n in (*_WHERE, "axis") if n in options}
    extras = {"weights": options.pop("weights")} if "weights" in options else {}
    op = getattr(ops, operation.function)

    def function(given: Any, **extras: Any) -> Any:
        if isinstance(given, list):
            return op(given[0], mask=given[1], **options, **extras)
        return op(given, **options, **extras)

    return Given(function, call.x, where, extras)


def _is_over_time(own: Given) -> bool:
    x = own.x
    return isinstance(x, Slot) and list(x.times) == [1] and own.where.get("axis", 1) % x.rank == 1


def _has_fine_mask_argument(call: Call) -> bool:
    return any(mask.rank > 2 for mask in values_in(call.named.get("mask")))


def _over_time(function: Callable[[Planner, Call, Given, Slot], Any]) -> Any:
    """A rule that gets the call as `_read` and `_kept` see it."""

    def read_first(plan: Planner, call: Call) -> Any:
        if _has_fine_mask_argument(call):
            return _UNREAD
        own = _read(call)
        if not _is_over_time(own):
            return _within_steps(plan, call, own)
        kept = _kept(plan, own, call.name)
        return kept if isinstance(kept, Refusal) else function(plan, call, own, kept)

    return read_first


def _run_padded(plan: Planner, call: Call) -> Any:
    plan.remark("has no form for packed rows")
    return plan.run(call.mapped({x: plan.padded_with_mask(x) for x in call.inputs}.__getitem__))


def _kept(plan: Planner, own: Given, name: str) -> Any:
    """The packed mask of the steps that the call's own lengths or mask leave in."""
    timeline, lengths, mask = own.x.timeline, own.where.get("lengths"), own.where.get("mask")
    if "offsets" in own.where or own.x.has_fine_mask:
        return _UNREAD
    if mask is not None:
        found = broadcast(plan, [plan.ones(timeline, own.x.shape), mask], 2, name)
        return found if isinstance(found, Refusal) else found[0][1]
    if lengths is None:
        return plan.ones(timeline, own.x.shape)

    def below(run: Run, lengths: Tensor) -> Tensor:
        packing = run[timeline]
        lengths = arrays.reshape(arrays.cast(arrays.convert(lengths), "int32"), (packing.batch,))
        return from_rows(packing.positions() < reduce.spread(lengths, packing.layout))

    return plan.emit(below, lengths, like=Value(own.x.shape[:2], "bool"), times=own.x.times)


@mixes_steps
def on_pair(plan: Planner, call: Call, own: Given, times: Times) -> Any:
    timeline = own.x.timeline

    def apply(run: Run, x: Tensor, extras: dict[str, Tensor]) -> Tensor:
        pair = ops.Packed(to_rows(x), run[timeline].layout.tensor)
        result = own.function(pair, **{name: to_rows(x) for name, x in extras.items()})
        return from_rows(result) if times else result

    extras = map_values(lambda x: plan.aligned(x, timeline, call.name), own.extras)
    return plan.emit(apply, own.x, extras, like=call.outputs, times=times)


def _on_padded(plan: Planner, call: Call, own: Given, kept: Slot) -> Any:
    return plan.emit(
        lambda _, given, extras: own.function(given, **extras),
        *map_values(plan.padded, [[own.x, kept], own.extras]),
        like=call.outputs,
    )


def _within_steps(plan: Planner, call: Call, own: Given) -> Any:
    """Over an axis after time, such as the words of each sentence."""
    x = own.x
    if list(getattr(x, "times", ())) != [1] or own.where.get("axis", 1) % x.rank <= 1:
        return _UNREAD
    if not isinstance(call.outputs, Value) or not all(slot.times for slot in call.inputs):
        return _UNREAD
    given = call.mapped(lambda slot: plan.aligned(slot, x.timeline, call.name))
    return plan.without_mask(plan.run(given, times=x.times))


@rule("keras_seqops", "SequencePool SequenceFirst SequenceLast")
def _row_each(plan: Planner, call: Call) -> Any:
    if _has_fine_mask_argument(call):
        return _UNREAD
    own = _read(call)
    if _is_over_time(own) and own.x.has_fine_mask and isinstance(call.operation, Layer):
        return _run_padded(plan, call)
    return _row_of_kept(plan, call)


@_over_time
def _row_of_kept(plan: Planner, call: Call, own: Given, kept: Slot) -> Any:
    return on_pair(plan, call, own, {}) if kept.ones else _on_padded(plan, call, own, kept)


@rule("keras_seqops", "SequenceReverse SequenceSoftmax SequenceShift")
@_over_time
def _same_steps(plan: Planner, call: Call, own: Given, kept: Slot) -> Any:
    plan.require_unmasked(kept, call.name)
    return on_pair(plan, call, own, own.x.times)


@rule("keras_seqops", "SequenceMask SequenceAlign")
@_over_time
def _only_padding(plan: Planner, call: Call, own: Given, kept: Slot) -> Any:
    plan.require_unmasked(kept, call.name)
    return own.x if isinstance(call.outputs, Value) else (own.x, kept)


@rule("keras_seqops", "SequenceLengths")
def _lengths(plan: Planner, call: Call) -> Any:
    if list(getattr(call.x, "times", ())) != [1] or not all(x.ones for x in call.inputs[1:]):
        return _UNREAD
    timeline = call.x.timeline
    return plan.emit(lambda run: arrays.cast(run[timeline].lengths, "int32"), like=call.outputs)


@rule("keras_seqops", "Pack")
@_over_time
def _pack(plan: Planner, call: Call, own: Given, kept: Slot) -> Any:
    plan.require_unmasked(kept, call.name)
    results = _on_padded(plan, call, own, kept)
    results[1].offsets_of = own.x.timeline
    return results


@rule("keras_seqops", "Unpack", sees_plain=True)
def _unpack(plan: Planner, call: Call) -> Any:
    values, offsets, *places = (
        call.x if isinstance(call.x, list) else (call.x, call.named["offsets"])
    )
    timeline = getattr(offsets, "offsets_of", None)
    if timeline is None and not any(x.times for x in call.inputs):
        return plan.search.plain(call, None, plan.run)
    if (
        timeline is None
        or values.times
        or call.named.get("axis", getattr(call.operation, "axis", 1)) != 1
    ):
        return _UNREAD

    def back(run: Run, values: Tensor, offsets: Tensor) -> list[Tensor]:
        packing = run[timeline]
        source = packed(packing.batch, arrays.shape(values)[0], offsets)
        run.invalidate(cuts.beyond_rows(offsets, source.capacity))
        return [
            from_rows(move(values, source, packing.layout)),
            arrays.cast(packing.lengths, "int32"),
        ]

    steps, lengths = plan.emit(back, values, offsets, like=call.outputs)
    steps.times = {1: timeline}
    has_places = places or call.named.get("mask") is not None
    return keras.tree.pack_sequence_as(
        call.outputs, [steps, plan.ones(timeline, steps.shape) if has_places else lengths]
    )


@rule("keras_seqops", "SequenceSlice SequenceTruncate SequenceConcat")
def _resizing(plan: Planner, call: Call) -> Any:
    if call.operation.axis != 1 or any(
        x.has_fine_mask or list(x.times) not in ([], [1]) for x in call.inputs
    ):
        return _UNREAD
    results, first = _run_padded(plan, call), next(x.timeline for x in call.inputs if x.times)
    values, *others = keras.tree.flatten(results)
    return keras.tree.pack_sequence_as(results, [plan.packed_by_its_mask(values, first), *others])


@rule("keras_seqops", "SequenceExpand")
def _expand(plan: Planner, call: Call) -> Any:
    x, where, _ = call.operation._given(call.x, None)
    mask = where.get("mask")
    if x.times or not getattr(mask, "ones", False) or where["axis"] != 1:
        return _UNREAD
    timeline = mask.timeline
    return plan.each_step(
        lambda run, x: run[timeline].spread(arrays.expand_dims(x, 1)),
        x,
        like=call.outputs,
        times=mask.times,
    )


def _attention(plan: Planner, call: Call) -> Any:
    options = {name: x for name, x in call.kwargs.items() if x is not None}
    where = {name: options.pop(name) for name in _WHERE if name in options}
    sides = [call.x, options.pop("key"), options.pop("value")]
    if any(list(getattr(x, "times", ())) != [1] for x in sides) or values_in(options):
        return _UNREAD
    timeline = call.x.timeline
    kept = _kept(plan, Given(ops.sequence_attention, call.x, where, {}), call.name)
    if isinstance(kept, Refusal):
        return kept
    plan.require_unmasked(kept, call.name)
    return attended(plan, call, [plan.aligned(x, timeline, call.name) for x in sides], options)


@mixes_steps
def attended(plan: Planner, call: Call, sides: list[Slot], options: dict[str, Any]) -> Slot:
    timeline = call.x.timeline

    def attend(run: Run, sides: list[Tensor]) -> Tensor:
        offsets = run[timeline].layout.tensor
        return from_rows(ops.sequence_attention(*map(to_rows, sides), offsets=offsets, **options))

    return plan.emit(attend, sides, like=call.outputs, times=call.x.times)


def _from_mask(plan: Planner, call: Call) -> Any:
    mask = call.named.get("mask", call.x)
    if not getattr(mask, "ones", False) or mask.rank != 2:
        return _UNREAD
    if call.operation.function == "mask_to_lengths":
        return _lengths(plan, call)
    timeline = mask.timeline
    return plan.each_step(
        lambda run: from_rows(run[timeline].positions()),
        like=call.outputs,
        times=mask.times,
    )


def _all_steps(plan: Planner, call: Call) -> Any:
    if call.x.axis != 1 or call.outputs.rank != 2:
        return _UNREAD
    return plan.ones(call.x.timeline, call.outputs.shape)


_OPS = {
    **dict.fromkeys(["sequence_pool", "sequence_first", "sequence_last"], _row_each),
    **dict.fromkeys(["sequence_reverse", "sequence_softmax", "sequence_shift"], _same_steps),
    **dict.fromkeys(["sequence_mask", "sequence_align"], _only_padding),
    **dict.fromkeys(["mask_to_lengths", "position_ids"], _from_mask),
    "all_steps": _all_steps,
    "pack": _pack,
    "sequence_attention": _attention,
}


@rule("keras_seqops", "Op", sees_plain=True)
def _op(plan: Planner, call: Call) -> Any:
    function = call.operation.function
    if function == "unpack":
        return _unpack(plan, call)
    if not any(x.times for x in call.inputs):
        return plan.search.plain(call, None, plan.run)
    return _OPS[function](plan, call) if function in _OPS else Refusal("has no rule")


def all_options(inputs: Any, options: dict[str, Any]) -> dict[str, Any]:
    """With those that hold tensors, which `PerSequence` gets in its `inputs`."""
    return {**options, **(inputs.get("arguments", {}) if isinstance(inputs, dict) else {})}


def inner_call(layer: keras.Layer, x: Slot, options: dict[str, Any]) -> Call:
    """What `PerSequence` does with its layer. Attention is to the sequence itself."""
    if isinstance(layer, (keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention)):
        return Call(layer, (x,) if "value" in options else (x, x), options)
    return Call(layer, ([x, x] if isinstance(layer, keras.layers.Attention) else x,), options)


@rule("keras_seqops", "PerSequence")
def _per_sequence(plan: Planner, call: Call) -> Any:
    layer = call.operation
    x, where, _ = layer._given(call.x, call.named.get("mask"))
    own = Given(layer, x, where, {})
    kept = _kept(plan, own, call.name) if _is_over_time(own) else _UNREAD
    if isinstance(kept, Refusal):
        return kept
    plan.require_unmasked(kept, call.name)
    options = {name: x for name, x in call.kwargs.items() if name != "mask"}
    inner = inner_call(layer.layer, x, all_options(call.x, options))
    slots = []
    for slot in keras.tree.flatten(plan.apply(inner.operation, *inner.args, **inner.kwargs)):
        slots.append(slot)
        if list(slot.times) == [1] and where.get("lengths") is not None:
            slots.append(_lengths(plan, Call(layer, (slot,), {}, Value(slot.shape[:1], "int32"))))
        elif list(slot.times) == [1] and layer._has_mask(call.x):
            slots.append(plan.ones(slot.timeline, slot.shape))
    return keras.tree.pack_sequence_as(call.outputs, slots)
