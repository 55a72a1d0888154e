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
    """Drops the padding and puts the sequences end to end: `(values, offsets)`.

    Args:
        size: Rows of the output. Without it they are exact, or batch * time under a compiler
            that needs static shapes.
        axis: The time axis of the input, 1 or 0.

    Call arguments:
        inputs: `x` with its Keras mask, `[x, lengths]` or `[x, mask]`.

    Example:

    >>> values, offsets = Pack(size=4)([np.array([[1, 2, 9], [3, 9, 9]]), [2, 1]])
    >>> show(values), show(offsets)
    ([1, 2, 3, 0], [0, 2, 3])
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
    """Pads packed sequences at the end: `(values, lengths)`, the values with a Keras mask.

    Args:
        size: Time steps of the output; by default the longest. A compiler that needs static
            shapes needs it.
        value: What the padding holds.
        axis: The time axis of the output, 1 or 0.

    Call arguments:
        inputs: `[values, offsets]`.

    Example:

    >>> values, lengths = Unpack()([np.array([1, 2, 3]), [0, 2, 3]])
    >>> show(values), show(lengths)
    ([[1, 2], [3, 0]], [2, 1])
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
