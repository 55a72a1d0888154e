"""How layers find the sequences in their inputs, and which Keras mask they pass on.

A model saves a call as plain lists and dicts, and an exporter may set every unknown size to 1. So
wherever the meaning of an input shows only in its type or symbolic shape, the call is recorded as
a dict that names it: `values`, with `lengths`, `mask` or `offsets`.
"""

from typing import Any, NamedTuple

import numpy as np

from keras_seqops import ops
from keras_seqops._backends import arrays, tracing
from keras_seqops._core import arguments
from keras_seqops._core.arguments import differ, is_symbolic
from keras_seqops._core.pairs import PAIRS
from keras_seqops._layout import Tensor
from keras_seqops.layers._base import OpLayer, read_inputs
from keras_seqops.ops._lengths import all_steps, fitted_mask

_DESCRIPTIONS = ("lengths", "mask", "offsets")


class Given(NamedTuple):
    """The sequences of one input."""

    x: Tensor
    where: dict[str, Any]  # the keyword arguments of an op
    fine_mask: Tensor = None  # the Keras mask, if it has axes after time

    @property
    def is_packed(self) -> bool:
        return "offsets" in self.where

    @property
    def axis(self) -> int:
        return self.where.get("axis", 1)

    @property
    def carries_mask(self) -> bool:
        return not self.is_packed and self.axis > 0

    @property
    def is_whole(self) -> bool:
        return all(self.where.get(name) is None for name in _DESCRIPTIONS)

    def mask_as_data(self) -> Tensor:
        """An op that moves this as it moves `x` gives the Keras mask of its result."""
        if self.fine_mask is not None:
            return self.fine_mask
        return all_steps(self.x, 1 if self.is_packed else max(self.axis + 1, 2))

    def valid_steps(self) -> Tensor:
        """The boolean mask of padded data, or None if all steps are valid."""
        mask = self.where.get("mask")
        if mask is not None and arrays.dtype(mask) == "bool" and self.axis < 2:
            return mask
        if self.is_whole:
            return None
        return ops.sequence_mask(self._replace(fine_mask=None).mask_as_data(), **self.where)


