"""Converts a model itself, by replacing `call` on the instance. Its class and saving stay."""

import functools
import inspect
import types
from typing import Any

import keras

from keras_seqops._backends import arrays, tracing
from keras_seqops._models import functional, private
from keras_seqops._models.graph.calls import has_graph, is_tensor
from keras_seqops._models.graph.flag import as_option, current_flag
from keras_seqops._models.graph.twins import fixed, twin
from keras_seqops._models.plan.options import Options
from keras_seqops._models.subclassed import Subclassed
from keras_seqops._models.training.inputs import Inputs
from keras_seqops._models.training.overrides import overrides
from keras_seqops._models.unpadded import read_inputs


class _Call:
    """Stands for a model's `call`."""

    def __init__(self, model: keras.Model, options: Options, before: dict[str, Any]) -> None:
        self.options, self.before = options, before
        self._call = before.get("call") or types.MethodType(type(model).call, model)
        self.__signature__ = inspect.signature(self._call)
        self.__name__ = "call"
        # The outer call has seen to the regularizer.
        self.stock = twin(model, call=fixed(self._call), activity_regularizer=fixed(None))

    def read(self, model: keras.Model, x: Any, like: Any) -> Inputs | None:
        raise NotImplementedError


class GraphCall(_Call):
    def __init__(self, model: keras.Model, options: Options, before: dict[str, Any]) -> None:
        super().__init__(model, options, before)
        self._convert()

    def read(self, model: keras.Model, x: Any, like: Any) -> Inputs | None:
        return read_inputs(self.converted, x, like)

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
        self._has_run = False

    def read(self, model: keras.Model, x: Any, like: Any) -> Inputs | None:
        like = _as_tensors(like)
        if not self._is_built():  # without the weights, which JAX may be holding elsewhere
            keras.Model.compute_output_spec(self.stock, keras.tree.map_structure(_spec, like))
            self._has_run = True
        return self.subclassed.read(x, like)

    def _is_built(self) -> bool:
        return self._has_run or all(layer.built for layer in private.layers_in(self.stock)[1:])

    @tracing.as_written
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves = keras.tree.flatten((args, kwargs))
        is_symbolic = any(isinstance(x, keras.KerasTensor) for x in leaves)
        is_first = private.is_building() and not self._is_built()
        if is_symbolic or is_first or not any(map(is_tensor, leaves)):
            self._has_run |= is_first
            return self._call(*args, **kwargs)
        flag = kwargs.get("training", current_flag())
        if not self._is_built():
            with keras.StatelessScope():  # a probe needs the layers built
                self._call(*args, **kwargs)
        self._has_run = True
        kwargs.pop("training", None)
        if not any(map(is_tensor, keras.tree.flatten(kwargs.get("mask")))):
            kwargs.pop("mask", None)  # Keras's own, which says nothing
        return self.subclassed(_as_tensors(args), _as_tensors(kwargs), flag)


def _as_tensors(tree: Any) -> Any:
    return keras.tree.map_structure(lambda x: arrays.convert(x) if is_tensor(x) else x, tree)


def _spec(x: Any) -> Any:
    return keras.KerasTensor(tuple(x.shape), arrays.dtype(x)) if is_tensor(x) else x


def call_of(model: Any) -> _Call | None:
    call = vars(model).get("call")
    return call if isinstance(call, _Call) else None


def convert(model: keras.Model, options: Options) -> _Call:
    """If it raises, the model is as it was."""
    earlier = call_of(model)
    replaced = {"call", *overrides(read_inputs)}
    before = earlier.before if earlier else {n: x for n, x in vars(model).items() if n in replaced}
    kind = GraphCall if has_graph(model) and "call" not in before else SubclassedCall
    vars(model)["call"] = call = kind(model, options, before)
    for name, function in overrides(call.read).items():
        method = before.get(name) or types.MethodType(getattr(type(model), name), model)
        vars(model)[name] = functools.wraps(method)(functools.partial(function, model, method))
    model.train_function = model.test_function = model.predict_function = None
    return call
