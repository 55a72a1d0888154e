"""Layers that treat each step by itself, and so run on packed rows as they are."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_seqops._backends import arrays
from keras_seqops._layout import Tensor
from keras_seqops._models import private
from keras_seqops._models.graph.calls import Call, Value, map_values
from keras_seqops._models.graph.flag import as_option
from keras_seqops._models.graph.masks import holds_other_than, mask_of, with_mask
from keras_seqops._models.graph.overrides import fixed, overridden
from keras_seqops._models.program.packing import from_rows, to_rows
from keras_seqops._models.program.run import Run
from keras_seqops._models.program.steps import Slot
from keras_seqops._models.rules.planner import Planner
from keras_seqops._models.rules.table import Refusal, rule

_OVER_LAST_AXIS = {"softmax", "log_softmax", "glu", "sparsemax"}
_MAY_OVERFLOW = {"exponential"}


def stepwise(plan: Planner, call: Call, *axes: int) -> Any:
    """For a layer that mixes, or has weights along, just these axes."""
    x = call.x
    if len(call.inputs) > 1:
        return Refusal("takes further tensors")
    if any(axis % x.rank in (0, *x.times) for axis in axes):
        return Refusal("works along time or the batch")
    if not x.is_packed:
        call = call.mapped(plan.padded)
    return plan.run(call, times=x.times)


def _stock_name(function: Any) -> str | None:
    name = getattr(function, "__name__", "")
    return name if getattr(keras.activations, name, None) is function else None


def with_activation(function: Callable[[Planner, Call], Any]) -> Callable[[Planner, Call], Any]:
    """A rule for a layer that ends in an activation, which runs by itself unless it is harmless."""

    def both(plan: Planner, call: Call) -> Any:
        layer = call.operation
        name = _stock_name(layer.activation)
        is_over_time = name in _OVER_LAST_AXIS and call.x.rank - 1 in call.x.times
        if name is not None and name not in _MAY_OVERFLOW and not is_over_time:
            return function(plan, call)
        linear = overridden(layer, activation=fixed(None))
        shape = linear.compute_output_shape(call.x.shape)
        before = Call(
            linear, call.args, call.kwargs, dataclasses.replace(call.outputs, shape=shape)
        )
        result = function(plan, before)
        if isinstance(result, Refusal):
            return result
        result.maker = before, 0
        options = {"dtype": layer.compute_dtype, "name": layer.name}
        return plan.apply(keras.layers.Activation(layer.activation, **options), result)

    return both


def as_axes(axis: Any) -> tuple[int, ...]:
    return tuple(axis) if isinstance(axis, (list, tuple)) else (axis,)


@rule("keras", "ReLU LeakyReLU ELU GaussianNoise GaussianDropout", sees_pairs=True)
def _elementwise(plan: Planner, call: Call) -> Any:
    return stepwise(plan, call)


@rule("keras", "Identity ActivityRegularization", sees_pairs=True)
@rule("keras_seqops", "Output", sees_pairs=True)
def _identity(plan: Planner, call: Call) -> Any:
    if not isinstance(call.x, Slot):
        return map_values(lambda x: plan.apply(call.operation, x), call.x)
    return plan.run(call, times=call.x.times, ones=call.x.ones, never=call.x.never)


@rule("keras_seqops", "WithMask", sees_plain=True, sees_pairs=True)
def _with_mask(plan: Planner, call: Call) -> Any:
    return call.x[0]


@rule("keras", "Activation", sees_pairs=True)
def _activation(plan: Planner, call: Call) -> Any:
    name = _stock_name(call.operation.activation)
    if name is None:
        return Refusal("has an activation of its own")
    if name == "softmax" and call.x.rank - 1 in call.x.times:
        return plan.apply(keras.layers.Softmax(dtype=call.outputs.dtype, name=call.name), call.x)
    if name in _MAY_OVERFLOW:
        call = call.mapped(plan.made_safe)
    return stepwise(plan, call, *[-1] * (name in _OVER_LAST_AXIS))


@rule("keras", "Dense", sees_pairs=True)
@with_activation
def _dense(plan: Planner, call: Call) -> Any:
    return stepwise(plan, call, -1)


@rule("keras", "LayerNormalization RMSNormalization UnitNormalization", sees_pairs=True)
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
        return Refusal("counts over its last axis")
    return stepwise(plan, call)


@rule("keras", "Dropout AlphaDropout SpatialDropout1D SpatialDropout2D", sees_pairs=True)
def _dropout(plan: Planner, call: Call) -> Any:
    layer, x, training = call.operation, call.x, plan.training
    noise = layer.noise_shape
    if isinstance(layer, (keras.layers.SpatialDropout1D, keras.layers.SpatialDropout2D)):
        channels = 1 if getattr(layer, "data_format", None) == "channels_first" else x.rank - 1
        noise = [None if axis in (0, channels) else 1 for axis in range(x.rank)]
    if noise is None or not training:
        return stepwise(plan, call)
    if len(noise) != x.rank or not x.is_packed or noise[x.axis] not in (None, 1) or noise[0]:
        return Refusal("shares its noise between steps or sequences")
    if noise[x.axis] is None:
        return stepwise(plan, call)
    if type(layer).__name__ == "AlphaDropout":  # which is not a product
        return Refusal("shares its noise between steps")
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
        if not reverse and x.rank > 1 and (x.origins or x.shape[1] != 1):
            plan.search.looks_up(x, 0 if masks else None)
        return plan.search.plain(call, None, plan.run)
    if reverse:
        return stepwise(plan, call, -1)
    if masks and x.axis != 1:
        return Refusal("marks padding on another axis")
    if masks and x.rank == 2 and x.never != 0 and not x.is_input:
        return Refusal("may mask real steps")
    if masks and x.rank == 2:
        require_no_step_of(plan, x, 0, call.name)
    result = stepwise(plan, call if x.is_input else call.mapped(plan.made_safe))
    return result if isinstance(result, Refusal) else plan.without_mask(result)


@rule("keras", "Masking", sees_plain=True)
def _masking(plan: Planner, call: Call) -> Any:
    x, value = call.x, call.operation.mask_value
    if not x.times:
        if x.rank > 2:
            plan.search.looks_up(x, value)
        return plan.search.plain(call, None, plan.run)
    if x.rank < 3 or x.axis != 1 or not x.is_input:
        return Refusal("may mask real steps")
    require_no_step_of(plan, x, value, call.name)
    if x.rank > 3:
        return stepwise(plan, call, -1)
    dtype = call.outputs.dtype
    return plan.each_step(lambda _, x: arrays.cast(x, dtype), x, like=call.outputs, times=x.times)


def require_no_step_of(plan: Planner, x: Slot, value: Any, name: str) -> None:
    if x.never is None or not np.array_equal(x.never, value, equal_nan=True):
        plan.search.marks_again(x, value)
        like = Value(x.shape[:2], "bool")
        mask = plan.each_step(lambda _, x: holds_other_than(x, value), x, like=like, times=x.times)
        plan.require_unmasked(mask, name)


@rule("keras", "TimeDistributed")
def _time_distributed(plan: Planner, call: Call) -> Any:
    x, inner = call.x, call.operation.layer
    if x.axis != 1 or len(call.inputs) > 1:
        return Refusal("takes further tensors, or its steps on another axis")
    if plan.training and any("moving_mean" in weight.path for weight in inner.weights):
        return Refusal("has statistics over the batch, at each step")
    if any(adds_loss(layer, layer is inner) for layer in private.layers_in(inner)):
        return Refusal("adds a loss at each step")
    options = as_option(plan.training)
    takes_mask = x.has_fine_mask and "mask" in inspect.signature(inner.call).parameters

    def each_row(_: Run, x: Tensor) -> Tensor:
        mask = mask_of(x) if takes_mask else None
        given = {} if mask is None else {"mask": to_rows(mask)}
        return from_rows(inner(to_rows(x), **options, **given))

    if getattr(inner, "activity_regularizer", None) is not None:  # which the wrapper skips
        inner = overridden(inner, activity_regularizer=fixed(None))
    like = Value(call.outputs.shape, call.outputs.dtype)
    return plan.each_step(each_row, plan.made_safe(x), like=like, times=x.times)


def adds_loss(layer: keras.Layer, is_outermost: bool) -> bool:
    regularizes = layer.activity_regularizer is not None and not is_outermost
    code = getattr(inspect.unwrap(layer.call), "__code__", None)
    return regularizes or code is None or "add_loss" in code.co_names


@rule("keras_hub", "PositionEmbedding SinePositionEncoding")
def _positions(plan: Planner, call: Call) -> Any:
    layer, x = call.operation, call.x
    start, timeline = call.named.get("start_index", 0), x.timeline
    if (
        (x.rank, x.axis) != (3, 1)
        or len(call.inputs) > 1
        or call.named.get("positions") is not None
    ):
        return Refusal("is given its positions, or has further axes")
    count = getattr(layer, "sequence_length", None)
    if count is not None:
        plan.require_positions(timeline, count - start, call.name)

    def embed(run: Run, x: Tensor) -> Tensor:
        positions = from_rows(run[timeline].positions() + start)
        if count is None:
            return layer(x, positions=arrays.cast(positions, layer.compute_dtype))
        return layer(x, positions=arrays.clip(positions, 0, count - 1))

    return plan.each_step(embed, x, like=call.outputs, times=x.times)
