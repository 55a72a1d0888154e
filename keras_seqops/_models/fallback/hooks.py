"""Hands us the calls of some layers while the user's code runs, in this thread alone."""

import collections
import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import keras

from keras_seqops._backends import tracing
from keras_seqops._models.fallback import attributes
from keras_seqops._models.graph.overrides import class_behind, subclass
from keras_seqops._symbols.field import Unreadable

# (layer, its own method, args, kwargs). Keras has filled in `training` and the masks by then.
Handler = Callable[[keras.Layer, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

_LEVELS = "masks", "rules"
_set_class = vars(object)["__class__"].__set__
_thread = threading.local()
_lock = threading.Lock()
_users: collections.Counter[int] = collections.Counter()


@contextlib.contextmanager
def subclassed(layers: Sequence[keras.Layer]) -> Iterator[None]:
    """Meanwhile each has a subclass of its class, which acts as that class does in other threads.

    Keras has no other way in: it looks a layer's methods up on each call.
    """
    with _lock:
        for layer in layers:
            _users[id(layer)] += 1
            if _users[id(layer)] == 1:
                _set_class(layer, _hooked(cast(Any, type(layer))))
    try:
        yield
    finally:
        with _lock:
            for layer in layers:
                _users[id(layer)] -= 1
                if not _users[id(layer)]:
                    del _users[id(layer)]
                    _set_class(layer, type(layer).__bases__[0])


@contextlib.contextmanager
def handled(
    layers: Sequence[keras.Layer], handler: Handler, level: str = "rules"
) -> Iterator[None]:
    """A call goes to the handler of each of `_LEVELS` in turn, and then to the layer."""
    with subclassed(layers), _handling(level, {id(vars(layer)): handler for layer in layers}):
        yield


def require_one_run() -> None:
    """For a handler that changes a call. A gradient checkpoint would repeat the call without it."""
    if tracing.may_run_again():
        raise Unreadable("runs again for its gradient")


def unhandled() -> contextlib.AbstractContextManager[None]:
    return _handling("rules", {})


@contextlib.contextmanager
def _handling(level: str, handlers: dict[int, Handler]) -> Iterator[None]:
    """By the identity of a layer's attributes, which its overridden forms share."""
    outer = vars(_thread).get(level, {})
    vars(_thread)[level] = handlers
    try:
        yield
    finally:
        vars(_thread)[level] = outer


def _pass_on(
    handler: Handler, layer: keras.Layer, method: Any, /, *args: Any, **kwargs: Any
) -> Any:
    return handler(layer, method, args, kwargs)


@functools.lru_cache(1024)
def _hooked(kind: type) -> type:
    def hook(name: str) -> Callable[..., Any]:
        @functools.wraps(getattr(class_behind(kind), name))
        def call(self: keras.Layer, *args: Any, **kwargs: Any) -> Any:
            function: Callable[..., Any] = inspect.getattr_static(kind, name).__get__(self, kind)
            for level in reversed(_LEVELS):
                if handler := vars(_thread).get(level, {}).get(id(vars(self))):
                    function = functools.partial(_pass_on, handler, self, function)
            return function(*args, **kwargs)

        return call

    calls = {name: hook(name) for name in ("call", "quantized_call")}
    # Another thread may be saving or copying the layer, and must find its own class.
    return subclass(
        kind, __class__=property(lambda _: kind), **calls, **attributes.members_for(kind)
    )
