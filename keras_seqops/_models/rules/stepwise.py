"""Layers that treat each step by itself, and so run on packed rows as they are."""

import inspect
from typing import Any

import keras
import numpy as np

from keras_seqops._backends import arrays
from keras_seqops._layout import Tensor
from keras_seqops._models import blocks
from keras_seqops._models.frames import Run, from_rows, to_rows
from keras_seqops._models.graph import Call, Value, map_values
from keras_seqops._models.masks import mask_of, with_mask
from keras_seqops._models.padding import holds_other_than
from keras_seqops._models.planner import Planner
from keras_seqops._models.program import Reach, Slot, Times, Unknown
from keras_seqops._models.table import rule
from keras_seqops._models.twins import fixed, twin

_OVER_LAST_AXIS = {"softmax", "log_softmax", "glu", "sparsemax"}


def stepwise(plan: Planner, call: Call, *axes: int) -> Any:
    """For a layer that mixes, or has weights along, just these axes."""
    x = call.x
    if len(call.inputs) > 1 or any(axis % x.rank in (0, *x.times) for axis in axes):
        raise Unknown
    if not x.is_packed:
        call = call.mapped(plan.padded)
    return plan.run(call, times=x.times)


def require_stepwise_activation(plan: Planner, call: Call, times: Times) -> None:
    function, output = getattr(call.operation, "activation", None), call.outputs
    name = getattr(function, "__name__", "")
    if getattr(keras.activations, name, None) is function:
        if name in _OVER_LAST_AXIS and output.rank - 1 in times:
            raise Unknown
    elif not blocks.is_stepwise(plan, function, Slot(output.shape, output.dtype, times=times)):
        raise Unknown


def as_axes(axis: Any) -> tuple[int, ...]:
    return tuple(axis) if isinstance(axis, (list, tuple)) else (axis,)


@rule("keras", "ReLU LeakyReLU ELU GaussianNoise GaussianDropout")
def _elementwise(plan: Planner, call: Call) -> Any:
    return stepwise(plan, call)


@rule("keras", "Identity ActivityRegularization")
@rule("keras_seqops", "Output")
def _identity(plan: Planner, call: Call) -> Any:
    if not isinstance(call.x, Slot):
        return map_values(lambda x: plan.apply(call.operation, x), call.x)
    return plan.run(call, times=call.x.times, ones=call.x.ones, never=call.x.never)


@rule("keras_seqops", "WithMask", sees_plain=True)
def _with_mask(plan: Planner, call: Call) -> Any:
    return call.x[0]


@rule("keras", "Activation")
def _activation(plan: Planner, call: Call) -> Any:
    try:
        if not hasattr(keras.activations, getattr(call.operation.activation, "__name__", "")):
            raise Unknown
        require_stepwise_activation(plan, call, call.x.times)
    except Unknown:
        return blocks.plan_block(plan, call, call)
    return stepwise(plan, call)


@rule("keras", "Dense")
def _dense(plan: Planner, call: Call) -> Any:
    require_stepwise_activation(plan, call, call.x.times)
    return stepwise(plan, call, -1)


@rule("keras", "LayerNormalization RMSNormalization UnitNormalization")
def _along_its_axes(plan: Planner, call: Call) -> Any:
    return stepwise(plan, call, *as_axes(call.operation.axis))


@rule("keras", "Normalization")
def _normalization(plan: Planner, call: Call) -> Any:
    return stepwise(plan, call, *call.operation.axis)


@rule("keras", "Rescaling")
def _rescaling(plan: Planner, call: Call) -> Any:
    rank = max(np.ndim(call.operation.scale), np.ndim(call.operation.offset))
    return stepwise(plan, call, *range(-rank, 0))


@rule("keras", "PReLU")
def _prelu(plan: Planner, call: Call) -> Any:
    return stepwise(plan, call, *(i + 1 for i, n in enumerate(call.operation.alpha.shape) if n > 1))


@rule("keras", "IntegerLookup StringLookup Hashing Discretization")
def _lookup(plan: Planner, call: Call) -> Any:
    if call.operation.output_mode != "int":
        raise Unknown
    return stepwise(plan, call)


