"""Hands us the calls of some layers while the user's code runs, in this thread alone."""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from keras_seqops._models.graph.twins import class_behind, subclass

# (layer, its own method, args, kwargs). Keras has filled in `training` and the masks by then.
Handler = Callable[[keras.Layer, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

_thread = threading.local()
_lock = threading.Lock()
_users: collections.Counter[int] = collections.Counter()


@contextlib.contextmanager
def handled(layers: Sequence[keras.Layer], handler: Handler) -> Iterator[None]:
    """The layers have a subclass of their class meanwhile, and nothing else of theirs changes."""
    with _lock:
        for layer in layers:
            _users[id(layer)] += 1
            object.__setattr__(layer, "__class__", _hooked(class_behind(type(layer))))
    try:
        with _handling({id(layer): handler for layer in layers}):
            yield
    finally:
        with _lock:
            for layer in layers:
                _users[id(layer)] -= 1
                if not _users[id(layer)]:
                    del _users[id(layer)]
                    object.__setattr__(layer, "__class__", class_behind(type(layer)))


def unhandled() -> contextlib.AbstractContextManager[None]:
    return _handling({})


@contextlib.contextmanager
def _handling(handlers: dict[int, Handler]) -> Iterator[None]:
    outer, _thread.handlers = getattr(_thread, "handlers", {}), handlers
    try:
        yield
    finally:
        _thread.handlers = outer


@functools.cache
def _hooked(kind: type) -> type:
    def hook(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(self: keras.Layer, *args: Any, **kwargs: Any) -> Any:
            handler = getattr(_thread, "handlers", {}).get(id(self))
            if handler is None:
                return method(self, *args, **kwargs)
            return handler(self, functools.partial(method, self), args, kwargs)

        return call

    return subclass(
        kind, **{name: hook(getattr(kind, name)) for name in ("call", "quantized_call")}
    )
