"""A streaming model and its layer. Their names and config are part of the saved format."""

from typing import Any

import keras
import numpy as np

from keras_seqops._backends import arrays, tracing
from keras_seqops._layout import Tensor
from keras_seqops._models import private
from keras_seqops._models.graph.calls import record
from keras_seqops._models.keras_versions import without_fixed_training
from keras_seqops._models.program.packing import sizes_differ
from keras_seqops._models.streaming import exports
from keras_seqops._models.streaming.chunks import StateSpec
from keras_seqops._models.streaming.program import StreamProgram


@keras.saving.register_keras_serializable(package="keras_seqops")
class Streamed(keras.layers.Layer):
    """Holds the stock model. Its inputs are that model's, the lengths, the ends and the state.

    `axes` has the time axis of each input of the model, or None; `masks` says which are masks.
    """

    def __init__(
        self,
        model: keras.Model,
        axes: list[int | None],
        masks: list[bool],
        history: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs, autocast=False)
        self.model, self.axes, self.masks, self.history = model, tuple(axes), tuple(masks), history
        self.supports_masking = self.built = True
        with tracing.outside_traces():
            graph = without_fixed_training(record(model.inputs, model.outputs))
            self._program = StreamProgram(
                graph,
                {x: axis for x, axis in zip(graph.inputs, axes, strict=True) if axis},
                [x for x, is_mask in zip(graph.inputs, masks, strict=True) if is_mask],
                history,
            )

    @property
    def state_specs(self) -> list[StateSpec]:
        return self._program.plan.planner.states

    @tracing.as_written
    def call(self, inputs: list[Tensor]) -> list[Tensor]:
        count = len(self.axes)
        lengths, ends, *state = inputs[count:]
        return keras.tree.flatten(self._program(inputs[:count], lengths, ends, state))

    def compute_output_spec(self, inputs: list[Tensor]) -> list[Tensor]:
        slots = self._program.plan.program.outputs
        return [
            *(keras.KerasTensor(free_shape(x.shape, *x.times), x.dtype) for x in slots),
            *(keras.KerasTensor((None,), "int32") for _ in slots),
            *(keras.KerasTensor((None, *x.shape), x.dtype) for x in self.state_specs),
        ]

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        return None

    def get_config(self) -> dict[str, Any]:
        model = keras.saving.serialize_keras_object(self.model)
        options = {"axes": list(self.axes), "masks": list(self.masks), "history": self.history}
        return {**super().get_config(), "model": model, **options}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Streamed":
        return cls(**{**config, "model": keras.saving.deserialize_keras_object(config["model"])})


def free_shape(shape: Any, axis: int | None = None) -> tuple[int | None, ...]:
    """For any batch, and any size on `axis`."""
    return tuple(None if i in (0, axis) else size for i, size in enumerate(shape))


