"""All that we use of Keras's layers that is not public. Any of it may go away.

A layer then runs padded, or as unknown code, and the error of a `size` may come too early.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from keras_seqops._layout import Tensor
from keras_seqops._models.graph.twins import twin


def is_building() -> bool:
    """On torch, Keras may find a model's shapes by running it on a batch of ones."""
    with keras.SymbolicScope() as scope:
        return getattr(scope, "original_scope", None) is not None


def outer_scope(scope: keras.StatelessScope) -> keras.StatelessScope | None:
    return getattr(scope, "original_scope", None)


def layers_in(operation: Any) -> list[keras.Layer]:
    """Itself, if it is a layer, and all layers within it."""
    if not isinstance(operation, keras.Layer):
        return []
    return list(getattr(operation, "_flatten_layers", lambda: [operation])())


def has_added(layer: keras.Layer, loss: Tensor) -> bool:
    """Within a stateless scope."""
    return id(loss) in getattr(layer, "_loss_ids", ())


def rematerializes(layer: keras.Layer) -> bool:
    return bool(getattr(layer, "_remat_mode", None))


@functools.cache
def bookkeeping() -> frozenset[str]:
    """The attributes that Keras keeps for itself."""
    model = keras.Model(name="model")
    later = "_build_shapes_dict _losses_override _parent_path _torch_params _self_name_scope"
    later += " optimizer loss history stop_training stop_evaluating stop_predicting"
    later += " _jax_state _jax_state_synced _compile_loss _compile_metrics _compile_config"
    later += " _compiled_trainable_state _eval_epoch_iterator _loss_tracker _initial_step"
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
