"""Layers between coordinates and flat indices."""

from collections.abc import Sequence
from typing import Any

from keras_seqops._core import arguments
from keras_seqops._layout import Tensor
from keras_seqops.layers._base import OpLayer, mask_if_kept, register
from keras_seqops.ops._indices import Order, OutsideMode, ravel, read_shape, unravel


class IndexLayer(OpLayer):
    _new_axes = 0

    def __init__(self, shape: Sequence[int], axis: int, order: Order, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.shape = read_shape(shape, order)
        self.axis = arguments.read_int("axis", axis)
        self.order = order

    def _coordinate_axis(self, inputs: Any) -> int:
        shape = tuple(self._only(inputs).shape)
        axis = arguments.read_axis("axis", self.axis, len(shape) + self._new_axes)
        if axis == 0:
            raise ValueError(
                f"`axis` must not be the batch axis; received {self.axis} for shape {shape}."
            )
        return axis

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return mask_if_kept(previous_mask, self._coordinate_axis(inputs))


@register
class Ravel(IndexLayer):
    """Turns coordinates into flat indices. It is not a flatten.

    Args:
        shape: The grid. Its slowest-varying dimension may be -1.
        axis: The axis of the coordinates.
        mode: For coordinates outside `shape`: `"wrap"`, `"clip"`, or `"raise"`, which gives -1
            where the values cannot be seen.
        order: `"C"` (row-major) or `"F"`.

    Call arguments:
        inputs: Whole numbers (batch, ..., ndim). Masked steps may hold anything.

    Returns:
        Integers (batch, ...). The Keras mask is kept if the axes that it covers are.

    Example:

    >>> import keras, numpy as np
    >>> from keras_seqops import layers
    >>> keras.ops.convert_to_numpy(layers.Ravel((3, 4))(np.array([[1, 3], [2, 0]]))).tolist()
    [7, 8]
    """

    _options = ("shape", "axis", "mode", "order")

    def __init__(
        self,
        shape: Sequence[int],
        axis: int = -1,
        mode: OutsideMode = "raise",
        order: Order = "C",
        **kwargs: Any,
    ) -> None:
        super().__init__(shape, axis, order, **kwargs)
        self.mode = arguments.read_choice("mode", mode, OutsideMode)

    def call(self, inputs: Any, mask: Any = None) -> Tensor:
        axis = self._coordinate_axis(inputs)
        return ravel(inputs, self.shape, axis, self.mode, self.order, mask)


@register
class Unravel(IndexLayer):
    """Turns flat indices into coordinates.

    Args:
        shape: The grid. Its slowest-varying dimension may be -1.
        axis: Where the axis of the coordinates goes.
        order: `"C"` (row-major) or `"F"`.

    Call arguments:
        inputs: Whole numbers (batch, ...). Masked steps may hold anything.

    Returns:
        Integers (batch, ..., ndim). The Keras mask is kept if the axes that it covers are.

    Example:

    >>> import keras, numpy as np
    >>> from keras_seqops import layers
    >>> keras.ops.convert_to_numpy(layers.Unravel((3, 4))(np.array([7, 8]))).tolist()
    [[1, 3], [2, 0]]
    """

    _options = ("shape", "axis", "order")
    _new_axes = 1

    def __init__(
        self, shape: Sequence[int], axis: int = -1, order: Order = "C", **kwargs: Any
    ) -> None:
        super().__init__(shape, axis, order, **kwargs)

    def call(self, inputs: Any, mask: Any = None) -> Tensor:
        return unravel(inputs, self.shape, self._coordinate_axis(inputs), self.order, mask)
