"""What the behaviour of layers may depend on: their attributes, and what their code reads."""

import dataclasses
import functools
import operator
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import keras
import numpy as np

from keras_seqops._models import private
from keras_seqops._models.graph.twins import class_behind

_SIMPLE = (bool, int, float, str, bytes, type(None), np.generic)
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)
_DEPTH, _ENTRIES = 3, 256  # beyond these it is data


def describe(x: Any, depth: int = _DEPTH) -> Any:
    """Equal for equal settings. The values of weights and tensors do not count."""
    if isinstance(x, _SIMPLE):
        return repr(x)
    if isinstance(x, keras.Layer):
        return class_behind(type(x))
    if isinstance(x, np.ndarray):
        return x.shape, x.tobytes() if x.size <= _ENTRIES else None
    if isinstance(x, keras.Variable):
        return tuple(x.shape), x.dtype
    if isinstance(x, keras.DTypePolicy):
        return x.name
    if isinstance(x, types.MethodType):
        return describe(x.__func__, depth)
    if isinstance(x, types.FunctionType) and depth:
        return x.__code__, *(describe(read(), depth - 1) for read in _readers(x))
    if isinstance(x, _CODE):
        return x
    if isinstance(x, (dict, list, tuple)) and depth and len(x) <= _ENTRIES:
        entries = x.items() if isinstance(x, dict) else enumerate(x)
        return tuple((str(name), describe(entry, depth - 1)) for name, entry in entries)
    if depth and _is_plain(x):
        return type(x), describe(vars(x), depth)
    return type(x), repr(x) if isinstance(x, (slice, set)) else None


def _is_plain(x: Any) -> bool:
    """An object that holds settings, as a dataclass does."""
    package = type(x).__module__.partition(".")[0]
    is_foreign = package in ("keras", "keras_seqops", "logging") or hasattr(x, "shape")
    return hasattr(x, "__dict__") and not is_foreign


@functools.lru_cache(4096)
def _readers(function: types.FunctionType) -> list[Callable[[], Any]]:
    """For each global and closed-over value of it, and of the functions that it names."""
    readers, todo, seen = [], [function], {function}
    while todo:
        for read in _outside(todo.pop()):
            x = read()
            if not isinstance(x, (*_CODE, keras.Layer)):
                readers.append(read)
            elif (
                isinstance(x, types.FunctionType)
                and x.__module__ == function.__module__
                and x not in seen
            ):
                seen.add(x)
                todo.append(x)
    return readers


def _outside(function: types.FunctionType) -> Iterator[Callable[[], Any]]:
    if (function.__module__ or "").startswith("keras."):
        return
    for name in function.__code__.co_names:
        if name in function.__globals__:
            yield functools.partial(function.__globals__.get, name)
    for cell in function.__closure__ or ():
        yield functools.partial(_content, cell)
    if function.__defaults__:
        yield lambda: function.__defaults__


def _content(cell: types.CellType) -> Any:
    return None if cell == types.CellType() else cell.cell_contents


@functools.lru_cache(1024)
def _class_readers(kind: type) -> dict[str, Callable[[], Any]]:
    readers: dict[str, Callable[[], Any]] = {}
    for base in kind.__mro__:
        if base.__module__.partition(".")[0] in ("keras", "torch", "tensorflow", "builtins"):
            continue
        for name, member in vars(base).items():
            if isinstance(member, types.FunctionType):
                readers |= {f"{name} {i}": read for i, read in enumerate(_readers(member))}
            elif name[:2] != "__" and isinstance(member, _SIMPLE):
                readers[name] = functools.partial(getattr, kind, name)
    return readers


def settings_of(operation: Any) -> dict[str, Any]:
    kept = private.bookkeeping()
    return {name: x for name, x in vars(operation).items() if name not in kept}


def describe_code(operation: Any) -> dict[str, Hashable]:
    """By attribute, with its class and all that the methods of that read from outside."""
    kind = class_behind(type(operation))
    shared = {name: read() for name, read in _class_readers(kind).items()}
    settings = {**shared, "__class__": kind, **settings_of(operation)}
    return {name: describe(x) for name, x in settings.items()}


@dataclasses.dataclass
class Watch:
    """Says at little cost whether an attribute of some layers has become another object."""

    layers: Callable[[], Iterable[Any]]
    _seen: list[tuple[dict[str, Any], list[Any]]] | None = None

    def changed(self) -> bool:
        if self._seen is not None and all(
            len(now) == len(then) and all(map(operator.is_, now.values(), then))
            for now, then in self._seen
        ):
            return False
        self._seen = [(vars(layer), list(vars(layer).values())) for layer in self.layers()]
        return True
