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
    """Sets the padding to a value, and attaches the Keras mask of the real steps.

    Args:
        value: What the padding holds. The data's dtype must be able to hold it.
        axis: The time axis of padded data. From 2 on, all axes before it are batch.

    Call arguments:
        inputs: `x` with its Keras mask, `[x, lengths]`, `[x, mask]`, or a `Padded`.

    Returns:
        A tensor like `x`.

    Example:

    >>> import keras, numpy as np
    >>> from keras_seqops import layers
    >>> y = layers.SequenceMask(value=-1)([np.array([[1, 2, 3], [4, 5, 6]]), [2, 1]])
    >>> keras.ops.convert_to_numpy(y).tolist()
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
    """Takes the first step of each sequence.

    Args:
        axis: The time axis of padded data. From 2 on, all axes before it are batch.
        packed: Whether a list of two is `[values, offsets]`. A `Packed` needs no such flag.

    Call arguments:
        inputs: `x` with its Keras mask, `[x, lengths]`, `[x, mask]`, or a `Padded` or `Packed`.

    Returns:
        (batch, ...), with 0 for an empty sequence.

    Example:

    >>> import keras, numpy as np
    >>> from keras_seqops import layers
    >>> y = layers.SequenceFirst()([np.array([[1, 2, 3]]), [[False, True, True]]])
    >>> keras.ops.convert_to_numpy(y).tolist()
    [2]
    """

    def call(self, inputs: Any, mask: Any = None) -> Tensor:
        x, where, _ = self._given(inputs, mask)
        return ops.sequence_first(x, **where)

    def _mask(self, given: Given) -> Tensor:
        return ops.sequence_first(given.mask_as_data(), **given.where)


@register
class SequenceLast(RowEachLayer):
    """Takes the last step of each sequence.

    Args:
        axis: The time axis of padded data. From 2 on, all axes before it are batch.
        packed: Whether a list of two is `[values, offsets]`. A `Packed` needs no such flag.

    Call arguments:
        inputs: `x` with its Keras mask, `[x, lengths]`, `[x, mask]`, or a `Padded` or `Packed`.

    Returns:
        (batch, ...), with 0 for an empty sequence.

    Example:

    >>> import keras, numpy as np
    >>> from keras_seqops import layers
    >>> y = layers.SequenceLast()([np.array([[1, 2, 3], [4, 5, 6]]), [2, 3]])
    >>> keras.ops.convert_to_numpy(y).tolist()
    [2, 6]
    """

    def call(self, inputs: Any, mask: Any = None) -> Tensor:
        x, where, _ = self._given(inputs, mask)
        return ops.sequence_last(x, **where)

    def _mask(self, given: Given) -> Tensor:
        return ops.sequence_last(given.mask_as_data(), **given.where)


@register
class SequenceReverse(SameStepsLayer):
    """Reverses each sequence within its own places. Padding stays where it is.

    Args:
        axis: The time axis of padded data. From 2 on, all axes before it are batch.
        packed: Whether a list of two is `[values, offsets]`. A `Packed` needs no such flag.

    Call arguments:
        inputs: `x` with its Keras mask, `[x, lengths]`, `[x, mask]`, or a `Padded` or `Packed`.

    Returns:
        A tensor like `x`, with the Keras mask of the real steps if it is padded.

    Example:

    >>> import keras, numpy as np
    >>> from keras_seqops import layers
    >>> y = layers.SequenceReverse()([np.array([[1, 2, 9], [4, 5, 6]]), [2, 3]])
    >>> keras.ops.convert_to_numpy(y).tolist()
    [[2, 1, 9], [6, 5, 4]]
    """

    def call(self, inputs: Any, mask: Any = None) -> Tensor:
        x, where, _ = self._given(inputs, mask)
        return ops.sequence_reverse(x, **where)

    def _fine_mask(self, given: Given) -> Tensor:
        return ops.sequence_reverse(given.fine_mask, **given.where)


@register
class SequenceShift(SameStepsLayer):
    """Moves each sequence within its own places, as for next-step labels.

    Args:
        steps: How far to move. 1 turns `a b c` into `value a b`, and -1 into `b c value`.
        value: What the freed steps and the padding hold.
        axis: The time axis of padded data. From 2 on, all axes before it are batch.
        packed: Whether a list of two is `[values, offsets]`. A `Packed` needs no such flag.

    Call arguments:
        inputs: `x` with its Keras mask, `[x, lengths]`, `[x, mask]`, or a `Padded` or `Packed`.

    Returns:
        A tensor like `x`, with the Keras mask of the real steps if it is padded.

    Example:

    >>> import keras, numpy as np
    >>> from keras_seqops import layers
    >>> keras.ops.convert_to_numpy(layers.SequenceShift()([np.array([[1, 2, 9]]), [2]])).tolist()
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
    """Closes the gaps in each sequence, and puts all its padding on one side.

    Args:
        padding: `"post"` puts the padding after each sequence, `"pre"` before it.
        axis: The time axis of padded data, 1 or 0.
        value: What the padding holds. The data's dtype must be able to hold it.

    Call arguments:
        inputs: `x` with its Keras mask, `[x, lengths]`, `[x, mask]`, or a `Padded`.

    Returns:
        A tensor like `x`, with its new Keras mask.

    Example:

    >>> import keras, numpy as np
    >>> from keras_seqops import layers
    >>> y = layers.SequenceAlign("pre")([np.array([[1, 2, 9]]), [2]])
    >>> keras.ops.convert_to_numpy(y).tolist()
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
    """Counts the real steps of each sequence.

    Another layer will take these lengths to mean that the padding is at the end.

    Args:
        **kwargs: Those of any layer, such as `name`.

    Call arguments:
        inputs: `x` with its Keras mask, or a `Padded` or `Packed`. Without a mask, every step
            counts.

    Returns:
        int32 (batch,).

    Example:

    >>> import keras, numpy as np
    >>> from keras_seqops import layers
    >>> x = keras.layers.Masking()(np.array([[[1.0], [2.0], [0.0]]]))
    >>> keras.ops.convert_to_numpy(layers.SequenceLengths()(x)).tolist()
    [2]
    """

    def _read_call(self, inputs: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        is_pair = isinstance(inputs, (ops.Packed, ops.Padded))
        return read_inputs(inputs._asdict() if is_pair else inputs), kwargs

    def _under_keras_masks(self, inputs: Any) -> list[tuple[Tensor, int]]:
        return [] if isinstance(inputs, (list, dict)) else [(inputs, 1)]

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
