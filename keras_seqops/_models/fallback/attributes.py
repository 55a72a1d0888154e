"""Keeps what code assigns to its layers, such as a counter or a cache, to this thread.

The layers themselves never hold a value that came of example data, so nothing is put back.
"""

import contextlib
import copy
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from keras_seqops._models import private
from keras_seqops._models.fallback import foreign
from keras_seqops._models.graph.overrides import class_behind
from keras_seqops._models.graph.places import ABSENT, SIMPLE
from keras_seqops._models.graph.settings import CONTAINERS, MOST_ENTRIES, settings_of
from keras_seqops._stock import top_package

Shadows = dict[int, dict[str, Any]]  # by the identity of a layer's own attributes

_thread = threading.local()


@contextlib.contextmanager
def shadowed(layers: Sequence[keras.Layer]) -> Iterator[Shadows]:
    """The layers must be `hooks.subclassed`. If a part gets built meanwhile, all changes last."""
    outer: Shadows = getattr(_thread, "shadows", {})
    counts = [(layer, len(layer.variables)) for layer in layers if layer.built]
    own: Shadows = {}
    for layer, _ in counts:
        mutable = {name: x for name, x in settings_of(layer).items() if _is_mutable(x)}
        own[id(vars(layer))] = shadow = {}
        for name, x in (mutable | outer.get(id(vars(layer)), {})).items():
            _intercept(type(layer), name)
            shadow[name] = _copied(x)
    _thread.shadows = outer | own
    try:
        yield own
    finally:
        _thread.shadows = outer
        for layer, count in counts:
            for name, x in own[id(vars(layer))].items() if len(layer.variables) != count else ():
                if x is not ABSENT and not _is_same(x, getattr(layer, name, ABSENT)):
                    outer.get(id(vars(layer)), vars(layer))[name] = x


def watchable(layer: keras.Layer) -> list[str]:
    """The numbers and flags of a layer of the user's, of which `reads` can tell."""
    if top_package(class_behind(type(layer))) == "keras":
        return []
    return [name for name, x in settings_of(layer).items() if isinstance(x, SIMPLE)]


@contextlib.contextmanager
def reads(layers: Sequence[keras.Layer], note: Callable[[int, str], None]) -> Iterator[None]:
    """Meanwhile `note` gets the number of a layer, and the name of each such attribute read."""
    notes = {}
    for i, layer in enumerate(layers):
        for name in watchable(layer):
            _intercept(type(layer), name)
            notes[id(vars(layer))] = functools.partial(note, i)
    outer = getattr(_thread, "notes", {})
    _thread.notes = outer | notes
    try:
        yield
    finally:
        _thread.notes = outer


@contextlib.contextmanager
def unshadowed() -> Iterator[None]:
    outer, _thread.shadows = _thread.shadows, {}
    try:
        yield
    finally:
        _thread.shadows = outer


def provide(layer: keras.Layer, name: str, x: Any) -> None:
    """Gives a layer that is `shadowed` an attribute."""
    _intercept(type(layer), name)
    _thread.shadows[id(vars(layer))][name] = x


def changed(layer: keras.Layer, shadows: Shadows) -> list[str]:
    shadow = shadows.get(id(vars(layer)), {})
    return [name for name, x in shadow.items() if not _is_same(x, vars(layer).get(name, ABSENT))]


def members_for(kind: Any) -> dict[str, Callable[..., None]]:
    """For the subclass that a layer of this class has meanwhile."""

    def assign(layer: keras.Layer, name: str, x: Any = ABSENT) -> None:
        shadow = _shadow_of(layer)
        is_property = inspect.isdatadescriptor(inspect.getattr_static(kind, name, None))
        is_part = isinstance(x, (keras.Variable, keras.Operation))
        if shadow is not None and not (is_property or is_part or private.is_bookkeeping(name)):
            _intercept(type(layer), name)
            shadow[name] = x
        elif x is ABSENT:
            kind.__delattr__(layer, name)
        else:
            kind.__setattr__(layer, name, x)

    return {"__setattr__": assign, "__delattr__": assign}


def _shadow_of(layer: keras.Layer) -> dict[str, Any] | None:
    return getattr(_thread, "shadows", {}).get(id(vars(layer)))


def _intercept(kind: Any, name: str) -> None:
    if not inspect.isdatadescriptor(inspect.getattr_static(kind, name, None)):
        setattr(kind, name, _Attribute(kind, name))


class _Attribute:
    """This thread's value if it has one, and otherwise as any attribute."""

    def __init__(self, kind: type, name: str) -> None:
        self._kind, self._name = kind, name

    def __get__(self, layer: keras.Layer, kind: Any = None) -> Any:
        if layer is not None and (note := getattr(_thread, "notes", {}).get(id(vars(layer)))):
            note(self._name)
        for own in () if layer is None else (_shadow_of(layer) or {}, vars(layer)):
            if self._name in own:
                if own[self._name] is ABSENT:
                    raise AttributeError(self._name)
                return own[self._name]
        return getattr(super(self._kind, kind if layer is None else layer), self._name)

    def __set__(self, layer: keras.Layer, x: Any) -> None:
        vars(layer)[self._name] = x

    def __delete__(self, layer: keras.Layer) -> None:
        del vars(layer)[self._name]


def _is_mutable(x: Any) -> bool:
    is_small = isinstance(x, CONTAINERS) and len(x) <= MOST_ENTRIES
    return is_small or foreign.is_variable(x)


def _copied(x: Any) -> Any:
    if not _is_mutable(x):
        return x
    if foreign.is_variable(x):
        return foreign.copy_of(x)
    is_tracked = type(x).__module__.partition(".")[0] in ("keras", "tensorflow")
    result: Any = next(k for k in CONTAINERS if isinstance(x, k))(x) if is_tracked else copy.copy(x)
    for key in () if isinstance(x, set) else list(x if isinstance(x, dict) else range(len(x))):
        result[key] = _copied(x[key])
    return result


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        return _is_same(list(a), list(b)) and _is_same(list(a.values()), list(b.values()))
    if isinstance(a, CONTAINERS) and isinstance(b, CONTAINERS):
        return len(a) == len(b) and all(map(_is_same, a, b))
    is_simple = type(a) is type(b) and isinstance(a, (int, float, str))
    return a is b or (is_simple and a == b) or foreign.is_variable(b)
