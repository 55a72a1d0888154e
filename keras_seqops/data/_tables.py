"""Reads pandas tables and groups, without importing pandas."""

import copy
import dataclasses
from typing import Any

import numpy as np


def is_groupby(x: Any) -> bool:
    return hasattr(x, "ngroup")


def is_pandas(x: Any) -> bool:
    return hasattr(x, "iloc")


def is_table(x: Any) -> bool:
    return hasattr(x, "columns") and hasattr(x, "iloc")


@dataclasses.dataclass
class Groups:
    table: Any  # or one column
    order: np.ndarray  # of its rows, group by group
    lengths: np.ndarray
    keys: Any  # an index

    def rows(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        return table_rows(name, self.table.iloc[self.order[start:stop]])

    def taken(self, numbers: np.ndarray) -> "Groups":
        lengths, starts = self.lengths[numbers], (self.lengths.cumsum() - self.lengths)[numbers]
        rows = np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum())
        return Groups(self.table, self.order[rows], lengths, self.keys[numbers])


def read_groups(name: str, groups: Any) -> Groups:
    """Those of `groups.size()`, in its order. A key is no feature, unless it is selected."""
    keys = groups.keys if isinstance(groups.keys, list) else [groups.keys]
    numbers = groups.ngroup().to_numpy(dtype="float64", na_value=-1)
    if (missing := int((numbers < 0).sum())) > 0:
        names = [key if isinstance(key, str) else getattr(key, "name", None) for key in keys]
        raise ValueError(
            f"`{name}` has {missing} rows whose key {', '.join(map(repr, names))} is missing, so "
            "they are in no sequence. Drop or fill them first."
        )
    table = groups.obj
    if is_table(table):
        columns = list(groups.head(0).columns)
        if getattr(groups, "_selection", None) is None and columns == list(table.columns):
            own = [next((x for x in columns if _is_key(key, x, table[x])), None) for key in keys]
            columns = [column for column in columns if column not in own]
        table = table[columns]
    indexed = copy.copy(groups)
    indexed.as_index = True
    sizes = indexed.size()
    # `ngroup` skips the empty groups, but numbers the others in the same order.
    return Groups(table, np.argsort(numbers, kind="stable"), sizes.to_numpy("int64"), sizes.index)


def _is_key(key: Any, label: Any, column: Any) -> bool:
    """A key is a label, a `Grouper`, or values for each row."""
    if not hasattr(key, "shape") or key.shape == ():
        return bool(getattr(key, "key", key) == label)
    if is_pandas(key):
        same = key if key.index.equals(column.index) else key.reindex(column.index)
        return key.name == label and np.array_equal(same, column)
    return np.array_equal(key, column)


def table_rows(name: str, table: Any) -> np.ndarray:
    """With a dtype that holds all of its columns."""
    columns = table.items() if is_table(table) else [(table.name, table)]
    arrays = [_column(name, label, column) for label, column in columns]
    if not arrays:
        raise ValueError(f"`{name}` has no column but its keys.")
    return np.stack(arrays, 1) if is_table(table) else arrays[0]


def _column(name: str, label: Any, column: Any) -> np.ndarray:
    dtype = getattr(column.dtype, "numpy_dtype", column.dtype)
    if not isinstance(dtype, np.dtype) or dtype.kind not in "biuf":
        if (
            column.dtype == object
            and len(column)
            and np.asarray(column.iloc[0]).dtype.kind in "biuf"
        ):
            return np.stack(list(column))  # numbers as objects, or a vector for each step
        raise TypeError(
            f"`{name}` must hold numbers only, but its column {label!r} holds {column.dtype}. "
            "Encode it, or select the other columns."
        )
    if dtype.kind != "f" and column.hasnans:
        raise ValueError(f"`{name}` has missing values in its column {label!r}. Fill them first.")
    return column.to_numpy(dtype, **({"na_value": np.nan} if dtype.kind == "f" else {}))
