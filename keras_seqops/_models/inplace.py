"""Converts a model itself, by replacing `call` on the instance. Its class and saving stay."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import keras

from keras_seqops._backends import arrays, tracing
from keras_seqops._models import functional, private, training
from keras_seqops._models.graph.calls import has_graph, is_tensor
from keras_seqops._models.graph.flag import as_option, current_flag
from keras_seqops._models.graph.twins import fixed, twin
from keras_seqops._models.plan.options import Options
from keras_seqops._models.subclassed import Subclassed

_REPLACED = "call", "compute_loss", "compute_metrics"


class _Call:
    """Stands for a model's `call`."""

    def __init__(self, model: keras.Model, options: Options, before: dict[str, Any]) -> None:
        self.options, self.before = options, before
        self._call = before.get("call") or types.MethodType(type(model).call, model)
        self.__signature__ = inspect.signature(self._call)
        self.__name__ = "call"
        # The outer call has seen to the regularizer.
        self.stock = twin(model, call=fixed(self._call), activity_regularizer=fixed(None))


class GraphCall(_Call):
    def __init__(self, model: keras.Model, options: Options, before: dict[str, Any]) -> None:
        super().__init__(model, options, before)
        self._convert()

    def _convert(self) -> None:
        self.converted = functional.converted(self.stock, self.options)
        self._last = self.stock.outputs[-1]

    def __call__(
        self, inputs: Any, training: bool | None = None, mask: Any = None, **kwargs: Any
    ) -> Any:
        if self.stock.outputs[-1] is not self._last:  # a Sequential has got another layer
            with tracing.outside_traces():
                self._convert()
        return self.converted(inputs, **as_option(training))


class SubclassedCall(_Call):
    def __init__(self, model: keras.Model, options: Options, before: dict[str, Any]) -> None:
        super().__init__(model, options, before)
        self.subclassed = Subclassed(self.stock, options)

    @tracing.as_written
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves = keras.tree.flatten((args, kwargs))
        is_symbolic = any(isinstance(x, keras.KerasTensor) for x in leaves)
        if is_symbolic or private.is_building() or not any(map(is_tensor, leaves)):
            return self._call(*args, **kwargs)
        flag = kwargs.get("training", current_flag())
        if (
            not all(layer.built for layer in private.layers_in(self.stock)[1:])
            and not self._has_run
        ):
            with keras.StatelessScope():  # a probe needs the layers built
                self._call(*args, **kwargs)
        self._has_run = True
        kwargs = {
            name: x
            for name, x in kwargs.items()
            if name != "training"
            and not (name == "mask" and not any(map(is_tensor, keras.tree.flatten(x))))
        }
        args, kwargs = keras.tree.map_structure(
            lambda x: arrays.convert(x) if is_tensor(x) else x, (args, kwargs)
        )
        return self.subclassed(args, kwargs, flag)

    _has_run = False


def call_of(model: Any) -> _Call | None:
    call = vars(model).get("call")
    return call if isinstance(call, _Call) else None


def convert(model: keras.Model, options: Options) -> _Call:
    """If it raises, the model is as it was."""
    earlier = call_of(model)
    before = earlier.before if earlier else {n: x for n, x in vars(model).items() if n in _REPLACED}
    kind = GraphCall if has_graph(model) and "call" not in before else SubclassedCall
    call = kind(model, options, before)

    def method(name: str) -> Callable[..., Any]:
        return before.get(name) or types.MethodType(getattr(type(model), name), model)

    vars(model).update(
        call=call,
        compute_loss=_with_real_steps(method("compute_loss"), training.for_loss),
        compute_metrics=_with_real_steps(method("compute_metrics"), training.for_metrics),
    )
    model.train_function = model.test_function = model.predict_function = None
    return call


def _with_real_steps(method: Callable[..., Any], prepare: Callable[[Any, Any], Any]) -> Any:
    @functools.wraps(method)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        x = kwargs.get("x", args[0] if args else None)
        if len(args) > 2:
            args = (*args[:2], prepare(x, args[2]), *args[3:])
        elif "y_pred" in kwargs:
            kwargs["y_pred"] = prepare(x, kwargs["y_pred"])
        return method(*args, **kwargs)

    return wrapped
