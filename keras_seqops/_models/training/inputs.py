"""What the host can tell of a batch before the model runs."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_seqops._models.graph.calls import Value
from keras_seqops._models.plan import second_axis
from keras_seqops._models.plan.conversion import Conversion
from keras_seqops._models.plan.padding import Padding


class Inputs(NamedTuple):
    """A batch, by the inputs of a conversion."""

    conversion: Conversion
    given: dict[Value, Any]
    known: dict[Value, Any] | None = None  # the lengths that `Batches` sent, or None for each

    def _known(self) -> dict[Value, Any]:
        return {x: lengths for x, lengths in (self.known or {}).items() if lengths is not None}

    def has_second_padding(self) -> bool:
        real = self.conversion.real_on_second_axes(self.given, self._known())
        return bool(real) and keras.ops.convert_to_numpy(second_axis.is_padded(real)).any()

    def counted(self) -> Iterator[tuple[Padding, np.ndarray, tuple[int, ...]]]:
        """For each padding that inputs carry: the lengths, and its (batch, width)."""
        for padding in dict.fromkeys(self.conversion.padding.values()):
            members = [x for x, own in self.conversion.padding.items() if own == padding]
            needed = [padding.carrier, members[0], *padding.also]
            if all(self.given.get(x) is not None for x in needed):
                shape = self.given[members[0]].shape
                batch, width = int(shape[0]), int(shape[padding.axis_of(members[0])])
                known = [own for x, own in self._known().items() if x in members]
                if known and padding.kind == "ends" and padding.axis_of(members[0]) == 1:
                    yield padding, keras.ops.convert_to_numpy(known[0]), (batch, width)
                else:
                    yield padding, self._lengths(padding, width), (batch, width)

    def _lengths(self, padding: Padding, width: int) -> np.ndarray:
        carrier = self._on_host(padding.carrier)
        if padding.kind == "lengths":
            return np.clip(np.ceil(carrier), 0, width).astype(int).ravel()
        if padding.kind == "mask":
            return np.count_nonzero(carrier, tuple(range(1, carrier.ndim)))
        real = np.zeros((len(carrier), width), bool)
        for x in padding.carrier, *padding.also:
            array = np.moveaxis(self._on_host(x), padding.axis_of(x), 1)
            differs = array == array if padding.value != padding.value else array != padding.value
            real |= differs.any(tuple(range(2, differs.ndim)))
        if padding.kind == "ends":
            begun = np.logical_or.accumulate(real, 1)
            real = begun & np.logical_or.accumulate(real[:, ::-1], 1)[:, ::-1]
        return real.sum(1)

    def _on_host(self, x: Value) -> np.ndarray:
        return np.asarray(keras.ops.convert_to_numpy(self.given[x]))


def in_order_of(model: keras.Model, x: Any) -> list[Any] | None:
    """The leaves of `x` for each input of a functional model, as Keras matches them."""
    expected = getattr(model, "input", None) if not isinstance(model, keras.Sequential) else None
    keys = sorted(expected) if isinstance(expected, dict) else [own.name for own in model.inputs]
    if isinstance(x, dict) and set(keys) <= set(x):
        x = [x[key] for key in keys]
    leaves = keras.tree.flatten(x)
    return leaves if len(leaves) == len(model.inputs) else None
