"""Reading and setting Keras masks, for which Keras has no public function but calling a layer."""

import math
from typing import Any

import keras

from keras_seqops._backends import arrays
from keras_seqops._layout import Tensor


class WithMask(keras.layers.Layer):
    """`[x, mask]` gives `x` with that Keras mask."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name=name, autocast=False)
        self.supports_masking = self.built = True

    def call(self, inputs: list[Tensor]) -> Tensor:
        return arrays.alias(inputs[0])

    def compute_output_spec(self, inputs: list[Tensor]) -> Tensor:
        return keras.KerasTensor(inputs[0].shape, inputs[0].dtype)

    def compute_mask(self, inputs: list[Tensor], previous_mask: Any) -> Tensor:
        return inputs[1]


class MaskOf(keras.layers.Layer):
    """Gives the Keras mask of a tensor in a list. Symbolically, its shape: a scalar for none."""

    def __init__(self) -> None:
        super().__init__(name="mask_of", autocast=False)
        self.supports_masking = self.built = True

    def call(self, inputs: Tensor, mask: Tensor = None) -> list[Tensor]:
        return [] if mask is None else [mask]

    def compute_output_spec(self, inputs: Tensor, mask: Tensor = None) -> Tensor:
        return keras.KerasTensor(() if mask is None else mask.shape, "bool")

    def compute_mask(self, inputs: Tensor, previous_mask: Any) -> None:
        return None


# For tensors with values only. A layer keeps a node for each symbolic call.
_with_mask, _mask_of = WithMask("with_mask"), MaskOf()


def with_mask(x: Tensor, mask: Tensor) -> Tensor:
    return arrays.alias(x) if mask is None else _with_mask([x, mask])


def mask_of(x: Tensor) -> Tensor:
    found = _mask_of(x)
    return found[0] if found else None


def mask_or_ones(x: Tensor, rank: int) -> Tensor:
    mask = mask_of(x)
    return arrays.full(arrays.shape(x)[:rank], True, "bool") if mask is None else mask


def holds_other_than(x: Tensor, value: Any) -> Tensor:
    """For each step of (batch, time, ...), whether any feature differs from `value`."""
    x = arrays.stop_gradient(x)
    if math.isnan(value):
        differs = arrays.equal(x, x)
    else:
        differs = ~arrays.equal(x, arrays.constant(value, arrays.dtype(x)))
    for axis in range(len(x.shape) - 1, 1, -1):
        differs = arrays.sum(arrays.cast(differs, "float32"), axis) > 0
    return differs
