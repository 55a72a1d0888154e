"""How many packed rows a batch gets."""

import contextlib
import threading
from collections.abc import Iterator

from keras_seqops._models.plan.padding import Padding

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


def rows_for(padding: Padding, size: int | None) -> int | None:
    """Keras's steps choose for themselves. Any other call takes the user's `size`."""
    rows = getattr(_thread, "rows", None)
    return size if rows is None else rows.get(padding)
