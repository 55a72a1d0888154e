"""Normalization by statistics that span steps."""

import dataclasses
import math
from typing import Any

import keras

from keras_seqops._backends import arrays
from keras_seqops._layout import Tensor
from keras_seqops._models import private
from keras_seqops._models.graph.calls import Call
from keras_seqops._models.graph.masks import mask_of, with_mask
from keras_seqops._models.program.gapped import Gapped, without_gaps
from keras_seqops._models.program.packing import from_rows
from keras_seqops._models.program.run import Run
from keras_seqops._models.rules.planner import Planner
from keras_seqops._models.rules.table import Refusal, rule
from keras_seqops._primitives import reduce
from keras_seqops._primitives.rows import widen


@rule("keras", "BatchNormalization")
def _batch_normalization(plan: Planner, call: Call) -> Any:
    layer, x = call.operation, call.x
    channels, timeline, axis = layer.axis % x.rank, x.timeline, x.axis
    if channels in (0, axis) or not all(mask.ones for mask in call.inputs[1:]):
        return Refusal("has weights along time, or a mask of its own")
    if not plan.training:
        return plan.run(call.with_first(x), times=x.times)
    masked, has_fine_mask = private.with_moments(layer, _moments), x.has_fine_mask
    if masked is None and channels != x.rank - 1:
        return Refusal("has its channels before the last axis")

    def normalize(run: Run, given: Any) -> Any:
        packing = run[timeline]
        if packing.is_exact or not layer.trainable:
            return layer(without_gaps(given), training=True)
        if isinstance(given, Gapped):  # the mask that spare rows need serves for the gaps too
            return dataclasses.replace(given, tensor=over_rows(given.tensor, given.is_real))
        return over_rows(given, packing.valid())

    def over_rows(x: Tensor, valid: Tensor) -> Tensor:
        valid = arrays.reshape(valid, (arrays.shape(valid)[0], *[1] * (len(x.shape) - 3)))
        mask = from_rows(valid, axis - (channels < axis))
        own = mask_of(x) if has_fine_mask else None
        mask = mask if own is None else mask & own
        return with_mask((masked or layer)(x, training=True, mask=mask), own)

    result = plan.emit(normalize, x, like=call.outputs, times=x.times)
    plan.allow_gaps()
    return result


def _moments(layer: keras.Layer, x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Keras's own masked form makes more passes, and is never synchronized."""
    channels = layer.axis % len(x.shape)
    axes = [axis for axis in range(len(x.shape)) if axis != channels]

    def average(x: Tensor) -> Tensor:
        if layer.synchronized:
            return keras.ops.moments(x, axes, keepdims=True, synchronized=True)[0]
        return keras.ops.mean(x, axes, keepdims=True)

    weights = arrays.cast(arrays.expand_dims(mask, channels), arrays.dtype(x))
    share = keras.ops.maximum(average(weights), 1e-12)
    mean = average(x * weights) / share
    centred = (x - arrays.stop_gradient(mean)) * weights
    return arrays.reshape(mean, (-1,)), arrays.reshape(average(centred * centred) / share, (-1,))


@rule("keras", "GroupNormalization")
def _group_normalization(plan: Planner, call: Call) -> Any:
    layer, x, dtype = call.operation, call.x, call.outputs.dtype
    if x.axis != 1 or x.rank < 3 or layer.axis % x.rank != x.rank - 1 or None in x.shape[2:]:
        return Refusal("has its channels before the last axis")
    timeline, groups = x.timeline, layer.groups
    grouped = math.prod(x.shape[2:-1]), groups, x.shape[-1] // groups

    def normalize(run: Run, x: Tensor) -> Tensor:
        packing = run[timeline]

        def mean(x: Tensor) -> Tensor:
            each_row = keras.ops.mean(x, (1, 3), keepdims=True)
            return reduce.spread(reduce.total(each_row, packing.layout, "mean"), packing.layout)

        rows = arrays.reshape(
            widen(arrays.cast(x, dtype) if layer.autocast else x), (packing.rows, *grouped)
        )
        centred = rows - mean(rows)
        scaled = centred / arrays.sqrt(mean(centred * centred) + layer.epsilon)
        y = arrays.reshape(scaled, arrays.shape(x))
        if layer.scale:
            y = y * arrays.cast(arrays.convert(layer.gamma), arrays.dtype(y))
        if layer.center:
            y = y + arrays.cast(arrays.convert(layer.beta), arrays.dtype(y))
        return with_mask(arrays.cast(y, dtype), mask_of(x))

    return plan.emit(normalize, x, like=call.outputs, times=x.times)
