"""A metric over the real steps of an output."""

import inspect
from collections.abc import Callable
from typing import Any

import keras

from keras_seqops._backends import arrays
from keras_seqops._layout import Tensor
from keras_seqops._models import private
from keras_seqops._models.training.steps import Steps, spread_over
from keras_seqops._models.training.together import on_real_steps
from keras_seqops._primitives.rows import widen

_NEVER = -1e9  # as a logit


def update(
    metric: Any,
    method: Callable[..., Any],
    steps: Steps,
    target: Tensor,
    output: Tensor,
    weights: Tensor,
) -> Any:
    """`method` is the metric's own `update_state`."""
    kind, is_stock = private.function_of(metric)
    target, axis = arrays.convert(target), None
    if is_stock and steps.is_over_classes(kind) and steps.rank == 2:
        is_ranked = "accuracy" in kind.lower() or private.option_of(metric, "from_logits", False)
        if (axis := steps.axis_in(target)) is not None and "sparse" not in kind.lower():
            target = steps.filled(target, axis, 0)
        return method(target, steps.filled(widen(output), steps.axis, _NEVER * is_ranked), weights)
    if is_stock:
        return _stock(metric, method, steps, target, output, weights)
    output = steps.for_losses(output)
    if (axis := steps.axis_in(target)) is not None:
        target = steps.filled(target, axis)
    if function := private.wrapped_function(metric):
        values = function(target, output)
        if (found := steps.with_time_second(values)) is None:
            values, count = on_real_steps(metric, function, steps, target, output, values)
            is_by_sequence = weights is not None and len(weights.shape) < 2
            return keras.metrics.Mean.update_state(
                metric, values, weights if is_by_sequence else count
            )
        rows = arrays.flatten_steps(arrays.select(steps.mask, found))
        return keras.metrics.Mean.update_state(
            metric, rows, arrays.flatten_steps(steps.weights(weights))
        )
    takes_weights = len(inspect.signature(method).parameters) > 2
    return method(target, output, *[steps.weights(weights)] * takes_weights)


def _stock(
    metric: Any,
    method: Callable[..., Any],
    steps: Steps,
    target: Tensor,
    output: Tensor,
    weights: Tensor,
) -> Any:
    """Each step is a sample, and the spare rows have no weight."""
    target, axis = steps.matched(metric.name, target, output)
    target = steps.one_each(target, axis, is_safe=True)
    weights = steps.one_each(steps.weights(weights), 1)

    def rows(x: Tensor) -> Tensor:
        x = steps.one_each(widen(x), steps.axis, is_safe=True)
        return arrays.expand_dims(x, 1) if steps.rank == 2 else x

    output = private.with_logits(output, rows)
    if len(target.shape) == 1 and arrays.static_shape(output)[1:] == (1,):
        target = arrays.expand_dims(target, 1)
    shape = arrays.shape(output)
    if isinstance(metric, keras.metrics.IoU):  # which counts classes, given as numbers or not
        is_by_number = metric.sparse_y_true if hasattr(metric, "sparse_y_true") else True
        weights = spread_over(weights, arrays.shape(target) if is_by_number else shape[:-1])
    elif not isinstance(
        metric, (keras.metrics.Mean, keras.metrics.FBetaScore, keras.metrics.R2Score)
    ):
        weights = spread_over(weights, shape)
    if not isinstance(metric, keras.metrics.R2Score):
        return method(target, output, weights)
    # Some versions count a sample of no weight too. An update without any shows how much.
    result = method(target, output, weights)
    counted = metric.num_samples + 0
    method(target, output, weights * 0)
    padding = (metric.num_samples - counted) * (
        1 - keras.ops.mean(steps.one_each(steps.weights(None), 1))
    )
    metric.num_samples.assign(counted - keras.ops.round(padding))
    return result
