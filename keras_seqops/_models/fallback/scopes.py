"""Scopes that hold back what a run does to variables and losses."""

import math
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from keras_seqops._backends import arrays
from keras_seqops._layout import Tensor
from keras_seqops._models import private

GAINS = 61
_NOISE = np.random.default_rng(0).normal(size=10007).astype("float32")


def is_seed(variable: keras.Variable) -> bool:
    return "seed_generator" in variable.path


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


class Shaken(Held):
    """Every variable has a made-up value: zeros would hide mixing, and a trace hides the real ones.

    Each float is multiplied by one of `gains`, whose gradient so stands for those of all weights.
    """

    def __init__(self, gains: Tensor = None) -> None:
        super().__init__()
        self._gains = gains
        self.read: dict[int, keras.Variable] = {}

    def get_current_value(self, variable: keras.Variable) -> Tensor:
        if id(variable) not in self.state_mapping:
            self.read[id(variable)] = variable
            self.state_mapping[id(variable)] = self._made_up(variable)
        return self.state_mapping[id(variable)]

    def _made_up(self, variable: keras.Variable) -> Tensor:
        # By its path, a variable gets the same value in each run, and another than its neighbour.
        start = sum(variable.path.encode()) * 131 + len(variable.path)
        shape = tuple(variable.shape)
        noise: Any = np.resize(np.roll(_NOISE, start), shape)
        if not keras.backend.is_float_dtype(variable.dtype):
            return arrays.convert((noise > 1.5).astype(variable.dtype), variable.dtype)
        if len(shape) < 2 or "scale" in variable.name:  # it may be a variance or a divisor
            noise = 0.8 + 0.4 * np.tanh(noise)
        elif "embedding" not in variable.name:
            noise = noise / max(shape[0], math.prod(shape[:-1]) ** 0.75) ** 0.5
        value = arrays.convert(np.asarray(noise, "float32"), "float32")
        if self._gains is not None:
            value = value * self._gains[start % GAINS]
        return arrays.cast(value, variable.dtype)
