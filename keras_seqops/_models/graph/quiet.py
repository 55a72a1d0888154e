"""Silences warnings in one thread. `warnings.catch_warnings` would change them for all."""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any

DROPPED_MASK = "will therefore destroy the mask"


class _Texts(threading.local):
    """Stands in a filter for the pattern of its messages."""

    silenced: tuple[str, ...] = ()

    def match(self, message: str) -> bool:
        return any(text in message for text in self.silenced)


_texts, _lock = _Texts(), threading.Lock()
_FILTER: Any = "ignore", _texts, Warning, None, 0


@contextlib.contextmanager
def quietly(text: str = "") -> Iterator[None]:
    """For warnings that hold `text`. Keras has given its warnings about these calls already."""
    with _lock:
        filters: Any = warnings.filters
        filters.insert(0, _FILTER)
    outer, _texts.silenced = _texts.silenced, (*_texts.silenced, text)
    try:
        yield
    finally:
        _texts.silenced = outer
        with _lock, contextlib.suppress(ValueError):  # someone may have reset them
            filters.remove(_FILTER)