@keras.saving.register_keras_serializable(package="keras_seqops")
class StreamModel(keras.Model):
    """From `[x, lengths, ends, state]` to `[y, y_lengths, state]`."""

    def initial_state(self, batch_size: int) -> list[Tensor]:
        """The state before the first chunk of `batch_size` streams. It is all zeros.

        Args:
            batch_size: The number of streams.

        Returns:
            A list of tensors, each with the batch first.

        Example:

        >>> import keras, keras_seqops
        >>> model = keras.Sequential([keras.Input((None, 4)), keras.layers.Conv1D(1, 3)])
        >>> [tuple(x.shape) for x in keras_seqops.stream(model).initial_state(8)]
        [(8,), (8, 2, 4)]
        """
        return [keras.ops.zeros((batch_size, *x.shape), x.dtype) for x in self._state_specs()]

    def export(self, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        """As for any model, with named outputs in one flat list. `next_s` feeds the input `s`."""
        is_recurrent = any(isinstance(x, keras.layers.RNN) for x in private.layers_in(self))
        if is_recurrent and keras.config.backend() == "torch":
            raise ValueError(
                "torch's exporter would fix the number of steps of a recurrent layer. Save this "
                "model as `.keras`, and load and export that with the TensorFlow backend."
            )
        flat = keras.Model(self.input, self.outputs, name=self.name)
        return exports.export(flat, self._output_names(), filepath, *args, **kwargs)

    def _output_names(self) -> list[str]:
        paths = [path for path, _ in keras.tree.flatten_with_path(self.output[0])]
        results = ["_".join(map(str, ("y", *path))) for path in paths]
        names = [*results, *(f"{name}_lengths" for name in results)]
        names += [f"next_{x.name}" for x in self.input[3]]
        taken = {x.name for x in self.inputs}
        return [f"output_{name}" if name in taken else name for name in names]

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "StreamModel":
        """The state follows from the model. An earlier release may have had it in another order."""
        model = super().from_config(config, custom_objects)
        core = next(x for x in model.layers if isinstance(x, Streamed))
        return around(core, model.input[0], model.output[0], model.name)

    def _state_specs(self) -> list[StateSpec]:
        return next(x for x in self.layers if isinstance(x, Streamed)).state_specs

    @tracing.as_written
    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(inputs, (list, tuple)) or len(inputs) != 4:
            raise ValueError("A streaming model takes one list, `[x, lengths, ends, state]`.")
        x, lengths, ends, state = inputs
        if not isinstance(state, (list, tuple)):
            raise TypeError(f"`state` must be a list of tensors; received {type(state).__name__}.")
        wanted = [spec.shape for spec in self._state_specs()]
        found = [arrays.static_shape(part)[1:] for part in state]
        if len(found) != len(wanted) or not all(map(_fits, found, wanted)):
            raise ValueError(
                f"`state` must hold tensors of the shapes {wanted} after the batch axis, as "
                f"`initial_state` and each call give them; received {found}."
            )
        lengths, ends = (
            np.asarray(v) if isinstance(v, (list, tuple)) else v for v in (lengths, ends)
        )
        x = list(x) if isinstance(x, tuple) else x
        given = keras.tree.map_structure(_as_tensor, [x, lengths, ends, list(state)])
        return super().__call__(given, *args, **kwargs)


def _fits(shape: Any, wanted: Any) -> bool:
    return len(shape) == len(wanted) and not any(map(sizes_differ, shape, wanted))


def _as_tensor(x: Any) -> Any:
    """Keras refuses a list that has both arrays and tensors, as a chunk and a state would be."""
    return keras.ops.convert_to_tensor(x) if isinstance(x, np.ndarray) else x


def around(core: Streamed, given: Any, results: Any, name: str) -> StreamModel:
    """`given` and `results` have the structures of the stock model's inputs and outputs."""
    taken = {core.name}

    def new_input(name: str, shape: Any, dtype: str) -> Any:
        free = next(
            x for x in (name, *(f"{name}_{i + 2}" for i in range(len(taken)))) if x not in taken
        )
        taken.add(free)
        return keras.Input(batch_shape=shape, dtype=dtype, name=free)

    data = [
        new_input(x.name, free_shape(x.shape, axis), x.dtype)
        for x, axis in zip(core.model.inputs, core.axes, strict=True)
    ]
    lengths, ends = new_input("lengths", (None,), "int32"), new_input("ends", (None,), "bool")
    state = [new_input(spec.name, (None, *spec.shape), spec.dtype) for spec in core.state_specs]
    outputs, count = core([*data, lengths, ends, *state]), len(core.model.outputs)
    y, y_lengths = (
        keras.tree.pack_sequence_as(results, outputs[i : i + count]) for i in (0, count)
    )
    x = keras.tree.pack_sequence_as(given, data)
    x = list(x) if isinstance(x, tuple) else x
    return StreamModel([x, lengths, ends, state], [y, y_lengths, outputs[2 * count :]], name=name)
