"""Matches the pandas objects of one data set by their labels, as pandas itself would."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from keras_seqops._core.pairs import PAIRS
from keras_seqops.data._tables import Groups, is_groupby, is_pandas, is_table, read_groups


def aligned(parts: dict[str, Any]) -> list[Any]:
    """The parts, with each pandas object in the order of the first `groupby`, or else of the first.

    A `groupby` becomes `Groups`.
    """
    leaves: list[Any] = []

    def read(name: str, x: Any) -> Any:
        leaves.append(read_groups(name, x) if is_groupby(x) else x)
        return leaves[-1]

    parts = {name: map_named(read, name, part) for name, part in parts.items()}
    groups = next((x for x in leaves if isinstance(x, Groups)), None)
    first: Any = next(filter(is_pandas, leaves), None)

    def align(name: str, x: Any) -> Any:
        if isinstance(x, Groups):
            return x if groups is None or x is groups else _like_groups(name, x, groups)
        if not is_pandas(x):
            return x
        return (
            _like_rows(name, x, first.index) if groups is None else _by_keys(name, x, groups.keys)
        )

    return [map_named(align, name, part) for name, part in parts.items()]


def map_named(function: Any, name: str, part: Any) -> Any:
    """`function(name, leaf)` for the leaves of dicts and tuples. None stays."""
    if isinstance(part, Mapping):
        return {key: map_named(function, f"{name}[{key!r}]", x) for key, x in part.items()}
    if isinstance(part, tuple) and not isinstance(part, PAIRS):
        return tuple(map_named(function, f"{name}[{i}]", x) for i, x in enumerate(part))
    return None if part is None else function(name, part)


def with_columns_alike(name: str, items: Iterable[Any]) -> Iterator[Any]:
    """Tables get the order of columns that the first one has."""
    columns = None
    for i, item in enumerate(items):
        if is_table(item):
            columns = item.columns if columns is None else columns
            if set(item.columns) != set(columns):
                raise ValueError(
                    f"`{name}[{i}]` must have the columns {list(columns)}, as the first table has; "
                    f"received {list(item.columns)}."
                )
            item = item if item.columns.equals(columns) else item[columns]
        yield item


def _counts_rows(index: Any) -> bool:
    """Whether it is the index that pandas gives a table which has none."""
    is_numbered = index.dtype.kind in "iu" and np.array_equal(index, np.arange(len(index)))
    return is_numbered and index.names == [None]


def _by_keys(name: str, x: Any, keys: Any) -> Any:
    names = list(keys.names)
    if is_table(x) and set(names) < set(x.columns):
        x = x.drop(columns=names) if set(x.index.names) == set(names) else x.set_index(names)
    index = _with_levels_of(keys, x.index)
    holds = keys.isin(index) if index.nlevels == keys.nlevels else np.zeros(len(keys), bool)
    is_named = None not in names and list(index.names) == names
    if _counts_rows(index) and len(x) == len(keys):
        if holds.all() and not np.array_equal(index, keys):
            raise _ambiguous(name, "the keys of the groups")
        return x
    if not (is_named or holds.any()) or (_counts_rows(index) and not holds.all()):
        return x
    return x.iloc[_places(name, index, keys)]


def _like_rows(name: str, x: Any, labels: Any) -> Any:
    """Beside a Series or table whose index is `labels`."""
    index = _with_levels_of(labels, x.index)
    if index.equals(labels) or index.nlevels != labels.nlevels:
        return x
    holds = labels.isin(index)
    if (_counts_rows(index) or _counts_rows(labels)) and len(index) == len(labels):
        if holds.all():
            raise _ambiguous(name, "the labels of the first table")
        return x
    return x.iloc[_places(name, index, labels)] if holds.any() else x


def _like_groups(name: str, x: Groups, first: Groups) -> Groups:
    index = _with_levels_of(first.keys, x.keys)
    if not index.equals(first.keys):
        is_alike = index.nlevels == first.keys.nlevels
        if not (index.names == first.keys.names or (is_alike and first.keys.isin(index).any())):
            return x
        x = x.taken(_places(name, index, first.keys))
    if x.table.index.is_unique and np.array_equal(x.lengths, first.lengths):
        # The same rows, as when one table was sorted by time and the other was not.
        rows = x.table.index.get_indexer(first.table.index[first.order])
        numbers = np.full(len(x.table) + 1, -1)
        numbers[x.order] = np.repeat(np.arange(len(x.lengths)), x.lengths)
        is_same = np.array_equal(numbers[rows], numbers[x.order]) and len(set(rows)) == len(rows)
        if is_same and not np.array_equal(rows, x.order):
            return Groups(x.table, rows, x.lengths, x.keys)
    return x


def _with_levels_of(keys: Any, index: Any) -> Any:
    is_alike = keys.nlevels > 1 and None not in keys.names and set(index.names) == set(keys.names)
    return index.reorder_levels(keys.names) if is_alike else index


def _places(name: str, index: Any, keys: Any) -> np.ndarray:
    if len(missing := keys[~keys.isin(index)]):
        raise ValueError(
            f"`{name}` is matched by its index, which lacks {len(missing)} of {len(keys)} keys, "
            f"such as {missing[:3].tolist()}. To count by position, pass `.to_numpy()`."
        )
    rows = np.flatnonzero(index.isin(keys))
    if len(repeated := index[rows][index[rows].duplicated()]):
        raise ValueError(
            f"`{name}` is matched by its index, which has the key {repeated.tolist()[0]!r} more "
            "than once. Give it one row for each key, or group it too."
        )
    return rows[index[rows].get_indexer(keys)]


def _ambiguous(name: str, what: str) -> Exception:
    return ValueError(
        f"The index of `{name}` may hold {what} or only number its rows, and the orders differ. "
        "Name both indexes alike to match by label, or pass `.to_numpy()` to count by position."
    )
