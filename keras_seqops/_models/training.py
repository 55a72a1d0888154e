"""The class of a converted model, which sees to it that losses and metrics skip the padding."""

import threading
from typing import Any

import keras

from keras_seqops._backends import arrays
from keras_seqops._layout import Tensor
from keras_seqops._models.masks import mask_of, with_mask
from keras_seqops._primitives.rows import widen

# On JAX, Keras's training step loses the masks between the loss and the metrics.
_step = threading.local()


@keras.saving.register_keras_serializable(package="keras_seqops")
class UnpaddedModel(keras.Model):
    """An ordinary functional model in all else."""

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Any:
        masks = [mask_of(output) for output in keras.tree.flatten(y_pred)]
        if keras.config.backend() == "jax":
            _step.masks = x, masks
        return super().compute_loss(x, y, _masked(y_pred, masks), sample_weight, training)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        inputs, masks = vars(_step).pop("masks", (None, None))
        if masks is None or inputs is not x:
            masks = [mask_of(output) for output in keras.tree.flatten(y_pred)]
        return super().compute_metrics(x, y, _masked(y_pred, masks), sample_weight)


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
