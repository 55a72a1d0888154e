"""The two layers of a converted model. Their names and config are part of the saved format."""

import dataclasses
import warnings
from typing import Any

import keras

from keras_seqops._backends import tracing
from keras_seqops._core import arguments
from keras_seqops._layout import Tensor
from keras_seqops._models.conversion import Conversion
from keras_seqops._models.graph import Call, Value, record
from keras_seqops._models.keras_versions import models_override_training, with_symbolic_mask
from keras_seqops._models.padding import NO_PADDING, declared_padding, named_input
from keras_seqops._models.planner import FoundPadding, Planner
from keras_seqops._models.program import Unknown
from keras_seqops._models.table import rule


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
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs, autocast=False)
        self.model = model
        self.supports_masking = self.built = True
        with tracing.outside_traces():
            graph = record(model.inputs, model.outputs)
            for call in graph.calls:
                if "training" in call.kwargs and models_override_training():
                    del call.kwargs["training"]
            self._conversion = Conversion(graph)
            self._options = _Options(mask, lengths, value, size)
            inputs = self._named_inputs()
            self._conversion.plan(self._declared(inputs), _read_sizes(inputs, size))
        if not self._conversion.padding:
            raise ValueError(NO_PADDING.format(op="`unpad`", names=list(inputs)))
        _warn(self)

    def _named_inputs(self) -> dict[str, Value]:
        names = [x.name for x in self.model.inputs]
        return dict(zip(names, self._conversion.graph.inputs, strict=True))

    def _declared(self, inputs: dict[str, Value]) -> Any:
        settings = self._options.mask, self._options.lengths, self._options.value
        has_choice = sum(x.rank > 1 for x in inputs.values()) > 1
        asks = has_choice and any(not isinstance(s, (dict, type(None))) for s in settings)
        return declared_padding(
            inputs, set(self._conversion.own_padding() if asks else ()), *settings
        )

    def call(self, inputs: list[Tensor], training: bool | None = None) -> list[Tensor]:
        return self._conversion(inputs, bool(training))

    def compute_output_spec(self, inputs: list[Tensor], training: bool | None = None) -> Any:
        conversion = self._conversion
        slots = conversion.programs[False].outputs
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
        return cls(**{**config, "model": keras.saving.deserialize_keras_object(config["model"])})


def _warn(core: Unpadded) -> None:
    conversion, notes = core._conversion, []
    if conversion.unknown:
        notes.append(
            f"`unpad` does not know what these do to a sequence: {', '.join(conversion.unknown)}. "
            "They run on data padded with zeros at the end, with its mask, so padding may still "
            "change the results. `keras_seqops.audit` shows whether it does."
        )
    described = conversion.described
    widths = {(x.shape[1], 3) for x in described} | {(None, 2), (None, 3)}
    names = [
        name
        for name, x in core._named_inputs().items()
        if (*x.shape[1:2], x.rank) in widths and x not in described
    ]
    if names:
        notes.append(f"`unpad` found no padding for the inputs {names}, so all their steps count.")
    if notes:
        warnings.warn(" ".join(notes), stacklevel=4)


class _Options:
    """Not a dict, which Keras would track."""

    def __init__(self, mask: Any, lengths: Any, value: Any, size: Any) -> None:
        self.mask, self.lengths = mask, lengths
        self.value = _each(arguments.read_number, value)
        self.size = _each(arguments.read_size, size)

    def config(self) -> dict[str, Any]:
        return dict(vars(self))


def _each(read: Any, setting: Any) -> Any:
    if isinstance(setting, dict):
        return {name: _each(read, entry) for name, entry in setting.items()}
    return None if setting is None else read(setting)


def _read_sizes(inputs: dict[str, Value], size: Any) -> dict[Value, int]:
    sizes = size if isinstance(size, dict) else dict.fromkeys(inputs, size)
    found = {named_input(inputs, "size", name): arguments.read_size(n) for name, n in sizes.items()}
    return {x: rows for x, rows in found.items() if rows is not None}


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


@rule("keras_seqops", "Unpadded", sees_plain=True)
def _nested(plan: Planner, call: Call) -> Any:
    """A converted model inside another brings its padding along."""
    conversion = call.operation._conversion
    slots = dict(zip(conversion.graph.inputs, call.x, strict=True))
    found = {
        slots[x].source: dataclasses.replace(padding, carrier=slots[padding.carrier].source)
        for x, padding in conversion.padding.items()
        if x in slots and not slots[x].times
    }
    if any(
        padding.carrier not in plan.plain and padding.carrier is not x
        for x, padding in found.items()
    ):
        raise Unknown
    if found:
        raise FoundPadding(found)
    return plan.graph(conversion.graph, list(call.x))
