"""Routes the compiled losses and metrics of a model through their forms for real steps."""

import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import Any

import keras

from keras_seqops._backends import arrays
from keras_seqops._layout import Tensor
from keras_seqops._models import private
from keras_seqops._models.graph.masks import mask_of, with_mask
from keras_seqops._models.plan import outputs
from keras_seqops._models.training import losses, metrics
from keras_seqops._models.training.steps import Steps
from keras_seqops._primitives.rows import widen

_thread = threading.local()


def compute_loss(model: keras.Model, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _route_losses(model)
    _thread.counts, is_stock = [], _is_stock(method)
    result = _with_steps(method, args, kwargs, is_stock, remembers=True)
    counts = _thread.counts
    _thread.total = next((count for count in counts if count is not None), None)
    if tracker := private.loss_tracker(model):
        is_sum = len(counts) > 1 and _thread.total is not None and is_stock and not model.losses
        vars(tracker)["_is_sum_of_parts"] = is_sum
    return result


def compute_metrics(
    model: keras.Model, method: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    if compiled := private.compiled_metrics(model):
        _after_building(compiled, lambda: list(map(_route_metric, compiled.metrics)))
    return _with_steps(method, args, kwargs, _is_stock(method), remembers=False)


def _is_stock(method: Any) -> bool:
    return str(getattr(method, "__module__", "")).startswith("keras.")


def _with_steps(
    method: Callable[..., Any], args: Any, kwargs: Any, is_stock: bool, remembers: bool
) -> Any:
    """On JAX, Keras's training step loses the masks between the loss and the metrics."""
    x = kwargs.get("x", args[0] if args else None)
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
        frame = last.frame if last and last.tensor() is output else None
        return Steps(arrays.cast(mask, "bool"), 1, rank, frame) if len(mask.shape) == 2 else mask
    if last is None or len(last.masks) != 1:
        return None
    ((axis, mask),) = last.masks.items()
    if private.is_building() and axis < rank:
        shape = arrays.shape(output)
        return Steps(arrays.full((shape[0], shape[axis]), True, "bool"), axis, rank)
    return Steps(mask, axis, rank, last.frame) if last.tensor() is output else None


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


def _after_building(compiled: Any, route: Callable[[], Any]) -> None:
    """Keras makes the lists of losses and metrics when it first uses them."""
    if compiled.built:
        route()
    elif "build" not in vars(compiled):

        def build(*args: Any, **kwargs: Any) -> None:
            type(compiled).build(compiled, *args, **kwargs)
            route()

        vars(compiled)["build"] = build


def _route_losses(model: keras.Model) -> None:
    compiled, tracker = private.compiled_loss(model), private.loss_tracker(model)
    if compiled is None or tracker is None:
        return

    def route() -> None:
        private.wrap_losses(compiled, _Routed)
        for part in compiled.metrics:
            _weigh(part, lambda: _thread.counts[-1] if getattr(_thread, "counts", None) else None)

    def result() -> Tensor:
        """Outputs with other numbers of steps have no common weight."""
        if not vars(tracker).get("_is_sum_of_parts"):
            return type(tracker).result(tracker)
        pairs = zip(compiled.metrics, private.loss_weights(compiled), strict=True)
        return sum(part.result() * weight for part, weight in pairs)

    _after_building(compiled, route)
    _weigh(tracker, lambda: vars(_thread).pop("total", None))
    vars(tracker)["result"] = result


class _Routed:
    def __init__(self, loss: Any) -> None:
        self._loss, self.name = loss, loss.name

    def __call__(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> Tensor:
        steps = getattr(_thread, "steps", {}).get(id(y_pred))
        if steps is None:
            value, count = self._loss(y_true, y_pred, sample_weight), None
        else:
            value, count = losses.over_real_steps(self._loss, steps, y_true, y_pred, sample_weight)
        vars(_thread).setdefault("counts", []).append(count)
        return value


def _weigh(tracker: Any, count: Callable[[], Tensor]) -> None:
    """The mean of the batches' losses, each with the weight of its steps."""

    def update_state(values: Tensor, sample_weight: Tensor = None) -> Any:
        own = count()
        return type(tracker).update_state(tracker, values, sample_weight if own is None else own)

    vars(tracker)["update_state"] = update_state


def _route_metric(metric: Any) -> None:
    method = functools.partial(type(metric).update_state, metric)

    def update_state(y_true: Tensor, y_pred: Tensor, *args: Any, **kwargs: Any) -> Any:
        steps = getattr(_thread, "steps", {}).get(id(y_pred))
        if steps is None:
            return method(y_true, y_pred, *args, **kwargs)
        weights = args[0] if args else kwargs.get("sample_weight")
        return metrics.update(metric, method, steps, y_true, y_pred, weights)

    vars(metric)["update_state"] = update_state
