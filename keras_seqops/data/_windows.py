"""Goes through samples a window at a time, so that no copy of them all is needed."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from keras_seqops._core.pairs import PAIRS, Packed
from keras_seqops.data._labels import with_columns_alike
from keras_seqops.data._read import is_arrow, is_ragged_tensor, read_ragged
from keras_seqops.data._tables import Groups, is_pandas

_END = object()


def _children(x: Any) -> list[Any] | None:
    if isinstance(x, Mapping):
        return list(x.values())
    return list(x) if isinstance(x, tuple) and not isinstance(x, PAIRS) else None


def count_of(x: Any) -> int | None:
    if (children := _children(x)) is not None:
        return next(filter(None, map(count_of, children)), None)
    if isinstance(x, PAIRS):
        return len(x[1]) - isinstance(x, Packed)
    if isinstance(x, Groups):
        return len(x.lengths)
    return len(x) if hasattr(x, "__len__") and not is_ragged_tensor(x) else None


def windows(x: Any, size: int) -> Iterator[Any]:
    """Each has the structure of `x`."""
    children = _children(x)
    if children is None:
        yield from _leaf_windows(x, size)
        return
    for parts in itertools.zip_longest(
        *(windows(child, size) for child in children), fillvalue=_END
    ):
        if any(part is _END for part in parts):
            raise ValueError("All parts of `x` must have as many samples.")
        yield dict(zip(x, parts, strict=True)) if isinstance(x, Mapping) else parts


def _leaf_windows(x: Any, size: int) -> Iterator[Any]:
    if isinstance(x, Groups):
        yield from _packed_windows(lambda *ends: x.rows("x", *ends), x.lengths, size)
    elif isinstance(x, PAIRS) or is_ragged_tensor(x):
        rows, lengths = read_ragged("x", x)
        yield from _packed_windows(lambda start, stop: rows[start:stop], lengths, size)
    elif hasattr(x, "shape") or is_arrow(x):
        for start in range(0, len(x), size):
            # Labels have been matched by now.
            yield (
                x.iloc[start : start + size].reset_index(drop=True)
                if is_pandas(x)
                else x[start : start + size]
            )
    else:
        items = with_columns_alike("x", x)
        while window := list(itertools.islice(items, size)):
            yield window


def _packed_windows(rows_between: Any, lengths: np.ndarray, size: int) -> Iterator[Packed]:
    offsets = np.concatenate([[0], lengths.cumsum()])
    for start in range(0, len(lengths), size):
        own = offsets[start : start + size + 1]
        yield Packed(rows_between(own[0], own[-1]), own - own[0])
