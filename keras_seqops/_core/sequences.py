"""Reads data with its lengths, mask or offsets.

Reading only checks, so it serves symbolic tensors too. `Sequences.layout` then computes.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from keras_seqops._backends import arrays
from keras_seqops._core import arguments, cuts, rules
from keras_seqops._core.arguments import OFFSETS_HINT, Counts, SymbolicOffsets, differ
from keras_seqops._layout import INT32_MAX, Kind, Layout, Size, Tensor, padded


class Sequences(NamedTuple):
    x: Tensor
    kind: Kind
    index: Any  # the mask, or the `Counts` of lengths or offsets
    axis: int
    batch: int | None
    capacity: int | None  # time steps if padded, rows otherwise

    @property
    def is_packed(self) -> bool:
        return self.kind is Kind.OFFSETS

    @property
    def dtype(self) -> str:
        return arrays.dtype(self.x)

    @property
    def rank(self) -> int:
        """The number of axes before the features."""
        return 1 if self.is_packed else max(self.axis + 1, 2)

    @property
    def batch_axes(self) -> tuple[int | None, ...]:
        return (self.batch,) if self.axis < 2 else arrays.static_shape(self.x)[: self.axis]

    @property
    def features(self) -> tuple[int | None, ...]:
        return arrays.static_shape(self.x)[self.rank :]

    def layout(self) -> Layout:
        """Of `folded(x)`."""
        shape = arrays.shape(self.x)
        if self.is_packed:
            return offsets_layout(self.index, shape[0])
        if self.axis < 2:
            whole = padded(shape[1 - self.axis], shape[self.axis], self.axis)
        else:
            whole = padded(math.prod(shape[: self.axis]), shape[self.axis], 1)
        if self.kind is Kind.FULL:
            return whole
        if self.kind is Kind.MASK:
            return whole._replace(kind=Kind.MASK, tensor=self.for_each_step(as_mask(self.index)))
        if self.axis < 2:
            lengths = arrays.with_shape(self.index.tensor(), (whole.batch,))
        else:
            lengths = self.folded(_stretched(self.index.integers(), shape[: self.axis]))
        return whole._replace(kind=Kind.LENGTHS, tensor=lengths, in_range=self.index.in_range)

    def cut(self) -> Tensor:
        """The packed sequences that a `size` has cut, or None if there can be none."""
        if not self.is_packed or self.index.in_range:
            return None
        return cuts.beyond_rows(self.index.tensor(), arrays.shape(self.x)[0])

    def for_each_step(self, per_step: Tensor) -> Tensor:
        """A mask or weights, in the shape of the layout."""
        shape = arrays.shape(self.x)[: self.rank]
        if self.axis < 2:
            return arrays.with_shape(per_step, shape)
        if len(per_step.shape) == 2:
            per_step = arrays.with_shape(per_step, (shape[0], shape[-1]))
        return self.folded(_stretched(per_step, shape))

    def folded(self, x: Tensor) -> Tensor:
        """With one batch axis, which is all that the primitives know."""
        if self.axis < 2:
            return x
        shape = arrays.shape(x)
        return arrays.reshape(x, (math.prod(shape[: self.axis]), *shape[self.axis :]))

    def apply(self, function: Callable[..., Tensor], *options: Any) -> Tensor:
        """`function(x, layout, *options)`, whose result has the batch first unless time is."""
        result = function(self.folded(self.x), self.layout(), *options)
        if self.axis < 2:
            return result
        batch_axes = arrays.shape(self.x)[: self.axis]
        return arrays.reshape(result, (*batch_axes, *arrays.shape(result)[1:]))

    def reduce(self, function: Callable[..., Tensor], *options: Any) -> Tensor:
        """The same, for a result with one row for each sequence."""
        return cuts.with_nan(self.apply(function, *options), self.cut())


def _stretched(x: Tensor, shape: tuple[Size, ...]) -> Tensor:
    """`x` repeated over the axes after its first that it leaves out."""
    first, *others = arrays.shape(x)
    missing = len(shape) - 1 - len(others)
    return arrays.broadcast_to(arrays.reshape(x, (first, *[1] * missing, *others)), shape)


def read_sequences(
    x: Any,
    lengths: Any,
    mask: Any,
    offsets: Any,
    axis: Any,
    name: str = "x",
    any_axis: bool = False,
) -> Sequences:
    require_at_most_one(lengths, mask, offsets)
    x = arguments.read_data(name, x)
    static = arrays.static_shape(x)
    if any_axis and offsets is None and arguments.read_int("axis", axis) not in (0, 1):
        axis = arguments.read_axis("axis", axis, len(static))
    else:
        axis = arguments.read_time_axis(axis)
    rank = max(axis + 1, 2) if offsets is None else 1
    if len(static) < rank:
        expected = (
            ["(time, batch, ...)", "(batch, time, ...)"][axis] if rank == 2 else "(rows, ...)"
        )
        raise ValueError(f"`{name}` must have shape {expected}; received {static}.")
    shape = arrays.shape(x)[:rank]
    require_indexable(shape)
    if offsets is not None:
        offsets = read_offsets(offsets, shape[0], rules.offsets_in_rows)
        return Sequences(x, Kind.OFFSETS, offsets, 1, batch_of(offsets), static[0])
    kind, index, batch = Kind.FULL, None, static[int(axis == 0)]
    if mask is not None:
        kind, index = Kind.MASK, read_mask(mask, static[:rank])
    elif lengths is not None:
        kind, lengths = Kind.LENGTHS, _read_lengths(lengths, static[:axis] or (batch,))
        index = arguments.read_counts("lengths", lengths, rules.lengths_in_width, shape[axis])
    return Sequences(x, kind, index, axis, batch, static[axis])


def _read_lengths(lengths: Any, batch_axes: tuple[int | None, ...]) -> Tensor:
    if isinstance(lengths, SymbolicOffsets):
        raise ValueError(
            f"`lengths` must have one entry for each sequence, not offsets.{OFFSETS_HINT}"
        )
    if len(batch_axes) == 1:
        return arguments.read_vector("lengths", lengths, batch_axes[0])
    lengths = arguments.read_integers("lengths", lengths)
    shape = arrays.static_shape(lengths)
    if not (_fits(shape, batch_axes[:1]) or _fits(shape, batch_axes, range(1, len(batch_axes)))):
        raise ValueError(
            f"`lengths` must have the axes before time, {batch_axes}, or only the first; "
            f"received {shape}. A mask goes in `mask`, or is boolean."
        )
    return lengths


def _fits(
    shape: tuple[int | None, ...], expected: tuple[int | None, ...], may_be_one: range = range(0)
) -> bool:
    return len(shape) == len(expected) and not any(
        differ(a, b) and not (a == 1 and axis in may_be_one)
        for axis, (a, b) in enumerate(zip(shape, expected, strict=True))
    )


def require_steps(name: str, x: Tensor, expected: tuple[int | None, ...]) -> None:
    """One entry for each step. The axes between the first and time may be 1, or left out."""
    shape, between = arrays.static_shape(x), range(1, len(expected) - 1)
    ends = (expected[0], expected[-1])
    if not (_fits(shape, expected, between) or (between and _fits(shape, ends))):
        axes = {1: "one axis, of rows", 2: "the two axes of batch and time"}.get(
            len(expected), f"shape {ends} or all axes up to time"
        )
        raise ValueError(f"`{name}` must have {axes}, {expected}; received {shape}.")


def read_offsets(offsets: Any, rows: Size, rule: Callable[..., None]) -> Counts:
    offsets = arguments.read_vector("offsets", offsets)
    if arrays.static_shape(offsets)[0] == 0:
        raise ValueError("`offsets` must have shape (batch + 1,), starting with 0; received (0,).")
    return arguments.read_counts("offsets", offsets, rule, rows)


def batch_of(offsets: Counts) -> int | None:
    return None if offsets.size is None else offsets.size - 1


def offsets_layout(offsets: Counts, rows: Size) -> Layout:
    tensor = offsets.tensor()
    batch = arrays.shape(tensor)[0] - 1
    return Layout(Kind.OFFSETS, batch, (rows,), tensor, in_range=offsets.in_range)


def read_mask(mask: Any, expected: tuple[int | None, ...] = (None, None)) -> Tensor:
    mask = arguments.as_array("mask", mask)
    require_steps("mask", mask, expected)
    if arrays.dtype(mask) != "bool":
        arguments.verify(rules.zero_or_one, "mask", mask)
    return mask


def as_mask(mask: Tensor) -> Tensor:
    return arrays.cast(arrays.convert(mask if arrays.is_tensor(mask) else mask != 0), "bool")


def require_at_most_one(lengths: Any, mask: Any, offsets: Any) -> None:
    given = {"lengths": lengths, "mask": mask, "offsets": offsets}
    names = [f"`{name}`" for name, value in given.items() if value is not None]
    if len(names) > 1:
        raise ValueError(
            f"Give at most one of `lengths`, `mask` and `offsets`; received {' and '.join(names)}."
        )


def require_indexable(shape: tuple[Size, ...]) -> None:
    """Rows are numbered in int32."""
    rows = 1
    for size in shape:
        rows *= size if isinstance(size, int) else 1
    if rows > INT32_MAX:
        raise ValueError(
            f"A tensor may hold at most {INT32_MAX} steps, padding included; received {shape}."
        )
