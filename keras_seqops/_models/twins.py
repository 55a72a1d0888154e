"""A second face of a layer, which changes a detail and leaves the user's object alone."""

import types
from typing import Any


def twin(layer: Any, **members: Any) -> Any:
    """Has the weights, settings and losses of `layer`, now and later, and these class members."""
    kind, members = type(layer), {"__module__": type(layer).__module__, **members}
    result: Any = object.__new__(
        types.new_class(kind.__name__, (kind,), {}, lambda body: body.update(members))
    )
    object.__setattr__(result, "__dict__", layer.__dict__)
    return result


def fixed(value: Any) -> property:
    """A member that wins over the layer's own attribute."""
    return property(lambda _: value, lambda _, __: None)
