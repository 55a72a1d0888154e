"""Stands in for functions of `keras.ops` in this thread, where Keras offers no hook."""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras

_thread = threading.local()
_lock = threading.Lock()
_users: collections.Counter[str] = collections.Counter()


@contextlib.contextmanager
def replaced_ops(**functions: Callable[..., Any]) -> Iterator[None]:
    """Each function gets Keras's own, and then the arguments."""
    outer = dict(vars(_thread))
    with _lock:
        for name in functions:
            _users[name] += 1
            if _users[name] == 1:
                setattr(keras.ops, name, _switch(name, getattr(keras.ops, name)))
    try:
        vars(_thread).update(functions)
        yield
    finally:
        vars(_thread).clear()
        vars(_thread).update(outer)
        with _lock:
            for name in functions:
                _users[name] -= 1
                if not _users[name]:
                    setattr(keras.ops, name, getattr(keras.ops, name).__wrapped__)


@contextlib.contextmanager
def unreplaced() -> Iterator[None]:
    outer = dict(vars(_thread))
    vars(_thread).clear()
    try:
        yield
    finally:
        vars(_thread).update(outer)


def _switch(name: str, stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def function(*args: Any, **kwargs: Any) -> Any:
        own = vars(_thread).get(name)
        return stock(*args, **kwargs) if own is None else own(stock, *args, **kwargs)

    return function
