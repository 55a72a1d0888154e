"""`class_weight` for each step. Keras's own takes a sequence of labels for one label."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import keras

from keras_seqops._backends import arrays
from keras_seqops._layout import Tensor
from keras_seqops._models.graph.calls import values_in
from keras_seqops._models.program.steps import Slot


@dataclasses.dataclass(frozen=True)
class WithClassWeights:
    """Changes a training step so that it gets those as sample weights."""

    weights: tuple[tuple[int, float], ...]
    model: Any = dataclasses.field(compare=False)

    @classmethod
    def of(cls, given: Mapping[Any, Any], model: keras.Model) -> "WithClassWeights":
        if any(isinstance(weight, Mapping) for weight in given.values()):
            raise ValueError(
                "`class_weight` maps classes to weights, for a model with one output; received a "
                f"dict for each of {list(given)}. Give each output a `sample_weight` instead."
            )
        return cls(tuple(sorted((int(label), float(x)) for label, x in given.items())), model)

    def __call__(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def weighted(*arguments: Any) -> Any:
            x, y, given = keras.utils.unpack_x_y_sample_weight(arguments[-1])
            inputs = self.model._runner().read(x, x)
            outputs = values_in(inputs and inputs.conversion.plan_for(True).program.outputs)
            if given is not None or len(outputs) != 1 or keras.tree.is_nested(y):
                raise ValueError("`class_weight` needs one output, and no `sample_weight`.")
            return step(*arguments[:-1], (x, y, self._of(arrays.convert(y), outputs[0])))

        return weighted

    def _of(self, y: Tensor, output: Slot) -> Tensor:
        rank = output.rank
        if len(y.shape) == rank and y.shape[-1] == 1 and rank > 1:
            y = arrays.squeeze(y, rank - 1)
        elif len(y.shape) == rank and rank - 1 not in output.times:
            y = keras.ops.argmax(y, -1)
        labels = keras.ops.round(arrays.cast(y, "float32"))
        result = keras.ops.ones_like(labels)
        for label, weight in self.weights:
            result = keras.ops.where(keras.ops.equal(labels, label), weight, result)
        return result
