"""How many packed rows a batch gets."""

import contextlib
import threading
from collections.abc import Iterator

from keras_seqops._backends import arrays, tracing
from keras_seqops._layout import Layout
from keras_seqops._models.plan.padding import Padding
from keras_seqops._primitives.rows import lengths_of

Rows = dict[Padding, int]

_thread = threading.local()


@contextlib.contextmanager
def chosen(rows: Rows, fit_bins: bool = False) -> Iterator[None]:
    """For a step of Keras's whose batch was counted. Padding that is not listed gets no limit."""
    outer = getattr(_thread, "rows", None), fit_bins_too()
    _thread.rows, _thread.fit_bins = rows, fit_bins
    try:
        yield
    finally:
        _thread.rows, _thread.fit_bins = outer


def fit_bins_too() -> bool:
    return getattr(_thread, "fit_bins", False)


def rows_for(padding: Padding, places: Layout, size: int | None) -> int | None:
    """`size` is a limit only in a trace that is not one of Keras's steps."""
    if (rows := getattr(_thread, "rows", None)) is not None:
        return rows.get(padding)
    if size is None:
        return None
    needed = tracing.eager_counts(arrays.as_index(lengths_of(places)))
    return size if needed is None or needed.sum() <= size else None
