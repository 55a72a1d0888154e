"""What the behaviour of layers may depend on: their attributes, and what their code reads."""

import dataclasses
import functools
import math
import operator
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from keras_seqops._backends import tracing
from keras_seqops._models import private
from keras_seqops._models.graph.overrides import class_behind
from keras_seqops._stock import Layer, top_package

SIMPLE = (bool, int, float, str, bytes, type(None), np.generic)
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)
_CONTAINERS = dict, list, tuple, set, frozenset
_OURS_AND_KERAS = "keras", "keras_seqops", "logging"  # whose helpers do not decide what code mixes
_FRAMEWORKS = "keras", "torch", "tensorflow", "builtins"
_DEPTH, _ENTRIES, _VALUES = 4, 256, 2**14  # beyond these it is data

Numbers = Mapping[int, int]  # of layers, by their identity
_NONE: Numbers = {}


@dataclasses.dataclass(frozen=True)
class _Itself:
    identity: int
    kept: Any = dataclasses.field(compare=False)  # or another object could get its identity


def describe(x: Any, depth: int = _DEPTH, numbers: Numbers = _NONE) -> Any:
    """Equal only for equal settings, so what we cannot look into equals nothing but itself.

    The values of variables do not count. Nor do the layers in `numbers`, which are described apart.
    """
    if isinstance(x, SIMPLE):
        return repr(x)
    if id(x) in numbers:
        return keras.Layer, numbers[id(x)]
    if isinstance(x, keras.Variable):
        return tuple(x.shape), x.dtype
    if (values := _small_constant(x)) is not None:
        return values.shape, values.dtype, values.tobytes()
    if isinstance(x, keras.DTypePolicy):
        return x.name
    if top_package(type(x)) in _OURS_AND_KERAS and not isinstance(
        x, (keras.Operation, *_CONTAINERS)
    ):
        return type(x)
    if depth and (parts := _parts(x)) is not None:
        kind = x.__code__ if isinstance(x, types.FunctionType) else class_behind(type(x))
        return kind, *((str(name), describe(part, depth - 1, numbers)) for name, part in parts)
    return x if isinstance(x, _CODE) else _Itself(id(x), x)


def _parts(x: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(x, _CONTAINERS):
        entries = x.items() if isinstance(x, dict) else enumerate(x)
        return entries if len(x) <= _ENTRIES else None
    if isinstance(x, types.FunctionType) and top_package(x) != "keras":
        return enumerate(read() for read in _readers(x))
    if isinstance(x, types.MethodType):
        return enumerate((x.__func__, x.__self__))
    if isinstance(x, functools.partial):
        return [*enumerate((x.func, *x.args)), *x.keywords.items()]
    if isinstance(x, slice):
        return enumerate((x.start, x.stop, x.step))
    if isinstance(x, keras.Operation):
        return [("identity", id(x)), *settings_of(x).items()]
    is_plain = hasattr(x, "__dict__") and not (hasattr(x, "shape") or isinstance(x, _CODE))
    return vars(x).items() if is_plain else None


def _small_constant(x: Any) -> np.ndarray | None:
    if isinstance(x, np.ndarray):
        return x if x.size <= _VALUES else None
    if not keras.ops.is_tensor(x) or hasattr(x, "assign") or getattr(x, "requires_grad", False):
        return None
    try:
        values = tracing.host_values(x, wait=False) if math.prod(x.shape) <= _VALUES else None
    except Exception:  # sparse tensors and random keys refuse in any way
        return None
    return None if values is None else np.asarray(values)


@functools.lru_cache(4096)
def _readers(function: types.FunctionType) -> list[Callable[[], Any]]:
    """For each global and closed-over value of it, and of the functions that it names."""
    readers, todo, seen = list[Callable[[], Any]](), [function], {function}
    while todo:
        for read in _outside(todo.pop()):
            x = read()
            if read.func is _content or not isinstance(x, (*_CODE, Layer)):
                readers.append(read)
            if (
                isinstance(x, types.FunctionType)
                and x.__module__ == function.__module__
                and x not in seen
            ):
                seen.add(x)
                todo.append(x)
    return readers


def _outside(function: types.FunctionType) -> Iterator[functools.partial[Any]]:
    if top_package(function) == "keras":
        return
    names = list(dict.fromkeys(_names(function.__code__)))
    for name in filter(function.__globals__.__contains__, names):
        yield functools.partial(function.__globals__.get, name)
        if isinstance(space := function.__globals__[name], (type, types.ModuleType)):
            flags = [flag for flag in names if isinstance(vars(space).get(flag, ()), SIMPLE)]
            yield from (functools.partial(getattr, space, flag, None) for flag in flags)
    for cell in function.__closure__ or ():
        yield functools.partial(_content, cell)
    if function.__defaults__:
        yield functools.partial(getattr, function, "__defaults__")
    if function.__kwdefaults__:
        yield functools.partial(getattr, function, "__kwdefaults__")


def _names(code: types.CodeType) -> Iterator[str]:
    """With those of its lambdas and comprehensions."""
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, types.CodeType) else ()


