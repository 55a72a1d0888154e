"""Sees to it that losses and metrics skip the padding."""

import threading
from typing import Any

import keras

from keras_seqops._backends import arrays
from keras_seqops._layout import Tensor
from keras_seqops._models.graph.masks import mask_of, with_mask
from keras_seqops._primitives.rows import widen

# On JAX, Keras's training step loses the masks between the loss and the metrics.
_step = threading.local()


def for_loss(x: Any, y_pred: Any) -> Any:
    masks = _masks(y_pred)
    if keras.config.backend() == "jax":
        _step.masks = x, masks
    return _masked(y_pred, masks)


def for_metrics(x: Any, y_pred: Any) -> Any:
    inputs, masks = vars(_step).pop("masks", (None, None))
    return _masked(y_pred, _masks(y_pred) if masks is None or inputs is not x else masks)


def _masks(outputs: Any) -> list[Tensor]:
    return [mask_of(x) if arrays.is_tensor(x) else None for x in keras.tree.flatten(outputs)]


def _masked(outputs: Any, masks: list[Tensor]) -> Any:
    """Cross-entropy divides each step by its sum, and a mask does not undo the NaN of 0 / 0."""

    def masked(x: Tensor, mask: Tensor) -> Tensor:
        if mask is None:
            return x
        is_float = keras.backend.is_float_dtype(x.dtype)
        return with_mask(arrays.select(mask, widen(x), 1e-20) if is_float else x, mask)

    return keras.tree.pack_sequence_as(
        outputs, list(map(masked, keras.tree.flatten(outputs), masks))
    )
