"""Between padded and packed data."""

from typing import Any

from keras_seqops._core import arguments
from keras_seqops._core.arguments import is_symbolic
from keras_seqops._core.results import Packed, Padded, as_int32, packed_spec, padded_spec
from keras_seqops._core.sequences import read_sequences
from keras_seqops._core.sizes import longest, packed_output, padded_output
from keras_seqops._core.symbolic import op
from keras_seqops._layout import padded
from keras_seqops._primitives.move import move
from keras_seqops._primitives.rows import lengths_of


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
    given = read_sequences(x, lengths, mask, None, axis)
    if is_symbolic(x):
        return packed_spec(given, size)
    source = given.layout()
    capacity = source.batch * source.capacity
    target = packed_output("lengths", lengths_of(source), source.batch, size, capacity)
    return Packed(move(given.x, source, target), as_int32(target.tensor))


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
    given = read_sequences(values, None, None, offsets, axis, "values")
    value = arguments.read_fill(value, given.dtype)
    if is_symbolic(values):
        return padded_spec(given, size, axis)
    source = given.layout()
    lengths = lengths_of(source)
    width = longest("unpack", lengths) if size is None else size
    target = padded_output("offsets[1:] - offsets[:-1]", lengths, source.batch, width, axis)
    # The move stops where each sequence does, so it need not wait for the lengths.
    moved = move(given.x, source, padded(source.batch, width, axis), value)
    return Padded(moved, as_int32(target.tensor))
