"""Reads pandas tables and groups, without importing pandas."""

from typing import Any, NamedTuple

import numpy as np


def is_groupby(x: Any) -> bool:
    return hasattr(x, "ngroup")


def is_table(x: Any) -> bool:
    return hasattr(x, "columns") and hasattr(x, "iloc")


class Groups(NamedTuple):
    table: Any  # or one column
    order: np.ndarray  # of its rows, group by group
    lengths: np.ndarray

    def rows(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        return table_rows(name, self.table.iloc[self.order[start:stop]])


def read_groups(name: str, groups: Any) -> Groups:
    """In the order in which pandas goes through them. The keys are no features."""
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
        if columns == list(table.columns):
            named = [key if np.isscalar(key) else getattr(key, "key", None) for key in keys]
            columns = [column for column in columns if column not in named]
        table = table[columns]
    numbers = numbers.astype("int64")
    return Groups(table, np.argsort(numbers, kind="stable"), np.bincount(numbers))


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
