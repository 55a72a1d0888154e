"""Layers that give each sequence a new length."""

from typing import Any

from keras_seqops import ops
from keras_seqops._core import arguments
from keras_seqops._core.pairs import PAIRS
from keras_seqops.layers._base import holds_arrays, read_inputs, register
from keras_seqops.layers._sequences import (
    Given,
    SizedLayer,
)
from keras_seqops.ops._resizing import Keep, read_limit


class ResizingLayer(SizedLayer):
    """A subclass finds its sequences, and writes `_apply`, which also moves their masks."""

    def _apply(self, parts: list[Given], inputs: Any) -> Any:
        raise NotImplementedError

    def call(self, inputs: Any, mask: Any = None) -> Any:
        return self._apply(self._parts(inputs, mask), inputs)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        parts = self._parts(inputs, previous_mask)
        if not parts[0].carries_mask:
            return None
        if any(part.fine_mask is None for part in parts):
            parts = [part._replace(fine_mask=None) for part in parts]
        moved = self._apply([part._replace(x=part.mask_as_data()) for part in parts], inputs)
        return [moved.values, None] if isinstance(moved, PAIRS) else moved


@register
class SequenceSlice(ResizingLayer):
    """Takes a range of steps from each sequence.

    Args:
        size: The width of a padded result, or the rows of a packed one. By default a padded one is
            as wide as `x`.
        axis: The time axis of padded data, 1 or 0.
        packed: Whether the input is `[values, offsets, start, count]`.

    Call arguments:
        inputs: `[x, start, count]`, where `x` has a Keras mask or is a pair; or `[x, lengths,
            start, count]`, where a mask may stand for the lengths. `start` and `count` are each
            (batch,), or one integer for all.

    Returns:
        `Packed` for packed data. Otherwise `Padded`, whose values have a Keras mask.

    Example:

    >>> import keras, numpy as np
    >>> from keras_seqops import layers
    >>> x = np.array([[1, 2, 3], [4, 5, 6]])
    >>> keras.ops.convert_to_numpy(layers.SequenceSlice(size=2)([x, 1, [2, 1]]).values).tolist()
    [[2, 3], [5, 0]]
    """

    @property
    def _forms(self) -> tuple[str, ...]:
        if self.packed:
            return ("[values, offsets, start, count]",)
        return ("[x, start, count]", "[x, lengths, start, count]")

    def _recorded(self, inputs: Any) -> Any:
        if not isinstance(inputs, (list, tuple)) or len(inputs) not in (3, 4):
            return read_inputs(inputs)
        given = super()._recorded(inputs[0] if len(inputs) == 3 else list(inputs[:2]))
        return [*(given if isinstance(given, list) else [given]), *map(read_inputs, inputs[-2:])]

    def _parts(self, inputs: Any, mask: Any) -> list[Given]:
        if not isinstance(inputs, list) or len(inputs) not in (3, 4):
            raise self._usage_error(inputs)
        return [self._given(inputs[0] if isinstance(inputs[0], dict) else inputs[:-2], mask)]

    def _apply(self, parts: list[Given], inputs: Any) -> ops.Padded | ops.Packed:
        x, where, _ = parts[0]
        return ops.sequence_slice(x, start=inputs[-2], count=inputs[-1], size=self.size, **where)


@register
class SequenceTruncate(ResizingLayer):
    """Keeps the first or last steps of each sequence. A shorter one stays whole.

    Args:
        limit: The most steps to keep.
        keep: `"first"` or `"last"`.
        size: The width of a padded result, or the rows of a packed one. By default a padded one is
            `limit` wide.
        axis: The time axis of padded data, 1 or 0.
        packed: Whether a list of two is `[values, offsets]`. A `Packed` needs no such flag.

    Call arguments:
        inputs: `x` with its Keras mask, `[x, lengths]`, `[x, mask]`, or a `Padded` or `Packed`.

    Returns:
        `Packed` for packed data. Otherwise `Padded`, whose values have a Keras mask. For `x` alone,
        just those values, so that it fits a `Sequential`.

    Example:

    >>> import keras, numpy as np
    >>> from keras_seqops import layers
    >>> y = layers.SequenceTruncate(2, "last")(np.array([[1, 2, 3]]))
    >>> keras.ops.convert_to_numpy(y).tolist()
    [[2, 3]]
    """

    _options = ("limit", "keep", "size", "axis", "packed")

    def __init__(
        self,
        limit: int,
        keep: Keep = "first",
        size: int | None = None,
        axis: int = 1,
        packed: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(size, axis, packed, **kwargs)
        self.limit = read_limit(limit)
        self.keep = arguments.read_choice("keep", keep, Keep)

    def _apply(self, parts: list[Given], inputs: Any) -> Any:
        x, where, _ = parts[0]
        result = ops.sequence_truncate(x, limit=self.limit, keep=self.keep, size=self.size, **where)
        return result if isinstance(inputs, (list, dict)) else result.values


@register
class SequenceConcat(ResizingLayer):
    """Joins sequence b of each input, in order, with no padding between them.

    Args:
        size: The width of a padded result, or the rows of a packed one. By default a padded one is
            as wide as all inputs.
        axis: The time axis of padded data, 1 or 0.
        packed: Whether a list of two is `[values, offsets]`. A `Packed` needs no such flag.

    Call arguments:
        inputs: A list. Each entry is `x` with its Keras mask, `[x, lengths]`, `[x, mask]`, or a
            `Padded` or `Packed`.

    Returns:
        `Packed` for packed data. Otherwise `Padded`, whose values have a Keras mask.

    Example:

    >>> import keras, numpy as np
    >>> from keras_seqops import layers
    >>> question, answer = np.array([[1, 2, 9]]), np.array([[3]])
    >>> values, lengths = layers.SequenceConcat()([[question, [2]], answer])
    >>> keras.ops.convert_to_numpy(values).tolist()
    [[1, 2, 3, 0]]
    """

    @property
    def _forms(self) -> tuple[str, ...]:
        if self.packed:
            return ("[[values_a, offsets_a], [values_b, offsets_b]]",)
        return ("[a, b]", "[[a, lengths_a], [b, lengths_b]]")

    def _recorded(self, inputs: Any) -> Any:
        if isinstance(inputs, PAIRS):
            raise self._usage_error(None)
        if not holds_arrays(inputs):
            return read_inputs(inputs)
        return [SizedLayer._recorded(self, part) for part in inputs]

    def _parts(self, inputs: Any, mask: Any) -> list[Given]:
        if not isinstance(inputs, list):
            raise self._usage_error(inputs)
        masks = [None] * len(inputs) if mask is None else mask
        parts = [self._given(part, m) for part, m in zip(inputs, masks, strict=True)]
        if len({part.is_packed for part in parts}) > 1:
            raise ValueError("SequenceConcat joins packed data or padded data; received both.")
        return parts

    def _apply(self, parts: list[Given], inputs: Any) -> ops.Padded | ops.Packed:
        xs = [part.x for part in parts]
        if parts[0].is_packed:
            offsets = [part.where["offsets"] for part in parts]
            return ops.sequence_concat(xs, offsets=offsets, size=self.size)
        valid = [part.valid_steps() for part in parts]
        return ops.sequence_concat(xs, mask=valid, size=self.size, axis=self.axis)
