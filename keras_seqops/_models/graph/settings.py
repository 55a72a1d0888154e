"""The attributes of layers, on which what they do to a sequence may depend."""

import dataclasses
import operator
import types
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import keras
import numpy as np

from keras_seqops._models import private
from keras_seqops._models.graph.twins import class_behind

_SIMPLE = (bool, int, float, str, bytes, type(None), np.generic)
_DEPTH = 3


def describe(x: Any, depth: int = _DEPTH) -> Hashable:
    """Equal for equal settings. The values of weights and tensors do not count."""
    if isinstance(x, _SIMPLE):
        return repr(x)
    if isinstance(x, keras.Layer):
        return class_behind(type(x))
    if isinstance(x, np.ndarray):
        return x.shape, hash(x.tobytes())
    if hasattr(x, "shape") and hasattr(x, "dtype"):
        return (str(x.shape), str(x.dtype)) if isinstance(x, keras.Variable) else "tensor"
    if isinstance(x, (type, types.ModuleType)) or not depth:
        return x if isinstance(x, type) else type(x)
    if isinstance(x, dict):
        return tuple((str(name), describe(entry, depth - 1)) for name, entry in x.items())
    if isinstance(x, (list, tuple)):
        return tuple(describe(entry, depth - 1) for entry in x)
    if isinstance(x, (types.FunctionType, types.MethodType)):
        return _function(x, depth)
    if isinstance(x, keras.DTypePolicy):
        return x.name
    if type(x).__module__.startswith("keras.") or not hasattr(x, "__dict__"):
        return type(x), repr(x) if isinstance(x, (slice, set)) else getattr(x, "__name__", "")
    return type(x), describe(vars(x), depth - 1)


def _function(function: Any, depth: int) -> Hashable:
    """With the numbers and flags that it reads from outside."""
    code = getattr(function, "__code__", None)
    if code is None or (function.__module__ or "").startswith("keras."):
        return code
    outside = [function.__globals__.get(name) for name in code.co_names]
    outside += [_content(cell) for cell in function.__closure__ or ()]
    kept = [x for x in outside if isinstance(x, (*_SIMPLE, dict, types.FunctionType))]
    return code, describe([*kept, function.__defaults__], depth - 1)


def _content(cell: types.CellType) -> Any:
    return None if cell == types.CellType() else cell.cell_contents


def settings_of(operation: Any) -> dict[str, Any]:
    return {n: x for n, x in vars(operation).items() if n not in private.bookkeeping()}


def describe_code(operation: Any) -> dict[str, Hashable]:
    """By attribute, with its class and the constants of that."""
    kind = class_behind(type(operation))
    shared = {n: x for n, x in vars(kind).items() if n[:2] != "__" and isinstance(x, _SIMPLE)}
    settings = {**shared, "__class__": kind, "call": kind.call, **settings_of(operation)}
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
