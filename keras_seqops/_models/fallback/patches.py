"""Stands in for functions of `keras.ops` in this thread, where Keras offers no hook."""

import collections
import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

_Place = tuple[types.ModuleType, str]

_thread = threading.local()
_lock = threading.Lock()
_users: collections.Counter[_Place] = collections.Counter()


@contextlib.contextmanager
def replaced_ops(
    functions: dict[str, Callable[..., Any]], modules: Sequence[types.ModuleType] = (keras.ops,)
) -> Iterator[None]:
    """Each function gets Keras's own, and then the arguments."""
    own = {
        (module, name): x
        for module in modules
        for name, x in functions.items()
        if hasattr(module, name)
    }
    with _lock:
        for place in own:
            _users[place] += 1
            if _users[place] == 1:
                setattr(*place, _switch(place, getattr(*place)))
    try:
        with _using(_in_use() | own):
            yield
    finally:
        with _lock:
            for place in own:
                _users[place] -= 1
                if not _users[place]:
                    setattr(*place, getattr(*place).__wrapped__)


def unreplaced() -> contextlib.AbstractContextManager[None]:
    return _using({})


def _in_use() -> dict[_Place, Callable[..., Any]]:
    return getattr(_thread, "functions", {})


@contextlib.contextmanager
def _using(functions: dict[_Place, Callable[..., Any]]) -> Iterator[None]:
    outer, _thread.functions = _in_use(), functions
    try:
        yield
    finally:
        _thread.functions = outer


def _switch(place: _Place, stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def function(*args: Any, **kwargs: Any) -> Any:
        own = _in_use().get(place)
        return stock(*args, **kwargs) if own is None else own(stock, *args, **kwargs)

    return function
