"""Layers that pick or rearrange steps within the width that the input has."""

from typing import Any

from keras_seqops import ops
from keras_seqops._core import arguments
from keras_seqops._layout import Tensor
from keras_seqops.layers._base import OpLayer, read_inputs, register
from keras_seqops.layers._sequences import (
    Given,
    RowEachLayer,
    SameStepsLayer,
    SequenceLayer,
    under_keras_mask,
)
from keras_seqops.ops._lengths import all_steps
from keras_seqops.ops._steps import Padding


@register
class SequenceMask(SameStepsLayer):
    """Sets the padding to `value`, and gives the output the Keras mask of the valid steps.

    Args:
        value: What the padding becomes. The data's dtype must be able to hold it.
        axis: The time axis, 1 or 0.

    Call arguments:
        inputs: `x` with its Keras mask, `[x, lengths]` or `[x, mask]`.

    Example:

    >>> show(SequenceMask(value=-1)([np.array([[1, 2, 3], [4, 5, 6]]), [2, 1]]))
    [[1, 2, -1], [4, -1, -1]]
    """

    _options = ("value", "axis")
    _takes_offsets = False

    def __init__(self, value: Any = 0, axis: int = 1, **kwargs: Any) -> None:
        super().__init__(axis, packed=False, **kwargs)
        self.value = arguments.read_number(value)

    def call(self, inputs: Any, mask: Any = None) -> Tensor:
        x, where, _ = self._given(inputs, mask)
        return ops.sequence_mask(x, value=self.value, **where)


@register
class SequenceFirst(RowEachLayer):
    """Takes the first valid step of each sequence, or 0 for an empty one: (batch, ...).

    Args:
        axis: The time axis, 1 or 0.
        packed: Whether the input is `[values, offsets]`.

    Call arguments:
        inputs: `x` with its Keras mask, `[x, lengths]`, `[x, mask]` or `[values, offsets]`.

    Example:

    >>> show(SequenceFirst()([np.array([[1, 2, 3]]), [[False, True, True]]]))
    [2]
    """

    def call(self, inputs: Any, mask: Any = None) -> Tensor:
        x, where, _ = self._given(inputs, mask)
        return ops.sequence_first(x, **where)

    def _mask(self, given: Given) -> Tensor:
        return ops.sequence_first(given.mask_as_data(), **given.where)


@register
class SequenceLast(RowEachLayer):
    """Takes the last valid step of each sequence, or 0 for an empty one: (batch, ...).

    Args:
        axis: The time axis, 1 or 0.
        packed: Whether the input is `[values, offsets]`.

    Call arguments:
        inputs: `x` with its Keras mask, `[x, lengths]`, `[x, mask]` or `[values, offsets]`.

    Example:

    >>> show(SequenceLast()([np.array([[1, 2, 3], [4, 5, 6]]), [2, 3]]))
    [2, 6]
    """

    def call(self, inputs: Any, mask: Any = None) -> Tensor:
        x, where, _ = self._given(inputs, mask)
        return ops.sequence_last(x, **where)

    def _mask(self, given: Given) -> Tensor:
        return ops.sequence_last(given.mask_as_data(), **given.where)


@register
class SequenceReverse(SameStepsLayer):
    """Reverses the valid steps of each sequence. Padding stays where it is.

    Args:
        axis: The time axis, 1 or 0.
        packed: Whether the input is `[values, offsets]`.

    Call arguments:
        inputs: `x` with its Keras mask, `[x, lengths]`, `[x, mask]` or `[values, offsets]`.

    Example:

    >>> show(SequenceReverse()([np.array([[1, 2, 9], [4, 5, 6]]), [2, 3]]))
    [[2, 1, 9], [6, 5, 4]]
    """

    def call(self, inputs: Any, mask: Any = None) -> Tensor:
        x, where, _ = self._given(inputs, mask)
        return ops.sequence_reverse(x, **where)

    def _fine_mask(self, given: Given) -> Tensor:
        return ops.sequence_reverse(given.fine_mask, **given.where)


@register
class SequenceShift(SameStepsLayer):
    """Moves each sequence `steps` later, within its own places.

    Call arguments:
        inputs: Sequences.

    Example:

    >>> show(SequenceShift()([np.array([[1, 2, 9]]), [2]]))
    [[0, 1, 0]]
    """

    _options = ("steps", "value", "axis", "packed")

    def __init__(
        self, steps: int = 1, value: Any = 0, axis: int = 1, packed: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(axis, packed, **kwargs)
        self.steps = arguments.read_shift("steps", steps)
        self.value = arguments.read_number(value)

    def call(self, inputs: Any, mask: Any = None) -> Tensor:
        x, where, _ = self._given(inputs, mask)
        return ops.sequence_shift(x, steps=self.steps, value=self.value, **where)

    def _fine_mask(self, given: Given) -> Tensor:
        moved = ops.sequence_shift(given.fine_mask, steps=self.steps, value=True, **given.where)
        return ops.sequence_mask(moved, **given.where)


@register
class SequenceAlign(SequenceLayer):
    """Closes the gaps in each sequence and pads it on one side. The Keras mask moves with it.

    Args:
        padding: `"post"` puts zeros after each sequence, `"pre"` before it.
        axis: The time axis, 1 or 0.

    Call arguments:
        inputs: `x` with its Keras mask, `[x, lengths]` or `[x, mask]`.

    Example:

    >>> show(SequenceAlign("pre")([np.array([[1, 2, 9]]), [2]]))
    [[0, 1, 2]]
    """

    _options = ("padding", "axis", "value")
    _takes_offsets = False

    def __init__(
        self, padding: Padding = "post", axis: int = 1, value: Any = 0, **kwargs: Any
    ) -> None:
        super().__init__(axis, packed=False, **kwargs)
        self.padding = arguments.read_choice("padding", padding, Padding)
        self.value = arguments.read_number(value)

    def call(self, inputs: Any, mask: Any = None) -> Tensor:
        x, where, _ = self._given(inputs, mask)
        return ops.sequence_align(x, padding=self.padding, value=self.value, **where)[0]

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        given = self._given(inputs, previous_mask)
        if not given.carries_mask:
            return None
        values, mask = ops.sequence_align(given.mask_as_data(), padding=self.padding, **given.where)
        return mask if given.fine_mask is None else values


@register
class SequenceLengths(OpLayer):
    """Counts the valid steps of each sequence, as int32 (batch,).

    Call it before a layer that drops the Keras mask; `SequenceMask` restores the mask afterwards.

    Call arguments:
        inputs: `x` (batch, time, ...) with a Keras mask. Without one, every step counts.

    Example:

    >>> x = keras.layers.Masking()(np.array([[[1.0], [2.0], [0.0]]]))
    >>> show(SequenceLengths()(x))
    [2]
    """

    def _read_call(self, inputs: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        is_pair = isinstance(inputs, (ops.Packed, ops.Padded))
        return read_inputs(inputs._asdict() if is_pair else inputs), kwargs

    def call(self, inputs: Any, mask: Any = None) -> Tensor:
        if isinstance(inputs, dict) and "offsets" in inputs:
            return ops.offsets_to_lengths(inputs["offsets"])
        if isinstance(inputs, dict) and "lengths" in inputs:
            return ops.mask_to_lengths(ops.lengths_to_mask(ops.Padded(**inputs)))
        x = self._only(inputs)
        if len(x.shape) < 2:
            raise ValueError(f"`x` must have shape (batch, time, ...); received {tuple(x.shape)}.")
        mask = under_keras_mask(x, mask).where["mask"]
        return ops.mask_to_lengths(all_steps(x, 2) if mask is None else mask)
