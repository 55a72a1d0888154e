"""The real steps of one output, and of its targets and weights."""

import dataclasses
from typing import Any

import keras

from keras_seqops._backends import arrays, tracing
from keras_seqops._layout import Kind, Layout, Tensor
from keras_seqops._models import private
from keras_seqops._models.graph.masks import with_mask
from keras_seqops._models.program.packing import Packing, from_rows, moved_axis, to_rows
from keras_seqops._primitives.move import move
from keras_seqops._primitives.rows import widen

_OVER_CLASSES = "categorical", "kldivergence", "cosine", "correlation"


@dataclasses.dataclass
class Steps:
    mask: Tensor  # (batch, time)
    axis: int
    rank: int
    packing: Packing | None = None  # of the model's own packed rows, which these steps fit
    is_filled: bool = False  # the output has been `for_losses`

    def one_each(self, x: Tensor, axis: int, is_safe: bool = False) -> Tensor:
        """Each real step as a sample, (rows, ...). The spare rows hold 0, or else a real one."""
        batch, width = arrays.shape(self.mask)
        if self.packing is None:
            lengths = arrays.sum(arrays.as_index(self.mask), 1)
            self.packing = Packing(lengths, batch, width, batch * width, tracing.runs_on_cpu(x))
        places = Layout(Kind.MASK, batch, (batch, width), self.mask)
        rows = move(moved_axis(x, axis, 1), places, self.packing.layout)
        return to_rows(self.packing.made_safe(from_rows(rows), 1)) if is_safe else rows

    def axis_in(self, target: Tensor) -> int | None:
        """The time axis of a target, which may lack the axis of the classes, if it has one."""
        shape, width = arrays.static_shape(target), arrays.static_shape(self.mask)[1]
        axis = min(self.axis, len(shape) - 1)
        fits = axis > 0 and abs(len(shape) - self.rank) < 2
        return axis if fits and (None in (shape[axis], width) or shape[axis] == width) else None

    def with_time_second(self, values: Tensor) -> Tensor:
        """What a function of the user's gave, or None if that has no value for each step."""
        shape, width = arrays.static_shape(values), arrays.static_shape(self.mask)[1]
        axis = min(self.axis, len(shape) - 1)
        if axis < 1 or (
            shape[axis] != width and (self.axis > axis or None not in (shape[axis], width))
        ):
            return None
        return values if axis == 1 else moved_axis(values, axis, 1)

    def matched(self, name: str, target: Tensor, output: Tensor) -> tuple[Tensor, int]:
        """A target for each step, and its time axis."""
        shape = arrays.shape(target)
        if len(shape) == self.rank and arrays.static_shape(target)[self.axis] == 1:
            wide = (*shape[: self.axis], arrays.shape(self.mask)[1], *shape[self.axis + 1 :])
            target = arrays.broadcast_to(target, wide)
        if (axis := self.axis_in(target)) is None:
            raise ValueError(
                f"`{name}` needs a target for each step of an output of shape "
                f"{tuple(output.shape)}, padded like it; received {tuple(target.shape)}."
            )
        return target, axis

    def filled(self, x: Tensor, axis: int, value: Any = None) -> Tensor:
        """With `value` in the padding, or else the sequence's first real step."""
        x = moved_axis(x, axis, 1)
        if value is None:
            first = keras.ops.argmax(arrays.cast(self.mask, "int32"), 1)
            steps = arrays.take_steps(x, arrays.as_index(arrays.expand_dims(first, 1)), 1)
            steps, has_steps = arrays.stop_gradient(steps), keras.ops.any(self.mask, 1)
            # An empty sequence borrows one. Cross-entropy divides each step by its sum.
            lender = arrays.reshape(keras.ops.argmax(arrays.cast(has_steps, "int32")), (1,))
            harmless = 1e-20 if "float" in arrays.dtype(x) else 0
            borrowed = arrays.select(
                arrays.take(has_steps, lender), arrays.take(steps, lender), harmless
            )
            value = arrays.select(has_steps, steps, borrowed)
        return moved_axis(arrays.select(self.mask, x, value), 1, axis)

    def for_losses(self, output: Tensor) -> Tensor:
        """For code that sees the padding: with real steps there, and a Keras mask."""
        if self.is_filled:
            return output
        if "float" not in arrays.dtype(output):
            return self.masked(self.filled(output, self.axis))
        return self.masked(private.with_logits(output, lambda x: self.filled(widen(x), self.axis)))

    def masked(self, x: Tensor) -> Tensor:
        return private.with_logits(x, lambda x: with_mask(x, self.mask if self.axis == 1 else None))

    def weights(self, given: Tensor) -> Tensor:
        """(batch, time, ...), and 0 in the padding."""
        if given is None:
            return arrays.cast(self.mask, "float32")
        given = arrays.cast(arrays.convert(given), "float32")
        batch, width = arrays.shape(self.mask)
        shape = arrays.static_shape(given)
        if len(shape) < 2 or set(shape[1:]) == {1}:
            given = arrays.reshape(given, (-1, 1))
        else:
            given, axis = (
                self.matched("sample_weight", given, self.mask) if len(shape) > 2 else (given, 1)
            )
            if None not in (shape[axis], self.mask.shape[1]) and shape[axis] not in (1, width):
                raise ValueError(
                    "`sample_weight` needs a weight for each sequence or step of "
                    f"{(batch, width)}; received {shape}."
                )
            given = moved_axis(given, axis, 1)
        given = arrays.broadcast_to(given, (batch, width, *arrays.shape(given)[2:]))
        return arrays.select(self.mask, given)

    def is_over_classes(self, kind: str) -> bool:
        """Whether a stock loss or metric of this name takes the steps for its classes."""
        name = kind.lower().replace("_", "")
        return self.axis == self.rank - 1 and any(word in name for word in _OVER_CLASSES)


def spread_over(weights: Tensor, shape: Any) -> Tensor:
    """Weights for the first axes of `shape`, for all of it."""
    own = arrays.shape(weights)
    while len(own) > len(shape) and own[-1] == 1:
        own = own[:-1]
    return arrays.broadcast_to(
        arrays.reshape(weights, (*own, *[1] * (len(shape) - len(own)))), shape
    )
