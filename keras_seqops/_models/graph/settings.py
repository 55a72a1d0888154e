"""All Python state that the code of some layers can reach, by the names that stand in that code.

It tells when the code may have changed. Tracing it in each call would cost more than the call.
"""

import collections
import contextlib
import contextvars
import dataclasses
import enum
import functools
import math
import os
import random
import sys
import types
import weakref
from collections.abc import Collection, Hashable, Iterable
from typing import Any

import keras
import numpy as np

from keras_seqops._backends import tracing
from keras_seqops._models import private
from keras_seqops._models.graph.names import Path, is_installed, names_in
from keras_seqops._models.graph.overrides import class_behind
from keras_seqops._models.graph.places import SIMPLE, Places
from keras_seqops._stock import Layer, top_package

Name = tuple[int, str]  # the number of a layer, and the name of an attribute
Settings = dict[Name, Hashable]
Parts = Iterable[tuple[Any, Any]]

CONTAINERS = list, dict, set, collections.deque
MOST_ENTRIES = 256  # a larger container is data
_MOST_VALUES = 2**14  # a larger tensor equals only itself
_MOST_COMPARED = 2**22  # values of an array, in each call
_DEPTH = 100
_IN_A_LIBRARY = 25  # levels for an object of a library, which may lead on without end
_GENERATORS = random.Random, np.random.RandomState, np.random.Generator
# What these keep for themselves does not decide what code mixes.
_FRAMEWORKS = {"keras", "keras_seqops", "jax", "tensorflow", "torch", "logging", "sys", "warnings"}
_CALLS = {"call", "__call__", "quantized_call", "compute_mask"}
_NOT_CALLED = {*dir(keras.Model), "__post_init__"} - _CALLS - {"__getattr__", "__getattribute__"}
_BY_DICT = {"vars", "__dict__"}
_BY_ANY_NAME = {"getattr", "attrgetter", "asdict", *_BY_DICT}


def settings_of(operation: keras.Operation) -> dict[str, Any]:
    return {name: x for name, x in vars(operation).items() if not private.is_bookkeeping(name)}


def describe(x: Any) -> Hashable:
    """Equal only for equal settings, so what we cannot look into equals nothing but itself."""
    return repr(x) if isinstance(x, SIMPLE) else Snapshot([], x).other


@dataclasses.dataclass(frozen=True)
class _Itself:
    identity: int
    kept: Any = dataclasses.field(compare=False)  # or another object could get its identity


