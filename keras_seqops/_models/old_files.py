"""What files of formats 1 to 3 need. They hold a converted model as a graph around the stock one.

Its layers are `Unpadded`, which has the stock model, and an `Output` for each name.
"""

import contextlib
import json
import zipfile
from pathlib import Path
from typing import Any

import h5py
import keras

from keras_seqops._layout import Tensor
from keras_seqops._models.converted import convert
from keras_seqops._models.graph.calls import Call, has_graph, stock_of
from keras_seqops._models.graph.overrides import fixed, overridden
from keras_seqops._models.plan.options import Options
from keras_seqops._models.rules.planner import Planner
from keras_seqops._models.rules.table import rule

_register = keras.saving.register_keras_serializable(package="keras_seqops")


@_register
class Unpadded(keras.layers.Layer):
    def __init__(self, model: keras.Model, **kwargs: Any) -> None:
        super().__init__(**kwargs, autocast=False)
        self.model = model
        self.supports_masking = self.built = True

    def call(self, inputs: list[Tensor]) -> list[Tensor]:
        return keras.tree.flatten(self.model(inputs))

    def compute_output_spec(self, inputs: list[Tensor]) -> list[Tensor]:
        return keras.tree.flatten(self.model.compute_output_spec(inputs))

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        return None

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "model": keras.saving.serialize_keras_object(self.model)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Unpadded":
        config = {**config, "model": keras.saving.deserialize_keras_object(config["model"])}
        names = "mask", "lengths", "value", "size", "exact"
        if options := {name: config.pop(name) for name in names if name in config}:
            convert(config["model"], Options(**options, is_checked=False))
        return cls(**config)


@rule("keras_seqops", "Unpadded", sees_plain=True)
def _unpadded(plan: Planner, call: Call) -> Any:
    return plan.call(call.with_first(call.x, call.operation.model))


@_register
class Output(keras.layers.Layer):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs, autocast=False)
        self.supports_masking = self.built = True

    def call(self, inputs: Tensor) -> Tensor:
        return inputs

    def compute_output_spec(self, inputs: Tensor) -> Tensor:
        return keras.KerasTensor(inputs.shape, inputs.dtype)


@_register
class UnpaddedModel(keras.Model):
    """Its layers by name and its weight files are the stock model's."""

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> keras.Model:
        return convert(super().from_config(config, custom_objects), Options(is_checked=False))

    def _inner(self) -> keras.Model:
        model = next(x for x in self.layers if isinstance(x, Unpadded)).model
        return overridden(stock_of(model), optimizer=fixed(getattr(self, "optimizer", None)))

    def get_layer(self, name: str | None = None, index: int | None = None) -> keras.Layer:
        inner = {x.name: x for x in self._inner().layers}
        return inner[name] if name in inner else super().get_layer(name, index)

    def save_weights(self, *args: Any, **kwargs: Any) -> None:
        self._inner().save_weights(*args, **kwargs)

    def load_weights(self, *args: Any, **kwargs: Any) -> None:
        self._inner().load_weights(*args, **kwargs)


def has_old_layout(filepath: Any) -> bool:
    """Whether the weights lie under an `Unpadded` layer."""
    path, core = Path(filepath), "layers/unpadded"
    if not path.is_file():
        return False
    if path.suffix == ".json":  # the index of shards
        files = json.loads(path.read_text())["weight_map"]
        return any(name.lstrip("/").startswith(f"{core}/") for name in files)
    with contextlib.ExitStack() as stack:
        file: Any = path
        if zipfile.is_zipfile(path):
            file = stack.enter_context(zipfile.ZipFile(path)).open("model.weights.h5")
        return core in stack.enter_context(h5py.File(file, "r"))


def load_weights(model: keras.Model, *args: Any, **kwargs: Any) -> None:
    """From a file that `has_old_layout`."""
    if has_graph(stock_of(model)) and not any(isinstance(x, Unpadded) for x in model.layers):
        core = Unpadded(keras.Model(model.inputs, model.outputs))
        inputs = [keras.Input(batch_shape=x.shape, dtype=x.dtype) for x in model.inputs]
        optimizer = fixed(getattr(model, "optimizer", None))
        model = overridden(keras.Model(inputs, core(inputs)), optimizer=optimizer)
    keras.Model.load_weights(model, *args, **kwargs)
