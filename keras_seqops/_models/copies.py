"""A second model on the same layers, with an optimizer and metrics of its own.

`copy` and `clone_model` would rebuild the model from its config, which many models lack and which
leaves out parts of what was compiled.
"""

import contextlib
import copy
import operator
import types
from typing import Any

import keras

from keras_seqops._models import private
from keras_seqops._stock import Layer

_WITH_STATE = keras.optimizers.Optimizer, keras.metrics.Metric


def on_same_layers(model: keras.Model, with_state: bool = True) -> keras.Model:
    """Without `with_state` it shares the optimizer and metrics, and is only for prediction."""
    result = Layer.__new__(type(model))
    # Keras has just put wrappers on it that belong to this instance, such as that of `build`.
    wrappers = {name: x for name, x in vars(result).items() if callable(x)}
    kept = {name: x for name, x in vars(model).items() if not private.belongs_to_one_model(name)}
    strategy = getattr(model, "distribute_strategy", None)
    with strategy.scope() if strategy else contextlib.nullcontext():
        vars(result).update(_Copier(model, result, with_state).copied(kept) | wrappers)
    private.start_anew(result)
    return result


class _Copier:
    """Copies containers and all that `compile` made or was given. The rest is shared."""

    def __init__(self, model: keras.Model, result: keras.Model, with_state: bool) -> None:
        self._with_state = with_state
        self._compiled = [private.compiled_loss(model), private.compile_arguments(model)]
        self._copies: dict[int, Any] = {id(model): result}

    def copied(self, x: Any) -> Any:
        if id(x) not in self._copies:
            self._copies[id(x)] = self._copy(x)
        return self._copies[id(x)]

    def _copy(self, x: Any) -> Any:
        if isinstance(x, types.MethodType):
            return types.MethodType(x.__func__, self.copied(x.__self__))
        if isinstance(x, _WITH_STATE) and self._with_state:
            for variable in x.variables:
                self._copies.setdefault(id(variable), _same_variable(variable))
            return self._object(x)
        if private.is_tracker(x) or any(x is part for part in self._compiled if part is not None):
            return self._object(x)
        if isinstance(x, tuple):
            parts = list(map(self.copied, x))
            if all(map(operator.is_, parts, x)):
                return x
            return x._make(parts) if hasattr(x, "_make") else tuple(parts)
        if isinstance(x, (dict, list, set)):
            return self._container(x)
        return private.with_referent(x, self.copied)

    def _object(self, x: Any) -> Any:
        result = self._copies[id(x)] = object.__new__(type(x))
        vars(result).update({name: self.copied(part) for name, part in vars(x).items()})
        private.count_tracked(result)
        return result

    def _container(self, x: Any) -> Any:
        result: Any
        if isinstance(x, list):
            result = self._copies[id(x)] = type(x)([self.copied(part) for part in x])
        else:
            result = self._copies[id(x)] = copy.copy(x)
        if hasattr(x, "tracker"):  # Keras's own containers report to their owner
            result.tracker = self.copied(x.tracker)
        for key, part in x.items() if isinstance(x, dict) else ():
            if self.copied(part) is not part:
                result[key] = self.copied(part)
        return result


def _same_variable(x: keras.Variable) -> keras.Variable:
    value = keras.ops.convert_to_numpy(x).copy()
    options = {"trainable": x.trainable, "aggregation": x.aggregation, "name": x.name}
    return keras.Variable(value, dtype=x.dtype, synchronization=x.synchronization, **options)
