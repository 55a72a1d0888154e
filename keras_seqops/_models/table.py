"""The table of rules, by the name of a class, so that no optional package is imported."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras

# (planner, call) gives the slots of the outputs, or raises `Unknown`.
Function = Callable[[Any, Any], Any]

# A subclass that overrides nothing else computes what its base does.
_HARMLESS = {"__init__", "__new__", "build", "get_config", "from_config", "compute_output_shape"}


class Rule(NamedTuple):
    function: Function
    sees_plain: bool  # it is asked even if no input has a time axis


_RULES: dict[str, Rule] = {}


def rule(package: str, names: str, sees_plain: bool = False) -> Callable[[Function], Function]:
    """`package` is "op" for the classes behind `keras.ops`."""

    def register(function: Function) -> Function:
        _RULES.update({f"{package}.{name}": Rule(function, sees_plain) for name in names.split()})
        return function

    return register


def package_of(kind: type) -> str:
    package = kind.__module__.partition(".")[0]
    return "op" if package == "keras" and not issubclass(kind, keras.Layer) else package


def rule_for(operation: Any) -> Rule | None:
    for kind in type(operation).__mro__:
        if found := _RULES.get(f"{package_of(kind)}.{kind.__name__}"):
            return None if _changes(type(operation), kind) else found
    return None


def _changes(kind: type, base: type) -> bool:
    return any(
        name not in _HARMLESS and hasattr(base, name) and callable(member)
        for ancestor in kind.__mro__
        if ancestor not in base.__mro__
        for name, member in vars(ancestor).items()
    )
