"""Lets the ops take `KerasTensor`s, so that they work in functional models and are saved.

An op reads its arguments, which only checks them. If its first is symbolic it then returns shapes
and dtypes, and that is its one shape rule. Otherwise it computes.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, cast

import keras

from keras_seqops._backends import arrays, tracing
from keras_seqops._backends.base.tracing import Function
from keras_seqops._core.arguments import as_array, is_symbolic
from keras_seqops._core.pairs import PAIRS, split_pairs
from keras_seqops._core.results import spec
from keras_seqops._layout import Tensor

_FUNCTIONS: dict[str, Callable[..., Any]] = {}


@keras.saving.register_keras_serializable(package="keras_seqops")
class Op(keras.Operation):
    """One call of an op in a functional model. The arguments are saved with the model's node."""

    def __init__(self, function: str, name: str | None = None) -> None:
        if function not in _FUNCTIONS:
            raise ValueError(f"This keras_seqops has no op {function!r}. Is the model newer?")
        super().__init__(name=name or f"{function}_op_{keras.backend.get_uid(function + '_op')}")
        self.function = function

    def call(self, data: Any, **options: Any) -> Any:
        return _FUNCTIONS[self.function](data, **options)

    def compute_output_spec(self, data: Any, **options: Any) -> Any:
        is_list = self.function == "sequence_concat" and isinstance(data, (list, tuple))
        with errors_named(self.function):
            return self.call([_spec_of(x) for x in data] if is_list else _spec_of(data), **options)

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "function": self.function}


@contextlib.contextmanager
def errors_named(name: str) -> Iterator[None]:
    """A model is made of many calls, so an error says which one was given a bad argument."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if name not in str(error):
            error.args = (f"{name}: {error}",)
        raise


def op(function: Function) -> Function:
    """Takes pairs apart, and records a call as a node of the model if any argument is symbolic."""
    name, parameters = function.__name__, list(inspect.signature(function).parameters)
    signature = inspect.signature(function)
    _FUNCTIONS[name] = function

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not _holds((*args, *kwargs.values()), (keras.KerasTensor, *PAIRS)):
            return function(*args, **kwargs)
        options = split_pairs(name, parameters, signature.bind(*args, **kwargs).arguments)
        data = options.pop(parameters[0], None)
        if not _holds((data, *options.values()), keras.KerasTensor):
            return function(data, **options)
        return Op(name).symbolic_call(data, **options)

    return cast(Function, tracing.as_written(wrapper))


def _spec_of(x: Any) -> Tensor:
    if x is None or is_symbolic(x):
        return x
    x = arrays.convert(as_array("x", x))
    return spec(tuple(x.shape), arrays.dtype(x))


def _holds(values: Any, kinds: Any) -> bool:
    for value in values:
        if isinstance(value, kinds):
            return True
        if isinstance(value, (list, tuple)) and _holds(value, kinds):
            return True
        if isinstance(value, dict) and _holds(value.values(), kinds):
            return True
    return False
