"""A converted model and its two layers. Their names and config are part of the saved format."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras

from keras_seqops._backends import tracing
from keras_seqops._layout import Tensor
from keras_seqops._models.graph.calls import Call, Value, record
from keras_seqops._models.graph.twins import fixed, twin
from keras_seqops._models.keras_versions import with_symbolic_mask
from keras_seqops._models.plan import account
from keras_seqops._models.plan.conversion import Conversion
from keras_seqops._models.plan.options import Options
from keras_seqops._models.plan.planner import ModelPlanner
from keras_seqops._models.rules.planner import Planner, without_fixed_training
from keras_seqops._models.rules.table import Refusal, rule
from keras_seqops._models.training.inputs import Inputs, in_order_of
from keras_seqops._models.training.overrides import overrides
from keras_seqops._models.weight_files import has_converted_layout


@keras.saving.register_keras_serializable(package="keras_seqops")
class Unpadded(keras.layers.Layer):
    """Holds the stock model and runs it on packed rows. The plan is made anew after loading."""

    def __init__(
        self,
        model: keras.Model,
        mask: Any = None,
        lengths: Any = None,
        value: Any = None,
        size: Any = None,
        exact: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs, autocast=False)
        self.model = model
        self.supports_masking = self.built = True
        self._options = Options(mask, lengths, value, size, exact)
        with tracing.outside_traces():
            graph = without_fixed_training(record(model.inputs, model.outputs))
            self._conversion = Conversion(graph, exact)
            self._options.start(self._conversion, self._named_inputs())

    def _named_inputs(self) -> dict[str, Value]:
        names = [x.name for x in self.model.inputs]
        return dict(zip(names, self._conversion.graph.inputs, strict=True))

    def _warn(self, under_xla: bool) -> None:
        account.warn(self._conversion, self._named_inputs(), under_xla)

    def call(self, inputs: list[Tensor], training: bool | None = None) -> list[Tensor]:
        return self._conversion(inputs, training)

    def compute_output_spec(self, inputs: list[Tensor], training: bool | None = None) -> Any:
        conversion = self._conversion
        slots = conversion.plan_for(False).program.outputs
        return [
            _spec(x, list(slot.times) == [1])
            for x, slot in zip(conversion.graph.outputs, slots, strict=True)
        ]

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        return None

    def get_config(self) -> dict[str, Any]:
        model = keras.saving.serialize_keras_object(self.model)
        return {**super().get_config(), "model": model, **self._options.config()}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Unpadded":
        result = cls(**{**config, "model": keras.saving.deserialize_keras_object(config["model"])})
        result._warn(under_xla=False)
        return result


def _spec(x: Value, has_mask: bool) -> Tensor:
    spec = keras.KerasTensor(x.shape, x.dtype)
    return with_symbolic_mask(spec, 2) if has_mask else spec


@keras.saving.register_keras_serializable(package="keras_seqops")
class Output(keras.layers.Layer):
    """Gives an output its name."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs, autocast=False)
        self.supports_masking = self.built = True

    def call(self, inputs: Tensor) -> Tensor:
        return inputs

    def compute_output_spec(self, inputs: Tensor) -> Tensor:
        return keras.KerasTensor(inputs.shape, inputs.dtype)


@keras.saving.register_keras_serializable(package="keras_seqops")
class UnpaddedModel(keras.Model):
    """Its layers by name and its weight files are the stock model's."""

    def _stock(self) -> keras.Model:
        """The user's own object, if this one was not loaded from a file."""
        return vars(self)["_made_from"]() if "_made_from" in vars(self) else core_of(self).model

    def get_layer(self, name: str | None = None, index: int | None = None) -> keras.Layer:
        inner = [
            x for x in core_of(self).model.layers if not isinstance(x, keras.layers.InputLayer)
        ]
        if index is None and any(layer.name == name for layer in inner):
            return self._stock().get_layer(name)
        return super().get_layer(name, index)

    def save_weights(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        self._with_stock_layout().save_weights(filepath, *args, **kwargs)

    def load_weights(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        model: Any = super() if has_converted_layout(filepath) else self._with_stock_layout()
        model.load_weights(filepath, *args, **kwargs)

    def _with_stock_layout(self) -> keras.Model:
        return twin(self._stock(), optimizer=fixed(getattr(self, "optimizer", None)))


def core_of(model: keras.Model) -> Unpadded:
    return next(layer for layer in model.layers if isinstance(layer, Unpadded))


def read_inputs(model: keras.Model, x: Any, like: Any) -> Inputs | None:
    conversion, leaves = core_of(model)._conversion, in_order_of(model, x)
    if leaves is None:
        return None
    return Inputs(conversion, dict(zip(conversion.graph.inputs, leaves, strict=True)))


def _override(name: str, function: Callable[..., Any]) -> None:
    @functools.wraps(getattr(keras.Model, name))
    def method(self: UnpaddedModel, *args: Any, **kwargs: Any) -> Any:
        return function(self, getattr(super(UnpaddedModel, self), name), *args, **kwargs)

    setattr(UnpaddedModel, name, method)


for _name, _function in overrides(read_inputs).items():
    _override(_name, _function)


@rule("keras_seqops", "Unpadded", sees_plain=True)
def _nested(plan: Planner, call: Call) -> Any:
    """A converted model inside another brings its padding along."""
    conversion = call.operation._conversion
    slots = dict(zip(conversion.graph.inputs, call.x, strict=True))
    found = {
        slots[x].source: dataclasses.replace(
            padding,
            carrier=slots[padding.carrier].source,
            also=tuple(slots[other].source for other in padding.also),
        )
        for x, padding in conversion.padding.items()
        if slots.get(x) and not slots[x].times
    }
    if not found:
        return plan.graph(conversion.graph, list(call.x))
    if not isinstance(plan, ModelPlanner) or any(
        padding.carrier not in plan.inputs and (padding.carrier is not x or padding.also)
        for x, padding in found.items()
    ):
        has_time = any(x.times for x in call.inputs)
        return Refusal("finds its padding in tensors of this model") if has_time else plan.run(call)
    plan.found = plan.found or found
    return plan.placeholders(call)