@rule("keras", "Dropout AlphaDropout SpatialDropout1D SpatialDropout2D")
def _dropout(plan: Planner, call: Call) -> Any:
    layer, x, training = call.operation, call.x, plan.training
    noise = layer.noise_shape
    if isinstance(layer, (keras.layers.SpatialDropout1D, keras.layers.SpatialDropout2D)):
        channels = 1 if getattr(layer, "data_format", None) == "channels_first" else x.rank - 1
        noise = [None if axis in (0, channels) else 1 for axis in range(x.rank)]
    if noise is None or not training:
        return stepwise(plan, call)
    if len(noise) != x.rank or noise[0] is not None or noise[x.axis] not in (None, 1):
        raise Unknown
    if noise[x.axis] is None:
        return stepwise(plan, call)
    if type(layer).__name__ == "AlphaDropout":  # which is not a product
        raise Unknown
    timeline, axis = x.timeline, x.axis

    def drop(run: Run, x: Tensor) -> Tensor:
        shape = [run[timeline].batch, *arrays.shape(x)[1:]]
        shape[axis] = 1
        factors = layer(arrays.full(shape, 1, arrays.dtype(x)), training=training)
        result = arrays.cast(x, arrays.dtype(factors)) * run[timeline].spread(factors, axis)
        return with_mask(result, mask_of(x))

    return plan.emit(drop, x, like=call.outputs, times=x.times)


@rule("keras", "Embedding ReversibleEmbedding", sees_plain=True)
@rule("keras_hub", "ReversibleEmbedding", sees_plain=True)
def _embedding(plan: Planner, call: Call) -> Any:
    x, reverse = call.x, call.named.get("reverse")
    masks = call.operation.mask_zero and not reverse and x.rank > 1
    if not x.times:
        if masks and (x.origins or x.shape[1] != 1):
            raise plan.found_padding(x, 0)
        return plan.run_plain(call)
    if reverse:
        return stepwise(plan, call, -1)
    if masks:
        _require_no_step_of(plan, x, 0, call.name)
    if x.source not in plan.padding:  # or else the spare rows hold 0
        call = call.mapped(plan.made_safe)
    return plan.without_mask(stepwise(plan, call))


@rule("keras", "Masking", sees_plain=True)
def _masking(plan: Planner, call: Call) -> Any:
    x, value = call.x, call.operation.mask_value
    if not x.times:
        if x.rank > 2:
            raise plan.found_padding(x, value)
        return plan.run_plain(call)
    if x.rank < 3 or x.source not in plan.padding:
        raise Unknown
    _require_no_step_of(plan, x, value, call.name)
    if x.rank > 3:
        return stepwise(plan, call, -1)
    dtype = call.outputs.dtype
    return plan.emit(
        lambda _, x: arrays.cast(x, dtype), x, like=call.outputs, reach=Reach.STEP, times=x.times
    )


def _require_no_step_of(plan: Planner, x: Slot, value: Any, name: str) -> None:
    if x.axis != 1:
        raise Unknown
    if x.never is None or not np.array_equal(x.never, value, equal_nan=True):
        like = Value(x.shape[:2], "bool")
        mask = plan.emit(
            lambda _, x: holds_other_than(x, value), x, like=like, reach=Reach.STEP, times=x.times
        )
        plan.require_unmasked(mask, name)


@rule("keras", "TimeDistributed")
def _time_distributed(plan: Planner, call: Call) -> Any:
    x, inner = call.x, call.operation.layer
    if x.axis != 1 or len(call.inputs) > 1:
        raise Unknown
    if plan.training and any("moving_mean" in weight.path for weight in inner.weights):
        raise Unknown  # its statistics are over the batch, at each step
    options = {"training": plan.training}
    takes_mask = x.has_fine_mask and "mask" in inspect.signature(inner.call).parameters

    def each_row(_: Run, x: Tensor) -> Tensor:
        mask = mask_of(x) if takes_mask else None
        given = {} if mask is None else {"mask": to_rows(mask)}
        return from_rows(inner(to_rows(x), **options, **given))

    if getattr(inner, "activity_regularizer", None) is not None:  # which the wrapper skips
        inner = twin(inner, activity_regularizer=fixed(None))
    like = Value(call.outputs.shape, call.outputs.dtype)
    return plan.emit(each_row, plan.made_safe(x), like=like, reach=Reach.STEP, times=x.times)


@rule("keras_hub", "PositionEmbedding SinePositionEncoding")
def _positions(plan: Planner, call: Call) -> Any:
    layer, x = call.operation, call.x
    start, timeline = call.named.get("start_index", 0), x.timeline
    if (
        (x.rank, x.axis) != (3, 1)
        or len(call.inputs) > 1
        or call.named.get("positions") is not None
    ):
        raise Unknown
    count = getattr(layer, "sequence_length", None)
    if count is not None:
        plan.require_positions(timeline, count - start, call.name)

    def embed(run: Run, x: Tensor) -> Tensor:
        positions = from_rows(run[timeline].positions() + start)
        if count is None:
            return layer(x, positions=arrays.cast(positions, layer.compute_dtype))
        return layer(x, positions=arrays.clip(positions, 0, count - 1))

    return plan.emit(embed, x, like=call.outputs, reach=Reach.POSITION, times=x.times)