def _content(cell: types.CellType) -> Any:
    return None if cell == types.CellType() else cell.cell_contents


@functools.lru_cache(1024)
def _class_readers(kind: type) -> dict[str, Callable[[], Any]]:
    readers: dict[str, Callable[[], Any]] = {}
    for base in kind.__mro__:
        if top_package(base) in _FRAMEWORKS:
            continue
        for name, member in vars(base).items():
            function = getattr(member, "fget", getattr(member, "__func__", member))
            if isinstance(function, types.FunctionType):
                for i, read in enumerate(_readers(function)):
                    readers[f"{base.__name__}.{name} {i}"] = read
            elif name[:2] != "__" and isinstance(member, (*SIMPLE, *_CONTAINERS)):
                readers[name] = functools.partial(getattr, kind, name)
    return readers


@functools.lru_cache(1024)
def _names_in_calls(kind: type) -> set[str]:
    """Those in `call`, and in the methods that it leads to."""
    names, todo = set[str](), ["call"]
    while todo:
        name = todo.pop()
        for method in (vars(base).get(name) for base in kind.__mro__):
            if isinstance(method, types.FunctionType) and top_package(method) not in _FRAMEWORKS:
                todo += (new := set(_names(method.__code__)) - names)
                names |= new
    return names


def looks_into_dicts(layer: keras.Layer) -> bool:
    """Whether its code, or a function that it holds or names, may read attributes unnoticed."""
    kind = class_behind(type(layer))
    members = [*(x for base in kind.__mro__ for x in vars(base).values()), *vars(layer).values()]
    functions = {x for x in members if isinstance(x, types.FunctionType)}
    own = [x for x in functions if top_package(x) not in _FRAMEWORKS]
    named = (read() for function in own for read in _outside(function))
    own += [x for x in named if isinstance(x, types.FunctionType)]
    return any(name in ("vars", "__dict__") for x in own for name in _names(x.__code__))


def settings_of(operation: keras.Operation) -> dict[str, Any]:
    return {name: x for name, x in vars(operation).items() if not private.is_bookkeeping(name)}


def describe_code(operation: keras.Operation, numbers: Numbers = _NONE) -> dict[str, Hashable]:
    """By attribute, with its class and all that the methods of that read from outside."""
    kind = class_behind(type(operation))
    shared = {name: read() for name, read in _class_readers(kind).items()}
    settings = {**shared, "__class__": kind, **settings_of(operation)}
    # Some of what Keras keeps for itself counts too if the code names it: `training`, `name`.
    named = vars(operation).keys() & _names_in_calls(kind)
    settings |= {n: x for n in named if isinstance(x := vars(operation)[n], SIMPLE)}
    if isinstance(operation, keras.Model):  # whose `train_step` may keep a tensor of each batch
        settings = {n: x for n, x in settings.items() if n in named or not keras.ops.is_tensor(x)}
    if hooks := private.hooks_of(operation):
        settings["hooks"] = hooks
    if isinstance(operation, keras.Function):
        settings["graph"] = id(operation)
    if isinstance(operation, keras.layers.TorchModuleWrapper):
        for path, module in operation.module.named_modules():
            settings |= {f"{path}.{n}": x for n, x in vars(module).items() if n[0] != "_"}
            settings[f"{path}."] = id(module)
    return {name: describe(x, numbers=numbers) for name, x in settings.items()}


@dataclasses.dataclass
class Watch:
    """Says at little cost whether a layer has a new hook, or another object as an attribute."""

    layers: Callable[[], Iterable[Any]]
    _seen: list[tuple[Any, list[Any], list[Any]]] | None = None

    def changed(self) -> bool:
        if self._seen is not None and all(
            len(now := vars(layer)) == len(then)
            and all(map(operator.is_, now.values(), then))
            and private.hooks_of(layer) == hooks
            for layer, then, hooks in self._seen
        ):
            return False
        self._seen = [(x, list(vars(x).values()), private.hooks_of(x)) for x in self.layers()]
        return True
