"""A loss over the real steps of an output."""

from typing import Any

import keras

from keras_seqops._backends import arrays
from keras_seqops._layout import Kind, Layout, Tensor, padded
from keras_seqops._models import private
from keras_seqops._models.graph.masks import mask_of, with_mask
from keras_seqops._models.training.steps import Steps, spread_over
from keras_seqops._models.training.together import on_real_steps
from keras_seqops._primitives.move import move
from keras_seqops._primitives.rows import widen

_OVERLAPS = "dice", "tversky"
_NEVER = -1e9  # as a logit


def is_ctc(loss: Any) -> bool:
    return private.function_of(loss) == ("ctc", True)


def over_real_steps(
    loss: Any, steps: Steps, target: Tensor, output: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """The loss, and the count that it is the mean over; None if that is the sequences."""
    kind, is_stock = private.function_of(loss)
    target = arrays.convert(target)
    if is_ctc(loss):
        return _reduced(loss, _ctc(steps, target, widen(output)), weights), None
    if not is_stock:
        return _own(loss, steps, target, steps.for_losses(output), weights)
    is_along_time = private.option_of(loss, "axis", -1) % steps.rank == steps.axis
    if kind in _OVERLAPS or (steps.is_over_classes(kind) and is_along_time):
        if (axis := steps.axis_in(target)) is not None and "sparse" not in kind:
            target = steps.filled(target, axis, 0)
        fill = _NEVER if private.option_of(loss, "from_logits", False) else 0
        return loss(target, steps.filled(widen(output), steps.axis, fill), weights), None
    target, axis = steps.matched(loss.name, target, output)
    # Each step is a sample. Unless the loss works on the last axis, it needs its axes as they were.
    keeps_axes = steps.axis == steps.rank - 1 or private.option_of(loss, "axis", -1) != -1

    def samples(x: Tensor, axis: int) -> Tensor:
        rows = steps.one_each(x, axis)
        return arrays.expand_dims(rows, axis) if keeps_axes else rows

    output = private.with_logits(output, lambda x: samples(x, steps.axis))
    values = _values(loss, samples(target, axis), output)
    weights = None if weights is None else steps.one_each(steps.weights(weights), 1)
    return _mean(loss, values, steps.one_each(steps.mask, 1), weights)


def _own(
    loss: Any, steps: Steps, target: Tensor, output: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    if (axis := steps.axis_in(target)) is not None:
        target = steps.filled(target, axis)
    if type(loss).__call__ is not keras.losses.Loss.__call__:
        return loss(target, output, steps.weights(weights)), keras.ops.sum(steps.weights(None))
    values = _values(loss, target, output)
    if (found := steps.with_time_second(values)) is not None:
        return _mean(loss, found, steps.mask, None if weights is None else steps.weights(weights))
    target, output = (arrays.cast(x, loss.dtype) for x in (target, output))
    values, count = on_real_steps(loss, loss.call, steps, target, output, values)
    return _reduced(loss, values, _by_sequence(steps, weights)), count


def _values(loss: Any, target: Tensor, output: Tensor) -> Tensor:
    cast = private.with_logits(output, lambda x: arrays.convert(x, loss.dtype))
    return loss.call(arrays.convert(target, loss.dtype), cast)


def _mean(loss: Any, values: Tensor, mask: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The values may have a Keras mask of their own, as with `ignore_class`."""
    own, shape = mask_of(values), arrays.shape(values)
    mask = spread_over(mask, shape)
    mask = mask if own is None else mask & spread_over(own, shape)
    weights = None if weights is None else spread_over(weights, shape)
    counted = arrays.cast(mask, "float32")
    if loss.reduction == "mean_with_sample_weight" and weights is not None:
        counted = counted * weights
    is_mean = loss.reduction not in (None, "none", "sum")
    result = _reduced(loss, with_mask(arrays.select(mask, values), mask), weights)
    return result, keras.ops.sum(counted) if is_mean else None


def _reduced(loss: Any, values: Tensor, weights: Tensor) -> Tensor:
    """By the loss's own reduction, which also scales it for several replicas."""
    nothing = arrays.full((), 0, "float32")
    reducing = object.__new__(type(loss))
    vars(reducing).update(vars(loss), call=lambda *_: values)
    return reducing(nothing, nothing, weights)


def _by_sequence(steps: Steps, weights: Tensor) -> Tensor:
    if weights is None or len(weights.shape) < 2:
        return weights
    total = keras.ops.sum(steps.weights(weights), 1)
    return total / keras.ops.maximum(keras.ops.sum(steps.weights(None), 1), 1)


def _ctc(steps: Steps, labels: Tensor, logits: Tensor) -> Tensor:
    if len(labels.shape) != 2 or len(logits.shape) != 3 or steps.axis != 1:
        raise ValueError(
            "CTC needs labels of shape (batch, labels) and an output of shape (batch, time, "
            f"classes); received {tuple(labels.shape)} and {tuple(logits.shape)}."
        )
    batch, width = arrays.shape(steps.mask)
    lengths = arrays.sum(arrays.as_index(steps.mask), 1)
    places = Layout(Kind.MASK, batch, (batch, width), steps.mask)
    logits = move(logits, places, padded(batch, width, 1, lengths))
    labels = arrays.cast(labels, "int32")
    counts = arrays.sum(arrays.cast(labels > 0, "int32"), 1)
    return keras.ops.ctc_loss(
        keras.ops.maximum(labels, 0), logits, counts, arrays.cast(lengths, "int32"), 0
    )
