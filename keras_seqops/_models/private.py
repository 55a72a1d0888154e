"""All that we use of Keras's layers and models that is not public. Any of it may go away.

Without the parts of a layer, that layer runs as code without a rule. Without those of a compiled
model, training raises.
"""

import functools
import inspect
import sys
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from keras_seqops._layout import Tensor
from keras_seqops._models.graph.overrides import fixed, overridden
from keras_seqops._stock import Layer, is_from_keras

_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
_OUR_CACHES = "_unpad_runner", "_seqops_decoder", "_seqops_graph"  # which we keep on a model
_CHECKPOINTS = "_self_unconditional_", "_self_name_", "_self_saveable_", "_self_update_uid"


def is_building() -> bool:
    """On torch, Keras may find a model's shapes by running it on a batch of ones."""
    with keras.SymbolicScope() as scope:
        return getattr(scope, "original_scope", None) is not None


def outer_scope(scope: keras.StatelessScope) -> keras.StatelessScope | None:
    return getattr(scope, "original_scope", None)


def layers_in(operation: keras.Operation) -> list[keras.Layer]:
    """Itself, if it is a layer, and all layers within it."""
    if not isinstance(operation, Layer):
        return []
    return list(getattr(operation, "_flatten_layers", lambda: [operation])())


def has_added(layer: keras.Layer, loss: Tensor) -> bool:
    """Within a stateless scope."""
    return id(loss) in getattr(layer, "_loss_ids", ())


def hooks_of(operation: keras.Operation) -> list[Any]:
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
    kept = {"_dtype_policy", "_trainable", "activity_regularizer", "_remat_mode"}
    return frozenset(
        {*vars(model), *later.split(), *_OUR_CACHES, "_unpad_options", "training"} - kept
    )


class AttentionParts(NamedTuple):
    query: Any
    key: Any
    value: Any
    output: Any
    gate: Any
    seed: Any


def attention_parts(layer: keras.Layer) -> AttentionParts | None:
    try:
        denses = layer._query_dense, layer._key_dense, layer._value_dense, layer._output_dense
        gate = layer._gate_dense if layer.get_config().get("use_gate") else None
        return AttentionParts(*denses, gate, getattr(layer._dropout_layer, "seed_generator", None))
    except AttributeError:
        return None


def attention_scale(layer: keras.Layer) -> float | None:
    scale = getattr(layer, "_inverse_sqrt_key_dim", getattr(layer, "_inverse_sqrt_head_dim", None))
    return scale if isinstance(scale, (int, float)) else None


@functools.cache
def modules_of_ops() -> list[Any]:
    """`keras.ops`, and the modules in which Keras's own layers look the ops up."""
    dense, attention = (
        sys.modules[kind.__module__]
        for kind in (keras.layers.Dense, keras.layers.MultiHeadAttention)
    )
    of_backend = getattr(getattr(attention, "backend", None), "ops", None)
    found = [getattr(dense, "ops", None), *(getattr(of_backend, x, None) for x in ("numpy", "nn"))]
    return [keras.ops, *filter(None, found)]


def with_moments(layer: keras.Layer, moments: Callable[[Any, Tensor, Tensor], Any]) -> Any:
    """A batch normalization whose statistics are `moments(layer, x, mask)`, or None."""
    return overridden(layer, _moments=moments) if hasattr(layer, "_moments") else None


