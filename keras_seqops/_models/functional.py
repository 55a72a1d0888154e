"""Runs a converted functional or `Sequential` model."""

from typing import Any

import keras

from keras_seqops._layout import Tensor
from keras_seqops._models.graph.calls import Value, in_order_of, record
from keras_seqops._models.graph.flag import current_flag
from keras_seqops._models.keras_versions import with_symbolic_mask, without_fixed_training
from keras_seqops._models.plan import diagnostics
from keras_seqops._models.plan.conversion import Conversion
from keras_seqops._models.plan.options import Options
from keras_seqops._models.training import lengths
from keras_seqops._models.training.inputs import Inputs


class GraphRunner:
    """Stands for the `call` of `stock`."""

    def __init__(self, stock: keras.Model, options: Options) -> None:
        self.stock, self._last = stock, stock.outputs[-1]
        given, self._results = structures_of(stock)
        self._reader = _reader_of(stock, given)
        graph = without_fixed_training(record(stock.inputs, stock.outputs))
        self.conversion = Conversion(graph, options.exact)
        self.inputs: dict[str, Value] = {
            x.name: own for x, own in zip(stock.inputs, graph.inputs, strict=True)
        }
        options.start(self.conversion, self.inputs)
        diagnostics.check(self.conversion, self.inputs, options)
        diagnostics.warn(self.conversion)

    def is_outdated(self) -> bool:
        """A `Sequential` may get or lose a layer."""
        return getattr(self.stock, "outputs", [None])[-1] is not self._last

    @property
    def has_second_axis(self) -> bool:
        return bool(self.conversion.second_axes)

    def __call__(
        self, inputs: Any, training: bool | None = None, mask: Any = None, **_: Any
    ) -> Any:
        tensors = keras.tree.flatten(self._reader.call(inputs))
        known = lengths.of_inputs()
        known = in_order_of(self.stock, mask if known is None else known)
        results = self.conversion(tensors, current_flag() if training is None else training, known)
        results = keras.tree.pack_sequence_as(self._results, results)
        return results[0] if isinstance(results, (list, tuple)) and len(results) == 1 else results

    def read(self, x: Any, like: Any) -> Inputs | None:
        """Matches the leaves of `x` with the inputs. `like` is a batch of that structure."""
        leaves = in_order_of(self.stock, x)
        if leaves is None:
            return None
        return Inputs(self.conversion, dict(zip(self.inputs.values(), leaves, strict=True)))

    def with_masks(self, specs: Any) -> Any:
        """Symbolic outputs, with the Keras masks that the real ones will have."""
        slots = self.conversion.plan_for(False).program.outputs
        masked = [
            with_symbolic_mask(x, 2) if list(slot.times) == [1] else x
            for x, slot in zip(keras.tree.flatten(specs), slots, strict=True)
        ]
        return keras.tree.pack_sequence_as(specs, masked)


def structures_of(model: keras.Model) -> tuple[Any, Any]:
    """Of its inputs and its outputs."""
    if not isinstance(model, keras.Sequential):
        return model.input, model.output
    return model.inputs[0], model.outputs[0] if len(model.outputs) == 1 else model.outputs


class _Inputs(keras.Operation):
    def call(self, inputs: list[Tensor]) -> list[Tensor]:
        return inputs

    def compute_output_spec(self, inputs: list[Tensor]) -> list[Tensor]:
        return [keras.KerasTensor(x.shape, x.dtype) for x in inputs]


def _reader_of(model: keras.Model, given: Any) -> keras.Model:
    """A model that only gives its inputs, matched, cast and reshaped as `model` would have them."""
    optional = {x.name for x in model.layers if getattr(x, "optional", False)}

    def like(x: Any) -> Any:
        extra = {"optional": True} if x.name in optional else {}
        return keras.Input(batch_shape=x.shape, dtype=x.dtype, name=x.name, **extra)

    inputs = keras.tree.map_structure(like, given)
    return keras.Model(inputs, _Inputs()(keras.tree.flatten(inputs)), name=model.name)
