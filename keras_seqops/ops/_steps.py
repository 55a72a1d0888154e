"""Ops that pick or rearrange steps within the width that the input has."""

from typing import Any, Literal

from keras_seqops._backends import arrays
from keras_seqops._core import arguments
from keras_seqops._core.arguments import is_symbolic
from keras_seqops._core.results import row_each_spec, same_spec, spec
from keras_seqops._core.sequences import read_sequences
from keras_seqops._core.symbolic import op
from keras_seqops._layout import Layout, Tensor, padded, single
from keras_seqops._primitives.move import fill_padding, move, reverse, shift
from keras_seqops._primitives.rows import PaddedRows

Padding = Literal["post", "pre"]


@op
def sequence_mask(
    x: Any, lengths: Any = None, *, mask: Any = None, value: Any = 0, axis: int = 1
) -> Tensor:
    """Sets the padding of `x` to `value`, which the dtype of `x` must be able to hold.

    >>> show(sequence_mask([[1, 2, 3], [4, 5, 6]], [2, 1], value=-1))
    [[1, 2, -1], [4, -1, -1]]
    """
    x = arguments.read_data("x", x)
    if len(x.shape) == 1 or isinstance(lengths, int):
        raise ValueError(
            "`sequence_mask` takes data with a batch and a time axis, and one length per "
            f"sequence; received `x` of shape {tuple(x.shape)} and `lengths` {lengths!r}. For a "
            "boolean mask, as from `tf.sequence_mask`, use `lengths_to_mask(lengths, size)`."
        )
    given = read_sequences(x, lengths, mask, None, axis, any_axis=True)
    value = arguments.read_fill(value, given.dtype)
    return same_spec(given) if is_symbolic(x) else given.apply(fill_padding, value)


@op
def sequence_first(
    x: Any, lengths: Any = None, *, mask: Any = None, offsets: Any = None, axis: int = 1
) -> Tensor:
    """The first valid step of each sequence, shape (batch, ...); 0 for an empty one.

    >>> show(sequence_first([[1, 2, 3], [4, 5, 6]], mask=[[0, 1, 1], [0, 0, 0]]))
    [2, 0]
    """
    given = read_sequences(x, lengths, mask, offsets, axis, any_axis=True)
    return row_each_spec(given) if is_symbolic(x) else given.apply(_first)


@op
def sequence_last(
    x: Any, lengths: Any = None, *, mask: Any = None, offsets: Any = None, axis: int = 1
) -> Tensor:
    """The last valid step of each sequence, shape (batch, ...); 0 for an empty one.

    >>> show(sequence_last([[1, 2, 3], [4, 5, 6]], [2, 3]))
    [2, 6]
    >>> show(sequence_last([1, 2, 3, 4, 5], offsets=[0, 2, 2, 5]))
    [2, 0, 5]
    """
    given = read_sequences(x, lengths, mask, offsets, axis, any_axis=True)
    return row_each_spec(given) if is_symbolic(x) else given.apply(_last)


@op
def sequence_reverse(
    x: Any, lengths: Any = None, *, mask: Any = None, offsets: Any = None, axis: int = 1
) -> Tensor:
    """Reverses the valid steps of each sequence. Padding stays where it is.

    >>> show(sequence_reverse([[1, 2, 9], [4, 5, 6]], [2, 3]))
    [[2, 1, 9], [6, 5, 4]]
    """
    given = read_sequences(x, lengths, mask, offsets, axis, any_axis=True)
    return same_spec(given) if is_symbolic(x) else given.apply(reverse)


@op
def sequence_shift(
    x: Any,
    lengths: Any = None,
    *,
    steps: int = 1,
    value: Any = 0,
    mask: Any = None,
    offsets: Any = None,
    axis: int = 1,
) -> Tensor:
    """Moves each sequence `steps` later, within its own places.

    >>> show(sequence_shift([1, 2, 3, 4, 5], offsets=[0, 3, 5], steps=-1, value=-100))
    [2, 3, -100, 5, -100]
    """
    steps = arguments.read_shift("steps", steps)
    given = read_sequences(x, lengths, mask, offsets, axis, any_axis=True)
    value = arguments.read_fill(value, given.dtype)
    return same_spec(given) if is_symbolic(x) else given.apply(shift, steps, value)


@op
def sequence_align(
    x: Any,
    lengths: Any = None,
    *,
    mask: Any = None,
    padding: Padding = "post",
    axis: int = 1,
    value: Any = 0,
) -> tuple[Tensor, Tensor]:
    """Closes the gaps in each sequence and puts zeros after (`"post"`) or before (`"pre"`) it.

    Returns the values and their mask.

    >>> values, mask = sequence_align([[1, 9, 2]], mask=[[1, 0, 1]], padding="pre")
    >>> show(values), show(mask)
    ([[0, 1, 2]], [[False, True, True]])
    """
    to_end = arguments.read_choice("padding", padding, Padding) == "pre"
    given = read_sequences(x, lengths, mask, None, axis)
    value = arguments.read_fill(value, given.dtype)
    if is_symbolic(x):
        return same_spec(given), spec(given.x.shape[:2], "bool")
    source = given.layout()
    target = padded(source.batch, source.capacity, source.axis)
    sides = source._replace(backwards=to_end), target._replace(backwards=to_end)
    values = move(given.x, *sides, value)
    rows = PaddedRows(source)
    step = arrays.as_index(source.capacity) - 1 - rows.position if to_end else rows.position
    return values, step < rows.spread(rows.lengths)


def _first(x: Tensor, layout: Layout) -> Tensor:
    return move(x, layout, single(layout.batch))


def _last(x: Tensor, layout: Layout) -> Tensor:
    return _first(x, layout.from_end())
