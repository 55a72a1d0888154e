"""Scopes that hold back what a run does to variables and losses."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np

from keras_seqops._backends import arrays
from keras_seqops._layout import Tensor
from keras_seqops._models import private
from keras_seqops._models.fallback import foreign, hooks
from keras_seqops._models.fallback.foreign import Foreign
from keras_seqops._models.graph.twins import class_behind, fixed, twin
from keras_seqops._stock import Layer

_PRODUCTS = keras.layers.Dense, keras.layers.EinsumDense
_GAINS = 61
_LATE = 2**17  # a count of steps beyond the usual warm-up
_NOISE = np.random.default_rng(0).normal(size=10007).astype("float32")


def unit_gains() -> Tensor:
    return arrays.convert(np.ones(_GAINS, "float32"))


def is_seed(variable: keras.Variable | Foreign) -> bool:
    return "seed_generator" in variable.path


def _is_switch(variable: keras.Variable | Foreign) -> bool:
    """Flags, and one number that is not trained, such as a counter, may choose what code does."""
    is_counter = math.prod(variable.shape) == 1 and not (variable.trainable or is_seed(variable))
    return is_counter or variable.dtype == "bool"


class Held(keras.StatelessScope):
    """Reads variables as the code around it does, and keeps updates and losses to itself."""

    def __init__(self, state: Iterable[tuple[keras.Variable, Tensor]] = ()) -> None:
        super().__init__(state, collect_losses=True)
        self.updates: dict[int, tuple[keras.Variable, Tensor]] = {}

    def get_current_value(self, variable: keras.Variable) -> Tensor:
        value, outer = super().get_current_value(variable), private.outer_scope(self)
        return outer.get_current_value(variable) if value is None and outer else value

    def add_update(self, update: tuple[keras.Variable, Tensor]) -> None:
        super().add_update(update)
        self.updates[id(update[0])] = update

    def apply_updates(self, seeds_only: bool = False) -> None:
        """Call it after leaving the scope."""
        for variable, value in self.updates.values():
            if is_seed(variable) or not seeds_only:
                variable.assign(value)

    def commit(self, layers: Sequence[keras.Layer], share: float = 1) -> None:
        """Applies the updates, and hands a `share` of each loss to the layer that added it."""
        self.apply_updates()
        for loss in self.losses:
            owner = next((x for x in layers if private.has_added(x, loss)), layers[0])
            Layer.add_loss(owner, loss if share == 1 else loss * share)


class Shaken(Held):
    """Every variable has a made-up value: zeros would hide mixing, and a trace hides the real ones.

    Each float is multiplied by one of `gains`, whose gradient so stands for those of all weights.
    `switches` says which switches are on, in the order of reading; without it they are about 1.
    """

    def __init__(
        self, gains: Tensor, layers: Sequence[keras.Layer], switches: Sequence[bool] = ()
    ) -> None:
        super().__init__()
        self._layers, self._switches, self.switch_count = layers, itertools.cycle(switches), 0
        self._numbers = {id(w): i for i, w in enumerate(w for x in layers[:1] for w in x.weights)}
        self._gains = gains
        self.read: dict[int, keras.Variable] = {}

    def __enter__(self) -> "Shaken":
        stand_ins = {id(vars(x)): foreign.on_tensorflow(x, self._stand_in) for x in self._layers}

        def handle(layer: Any, _: Any, args: Any, kwargs: Any) -> Any:
            if _is_quantized(layer):
                return _in_floats(layer, args[0] if args else kwargs["inputs"])
            members = {name: fixed(x) for name, x in stand_ins[id(vars(layer))].items()}
            return class_behind(type(layer)).call(twin(layer, **members), *args, **kwargs)

        handled = [x for x in self._layers if _is_quantized(x) or stand_ins[id(vars(x))]]
        with contextlib.ExitStack() as stack:
            stack.enter_context(hooks.handled(handled, handle, "weights"))
            stack.enter_context(foreign.on_torch(self._layers, self._stand_in))
            self._stack = stack.pop_all()
        return super().__enter__()

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        self._stack.close()

    def get_current_value(self, variable: keras.Variable) -> Tensor:
        if id(variable) not in self.state_mapping:
            self.read[id(variable)] = variable
            self.state_mapping[id(variable)] = self._made_up(variable)
        return self.state_mapping[id(variable)]

    def _stand_in(self, variable: Foreign, value: Tensor) -> Tensor:
        """What is neither trained nor a switch may be a table or a mask, and keeps its values."""
        return self._made_up(variable) if variable.trainable or _is_switch(variable) else value

    def _made_up(self, variable: keras.Variable | Foreign) -> Tensor:
        # A variable gets the same value in each run, and another than its neighbour.
        start = 131 * self._numbers.get(id(variable), sum(variable.path.encode()))
        shape = tuple(variable.shape)
        noise, size = np.roll(_NOISE, start)[: math.prod(shape) or 1], math.prod(shape)
        is_float = keras.backend.is_float_dtype(variable.dtype)
        self.switch_count += _is_switch(variable)
        if _is_switch(variable) and (is_on := next(self._switches, None)) is not None:
            limit = np.iinfo(variable.dtype).max if "int" in variable.dtype else _LATE
            noise = np.full(1, min(_LATE, limit) * is_on, "float32")
        elif is_seed(variable) or (size == 1 and not is_float):
            noise = np.ones_like(noise)
        elif not is_float:
            is_signed = variable.dtype.startswith("int") and len(shape) > 1
            noise = np.round(noise) if is_signed else (noise > 0).astype("float32")
        elif variable.name.endswith(("bias", "beta")):  # a large one would outweigh zero padding
            noise = 0.2 * noise
        elif len(shape) < 2 or "scale" in variable.name:  # it may be a variance or a divisor
            noise = 0.8 + 0.4 * np.tanh(noise)
        elif "embedding" not in variable.name:
            noise = noise * _spread(shape)
        value = arrays.convert(noise, "float32") * self._gains[start % _GAINS]
        value = keras.ops.tile(arrays.cast(value, variable.dtype), (-(-size // len(noise)),))
        return arrays.reshape(value[:size], shape)


def _spread(shape: Sequence[int]) -> float:
    """Of a kernel that roughly keeps the size of its input, whichever axes it sums over."""
    return max(shape[0], math.prod(shape[:-1]) ** 0.75, 1) ** -0.5


def _is_quantized(layer: keras.Layer) -> bool:
    return isinstance(layer, _PRODUCTS) and layer.quantization_mode not in (None, "float8")


def _in_floats(layer: Any, x: Tensor) -> Tensor:
    """Quantizing rounds the inputs, and a probe could not tell that noise from a small error."""
    kernel = arrays.cast(arrays.convert(layer.kernel), layer.compute_dtype)
    in_floats = twin(layer, kernel=fixed(kernel * _spread(kernel.shape)))
    return class_behind(type(layer)).call(in_floats, x)


class Reads(Held):
    """Notes whether the value of a weight is read, which a graph would then hold as a constant."""

    has_read = False

    def get_current_value(self, variable: keras.Variable) -> Tensor:
        self.has_read = True
        return super().get_current_value(variable)
