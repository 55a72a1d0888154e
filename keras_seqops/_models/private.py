"""All that we use of Keras's and keras-hub's layers that is not public. Any of it may go away.

A layer then runs padded, or is unknown, and the error of a `size` may come too early.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from keras_seqops._layout import Tensor
from keras_seqops._models.twins import fixed, twin


def is_building() -> bool:
    """On torch, Keras may find a model's shapes by running it on a batch of ones."""
    with keras.SymbolicScope() as scope:
        return getattr(scope, "original_scope", None) is not None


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


def with_moments(layer: Any, moments: Callable[[Any, Tensor, Tensor], Any]) -> Any:
    """A batch normalization whose statistics are `moments(layer, x, mask)`, or None."""
    return twin(layer, _moments=moments) if hasattr(layer, "_moments") else None


class CausalMask(keras.Operation):
    """Stands for the causal mask of `x`, joined with `mask` if there is one."""

    def call(self, x: Tensor, mask: Tensor) -> Tensor:
        raise NotImplementedError("It has a rule, and never runs.")

    def compute_output_spec(self, x: Tensor, mask: Tensor) -> Tensor:
        return keras.KerasTensor((x.shape[0], x.shape[1], x.shape[1]), "bool")


def members_that_open(layer: Any) -> dict[str, Any]:
    """keras-hub's decoder needs sizes for its mask, and passes a cache that no shape rule takes."""
    method: Any = getattr(type(layer), "_compute_self_attention_mask", None)
    if method is None or not method.__module__.endswith("modeling.transformer_decoder"):
        return {}

    def mask(self: Any, decoder_sequence: Tensor, use_causal_mask: bool, **others: Any) -> Tensor:
        given = method(self, decoder_sequence=decoder_sequence, use_causal_mask=False, **others)
        return CausalMask()(decoder_sequence, given) if use_causal_mask else given

    def without_cache(attention: Any) -> Any:
        def call(cache: Any, cache_update_index: Any, **others: Any) -> Tensor:
            if cache is not None:
                raise TypeError("A cache holds earlier steps.")
            return attention(**others)

        return fixed(None if attention is None else call)

    names = "_self_attention_layer", "_cross_attention_layer"
    members = {name: without_cache(getattr(layer, name, None)) for name in names}
    return {"_compute_self_attention_mask": mask, **members}