class SequenceLayer(OpLayer):
    """A layer on sequences: `x`, `[x, lengths]`, `[x, mask]`, a pair, or `[values, offsets]`."""

    _options: tuple[str, ...] = ("axis", "packed")
    _any_axis = False
    _takes_offsets = True

    def __init__(self, axis: int = 1, packed: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.packed = bool(packed)
        any_axis = self._any_axis and not self.packed
        self.axis = arguments.read_int("axis", axis) if any_axis else arguments.read_time_axis(axis)

    @property
    def _forms(self) -> tuple[str, ...]:
        return ("[values, offsets]",) if self.packed else ("x", "[x, lengths]", "[x, mask]")

    def _read_call(self, inputs: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        inputs = self._recorded(inputs)
        if self.axis not in (0, 1) and kwargs.get("mask") is None and _is_one(inputs):
            inputs = {"values": inputs}  # its Keras mask then comes in a dict, unlike a `mask=`
        return inputs, kwargs

    def _parts(self, inputs: Any, mask: Any) -> list[Given]:
        return [self._given(inputs, mask)]

    def _under_keras_masks(self, inputs: Any) -> list[tuple[Tensor, int]]:
        return [(part.x, part.axis) for part in self._parts(inputs, None) if part.is_whole]

    def _recorded(self, inputs: Any) -> Any:
        """One input's sequences, as a model records them."""
        if isinstance(inputs, PAIRS):
            name, is_packed = type(self).__name__, isinstance(inputs, ops.Packed)
            if is_packed and not self._takes_offsets:
                raise ValueError(f"{name} takes padded data; received Packed. `Unpack` pads it.")
            if self.packed and not is_packed:
                raise ValueError(f"{name} has `packed=True`; received Padded data.")
            parts = [read_inputs(part) for part in inputs]
            if (is_packed and not self.packed) or self.axis not in (0, 1):
                return dict(zip(inputs._fields, parts, strict=True))
            return parts
        inputs = read_inputs(inputs)
        is_pair = isinstance(inputs, list) and len(inputs) == 2 and all(map(_is_one, inputs))
        if is_pair and is_symbolic(inputs[1]) and not self.packed:
            shape, dtype = inputs[1].shape, inputs[1].dtype
            if dtype != "bool" and len(shape) > 1 and self._is_mask(inputs[1], inputs[0]):
                return {"values": inputs[0], "mask": inputs[1]}
        return inputs

    def _joined(self, inputs: Any, **tensors: Any) -> dict[str, Any]:
        """Keras finds the mask of a call only if all its tensors are in one argument."""
        if not isinstance(inputs, dict):
            x, where, _ = self._given(inputs, None)
            inputs = {n: where[n] for n in _DESCRIPTIONS if where.get(n) is not None}
            inputs = {"values": x, **inputs}
        return {**inputs, **tensors}

    def _given(self, inputs: Any, mask: Any) -> Given:
        if isinstance(inputs, dict):
            if "values" not in inputs:
                raise self._usage_error(list(inputs))
            x, where = inputs["values"], {n: inputs[n] for n in _DESCRIPTIONS if n in inputs}
        else:
            parts = inputs if isinstance(inputs, list) else [inputs]
            if len(parts) not in (1, 2) or not all(map(_is_one, parts)):
                raise self._usage_error(inputs)
            x, where = parts[0], {}
            if len(parts) == 2 and parts[1] is not None:
                where = {self._meaning(parts[1], x): parts[1]}
        if "offsets" in where:
            if self.axis not in (0, 1):
                raise ValueError(f"Packed data has no `axis` {self.axis}; time is its first.")
            return Given(x, where)
        if self.packed:
            raise self._usage_error(inputs)
        axis = self._time_axis(x)
        if where:
            return Given(x, {**where, "axis": axis})
        if isinstance(mask, (list, tuple, dict)):
            mask = mask["values"] if isinstance(mask, dict) else mask[0]
        elif axis > 1 and mask is not None and len(mask.shape) <= axis + 1:
            return Given(x, {"mask": mask, "axis": axis})
        return under_keras_mask(x, mask, axis)

    def _time_axis(self, x: Tensor) -> int:
        if self.axis in (0, 1):
            return self.axis
        return arguments.read_axis("axis", self.axis, len(x.shape))

    def _meaning(self, second: Tensor, x: Tensor) -> str:
        return "offsets" if self.packed else "mask" if self._is_mask(second, x) else "lengths"

    def _is_mask(self, given: Tensor, x: Tensor) -> bool:
        shape, axis = arrays.static_shape(given), self._time_axis(x)
        if arrays.dtype(given) == "bool" or len(shape) != max(axis, 2):
            return len(shape) > 1 or arrays.dtype(given) == "bool"
        if axis > 1:
            return axis == 2 and _is_mask_over_last(given, *arrays.static_shape(x)[1:3])
        # A column is lengths, unless it is the mask of one sequence with time first.
        return shape[1] != 1 or (axis == 0 and shape[0] != 1 and shape == self._steps_of(x, given))

    def _steps_of(self, x: Tensor, given: Tensor) -> tuple[int | None, ...]:
        """The shape that `given` would have if it were a mask."""
        return arrays.static_shape(x)[:2]


class SameStepsLayer(SequenceLayer):
    """A layer whose output has its valid steps where the input has them."""

    _any_axis = True

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        given = self._given(inputs, previous_mask)
        if not given.carries_mask:
            return None
        return given.valid_steps() if given.fine_mask is None else self._fine_mask(given)

    def _fine_mask(self, given: Given) -> Tensor:
        return given.fine_mask


class RowEachLayer(SequenceLayer):
    """A layer that removes time. Any other axis that may be padded keeps a Keras mask."""

    _any_axis = True

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        given = self._given(inputs, previous_mask)
        if not given.carries_mask or given.is_whole:
            return None
        return None if given.axis == 1 and given.fine_mask is None else self._mask(given)

    def _mask(self, given: Given) -> Tensor:
        return ops.sequence_pool(given.mask_as_data(), mode="max", **given.where)


class SizedLayer(SequenceLayer):
    """A layer whose output may be given a static size."""

    _options: tuple[str, ...] = ("size", "axis", "packed")

    def __init__(
        self, size: int | None = None, axis: int = 1, packed: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(axis, packed, **kwargs)
        self.size = arguments.read_size(size)


def under_keras_mask(x: Tensor, mask: Tensor, axis: int = 1) -> Given:
    """A Keras mask covers the leading axes of `x`, which may end before time or after it."""
    rank = max(axis + 1, 2)
    if mask is None or len(mask.shape) == rank or len(x.shape) < max(rank, len(mask.shape)):
        return Given(x, {"mask": mask, "axis": axis})
    # Keras 3.12's TimeDistributed hands on a mask whose later axes its result no longer has.
    later = zip(arrays.static_shape(mask)[rank:], arrays.static_shape(x)[rank:], strict=False)
    is_fine = len(mask.shape) > rank and not any(differ(a, b) and a != 1 for a, b in later)
    fine = fitted_mask(mask, x, len(mask.shape)) if is_fine else None
    return Given(x, {"mask": fitted_mask(mask, x, rank), "axis": axis}, fine)


def _is_one(inputs: Any) -> bool:
    return not isinstance(inputs, (list, dict))


def _is_mask_over_last(given: Tensor, sequences: int | None, width: int | None) -> bool:
    """With time on axis 2, numbers of shape (batch, n) are lengths unless their shape forbids."""
    size = arrays.static_shape(given)[1]
    if differ(size, sequences):
        return size != 1
    if size is not None and size == width and size > 1 and not is_symbolic(given):
        values = tracing.host_values(given, wait=True)
        if values is not None and np.isin(values, (0, 1)).all() and values.any():
            raise ValueError(
                f"The second input, of shape {values.shape}, holds only 0 and 1 and may be lengths "
                "or a mask. Make a mask boolean, and pass lengths as `Padded(x, lengths)`."
            )
    return False
