"""Layers between padded and packed data."""

from typing import Any

from keras_seqops import ops
from keras_seqops._core import arguments
from keras_seqops._core.pairs import PAIRS
from keras_seqops.layers._base import read_inputs, register
from keras_seqops.layers._sequences import (
    SequenceLayer,
)


@register
class Pack(SequenceLayer):
    """Drops the padding and puts the sequences end to end.

    Args:
        size: The rows of the result; those past the last sequence are zeros. Without it they are
            exact, or batch * time under a compiler that needs static shapes.
        axis: The time axis of padded data, 1 or 0.

    Call arguments:
        inputs: `x` with its Keras mask, `[x, lengths]`, `[x, mask]`, or a `Padded`.

    Returns:
        `Packed(values, offsets)`.

    Example:

    >>> import keras, numpy as np
    >>> from keras_seqops import layers
    >>> values, offsets = layers.Pack(size=4)([np.array([[1, 2, 9], [3, 9, 9]]), [2, 1]])
    >>> keras.ops.convert_to_numpy(values).tolist()
    [1, 2, 3, 0]
    """

    _options = ("size", "axis")
    _takes_offsets = False

    def __init__(self, size: int | None = None, axis: int = 1, **kwargs: Any) -> None:
        super().__init__(axis, packed=False, **kwargs)
        self.size = arguments.read_size(size)

    def call(self, inputs: Any, mask: Any = None) -> ops.Packed:
        x, where, _ = self._given(inputs, mask)
        return ops.pack(x, size=self.size, **where)


@register
class Unpack(SequenceLayer):
    """Pads packed sequences.

    Args:
        size: The width of the result; by default that of the longest, or of `mask`. A compiler that
            needs static shapes needs one of the two.
        value: What the padding holds. The data's dtype must be able to hold it.
        axis: The time axis of the result, 1 or 0.

    Call arguments:
        inputs: A `Packed`, or `[values, offsets]`.
        mask: The places of the steps, (batch, time), to undo a `Pack` under that mask.

    Returns:
        `Padded(values, lengths)`, padded at the end; with `mask`, `(values, mask)`. The values have
        a Keras mask.

    Example:

    >>> import keras, numpy as np
    >>> from keras_seqops import layers
    >>> values, lengths = layers.Unpack()([np.array([1, 2, 3]), [0, 2, 3]])
    >>> keras.ops.convert_to_numpy(values).tolist()
    [[1, 2], [3, 0]]
    """

    _options = ("size", "value", "axis")

    def __init__(
        self, size: int | None = None, value: Any = 0, axis: int = 1, **kwargs: Any
    ) -> None:
        super().__init__(axis, packed=True, **kwargs)
        self.size = arguments.read_size(size)
        self.value = arguments.read_number(value)

    def _read_call(self, inputs: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        # A mask says where the steps go, and is no Keras mask of the input.
        places = kwargs.pop("mask", None)
        if isinstance(places, (list, tuple, dict)):  # Keras's own, from an older file
            places = None
        if type(inputs) in (list, tuple) and len(inputs) == 2 and isinstance(inputs[0], PAIRS):
            inputs, places = inputs
        inputs = self._recorded(inputs)
        if places is not None and isinstance(inputs, list):
            inputs = [*inputs, read_inputs(places)]
        return inputs, kwargs

    def _under_keras_masks(self, inputs: Any) -> list[tuple[Any, int]]:
        return []

    def _unpack(self, inputs: Any, to_mask: bool) -> Any:
        has_places = isinstance(inputs, list) and len(inputs) == 3
        given = self._given(inputs[:2] if has_places else inputs, None)
        return ops.unpack(
            given.mask_as_data() if to_mask else given.x,
            size=self.size,
            value=0 if to_mask else self.value,
            axis=self.axis,
            mask=inputs[2] if has_places else None,
            **given.where,
        )

    def call(self, inputs: Any, mask: Any = None) -> Any:
        return self._unpack(inputs, to_mask=False)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return None if self.axis == 0 else [self._unpack(inputs, to_mask=True)[0], None]