def with_logits(x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """`function(x)`. Behind a softmax Keras keeps the logits, which TensorFlow's losses use."""
    result, logits = function(x), getattr(x, "_keras_logits", None)
    if logits is not None and result is not x and keras.config.backend() == "tensorflow":
        result._keras_logits = function(logits)
    return result


def compiled_loss(model: keras.Model) -> Any:
    return model._compile_loss


def compiled_metrics(model: keras.Model) -> Any:
    return model._compile_metrics


def loss_tracker(model: keras.Model) -> Any:
    return model._loss_tracker


def compile_arguments(model: keras.Model) -> Any:
    return getattr(model, "_compile_config", None)


def wrap_losses(compiled: Any, wrapper: type) -> None:
    for i, entry in enumerate(compiled._flat_losses):
        if not isinstance(entry.loss, wrapper):
            compiled._flat_losses[i] = entry._replace(loss=wrapper(entry.loss))


def lists_of_metrics(compiled: Any) -> list[list[keras.metrics.Metric]]:
    return [x.metrics for x in (*compiled._flat_metrics, *compiled._flat_weighted_metrics) if x]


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


def dtype_within(layer: keras.Layer, variable: keras.Variable) -> str:
    """That the variable has in the layer's `call`."""
    is_cast = "float" in variable.dtype and getattr(variable, "_autocast", True)
    return layer.compute_dtype if is_cast else variable.dtype


def as_its_base(layer: keras.Layer, base: Any) -> keras.Layer:
    """On the same attributes, but for those that Keras has derived from the signature of `call`."""
    result = object.__new__(base)
    object.__setattr__(result, "__dict__", layer.__dict__)
    signature = inspect.signature(result.call)
    has = {name: name in signature.parameters for name in ("training", "mask")}
    derived = {"_call_signature": signature, "_call_has_mask_arg": has["mask"]}
    derived |= {"_call_has_training_arg": has["training"], "_call_has_context_arg": has}
    return overridden(result, **{name: fixed(x) for name, x in derived.items()})


def takes_mask(layer: keras.Layer) -> bool:
    return "mask" in inspect.signature(layer.call).parameters


# Copying a model.


def belongs_to_one_model(name: str) -> bool:
    """Whether a second model on the same layers must not get this attribute."""
    return name in (*_OUR_CACHES, "_jax_state", "_eval_epoch_iterator", "_ddp_model", "history")


def start_anew(model: keras.Model) -> None:
    """A copy has compiled no step, and stands in no graph but its own."""
    own = model._inbound_nodes[:1] if isinstance(model, keras.Function) else []
    vars(model).update(_inbound_nodes=list(own), _outbound_nodes=[])
    for name in "train_function", "test_function", "predict_function", "generate_function":
        if name in vars(model):
            vars(model)[name] = None
    count_tracked(model)


def is_tracker(x: Any) -> bool:
    """What lists the layers and variables of a layer, an optimizer or a metric."""
    return type(x).__name__ == "Tracker" and is_from_keras(type(x))


def count_tracked(owner: Any) -> None:
    """A tracker knows its objects by their identity, which copies do not share."""
    if is_tracker(tracker := vars(owner).get("_tracker")):
        tracker.stored_ids = {name: set(map(id, x)) for name, (_, x) in tracker.config.items()}


def with_referent(x: Any, function: Callable[[Any], Any]) -> Any:
    """`x`; or, if it is a checkpoint's reference on TensorFlow, one to `function` of its object."""
    is_reference = type(x).__name__ == "TrackableReference"
    return type(x)(x.name, function(x.ref)) if is_reference else x


# What Keras is doing, where it tells a model nothing.


def is_saving_hdf5() -> bool:
    frames = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_code.co_name == "save_model_to_hdf5" for frame, _ in frames)


def clone_being_made(model: keras.Model) -> keras.Model | None:
    """Call it in a property of `model`. It gives the finished clone, if `clone_model` is asking."""
    caller = sys._getframe(2)
    if caller.f_globals.get("__name__") != keras.models.clone_model.__module__:
        return None
    models = (x for x in caller.f_locals.values() if isinstance(x, keras.Model))
    return next((x for x in models if x is not model), None)


# The graph behind a symbolic tensor.


def maker_of(x: Tensor) -> Any:
    """The call that made it, with its `operation`, `arguments`, `input_tensors` and `outputs`."""
    operation, number, _ = getattr(x, "_keras_history", None) or (None, 0, 0)
    return None if operation is None else operation._inbound_nodes[number]


def place_of(x: Tensor) -> int:
    """Among the outputs of its maker."""
    return x._keras_history.tensor_index


def calls_around(x: Tensor) -> list[Any]:
    """Its maker, and the calls that take it."""
    maker = maker_of(x)
    return [maker, *maker.operation._outbound_nodes] if maker else []


def without_nodes() -> dict[str, list[Any]]:
    """The attributes of a layer that stands in no graph."""
    return {"_inbound_nodes": [], "_outbound_nodes": []}


def copy_symbolic_mask(source: Tensor, target: Tensor) -> None:
    if (mask := symbolic_mask(source)) is not None:
        target._keras_mask = mask


def number_of(x: Tensor) -> int:
    """Later tensors have higher ones."""
    number = x.name.rpartition("_")[2]
    return int(number) if number.isdigit() else 0


def symbolic_mask(x: Tensor) -> Tensor:
    return getattr(x, "_keras_mask", None)
