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

    def _parts(self, inputs: Any, mask: Any) -> list[Given]:
        return [self._given(inputs, mask)]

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
    """Takes `count[b]` steps from step `start[b]` of each sequence.

    Gives `(values, lengths)`, the values with a Keras mask, or `(values, offsets)` if packed.

    Args:
        size: Time steps of the output (by default the input's), or rows if packed.
        axis: The time axis, 1 or 0.
        packed: Whether the input is `[values, offsets, start, count]`.

    Call arguments:
        inputs: `[x, start, count]` with the Keras mask of `x`, or `[x, lengths, start, count]`,
            where a mask or offsets may stand for the lengths. `start` and `count` may each be
            one integer for all.

    Example:

    >>> values, lengths = SequenceSlice(size=2)([np.array([[1, 2, 3], [4, 5, 6]]), 1, [2, 1]])
    >>> show(values), show(lengths)
    ([[2, 3], [5, 0]], [2, 1])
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
    """Keeps the first or last `limit` steps of each sequence. A shorter one stays whole.

    Call arguments:
        inputs: Sequences.

    Example:

    >>> show(SequenceTruncate(2, "last")(np.array([[1, 2, 3]])))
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

    Gives `(values, lengths)`, the values with a Keras mask, or `(values, offsets)` if packed.

    Args:
        size: Time steps of the output (by default those of all inputs), or rows if packed.
        axis: The time axis, 1 or 0.
        packed: Whether each input is `[values, offsets]`.

    Call arguments:
        inputs: A list, each entry `x` with its Keras mask, `[x, lengths]`, `[x, mask]` or
            `[values, offsets]`.

    Example:

    >>> question, answer = np.array([[1, 2, 9]]), np.array([[3]])
    >>> values, lengths = SequenceConcat()([[question, [2]], answer])
    >>> show(values), show(lengths)
    ([[1, 2, 3, 0]], [3])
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
