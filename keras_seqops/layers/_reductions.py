"""Layers between all the steps of a sequence and one row for it."""

from typing import Any

from keras_seqops import ops
from keras_seqops._backends import arrays
from keras_seqops._core import arguments
from keras_seqops._layout import Tensor
from keras_seqops.layers._base import SameStepsLayer, SequenceLayer, SizedLayer, register
from keras_seqops.ops._lengths import all_steps
from keras_seqops.ops._reductions import PoolMode


@register
class SequencePool(SequenceLayer):
    """Reduces the valid steps of each sequence, or gives 0 for an empty one: (batch, ...).

    Args:
        mode: `"sum"`, `"mean"`, `"sqrt"` (the sum over the root of the length), `"max"`, `"min"`.
        axis: The time axis, 1 or 0.
        packed: Whether the input is `[values, offsets]`.

    Call arguments:
        inputs: `x` with its Keras mask, `[x, lengths]`, `[x, mask]` or `[values, offsets]`.

    Example:

    >>> show(SequencePool(packed=True)([np.array([1.0, 2.0, 5.0]), [0, 2, 2, 3]]))
    [1.5, 0.0, 5.0]
    """

    _options = ("mode", "axis", "packed")

    def __init__(
        self, mode: PoolMode = "mean", axis: int = 1, packed: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(axis, packed, **kwargs)
        self.mode = arguments.read_choice("mode", mode, PoolMode)

    def call(self, inputs: Any, mask: Any = None) -> Tensor:
        x, where = self._sequences(inputs, mask)
        return ops.sequence_pool(x, mode=self.mode, **where)


@register
class SequenceSoftmax(SameStepsLayer):
    """Softmax over the valid steps of each sequence, for each feature. Padding gives 0.

    Args:
        axis: The time axis, 1 or 0.
        packed: Whether the input is `[values, offsets]`.

    Call arguments:
        inputs: `x` with its Keras mask, `[x, lengths]`, `[x, mask]` or `[values, offsets]`.

    Example:

    >>> show(SequenceSoftmax()([np.array([[3.0, 3.0, 9.0]]), [2]]))
    [[0.5, 0.5, 0.0]]
    """

    def call(self, inputs: Any, mask: Any = None) -> Tensor:
        x, where = self._sequences(inputs, mask)
        return ops.sequence_softmax(x, **where)


@register
class SequenceExpand(SizedLayer):
    """Puts row b of `x` (batch, ...) at each step of sequence b, and zeros in the padding.

    Args:
        size: Time steps of the output, or rows if packed. A compiler that needs static shapes
            needs it, unless the input has a mask.
        axis: The time axis of the output, 1 or 0.
        packed: Whether the input is `[x, offsets]` and the output packed.

    Call arguments:
        inputs: `[x, lengths]`, `[x, mask]` or `[x, offsets]`.

    Example:

    >>> show(SequenceExpand(size=3)([np.array([7, 8]), [1, 2]]))
    [[7, 0, 0], [8, 8, 0]]
    """

    @property
    def _forms(self) -> tuple[str, ...]:
        return ("[x, offsets]",) if self.packed else ("[x, lengths]", "[x, mask]")

    def _steps_of(self, x: Tensor, given: Tensor) -> tuple[int | None, ...]:
        batch, width = (*arrays.static_shape(x), None)[0], arrays.static_shape(given)[self.axis]
        return (batch, width) if self.axis == 1 else (width, batch)

    def call(self, inputs: Any, mask: Any = None) -> Tensor:
        if not isinstance(inputs, list) or len(inputs) != 2:
            raise self._usage_error(inputs)
        x, where = self._sequences(inputs, None)
        return ops.sequence_expand(x, size=self.size, **where)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        if not self._carries_mask:
            return None
        x, where = self._sequences(inputs, None)
        return ops.sequence_expand(all_steps(x, 1), size=self.size, **where)
