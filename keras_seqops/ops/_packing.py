"""Between padded and packed data."""

from typing import Any, NamedTuple

from keras_seqops._backends import backend
from keras_seqops._core import arguments
from keras_seqops._core.arguments import is_symbolic
from keras_seqops._core.move import move
from keras_seqops._core.rows import lengths_of
from keras_seqops._core.sequences import read_sequences
from keras_seqops._core.sizes import longest, packed_output, padded_output
from keras_seqops._core.symbolic import offsets_spec, op, rows_spec, spec
from keras_seqops._dtypes import has_no_bits_set
from keras_seqops._layout import Layout, Tensor, padded


class Padded(NamedTuple):
    """`values` (batch, time, ...), padded at the end, and their int32 `lengths` (batch,)."""

    values: Tensor
    lengths: Tensor


class Packed(NamedTuple):
    """`values` (rows, ...) and int32 `offsets` (batch + 1,): where the sequences start and end."""

    values: Tensor
    offsets: Tensor


@op
def pack(
    x: Any, lengths: Any = None, *, mask: Any = None, size: int | None = None, axis: int = 1
) -> Packed:
    """Drops the padding and puts the sequences end to end.

    `size` is the number of rows; those past the last sequence are zeros. Without it the result is
    exact, or has batch * time rows under a compiler that needs static shapes.

    >>> values, offsets = pack([[1, 2, 9], [3, 9, 9]], [2, 1])
    >>> show(values), show(offsets)
    ([1, 2, 3], [0, 2, 3])
    """
    size = arguments.read_size(size)
    x, source = read_sequences(x, lengths, mask, None, axis)
    if is_symbolic(x):
        return packed_spec(x, source, size)
    capacity = source.batch * source.capacity
    target = packed_output("lengths", lengths_of(source), source.batch, size, capacity)
    return Packed(move(x, source, target), target.tensor)


@op
def unpack(
    values: Any, offsets: Any, *, size: int | None = None, value: Any = 0, axis: int = 1
) -> Padded:
    """Pads packed sequences at the end with `value`, to `size` steps or to the longest.

    A compiler that needs static shapes needs `size`.

    >>> values, lengths = unpack([1, 2, 3], [0, 2, 3], size=3, value=-1)
    >>> show(values), show(lengths)
    ([[1, 2, -1], [3, -1, -1]], [2, 1])
    """
    if offsets is None:
        raise TypeError("`offsets` must have shape (batch + 1,); received None.")
    size, axis = arguments.read_size(size), arguments.read_time_axis(axis)
    values, source = read_sequences(values, None, None, offsets, axis, "values")
    value = arguments.read_fill(value, backend.dtype(values))
    if is_symbolic(values):
        return padded_spec(values, source, size, axis)
    lengths = lengths_of(source)
    width = longest("unpack", lengths) if size is None else size
    target = padded_output("offsets[1:] - offsets[:-1]", lengths, source.batch, width, axis)
    # A move leaves zeros where no step arrives, so then it need not wait for the lengths.
    outline = padded(source.batch, width, axis) if has_no_bits_set(value) else target
    return Padded(move(values, source, outline, value), target.tensor)


def packed_spec(x: Tensor, source: Layout, rows: int | None) -> Packed:
    return Packed(rows_spec((rows,), x, source), offsets_spec(source.batch))


def padded_spec(x: Tensor, source: Layout, width: int | None, axis: int) -> Padded:
    shape = padded(source.batch, width, axis).shape
    return Padded(rows_spec(shape, x, source), spec((source.batch,), "int32"))
