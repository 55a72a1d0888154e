"""Routes the compiled losses and metrics of a model through their forms for real steps."""

import dataclasses
import threading
import types
from collections.abc import Callable
from typing import Any

import keras

from keras_seqops import ops
from keras_seqops._backends import arrays
from keras_seqops._layout import Tensor
from keras_seqops._models import private
from keras_seqops._models.graph.calls import stock_of
from keras_seqops._models.graph.masks import mask_of, with_mask
from keras_seqops._models.graph.overrides import class_behind, overridden
from keras_seqops._models.plan import outputs
from keras_seqops._models.program.packing import sizes_differ
from keras_seqops._models.training import lengths, losses, metrics
from keras_seqops._models.training.steps import Steps
from keras_seqops._primitives.rows import widen
from keras_seqops._stock import is_from_keras

_thread = threading.local()


def compute_loss(model: keras.Model, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _route_losses(model)
    _thread.counts, is_stock = [], is_from_keras(method)
    result = _with_steps(method, args, kwargs, is_stock, remembers=True)
    counts, tracker = _thread.counts, private.loss_tracker(model)
    _thread.total = next((count for count, is_of_steps in counts if is_of_steps), None)
    if tracker is not None:
        is_sum = len(counts) > 1 and _thread.total is not None and is_stock
        vars(tracker)["_parts"] = private.compiled_loss(model) if is_sum else None
        if is_sum:  # the tracker then keeps only what the layers add
            added = sum((keras.ops.sum(arrays.cast(x, "float32")) for x in model.losses), 0.0)
            type(tracker).update_state(tracker, added, _thread.batch)
    return result


def compute_metrics(
    model: keras.Model, method: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    if compiled := private.compiled_metrics(model):
        _after_building(compiled, _route_metrics)
    return _with_steps(method, args, kwargs, is_from_keras(method), remembers=False)


def _with_steps(
    method: Callable[..., Any], args: Any, kwargs: Any, is_stock: bool, remembers: bool
) -> Any:
    """On JAX, Keras's training step loses the masks between the loss and the metrics."""
    x = kwargs.get("x", args[0] if args else None)
    if args:  # Keras builds its losses outside the step, which would take the lengths out
        args = (lengths.split(x)[0], *args[1:])
    y_pred = args[2] if len(args) > 2 else kwargs.get("y_pred")
    leaves = keras.tree.flatten(y_pred)
    inputs, found = vars(_thread).pop("remembered", (None, None))
    if remembers or found is None or inputs is not x or len(found) != len(leaves):
        found = [_steps_of(leaf, i, len(leaves)) for i, leaf in enumerate(leaves)]
    if remembers and keras.config.backend() == "jax":
        _thread.remembered = x, found
    found = [dataclasses.replace(x) if isinstance(x, Steps) else x for x in found]
    leaves = [_prepared(leaf, steps, is_stock) for leaf, steps in zip(leaves, found, strict=True)]
    y_pred = keras.tree.pack_sequence_as(y_pred, leaves)
    if len(args) > 2:
        args = (*args[:2], y_pred, *args[3:])
    else:
        kwargs = {**kwargs, "y_pred": y_pred}
    _thread.steps = {
        id(leaf): steps
        for leaf, steps in zip(leaves, found, strict=True)
        if isinstance(steps, Steps)
    }
    try:
        return method(*args, **kwargs)
    finally:
        _thread.steps = {}


def _steps_of(output: Any, i: int, count: int) -> Any:
    """`Steps`; or a Keras mask with further axes, which Keras itself applies; or None."""
    if not arrays.is_tensor(output):
        return None
    mask, rank = mask_of(output), len(output.shape)
    last = outputs.last()[i] if len(outputs.last()) == count else None
    if mask is not None:
        packing = last.packing if last and last.tensor() is output else None
        return Steps(arrays.cast(mask, "bool"), 1, rank, packing) if len(mask.shape) == 2 else mask
    if last is None or len(last.masks) != 1:
        return None
    ((axis, mask),) = last.masks.items()
    if private.is_building() and axis < rank:
        shape = arrays.shape(output)
        return Steps(arrays.full((shape[0], shape[axis]), True, "bool"), axis, rank)
    return Steps(mask, axis, rank, last.packing) if last.tensor() is output else None


def _prepared(output: Tensor, steps: Any, is_stock: bool) -> Tensor:
    """Keras's own methods hand the output only to the routed losses, which see to its padding."""
    if isinstance(steps, Steps) and is_stock:
        return steps.masked(output)
    if isinstance(steps, Steps):
        output, steps.is_filled = steps.for_losses(output), True
        return output
    if steps is None or "float" not in arrays.dtype(output):
        return output
    return with_mask(arrays.select(steps, widen(output), 1e-20), steps)


def _bind(owner: Any, name: str, function: Callable[..., Any]) -> None:
    """As a method, which a copy of `owner` gets for itself."""
    vars(owner)[name] = types.MethodType(function, owner)


def _after_building(compiled: Any, route: Callable[[Any], None]) -> None:
    """Keras makes the lists of losses and metrics when it first uses them."""

    def build(self: Any, *args: Any, **kwargs: Any) -> None:
        type(self).build(self, *args, **kwargs)
        route(self)

    if compiled.built:
        route(compiled)
    elif "build" not in vars(compiled):
        _bind(compiled, "build", build)


def _route_losses(model: keras.Model) -> None:
    compiled, tracker = private.compiled_loss(model), private.loss_tracker(model)
    if compiled is not None and tracker is not None:
        _after_building(compiled, _route_parts)
        _bind(tracker, "update_state", _update_total)
        _bind(tracker, "result", _total)


def _route_parts(compiled: Any) -> None:
    private.wrap_losses(compiled, _Routed)
    for part in compiled.metrics:
        _bind(part, "update_state", _update_part)


def _update_part(tracker: Any, values: Tensor, sample_weight: Tensor = None) -> Any:
    """Each batch counts by its steps, or else its samples, which Keras loses in a graph."""
    counts = getattr(_thread, "counts", None)
    return type(tracker).update_state(tracker, values, counts[-1][0] if counts else sample_weight)


def _update_total(tracker: Any, values: Tensor, sample_weight: Tensor = None) -> None:
    steps = vars(_thread).pop("total", None)
    if vars(tracker).get("_parts") is None:
        type(tracker).update_state(tracker, values, sample_weight if steps is None else steps)


def _total(tracker: Any) -> Tensor:
    """Outputs with other numbers of steps have no common weight, so their means are added."""
    result, compiled = type(tracker).result(tracker), vars(tracker).get("_parts")
    if compiled is None:
        return result
    pairs = zip(compiled.metrics, private.loss_weights(compiled), strict=True)
    return result + sum(part.result() * weight for part, weight in pairs)


def _steps_for(target: Tensor, output: Tensor) -> Steps | None:
    """The real steps of an output, without those where `Batches` padded its target."""
    steps = getattr(_thread, "steps", {}).get(id(output))
    known = lengths.of_target(target, has_steps=steps is not None)
    if known is None or len(output.shape) < 2 or (steps is not None and steps.axis != 1):
        return steps
    if sizes_differ(arrays.static_shape(target)[1], arrays.static_shape(output)[1]):
        return steps  # its steps are no targets for the output's, as with CTC
    real = ops.lengths_to_mask(
        ops.Padded(output, keras.ops.minimum(known, arrays.shape(output)[1]))
    )
    return Steps(real if steps is None else real & steps.mask, 1, len(output.shape))


class _Routed:
    def __init__(self, loss: Any) -> None:
        self._loss, self.name = loss, loss.name

    def __call__(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> Tensor:
        if losses.is_ctc(self._loss):
            steps = getattr(_thread, "steps", {}).get(id(y_pred))
            known = lengths.of_target(y_true, has_steps=True)
            y_true = y_true if known is None else ops.sequence_mask(y_true, known)
        else:
            steps = _steps_for(y_true, y_pred)
        if steps is None:
            value, count = self._loss(y_true, y_pred, sample_weight), None
        else:
            value, count = losses.over_real_steps(self._loss, steps, y_true, y_pred, sample_weight)
        _thread.batch = (*arrays.shape(keras.tree.flatten(y_pred)[0]), 1)[0]
        counted = (_thread.batch, False) if count is None else (count, True)
        vars(_thread).setdefault("counts", []).append(counted)
        return value


def _route_metrics(compiled: Any) -> None:
    """The metrics may be the user's own objects, which stay as they are."""
    for listed in private.lists_of_metrics(compiled):
        for i, metric in enumerate(listed):
            if type(metric).update_state is not _update_metric:
                listed[i] = overridden(metric, update_state=_update_metric)


def _update_metric(metric: Any, y_true: Tensor, y_pred: Tensor, *args: Any, **kwargs: Any) -> Any:
    metric = stock_of(metric, class_behind(type(metric)))
    method, steps = metric.update_state, _steps_for(y_true, y_pred)
    if steps is None:
        return method(y_true, y_pred, *args, **kwargs)
    weights = args[0] if args else kwargs.get("sample_weight")
    return metrics.update(metric, method, steps, y_true, y_pred, weights)
