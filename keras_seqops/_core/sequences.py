"""Reads data with its lengths, mask or offsets.

Reading only checks, so it serves symbolic tensors too. `Sequences.layout` then computes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from keras_seqops._backends import arrays
from keras_seqops._core import arguments, rules
from keras_seqops._core.arguments import Counts, differ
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
    def features(self) -> tuple[int | None, ...]:
        return arrays.static_shape(self.x)[1 if self.is_packed else 2 :]

    def layout(self) -> Layout:
        shape = arrays.shape(self.x)
        if self.is_packed:
            return offsets_layout(self.index, shape[0])
        whole = padded(shape[1 - self.axis], shape[self.axis], self.axis)
        if self.kind is Kind.FULL:
            return whole
        if self.kind is Kind.MASK:
            mask = arrays.with_shape(as_mask(self.index), whole.shape)
            return whole._replace(kind=Kind.MASK, tensor=mask)
        lengths = arrays.with_shape(self.index.tensor(), (whole.batch,))
        return whole._replace(kind=Kind.LENGTHS, tensor=lengths, in_range=self.index.in_range)


def read_sequences(
    x: Any, lengths: Any, mask: Any, offsets: Any, axis: Any, name: str = "x"
) -> Sequences:
    require_at_most_one(lengths, mask, offsets)
    axis = arguments.read_time_axis(axis)
    x = arguments.read_data(name, x)
    static, rank = arrays.static_shape(x), 2 if offsets is None else 1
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
    kind, index, batch = Kind.FULL, None, static[1 - axis]
    if mask is not None:
        kind, index = Kind.MASK, read_mask(mask, static[:2])
    elif lengths is not None:
        lengths = arguments.read_vector("lengths", lengths, batch)
        kind = Kind.LENGTHS
        index = arguments.read_counts("lengths", lengths, rules.lengths_in_width, shape[axis])
    return Sequences(x, kind, index, axis, batch, static[axis])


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
    shape = arrays.static_shape(mask)
    if len(shape) != 2 or differ(shape[0], expected[0]) or differ(shape[1], expected[1]):
        raise ValueError(
            f"`mask` must have the two axes of batch and time, {expected}; received {shape}."
        )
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
