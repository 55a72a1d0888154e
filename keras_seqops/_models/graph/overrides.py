"""A second face of a layer, which changes a detail and leaves the user's object alone."""

import types
from typing import Any


def subclass(kind: type, **members: Any) -> type:
    """With the name and module of `kind`, for which it stands."""
    members = {"__module__": kind.__module__, "_stands_for": class_behind(kind), **members}
    return types.new_class(kind.__name__, (kind,), {}, lambda body: body.update(members))


def class_behind(kind: type) -> Any:
    return vars(kind).get("_stands_for", kind)


def overridden(layer: Any, **members: Any) -> Any:
    """Has the weights, settings and losses of `layer`, now and later, and these class members."""
    result: Any = object.__new__(subclass(type(layer), **members))
    object.__setattr__(result, "__dict__", layer.__dict__)
    return result


def fixed(value: Any) -> property:
    """A member that wins over the layer's own attribute."""
    return property(lambda _: value, lambda _, __: None)
