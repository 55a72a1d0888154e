"""Tells Keras's own classes and functions from those of users and other packages."""

import inspect
import re
import traceback
from collections.abc import Iterator
from typing import Any

import keras


def top_package(x: Any) -> str:
    """Of a class or function. Some have no module, such as a function made by `exec`."""
    return (getattr(x, "__module__", None) or "").partition(".")[0]


def is_from_keras(x: Any) -> bool:
    return top_package(x) == "keras"


# Not `keras.Layer`, which some packages rebind to a subclass of their own.
Layer = next(
    kind for kind in keras.layers.Dense.__mro__ if kind.__name__ == "Layer" and is_from_keras(kind)
)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """An error and those behind it, since Keras raises errors again as other classes."""
    while error is not None:
        yield error
        error = error.__context__


def is_called_from(modules: re.Pattern[str]) -> bool:
    """Whether a module whose name starts so is on the call stack."""
    frames = traceback.walk_stack(inspect.currentframe())
    return any(modules.match(str(frame.f_globals.get("__name__"))) for frame, _ in frames)
