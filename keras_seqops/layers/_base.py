"""What all layers share: reading their inputs, shapes, masks and config."""

from typing import Any

import keras

from keras_seqops import ops
from keras_seqops._backends import arrays, tracing
from keras_seqops._core import arguments
from keras_seqops._core.arguments import is_symbolic
from keras_seqops._layout import Tensor
from keras_seqops.ops._lengths import all_steps

register = keras.saving.register_keras_serializable(package="keras_seqops")


class OpLayer(keras.layers.Layer):
    """A layer without weights. A subclass lists its constructor arguments and writes `call`."""

    _options: tuple[str, ...] = ()

    def __init__(self, **kwargs: Any) -> None:
        # Autocasting would round float lengths, and data keeps its dtype.
        super().__init__(**{"autocast": False, **kwargs})
        self.supports_masking = True

    @property
    def _forms(self) -> tuple[str, ...]:
        return ("x",)

    @property
    def _usage(self) -> str:
        return " or ".join(f"`layer({form})`" for form in self._forms)

    @tracing.as_written
    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if args or any(name in kwargs for name in ("lengths", "offsets", "start", "count")):
            raise TypeError(
                f"{type(self).__name__} takes all its inputs as one argument: "
                f"{self._usage}. Received further arguments."
            )
        return super().__call__(self._read_inputs(inputs), **kwargs)

    def _read_inputs(self, inputs: Any) -> Any:
        """Keras takes only tensors and arrays, and would look for them inside a list of numbers."""
        if _holds_arrays(inputs):
            return [self._read_inputs(part) for part in inputs]
        if inputs is None or arrays.is_tensor(inputs) or is_symbolic(inputs):
            return inputs
        return arguments.read_data("inputs", inputs)

    def _usage_error(self, inputs: Any) -> Exception:
        received = f"a list of {len(inputs)}" if isinstance(inputs, list) else "one tensor"
        return ValueError(
            f"{type(self).__name__} must be called as {self._usage}; received {received}."
        )

    def _only(self, inputs: Any) -> Tensor:
        if isinstance(inputs, list):
            raise self._usage_error(inputs)
        return inputs

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return None

    def compute_output_spec(self, inputs: Any, mask: Any = None) -> Any:
        # The op runs on copies, so that its node does not join the caller's graph.
        return _detached(self.call(_detached(inputs), mask=_detached(mask)))

    def compute_output_shape(self, input_shape: Any) -> Any:
        outputs = self.compute_output_spec(_stand_ins(input_shape))
        return outputs.shape if is_symbolic(outputs) else tuple(x.shape for x in outputs)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **{name: getattr(self, name) for name in self._options}}


class SequenceLayer(OpLayer):
    """A layer on sequences: `x`, `[x, lengths]`, `[x, mask]` or, if packed, `[values, offsets]`."""

    _options: tuple[str, ...] = ("axis", "packed")

    def __init__(self, axis: int = 1, packed: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.axis = arguments.read_time_axis(axis)
        self.packed = bool(packed)
        self._built_on_mask = False

    @property
    def _forms(self) -> tuple[str, ...]:
        return ("[values, offsets]",) if self.packed else ("x", "[x, lengths]", "[x, mask]")

    @property
    def _carries_mask(self) -> bool:
        return self.axis == 1 and not self.packed

    def _read_inputs(self, inputs: Any) -> Any:
        if isinstance(inputs, ops.Padded if self.packed else ops.Packed):
            raise ValueError(
                f"{type(self).__name__} has `packed={self.packed}`; "
                f"received {type(inputs).__name__} data."
            )
        return super()._read_inputs(inputs)

    def _sequences(self, inputs: Any, mask: Any) -> tuple[Tensor, dict[str, Any]]:
        """The data, and the op's keyword arguments that say where its sequences are."""
        parts = inputs if isinstance(inputs, list) else [inputs]
        if len(parts) not in (1, 2) or any(isinstance(part, list) for part in parts):
            raise self._usage_error(inputs)
        x, given = parts[0], parts[1] if len(parts) == 2 else None
        if self.packed:
            if given is None:
                raise self._usage_error(inputs)
            return x, {"offsets": given}
        if given is None:
            mask = mask[0] if isinstance(mask, (list, tuple)) else mask
            return x, {"mask": mask, "axis": self.axis}
        return x, {"mask" if self._is_mask(given, x) else "lengths": given, "axis": self.axis}

    def _is_mask(self, given: Tensor, x: Tensor) -> bool:
        shape = arrays.static_shape(given)
        if len(shape) != 2 or arrays.dtype(given) == "bool":
            return len(shape) > 1 or arrays.dtype(given) == "bool"
        if is_symbolic(given):
            self._built_on_mask = shape[1] != 1
        if shape[1] != 1:
            return True
        # A column is lengths, unless it is the mask of one sequence with time first. Exporters
        # trace with every unknown size set to 1, so there the form that built the model decides.
        fits_as_mask = shape == self._steps_of(x, given)
        return fits_as_mask and (self._built_on_mask or (self.axis == 0 and shape[0] != 1))

    def _steps_of(self, x: Tensor, given: Tensor) -> tuple[int | None, ...]:
        """The shape that `given` would have if it were a mask."""
        return arrays.static_shape(x)[:2]

    def _valid_steps(self, x: Tensor, where: dict[str, Any]) -> Tensor:
        """The boolean mask of the valid steps, or None if all are."""
        given = where.get("mask")
        if given is not None and arrays.dtype(given) == "bool":
            return given
        if given is None and "lengths" not in where:
            return None
        return ops.sequence_mask(all_steps(x, 2), **where)


class SameStepsLayer(SequenceLayer):
    """A layer whose output has its valid steps where the input has them."""

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        if not self._carries_mask:
            return None
        return self._valid_steps(*self._sequences(inputs, previous_mask))


class SizedLayer(SequenceLayer):
    """A layer whose output may be given a static size."""

    _options = ("size", "axis", "packed")

    def __init__(
        self, size: int | None = None, axis: int = 1, packed: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(axis, packed, **kwargs)
        self.size = arguments.read_size(size)


def mask_if_kept(mask: Tensor, untouched_axes: int) -> Tensor:
    """A Keras mask covers leading axes, so it survives if the layer leaves those alone."""
    return mask if mask is not None and len(mask.shape) <= untouched_axes else None


def _holds_arrays(inputs: Any) -> bool:
    return isinstance(inputs, (list, tuple)) and any(
        (hasattr(part, "shape") and len(part.shape) > 0) or _holds_arrays(part) for part in inputs
    )


def _detached(tree: Any) -> Any:
    def detach(x: Tensor) -> Tensor:
        return None if x is None else keras.KerasTensor(tuple(x.shape), arrays.dtype(x))

    return keras.tree.map_structure(detach, tree)


def _stand_ins(shapes: Any) -> Any:
    if any(isinstance(shape, (list, tuple)) for shape in shapes):
        return [None if shape is None else _stand_ins(shape) for shape in shapes]
    return keras.KerasTensor(tuple(shapes), "float32")