class Snapshot:
    """Describes that state as `settings`, and lists the `places` that hold it.

    The values of variables do not count. Nor do the globals of installed packages, but for those
    that the layers' own classes and functions come from.
    """

    def __init__(self, layers: list[keras.Layer], other: Any = None) -> None:
        self.layers, self._numbers = layers, {id(vars(x)): i for i, x in enumerate(layers)}
        held = (x for layer in layers for x in (*type(layer).__mro__, *vars(layer).values()))
        self._own = {top_package(x) for x in held if isinstance(x, (type, types.FunctionType))}
        self._names, count = set(_CALLS), 0
        while count != len(self._names):  # new names lead further from objects already seen
            count, self.places = len(self._names), Places()
            self._roots: dict[int, Hashable] = {}
            self.other = self._root(None, other)
            self.settings: Settings = {
                (i, name): self._root(name, x)
                for i, layer in enumerate(layers)
                for name, x in [("__class__", class_behind(type(layer))), *self._of_layer(layer)]
            }

    @property
    def looks_into_dicts(self) -> bool:
        """Whether the code may read attributes without asking for them."""
        return not self._names.isdisjoint(_BY_DICT)

    def _root(self, name: str | None, x: Any) -> Hashable:
        size = x.size if isinstance(x, np.ndarray) else len(x) if isinstance(x, CONTAINERS) else 0
        if size > MOST_ENTRIES and name and name not in self._names:
            return _Itself(id(x), x)
        if id(x) not in self._roots:
            self._seen: dict[int, int] = {}
            # While code is read, it gets copies of the small containers that its layers hold.
            self._roots[id(x)] = self._described(x, name if size > MOST_ENTRIES else None, _DEPTH)
        return self._roots[id(x)]

    def _described(self, x: Any, name: str | None, depth: int) -> Hashable:
        """`name` is the last on the way to it."""
        if isinstance(x, SIMPLE):
            return repr(x)
        if isinstance(x, Layer) and id(vars(x)) in self._numbers:
            return Layer, self._numbers[id(vars(x))]
        if isinstance(x, keras.Variable):
            return tuple(x.shape), x.dtype
        if isinstance(x, keras.DTypePolicy):
            return x.name
        if isinstance(x, np.ndarray):
            is_small = x.size <= _MOST_COMPARED
            return (x.shape, x.dtype, self.places.array(x, name)) if is_small else _Itself(id(x), x)
        if isinstance(x, (*CONTAINERS, tuple)) and len(x) > MOST_ENTRIES:
            entries = self.places.entries(x, name)
            return _Itself(id(x), (x, entries)), tuple(map(id, entries))
        if _is_tensor(x):
            return self._tensor(x)
        if id(x) in self._seen:
            return "as before", self._seen[id(x)]
        if not isinstance(x, tuple):  # of which equal ones may or may not be one object
            self._seen[id(x)] = len(self._seen)
        is_foreign = not (callable(x) or isinstance(x, (*CONTAINERS, tuple, types.ModuleType)))
        depth -= _IN_A_LIBRARY if is_foreign and not self._is_own(top_package(type(x))) else 1
        parts = self._parts(x, name) if depth >= 0 else None
        if parts is None:
            return _Itself(id(x), x)
        kind = x.__code__ if isinstance(x, types.FunctionType) else class_behind(type(x))
        keeps_name = isinstance(x, (*CONTAINERS, tuple))
        return x if isinstance(x, (type, types.ModuleType)) else kind, *(
            (str(key), self._described(part, name if keeps_name else key, depth))
            for key, part in parts
        )

    def _tensor(self, x: Any) -> Hashable:
        if hasattr(x, "assign") or getattr(x, "requires_grad", False):
            return _Itself(id(x), x)
        (is_constant,) = self.places.watch(lambda: [tracing.is_constant(x)])
        with contextlib.suppress(Exception):  # sparse tensors and random keys refuse in any way
            is_small = is_constant and math.prod(x.shape) <= _MOST_VALUES
            if is_small and (values := tracing.host_values(x, wait=False)) is not None:
                return values.shape, values.dtype, values.tobytes()
        return _Itself(id(x), x), is_constant

    def _is_own(self, package: str) -> bool:
        is_held = package in self._own and package not in sys.stdlib_module_names
        return package not in _FRAMEWORKS and (is_held or not is_installed(package))

    def _parts(self, x: Any, name: str | None) -> Parts | None:
        """None for what has no parts that we can see."""
        if x is os.getenv:
            return [(None, os.environ)]
        if isinstance(x, types.FunctionType):
            return self._of_function(x)
        if isinstance(x, (types.MethodType, types.BuiltinMethodType)):
            owner = None if isinstance(x.__self__, types.ModuleType) else x.__self__
            function = getattr(x, "__func__", None) or (x.__module__, x.__qualname__)
            return [(None, function), (name, owner)]
        if isinstance(x, functools.partial):
            return [(None, x.func), (None, x.args), *x.keywords.items()]
        if isinstance(x, (property, classmethod, staticmethod)):
            return [(None, x.fget if isinstance(x, property) else x.__func__)]
        if isinstance(x, weakref.ref):
            return [(name, x())]
        if isinstance(x, slice):
            return enumerate((x.start, x.stop, x.step))
        if isinstance(x, contextvars.ContextVar):
            return enumerate(self.places.watch(lambda: [x.get(x)]))
        if isinstance(x, _GENERATORS):
            self.places.generators.append(x)
            return ()
        if isinstance(x, type):
            return self._of_class(x, may_be_called=name != "__class__")
        if isinstance(x, types.ModuleType):
            names = self._named(vars(x), self._is_own(x.__name__.partition(".")[0]))
            return () if _is_framework(x) else self.places.attributes(x, names)
        own = [("__class__", class_behind(type(x)))]
        if isinstance(x, (*CONTAINERS, tuple, frozenset)):
            entries = self.places.entries(x, name)
            return [*own, *(x.items() if isinstance(x, dict) else enumerate(entries))]
        if isinstance(x, keras.Operation):
            return [*own, ("identity", id(x)), *self._of_layer(x)]
        if top_package(type(x)) in ("keras", "keras_seqops", "logging"):
            return ()
        return None if isinstance(x, enum.Enum) or hasattr(type(x), "shape") else self._of_object(x)

    def _named(self, names: Collection[str], may_be_any: bool = True) -> Collection[str]:
        is_any = may_be_any and not self._names.isdisjoint(_BY_ANY_NAME)
        return self._names | {x for x in names if is_any and x[:2] != "__"}

    def _of_object(self, x: Any) -> Parts | None:
        kind, names = type(x), getattr(x, "__dict__", {})
        slots = [
            name
            for base in kind.__mro__
            for name, member in (vars(base).items() if "__slots__" in vars(base) else ())
            if isinstance(member, types.MemberDescriptorType)
        ]
        if not (slots or hasattr(x, "__dict__")):
            return None
        if hasattr(kind, "cache_clear"):
            self.places.caches.append(x)
        # The methods of a library may read any attribute.
        is_open = any(map(self._is_from_a_library, kind.__mro__))
        found = self.places.attributes(x, {*names, *self._names} if is_open else self._named(names))
        found += self.places.slots(x, slots)
        return [("__class__", kind), *found, *([] if found else [(None, id(x))])]

    def _is_from_a_library(self, kind: type) -> bool:
        package = top_package(kind)
        return package not in ("builtins", "abc", "typing", "keras") and not self._is_own(package)

    def _of_function(self, function: types.FunctionType) -> Parts:
        """That of a library may wrap one of the user's."""
        found = self.places.closure(function)
        if not self._is_own(str(function.__globals__.get("__name__")).partition(".")[0]):
            return found
        names = names_in(function.__code__)
        self._names |= names.used
        self.places.may_be_written(names)
        found += self.places.slots(function, ["__defaults__", "__kwdefaults__"])
        found += self.places.attributes(function, names.used)
        imported = sorted(names.imported)
        found += enumerate(self.places.watch(lambda: list(map(sys.modules.get, imported))))
        wanted = names.assigned | {first for first, *_ in names.dotted}
        outside = dict(self.places.variables(function.__globals__, wanted))
        ends = dict(self._end_of(x, outside) for x in sorted(names.dotted) if x[0] in outside)
        return found + [(path[-1], x) for path, x in ends.items()]

    def _end_of(self, path: Path, outside: dict[str, Any]) -> tuple[Path, Any]:
        """Through modules, so that `np.pi` beside `keras.random` does not lead to `np.random`."""
        x, count = outside[path[0]], 1
        while count < len(path) and isinstance(x, types.ModuleType) and not _is_framework(x):
            x, count = dict(self.places.attributes(x, [path[count]])).get(path[count]), count + 1
        return path[:count], x

    def _of_class(self, kind: type, may_be_called: bool) -> Parts:
        bases = {base: self._is_own(top_package(base)) for base in kind.__mro__}
        found = []
        for base in filter(bases.get, bases):
            overrides = {
                name
                for name, x in vars(base).items()
                if isinstance(x, (types.FunctionType, property))
                and (name[:2] == "__" or any(name in vars(b) for b in bases if not bases[b]))
            }
            wanted = self._names | ({*self._named(vars(base)), *overrides} - _NOT_CALLED)
            if may_be_called and not issubclass(kind, keras.Operation):
                wanted |= {"__init__", "__post_init__"}
            found += self.places.attributes(base, wanted - _BY_DICT)
        return found

    def _of_layer(self, layer: keras.Operation) -> Parts:
        # Some of what Keras keeps for itself counts too if the code names it: `training`, `name`.
        named = _names_in_calls(class_behind(type(layer)))
        kept = {n: x for n, x in vars(layer).items() if n in named and isinstance(x, SIMPLE)}
        settings = settings_of(layer) | kept
        if isinstance(layer, keras.Model):  # whose `train_step` may keep a tensor of each batch
            settings = {n: x for n, x in settings.items() if n in named or not _is_tensor(x)}
        own, names = vars(layer), list(settings)
        self.places.watch(lambda: [len(own), *map(own.get, names), *private.hooks_of(layer)])
        if hooks := private.hooks_of(layer):
            settings["hooks"] = hooks
        if isinstance(layer, keras.Function):
            settings["graph"] = id(layer)
        if isinstance(layer, keras.layers.TorchModuleWrapper):
            settings["module"] = layer.module
        self.places.kept.append(settings)
        return settings.items()


def _is_tensor(x: Any) -> bool:
    """TensorFlow would ask the object, whose `__getattr__` may raise anything."""
    return hasattr(type(x), "shape") and keras.ops.is_tensor(x)


def _is_framework(module: types.ModuleType) -> bool:
    return module.__name__.partition(".")[0] in _FRAMEWORKS


@functools.lru_cache(1024)
def _names_in_calls(kind: type) -> set[str]:
    """Those in `call`, and in the methods that it leads to."""
    names, todo = set[str](), ["call"]
    while todo:
        name = todo.pop()
        for method in (vars(base).get(name) for base in kind.__mro__):
            if isinstance(method, types.FunctionType) and top_package(method) not in _FRAMEWORKS:
                todo += (new := names_in(method.__code__).used - names)
                names |= new
    return names
