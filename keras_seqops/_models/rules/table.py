"""The table of rules, by the name of a class, so that no optional package is imported."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from keras_seqops._models import private
from keras_seqops._models.graph.overrides import class_behind
from keras_seqops._models.graph.settings import settings_of
from keras_seqops._stock import Layer, top_package

# (planner, call) gives the slots of the outputs, or a `Refusal`.
Function = Callable[[Any, Any], Any]

# A subclass that overrides nothing else computes what its base does.
_HARMLESS = {"__init__", "__new__", "build", "get_config", "from_config", "compute_output_shape"}


@dataclasses.dataclass(frozen=True)
class Refusal:
    """Why no rule covers a call. The reason follows the layer's name in a sentence."""

    reason: str


class Rule(NamedTuple):
    function: Function
    sees_plain: bool  # it is asked even if no input has a time axis
    sees_pairs: bool  # it takes inputs with several time axes, such as attention's scores


_RULES: dict[str, Rule] = {}


def rule(
    package: str, names: str, sees_plain: bool = False, sees_pairs: bool = False
) -> Callable[[Function], Function]:
    """`package` is "op" for the classes behind `keras.ops`."""

    def register(function: Function) -> Function:
        entry = Rule(function, sees_plain, sees_pairs)
        _RULES.update({f"{package}.{name}": entry for name in names.split()})
        return function

    return register


def mixes_steps(function: Callable[..., Any]) -> Callable[..., Any]:
    """Marks the part of a rule that a stream has a form of. It takes the planner first."""

    @functools.wraps(function)
    def part(plan: Any, *arguments: Any) -> Any:
        return plan.forms.get(part, function)(plan, *arguments)

    return part


def package_of(kind: type) -> str:
    package = top_package(kind)
    return "op" if package == "keras" and not issubclass(kind, Layer) else package


def rule_for(operation: keras.Operation) -> Rule | Refusal:
    kind = class_behind(type(operation))
    found = _rule_of_class(kind)
    if isinstance(found, Refusal):
        return found
    if private.hooks_of(operation):
        return Refusal("has a hook")
    for name, member in settings_of(operation).items():
        if callable(member) and callable(getattr(kind, name, None)):
            return Refusal(f"has a `{name}` of its own")
    return found


def has_rule(operation: keras.Operation) -> bool:
    return isinstance(rule_for(operation), Rule)


@functools.lru_cache(1024)
def _rule_of_class(kind: type) -> Rule | Refusal:
    for base in kind.__mro__:
        if found := _RULES.get(f"{package_of(base)}.{base.__name__}"):
            changed = _overridden(kind, base)
            return Refusal(f"overrides `{changed[0]}` of {base.__name__}") if changed else found
    is_stock = package_of(kind) in ("keras", "op") and kind is not keras.layers.Lambda
    return Refusal("has no rule" if is_stock else "is unknown code")


def base_of_call(kind: type) -> type | None:
    """The class with a rule of which `kind` overrides `call`, and nothing else that computes."""
    for base in kind.__mro__[1:]:
        if f"{package_of(base)}.{base.__name__}" in _RULES:
            return base if set(_overridden(kind, base)) == {"call"} else None
    return None


def _overridden(kind: type, base: type) -> list[str]:
    return [
        name
        for ancestor in kind.__mro__
        if ancestor not in base.__mro__
        for name, member in vars(ancestor).items()
        if name not in _HARMLESS
        and hasattr(base, name)
        and (callable(member) or isinstance(member, property))
    ]
