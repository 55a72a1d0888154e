"""All that we use of Keras's layers that is not public. Any of it may go away.

A layer then runs padded, or as unknown code, and the error of a `size` may come too early.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from keras_seqops._layout import Tensor
from keras_seqops._models.graph.twins import twin
from keras_seqops._stock import Layer, is_from_keras

_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
_CHECKPOINTS = "_self_unconditional_", "_self_name_", "_self_saveable_", "_self_update_uid"


def is_building() -> bool:
    """On torch, Keras may find a model's shapes by running it on a batch of ones."""
    with keras.SymbolicScope() as scope:
        return getattr(scope, "original_scope", None) is not None


def outer_scope(scope: keras.StatelessScope) -> keras.StatelessScope | None:
    return getattr(scope, "original_scope", None)


def layers_in(operation: Any) -> list[keras.Layer]:
    """Itself, if it is a layer, and all layers within it."""
    if not isinstance(operation, Layer):
        return []
    return list(getattr(operation, "_flatten_layers", lambda: [operation])())


def has_added(layer: keras.Layer, loss: Tensor) -> bool:
    """Within a stateless scope."""
    return id(loss) in getattr(layer, "_loss_ids", ())


def hooks_of(operation: Any) -> list[Any]:
    """On torch a layer is a module, whose hooks may change its inputs and results."""
    own = vars(operation)
    return [x for kind in _HOOKS if own.get(kind) for x in own[kind].values()]


def rematerializes(layer: keras.Layer) -> bool:
    return bool(getattr(layer, "_remat_mode", None))


@functools.cache
def is_bookkeeping(name: str) -> bool:
    """Whether Keras or TensorFlow's checkpoints keep this attribute for themselves."""
    return name in _bookkeeping() or name.startswith(_CHECKPOINTS)


@functools.cache
def _bookkeeping() -> frozenset[str]:
    model = keras.Model(name="model")
    later = "_build_shapes_dict _functional _losses_override _parent_path _torch_params"
    later += " optimizer loss history stop_training stop_evaluating stop_predicting"
    later += " _jax_state _jax_state_synced _compile_loss _compile_metrics _compile_config"
    later += " _compiled_trainable_state _eval_epoch_iterator _loss_tracker _initial_step"
    later += " compute_loss compute_metrics fit evaluate predict make_train_function"
    later += " make_test_function make_predict_function train_on_batch"
    kept = {"_dtype_policy", "_trainable", "activity_regularizer", "_remat_mode"}
    return frozenset({*vars(model), *later.split(), "training"} - kept)


class AttentionParts(NamedTuple):
    query: Any
    key: Any
    value: Any
    output: Any
    gate: Any
    seed: Any


def attention_parts(layer: Any) -> AttentionParts | None:
    try:
        denses = layer._query_dense, layer._key_dense, layer._value_dense, layer._output_dense
        gate = layer._gate_dense if layer.get_config().get("use_gate") else None
        return AttentionParts(*denses, gate, getattr(layer._dropout_layer, "seed_generator", None))
    except AttributeError:
        return None


def attention_scale(layer: Any) -> float | None:
    scale = getattr(layer, "_inverse_sqrt_key_dim", getattr(layer, "_inverse_sqrt_head_dim", None))
    return scale if isinstance(scale, (int, float)) else None


def with_moments(layer: Any, moments: Callable[[Any, Tensor, Tensor], Any]) -> Any:
    """A batch normalization whose statistics are `moments(layer, x, mask)`, or None."""
    return twin(layer, _moments=moments) if hasattr(layer, "_moments") else None


def with_logits(x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """`function(x)`. Behind a softmax Keras keeps the logits, which TensorFlow's losses use."""
    result, logits = function(x), getattr(x, "_keras_logits", None)
    if logits is not None and result is not x and keras.config.backend() == "tensorflow":
        result._keras_logits = function(logits)
    return result


def compiled_loss(model: keras.Model) -> Any:
    return getattr(model, "_compile_loss", None)


def compiled_metrics(model: keras.Model) -> Any:
    return getattr(model, "_compile_metrics", None)


def loss_tracker(model: keras.Model) -> Any:
    return getattr(model, "_loss_tracker", None)


def wrap_losses(compiled: Any, wrapper: type) -> None:
    for i, entry in enumerate(getattr(compiled, "_flat_losses", ())):
        if not isinstance(entry.loss, wrapper):
            compiled._flat_losses[i] = entry._replace(loss=wrapper(entry.loss))


def loss_weights(compiled: Any) -> list[float]:
    return [1.0 if x.loss_weights is None else x.loss_weights for x in compiled._flat_losses]


def function_of(scorer: Any) -> tuple[str, bool]:
    """The name of what a loss or metric computes, and whether that is Keras's own."""
    function = getattr(scorer, "fn", None) or getattr(scorer, "_fn", None)
    kind = type(scorer)
    if function is None or not is_from_keras(kind):
        methods = [getattr(kind, name, None) for name in ("call", "__call__", "update_state")]
        is_stock = all(x is None or is_from_keras(x) for x in methods)
        if function is None or not is_stock:
            return kind.__name__, is_stock
    is_stock = is_from_keras(function)
    return getattr(function, "__name__", kind.__name__), is_stock


def option_of(scorer: Any, name: str, default: Any) -> Any:
    found = getattr(scorer, "_fn_kwargs", {}).get(name)
    return default if found is None else found


def wrapped_function(metric: Any) -> Callable[[Tensor, Tensor], Tensor] | None:
    """Of a metric that is the mean of a function."""
    if type(metric).update_state is not keras.metrics.MeanMetricWrapper.update_state:
        return None
    return functools.partial(metric._fn, **metric._fn_kwargs) if hasattr(metric, "_fn") else None
