"""Reads any container of sequences into rows and lengths, without importing its library."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_seqops._core import arguments, rules
from keras_seqops._core.pairs import Packed, Padded
from keras_seqops._core.sequences import read_mask, read_offsets, require_at_most_one
from keras_seqops.data._labels import with_columns_alike
from keras_seqops.data._tables import Groups, is_groupby, is_table, read_groups, table_rows

_NUMBERS = np.ndarray, list, tuple, int, float, np.generic


class Strings:
    """An input of a model that takes strings. Anywhere else they are a mistake."""

    def __init__(self, strings: Iterable[Any]) -> None:
        self.strings = list(strings)


class Ragged(NamedTuple):
    rows: np.ndarray
    lengths: np.ndarray  # int64

    @property
    def offsets(self) -> np.ndarray:
        return np.concatenate([[0], self.lengths.cumsum()])


def read_ragged(name: str, sequences: Any) -> Ragged:
    if isinstance(sequences, Padded):
        return read_described(sequences.values, lengths=sequences.lengths)
    if isinstance(sequences, Packed):
        return read_described(sequences.values, offsets=sequences.offsets)
    if is_groupby(sequences):
        sequences = read_groups(name, sequences)
    if isinstance(sequences, Groups):
        return Ragged(sequences.rows(name), sequences.lengths)
    if hasattr(getattr(sequences, "dtype", None), "pyarrow_dtype"):  # pandas, backed by Arrow
        sequences = getattr(sequences, "array", sequences).__arrow_array__()
    if is_arrow(sequences):
        return _from_arrow(name, sequences)
    if hasattr(sequences, "row_splits"):
        rows, lengths = sequences.values, np.diff(sequences.row_splits.numpy()).astype("int64")
        is_nested = hasattr(rows, "row_splits")
        return Ragged(
            _uniform(name, read_ragged(name, rows)) if is_nested else rows.numpy(), lengths
        )
    if getattr(sequences, "is_nested", False):
        sequences = sequences.unbind()  # unlike its values and offsets, this skips any gaps
    if (
        isinstance(sequences, (Mapping, str))
        or not isinstance(sequences, Iterable)
        or hasattr(sequences, "columns")
    ):
        raise TypeError(
            f"`{name}` must be a list or one column of sequences; received a "
            f"{type(sequences).__name__}."
        )
    return _from_items(name, sequences)


def read_described(
    x: Any, lengths: Any = None, mask: Any = None, offsets: Any = None, axis: int = 1
) -> Ragged:
    """Padded or packed data, checked as the ops check it."""
    require_at_most_one(lengths, mask, offsets)
    x, axis = to_array("x", x), arguments.read_time_axis(axis)
    if x.ndim < (2 if offsets is None else 1):
        expected = "(batch, time, ...)" if offsets is None else "(rows, ...)"
        raise ValueError(f"`x` must have shape {expected}; received {x.shape}.")
    if offsets is not None:
        given = read_offsets(to_array("offsets", offsets), len(x), rules.offsets_in_rows).given
        ends = np.rint(given).astype("int64").ravel()
        return Ragged(x[: ends[-1]], np.diff(ends))
    valid = np.ones(x.shape[:2], bool)
    if mask is not None:
        valid = read_mask(to_array("mask", mask), x.shape[:2]) != 0
    x, valid = (x, valid) if axis == 1 else (x.swapaxes(0, 1), valid.T)
    if lengths is not None:
        lengths = arguments.read_vector("lengths", to_array("lengths", lengths), len(x))
        rules.lengths_in_width("lengths", lengths, x.shape[1])
        valid = np.arange(x.shape[1]) < np.rint(lengths).reshape(-1, 1)
    return Ragged(x[valid], valid.sum(1))


def to_array(name: str, x: Any) -> np.ndarray:
    """A rectangular array of numbers, from a list or from the tensor of any framework."""
    if isinstance(x, Strings):
        return np.array(x.strings, object)
    if is_table(x):
        return table_rows(name, x)
    if hasattr(x, "detach"):
        x = x.detach().cpu()
        if "bfloat16" in str(x.dtype):  # which torch cannot hand to NumPy
            return x.float().numpy().astype("bfloat16")
        return x.numpy()
    if np.ma.is_masked(x):
        raise TypeError(f"`{name}` is a masked array. Drop or fill its masked steps first.")
    try:
        array = np.asarray(x)
        while array.dtype == object and array.size and isinstance(array.flat[0], _NUMBERS):
            array, nested = np.asarray(array.tolist()), array  # as Parquet and polars give steps
            if array.shape == nested.shape:
                break
    except ValueError as error:
        raise ValueError(f"`{name}` must have steps of one shape.") from error
    if array.dtype.kind in "OSU" and array.size:
        raise TypeError(f"`{name}` must hold numbers only; received {x!r:.80}.")
    return array


def is_ragged_tensor(x: Any) -> bool:
    return hasattr(x, "row_splits") or getattr(x, "is_nested", False)


def is_arrow(x: Any) -> bool:
    return type(x).__module__.startswith("pyarrow") and hasattr(x, "null_count")


def _from_items(name: str, sequences: Iterable[Any]) -> Ragged:
    items = []
    for i, item in enumerate(with_columns_alike(name, sequences)):
        # The checks below would take seconds for a million arrays.
        if type(item) is np.ndarray and item.ndim and item.dtype.kind in "biuf":
            items.append(item)
            continue
        if (
            item is None
            or np.isscalar(item)
            or getattr(item, "shape", None) == ()
            or not isinstance(item, Iterable)
        ):
            raise TypeError(
                f"`{name}[{i}]` must be a sequence, or [] for an empty one; received {item!r:.80}."
            )
        items.append(to_array(f"{name}[{i}]", item))
    lengths = np.array([len(item) for item in items], "int64")
    # An empty list has neither the dtype nor the features of the others.
    telling = {i: item for i, item in enumerate(items) if len(item)}
    if not telling:
        return Ragged(max(items, key=np.ndim, default=np.zeros(0, "float32")), lengths)
    first = next(iter(telling))
    for i, item in telling.items():
        if item.shape[1:] != items[first].shape[1:]:
            raise ValueError(
                f"`{name}[{i}]` must have steps of shape {items[first].shape[1:]}, as "
                f"`{name}[{first}]` has; received {item.shape[1:]}. Time must be the first axis."
            )
    return Ragged(np.concatenate(list(telling.values())), lengths)


def _from_arrow(name: str, column: Any) -> Ragged:
    if not is_arrow_list(column):
        raise TypeError(f"`{name}` must be a column of lists; received one of {column.type}.")
    _require_no_null(name, column)
    chunks = (column.chunks or [column.combine_chunks()]) if hasattr(column, "chunks") else [column]
    parts = [_from_arrow_chunk(name, chunk) for chunk in chunks]
    rows = [part.rows for part in parts if len(part.rows)] or [parts[0].rows]
    return Ragged(np.concatenate(rows), np.concatenate([part.lengths for part in parts]))


def _from_arrow_chunk(name: str, chunk: Any) -> Ragged:
    values = chunk.flatten()  # unlike `values`, this respects a slice
    lengths = chunk.value_lengths().to_numpy().astype("int64")
    if is_arrow_list(values):
        return Ragged(_uniform(name, _from_arrow(name, values)), lengths)
    _require_no_null(name, values)
    return Ragged(to_array(name, values.to_numpy(zero_copy_only=False)), lengths)


def is_arrow_list(column: Any) -> bool:
    return hasattr(column.type, "value_field")


def _require_no_null(name: str, column: Any) -> None:
    if column.null_count:
        raise ValueError(
            f"`{name}` holds {column.null_count} nulls. Drop or fill them first; "
            "[] is an empty sequence."
        )


def _uniform(name: str, steps: Ragged) -> np.ndarray:
    """An inner level of lists, as the features of each step."""
    sizes = np.unique(steps.lengths)
    if len(sizes) > 1:
        raise ValueError(
            f"`{name}` must have steps of one shape; received sizes {sizes[0]} and {sizes[-1]}."
        )
    return steps.rows.reshape(len(steps.lengths), sizes.sum(), *steps.rows.shape[1:])
