"""Layers that give each sequence a new length."""

from typing import Any

from keras_seqops import ops
from keras_seqops.layers._base import SizedLayer, register
from keras_seqops.ops._lengths import all_steps


class ResizingLayer(SizedLayer):
    """A subclass writes `_apply`, which also moves the mask, as data that is true everywhere."""

    def _apply(self, inputs: Any, mask: Any, to_mask: bool) -> ops.Padded | ops.Packed:
        raise NotImplementedError

    def call(self, inputs: Any, mask: Any = None) -> ops.Padded | ops.Packed:
        return self._apply(inputs, mask, to_mask=False)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        if not self._carries_mask:
            return None
        return [self._apply(inputs, previous_mask, to_mask=True).values, None]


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

    def _apply(self, inputs: Any, mask: Any, to_mask: bool) -> ops.Padded | ops.Packed:
        if not isinstance(inputs, list) or len(inputs) not in ((4,) if self.packed else (3, 4)):
            raise self._usage_error(inputs)
        x, where = self._sequences(inputs[:-2], mask)
        x = all_steps(x, 2) if to_mask else x
        return ops.sequence_slice(x, start=inputs[-2], count=inputs[-1], size=self.size, **where)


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

    def _apply(self, inputs: Any, mask: Any, to_mask: bool) -> ops.Padded | ops.Packed:
        if not isinstance(inputs, list):
            raise self._usage_error(inputs)
        masks = [None] * len(inputs) if mask is None else mask
        parts = [self._sequences(part, m) for part, m in zip(inputs, masks, strict=True)]
        xs = [all_steps(x, 2) if to_mask else x for x, _ in parts]
        if self.packed:
            offsets = [where["offsets"] for _, where in parts]
            return ops.sequence_concat(xs, offsets=offsets, size=self.size)
        valid = [self._valid_steps(x, where) for x, where in parts]
        return ops.sequence_concat(xs, mask=valid, size=self.size, axis=self.axis)
