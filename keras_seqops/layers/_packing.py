"""Layers between padded and packed data."""

from typing import Any

from keras_seqops import ops
from keras_seqops._core import arguments
from keras_seqops.layers._base import SequenceLayer, register
from keras_seqops.ops._lengths import all_steps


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

    def __init__(self, size: int | None = None, axis: int = 1, **kwargs: Any) -> None:
        super().__init__(axis, packed=False, **kwargs)
        self.size = arguments.read_size(size)

    def call(self, inputs: Any, mask: Any = None) -> ops.Packed:
        x, where = self._sequences(inputs, mask)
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

    def call(self, inputs: Any, mask: Any = None) -> ops.Padded:
        values, where = self._sequences(inputs, None)
        return ops.unpack(values, size=self.size, value=self.value, axis=self.axis, **where)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        if self.axis == 0:
            return None
        values, where = self._sequences(inputs, None)
        return [ops.unpack(all_steps(values, 1), size=self.size, **where).values, None]
