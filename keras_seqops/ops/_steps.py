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
    """Sets the padding to a value.

    Args:
        x: Padded data (batch, time, ...), or a `Padded`.
        lengths: The steps of each sequence, (batch,), for data padded at the end.
        mask: True on the real steps, (batch, time), for padding anywhere.
        value: What the padding holds. The data's dtype must be able to hold it.
        axis: The time axis of padded data. From 2 on, all axes before it are batch.

    Returns:
        A tensor like `x`.

    Example:

    >>> import keras
    >>> from keras_seqops import ops
    >>> y = ops.sequence_mask([[1, 2, 3], [4, 5, 6]], [2, 1], value=-1)
    >>> keras.ops.convert_to_numpy(y).tolist()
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
    """Takes the first step of each sequence.

    Args:
        x: Padded data (batch, time, ...), packed data (rows, ...), or a `Padded` or `Packed`.
        lengths: The steps of each sequence, (batch,), for data padded at the end.
        mask: True on the real steps, (batch, time), for padding anywhere.
        offsets: Where each packed sequence starts, and the last one ends: (batch + 1,).
        axis: The time axis of padded data. From 2 on, all axes before it are batch.

    Returns:
        (batch, ...), with 0 for an empty sequence.

    Example:

    >>> import keras
    >>> from keras_seqops import ops
    >>> y = ops.sequence_first([[1, 2, 3], [4, 5, 6]], mask=[[0, 1, 1], [0, 0, 0]])
    >>> keras.ops.convert_to_numpy(y).tolist()
    [2, 0]
    """
    given = read_sequences(x, lengths, mask, offsets, axis, any_axis=True)
    return row_each_spec(given) if is_symbolic(x) else given.reduce(_first)


@op
def sequence_last(
    x: Any, lengths: Any = None, *, mask: Any = None, offsets: Any = None, axis: int = 1
) -> Tensor:
    """Takes the last step of each sequence.

    Args:
        x: Padded data (batch, time, ...), packed data (rows, ...), or a `Padded` or `Packed`.
        lengths: The steps of each sequence, (batch,), for data padded at the end.
        mask: True on the real steps, (batch, time), for padding anywhere.
        offsets: Where each packed sequence starts, and the last one ends: (batch + 1,).
        axis: The time axis of padded data. From 2 on, all axes before it are batch.

    Returns:
        (batch, ...), with 0 for an empty sequence.

    Example:

    >>> import keras
    >>> from keras_seqops import ops
    >>> keras.ops.convert_to_numpy(ops.sequence_last([[1, 2, 3], [4, 5, 6]], [2, 3])).tolist()
    [2, 6]
    >>> keras.ops.convert_to_numpy(ops.sequence_last([1, 2, 3], offsets=[0, 2, 2, 3])).tolist()
    [2, 0, 3]
    """
    given = read_sequences(x, lengths, mask, offsets, axis, any_axis=True)
    return row_each_spec(given) if is_symbolic(x) else given.reduce(_last)


@op
def sequence_reverse(
    x: Any, lengths: Any = None, *, mask: Any = None, offsets: Any = None, axis: int = 1
) -> Tensor:
    """Reverses each sequence within its own places.

    Args:
        x: Padded data (batch, time, ...), packed data (rows, ...), or a `Padded` or `Packed`.
        lengths: The steps of each sequence, (batch,), for data padded at the end.
        mask: True on the real steps, (batch, time), for padding anywhere.
        offsets: Where each packed sequence starts, and the last one ends: (batch + 1,).
        axis: The time axis of padded data. From 2 on, all axes before it are batch.

    Returns:
        A tensor like `x`. Padding stays where it is.

    Example:

    >>> import keras
    >>> from keras_seqops import ops
    >>> keras.ops.convert_to_numpy(ops.sequence_reverse([[1, 2, 9], [4, 5, 6]], [2, 3])).tolist()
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
    """Moves each sequence within its own places, as for next-step labels.

    Args:
        x: Padded data (batch, time, ...), packed data (rows, ...), or a `Padded` or `Packed`.
        lengths: The steps of each sequence, (batch,), for data padded at the end.
        steps: How far to move. 1 turns `a b c` into `value a b`, and -1 into `b c value`.
        value: What the freed steps and the padding hold.
        mask: True on the real steps, (batch, time), for padding anywhere.
        offsets: Where each packed sequence starts, and the last one ends: (batch + 1,).
        axis: The time axis of padded data. From 2 on, all axes before it are batch.

    Returns:
        A tensor like `x`. No step crosses into another sequence.

    Example:

    >>> import keras
    >>> from keras_seqops import ops
    >>> y = ops.sequence_shift([1, 2, 3, 4, 5], offsets=[0, 3, 5], steps=-1, value=-100)
    >>> keras.ops.convert_to_numpy(y).tolist()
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
    """Closes the gaps in each sequence, and puts all its padding on one side.

    Args:
        x: Padded data (batch, time, ...), or a `Padded`.
        lengths: The steps of each sequence, (batch,), for data padded at the end.
        mask: True on the real steps, (batch, time), for padding anywhere.
        padding: `"post"` puts the padding after each sequence, `"pre"` before it.
        axis: The time axis of padded data, 1 or 0.
        value: What the padding holds. The data's dtype must be able to hold it.

    Returns:
        The values, like `x`, and their boolean mask.

    Example:

    >>> import keras
    >>> from keras_seqops import ops
    >>> values, mask = ops.sequence_align([[1, 9, 2]], mask=[[1, 0, 1]], padding="pre")
    >>> keras.ops.convert_to_numpy(values).tolist()
    [[0, 1, 2]]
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
