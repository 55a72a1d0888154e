"""The record of where sequences lie in a tensor, shared by the portable path and the kernels."""

import enum
from typing import Any, NamedTuple

Tensor = Any
# An int, or whatever the backend has for a dimension that is unknown while tracing.
Size = Any

INT32_MAX = 2**31 - 1


class Kind(enum.IntEnum):
    FULL = 0  # padded shape, every step valid
    LENGTHS = 1  # padded at the end
    MASK = 2  # padded anywhere
    OFFSETS = 3  # packed
    SINGLE = 4  # one row per sequence, and no time axis
    TABLE = 5  # each row names its partner row on the other side of a move, or -1


class Layout(NamedTuple):
    """One side of a move, or the steps of a reduction."""

    kind: Kind
    batch: Size
    shape: tuple[Size, ...]  # the leading axes of the data; the others make up a row
    tensor: Tensor = None  # the lengths, mask, offsets or table
    axis: int = 1  # the time axis, if padded
    in_range: bool = False  # `tensor` is known to need no clamping
    backwards: bool = False  # a move counts steps from the end of each sequence
    skip: Tensor = None  # steps of each sequence that a move passes over; not negative

    def from_end(self) -> "Layout":
        return self._replace(backwards=True)

    @property
    def capacity(self) -> Size:
        """Time steps if padded, rows otherwise."""
        return self.shape[self.axis] if len(self.shape) == 2 else self.shape[0]


def padded_shape(batch: Size, width: Size, axis: int) -> tuple[Size, Size]:
    return (batch, width) if axis == 1 else (width, batch)


def padded(batch: Size, width: Size, axis: int, lengths: Tensor = None) -> Layout:
    """An output padded at the end, from lengths that fit it."""
    kind = Kind.FULL if lengths is None else Kind.LENGTHS
    return Layout(kind, batch, padded_shape(batch, width, axis), lengths, axis, in_range=True)


def packed(batch: Size, rows: Size, offsets: Tensor) -> Layout:
    """A packed output, from offsets that fit it."""
    return Layout(Kind.OFFSETS, batch, (rows,), offsets, in_range=True)


def single(batch: Size) -> Layout:
    return Layout(Kind.SINGLE, batch, (batch,))
