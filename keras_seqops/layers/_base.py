"""What all layers share: reading their inputs, shapes and config."""

import functools
import inspect
from typing import Any, TypeVar

import keras

from keras_seqops._backends import arrays, tracing
from keras_seqops._core import arguments
from keras_seqops._core.arguments import is_symbolic
from keras_seqops._core.symbolic import errors_named
from keras_seqops._layout import Tensor
from keras_seqops._models import lost_masks, private

LayerClass = TypeVar("LayerClass", bound=type)


def register(layer: LayerClass) -> LayerClass:
    """Makes a layer loadable, and its constructor's errors name it."""
    construct = layer.__init__  # type: ignore[misc]

    @functools.wraps(construct)
    def named(self: Any, *args: Any, **kwargs: Any) -> None:
        with errors_named(layer.__name__):
            construct(self, *args, **kwargs)

    named.__signature__ = inspect.signature(construct)  # type: ignore[attr-defined]
    layer.__init__ = named  # type: ignore[misc]
    return keras.saving.register_keras_serializable(package="keras_seqops")(layer)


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
        if isinstance(mask := kwargs.get("mask"), (list, tuple)) and _holds_numbers(mask):
            kwargs["mask"] = arguments.read_data("mask", mask)
        inputs, kwargs = self._read_call(inputs, kwargs)
        if kwargs.get("mask") is None and any(map(is_symbolic, keras.tree.flatten(inputs))):
            kwargs |= self._lost_masks(inputs)
        return super().__call__(inputs, **kwargs)

    def _under_keras_masks(self, inputs: Any) -> list[tuple[Tensor, int]]:
        """The inputs whose padding only a Keras mask can tell, each with its time axis."""
        return []

    def _lost_masks(self, inputs: Any) -> dict[str, Any]:
        """`mask`, as Keras would pass it if no earlier layer had dropped one."""
        name = f"{type(self).__name__} {self.name!r}"
        with errors_named(type(self).__name__):
            wanted = self._under_keras_masks(inputs)
        found = {id(x): lost_masks.mask_for(x, name, axis == 1) for x, axis in wanted if axis}
        if all(mask is None for mask in found.values()):
            return {}
        for x, _ in wanted:  # `mask` now has to bring the others too
            if found[id(x)] is None and private.symbolic_mask(x) is not None:
                found[id(x)] = lost_masks.KerasMask()(x)
        return {"mask": keras.tree.map_structure(lambda x: found.get(id(x)), inputs)}

    def _read_call(self, inputs: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The call as a model records it."""
        return read_inputs(inputs), kwargs

    def _usage_error(self, inputs: Any) -> Exception:
        received = f"a list of {len(inputs)}" if isinstance(inputs, list) else "one tensor"
        return ValueError(
            f"{type(self).__name__} must be called as {self._usage}; received {received}."
        )

    def _only(self, inputs: Any) -> Tensor:
        if isinstance(inputs, (list, dict)):
            raise self._usage_error(list(inputs))
        return inputs

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return None

    def compute_output_spec(self, inputs: Any, mask: Any = None) -> Any:
        # The op runs on copies, so that its node does not join the caller's graph.
        with errors_named(type(self).__name__):
            return detached(self.call(detached(inputs), mask=detached(mask)))

    def compute_output_shape(self, input_shape: Any) -> Any:
        outputs = self.compute_output_spec(stand_ins(input_shape))
        return outputs.shape if is_symbolic(outputs) else tuple(x.shape for x in outputs)

    def get_config(self) -> dict[str, Any]:
        config = {**super().get_config(), **{name: getattr(self, name) for name in self._options}}
        return {**config, "autocast": True} if self.autocast else config


def read_inputs(inputs: Any) -> Any:
    """Keras takes only tensors and arrays, and would look for them inside a list of numbers."""
    if isinstance(inputs, dict):
        return {name: read_inputs(part) for name, part in inputs.items()}
    if holds_arrays(inputs):
        return [read_inputs(part) for part in inputs]
    if inputs is None or is_symbolic(inputs):
        return inputs
    if arrays.is_tensor(inputs):
        arrays.require_dense("inputs", inputs)
        return inputs
    return arguments.read_data("inputs", inputs)


def mask_if_kept(mask: Tensor, untouched_axes: int) -> Tensor:
    """A Keras mask covers leading axes, so it survives if the layer leaves those alone."""
    return mask if mask is not None and len(mask.shape) <= untouched_axes else None


def detached(tree: Any) -> Any:
    def detach(x: Tensor) -> Tensor:
        kind = type(x) if is_symbolic(x) else keras.KerasTensor
        return None if x is None else kind(tuple(x.shape), arrays.dtype(x))

    return keras.tree.map_structure(detach, tree)


def holds_arrays(inputs: Any) -> bool:
    return isinstance(inputs, (list, tuple)) and any(
        isinstance(part, dict)
        or (hasattr(part, "shape") and part.shape != ())
        or holds_arrays(part)
        for part in inputs
    )


def _holds_numbers(mask: Any) -> bool:
    return any(isinstance(entry, (bool, int, float)) for entry in keras.tree.flatten(mask))


def stand_ins(shapes: Any) -> Any:
    if isinstance(shapes, dict):
        return {name: stand_ins(shape) for name, shape in shapes.items()}
    if any(isinstance(shape, (list, tuple, dict)) for shape in shapes):
        return [None if shape is None else stand_ins(shape) for shape in shapes]
    return keras.KerasTensor(tuple(shapes), "float32")
