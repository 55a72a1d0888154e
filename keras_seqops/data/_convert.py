"""Between a container of sequences and one padded or packed batch."""

from typing import Any

import numpy as np

from keras_seqops._core import arguments, rules
from keras_seqops._core.pairs import Packed, Padded, split_pairs
from keras_seqops._layout import INT32_MAX
from keras_seqops.data._read import is_ragged_tensor, read_described, read_ragged


def pad(sequences: Any, *, value: Any = 0, size: int | None = None) -> Padded:
    """Pads sequences at the end, into one array.

    Args:
        sequences: A list or generator of arrays or of lists, each with time first; a pandas Series
            or an Arrow column of lists; a pandas `groupby`, with a sequence for each group; a
            `tf.RaggedTensor`; or a torch nested tensor.
        value: What the padding holds. The data's dtype must be able to hold it.
        size: The width; by default that of the longest. A longer sequence is an error.

    Returns:
        `Padded(values, lengths)`, as NumPy arrays.

    Example:

    >>> from keras_seqops import data
    >>> values, lengths = data.pad([[1, 2], [], [3]], value=-1)
    >>> values.tolist(), lengths.tolist()
    ([[1, 2], [-1, -1], [3, -1]], [2, 0, 1])
    """
    size = arguments.read_size(size)
    rows, lengths = read_ragged("sequences", sequences)
    width = int(lengths.max(initial=0)) if size is None else size
    rules.lengths_in_size("lengths", lengths, width)
    fill = arguments.read_fill(value, rows.dtype.name)
    values = np.full((len(lengths), width, *rows.shape[1:]), fill, rows.dtype)
    values[np.arange(width) < lengths[:, None]] = rows
    return Padded(values, lengths.astype("int32"))


def pack(sequences: Any, *, size: int | None = None) -> Packed:
    """Puts sequences end to end, in one array.

    Args:
        sequences: As for `pad`.
        size: The number of rows; those past the last sequence are zeros. By default it is exact.
            More steps than that are an error.

    Returns:
        `Packed(values, offsets)`, as NumPy arrays.

    Example:

    >>> from keras_seqops import data
    >>> values, offsets = data.pack([[1, 2], [], [3]], size=4)
    >>> values.tolist(), offsets.tolist()
    ([1, 2, 3, 0], [0, 2, 2, 3])
    """
    size = arguments.read_size(size)
    ragged = read_ragged("sequences", sequences)
    rules.total_in_size("sequences", ragged.lengths, INT32_MAX if size is None else size)
    rows = ragged.rows
    spare = np.zeros((0 if size is None else size - len(rows), *rows.shape[1:]), rows.dtype)
    return Packed(np.concatenate([rows, spare]), ragged.offsets.astype("int32"))


def to_list(
    x: Any, lengths: Any = None, *, mask: Any = None, offsets: Any = None, axis: int = 1
) -> list[np.ndarray]:
    """Cuts a batch into its sequences, without their padding.

    Args:
        x: An array or a tensor, padded or packed; or `Padded` or `Packed`.
        lengths: The steps of each sequence, (batch,), for data padded at the end.
        mask: True on the real steps, (batch, time), for padding anywhere. A Keras mask is not read.
        offsets: Where each packed sequence starts, and the last one ends: (batch + 1,).
        axis: The time axis of padded data, 1 or 0.

    Returns:
        A list of NumPy arrays, each (length, ...).

    Example:

    >>> from keras_seqops import data
    >>> data.to_list([[1, 2, 0], [0, 0, 3]], mask=[[1, 1, 0], [0, 0, 1]])
    [array([1, 2]), array([3])]
    """
    given = {"x": x, "lengths": lengths, "mask": mask, "offsets": offsets}
    if not is_ragged_tensor(x):
        ragged = read_described(**split_pairs("to_list", given, given), axis=axis)
    elif lengths is None and mask is None and offsets is None:
        ragged = read_ragged("x", x)
    else:
        raise ValueError("A ragged or nested tensor has its lengths; received others as well.")
    return np.split(ragged.rows.copy(), ragged.offsets[1:])[:-1]
