"""Reductions and softmax, which may be over time."""

from typing import Any

import keras

from keras_seqops import ops
from keras_seqops._backends import arrays
from keras_seqops._layout import INT32_MAX, Tensor
from keras_seqops._models.graph.calls import Call, Value
from keras_seqops._models.program.gapped import Gapped, without_gaps
from keras_seqops._models.program.packing import from_rows, to_rows
from keras_seqops._models.program.run import Run
from keras_seqops._models.program.steps import Slot
from keras_seqops._models.rules.planner import Planner
from keras_seqops._models.rules.stepwise import as_axes, stepwise
from keras_seqops._models.rules.table import Refusal, mixes_steps, rule
from keras_seqops._primitives import by_column

_MODES = {
    "Sum": "sum", "Mean": "mean", "Max": "max", "Amax": "max", "Min": "min", "Amin": "min",
    "Any": "max", "All": "min", "Logsumexp": "logsumexp", "Var": "var", "Std": "std",
}  # fmt: skip
_OVER_BATCH = Refusal("works along the batch")
_OWN_MASK = Refusal("takes a mask that may leave out real steps")


@rule("op", " ".join(_MODES) + " Prod Argmax Argmin Norm", sees_pairs=True)
def _reduction(plan: Planner, call: Call) -> Any:
    operation, x = call.operation, call.x
    kind, keeps = type(operation).__name__, operation.keepdims
    if operation.axis is None or len(call.inputs) > 1:
        return _OVER_BATCH
    axes = {axis % x.rank for axis in as_axes(operation.axis)}
    if 0 in axes:
        return _OVER_BATCH
    if axes.isdisjoint(x.times):
        times = {a - (0 if keeps else sum(b < a for b in axes)): t for a, t in x.times.items()}
        safe = call.mapped(plan.made_safe) if kind in ("Std", "Norm") else call
        finds_one = x.any_feature and kind == "Any" and len(axes) == x.rank - 2
        return plan.run(safe, times=times, ones=finds_one or (x.ones and kind in ("Any", "All")))
    if kind not in _MODES or getattr(operation, "initial", None) is not None or not x.is_packed:
        return Refusal("has no form for packed rows")
    return _pool(plan, call, _MODES[kind], axes, keeps)


@rule(
    "keras", "GlobalAveragePooling1D GlobalMaxPooling1D GlobalAveragePooling2D GlobalMaxPooling2D"
)
def _global_pooling(plan: Planner, call: Call) -> Any:
    layer, x = call.operation, call.x
    first = 1 if layer.data_format == "channels_last" else 2
    axes = set(range(first, first + x.rank - 2))
    if not all(mask.ones for mask in call.inputs[1:]):
        return _OWN_MASK
    if x.axis not in axes or x.has_fine_mask:
        return Refusal("pools over other axes than time")
    is_max = isinstance(layer, (keras.layers.GlobalMaxPooling1D, keras.layers.GlobalMaxPooling2D))
    return _pool(plan, call, "max" if is_max else "mean", axes, layer.keepdims)


def _pool(plan: Planner, call: Call, mode: Any, axes: set[int], keeps: bool) -> Any:
    axis, dtype = call.x.axis, call.outputs.dtype
    others = tuple(sorted(axes - {axis}))
    if others and mode in ("var", "std"):
        return Refusal("works along time and other axes at once")

    def within_steps(_: Run, x: Tensor) -> Tensor:
        x = arrays.cast(x, dtype)
        return getattr(keras.ops, mode)(x, axis=others, keepdims=True) if others else x

    def squeezed(_: Run, x: Tensor) -> Tensor:
        for gone in () if keeps else sorted(axes, reverse=True):
            x = arrays.squeeze(x, gone)
        return x

    like = Value(tuple(1 if a in others else n for a, n in enumerate(call.x.shape)), dtype)
    steps = call.x
    if others or steps.dtype != dtype:
        steps = plan.each_step(within_steps, steps, like=like, times=steps.times)
    return plan.each_step(squeezed, pooled(plan, steps, mode), like=call.outputs)


@mixes_steps
def pooled(plan: Planner, x: Slot, mode: Any) -> Slot:
    timeline, axis, dtype = x.timeline, x.axis, x.dtype

    def pool(run: Run, x: Any) -> Tensor:
        if isinstance(x, Gapped) and mode == "mean" and dtype == "float32":
            # That of a sequence and its gap of zeros, with their share taken out.
            steps = arrays.cast(arrays.clip(x.packing.lengths, 1, INT32_MAX), dtype)
            means = by_column.mean(x.cleared(dtype), x.layout)
            return arrays.expand_dims(means * arrays.like(1 + x.gap / steps, means), axis)
        x = without_gaps(x)
        rows, layout = to_rows(x, axis), run[timeline].layout
        if mode == "mean":
            return arrays.expand_dims(by_column.mean(rows, layout), axis)
        return arrays.expand_dims(ops.sequence_pool(rows, offsets=layout.tensor, mode=mode), axis)

    result = plan.emit(pool, x, like=x.with_one_step())
    plan.allow_gaps()
    return result


@rule("op", "Softmax LogSoftmax", sees_pairs=True)
@rule("keras", "Softmax", sees_pairs=True)
def _softmax(plan: Planner, call: Call) -> Any:
    x, operation, dtype = call.x, call.operation, call.outputs.dtype
    if operation.axis is None:
        return _OVER_BATCH
    if call.named.get("mask") is not None and not getattr(call.named["mask"], "ones", False):
        return _OWN_MASK
    axis, *others = axes = [axis % x.rank for axis in as_axes(operation.axis)]
    if x.times.keys().isdisjoint(axes):
        return stepwise(plan, Call(operation, (x,), {}, call.outputs), *axes)
    if others or x.has_fine_mask:
        return Refusal("works along time and other axes at once")
    timeline, log, is_packed = x.times[axis], type(operation).__name__ == "LogSoftmax", x.is_packed

    def softmax(run: Run, x: Tensor) -> Tensor:
        x, packing = arrays.cast(x, dtype), run[timeline]
        if is_packed:
            rows = ops.sequence_softmax(to_rows(x, axis), offsets=packing.layout.tensor, log=log)
            return from_rows(rows, axis)
        return ops.sequence_softmax(x, packing.lengths, axis=axis, log=log)

    return plan.emit(softmax, x, like=call.outputs, times=x.times)
