"""What the host can tell of a batch before the model runs."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_seqops._models.graph.calls import Value
from keras_seqops._models.plan.conversion import Conversion
from keras_seqops._models.plan.padding import Padding


class Inputs(NamedTuple):
    """A batch, by the inputs of a conversion."""

    conversion: Conversion
    given: dict[Value, Any]

    def counted(self) -> Iterator[tuple[Padding, np.ndarray, tuple[int, ...]]]:
        """For each padding that inputs carry: the lengths, and its (batch, width)."""
        for padding in dict.fromkeys(self.conversion.padding.values()):
            members = [x for x, own in self.conversion.padding.items() if own == padding]
            needed = [padding.carrier, members[0], *padding.also]
            if all(self.given.get(x) is not None for x in needed):
                shape = self.given[members[0]].shape
                batch, width = int(shape[0]), int(shape[padding.axis_of(members[0])])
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


def require_same_padding(inputs: Inputs, fills: dict[Value, Any]) -> None:
    """`fills` has what `Batches` pads each input with, or None where it never does."""
    for padding in inputs.conversion.padding.values():
        fill = fills.get(padding.carrier)
        is_other = fill is not None and not np.array_equal(fill, padding.value or 0, equal_nan=True)
        if is_other and padding.kind != "lengths":
            raise ValueError(
                f"The batches are padded with {fill}, but this model takes {padding.value or 0} "
                f"for padding, so it would count the padding as steps. Pass "
                f"`value={padding.value or 0}` to `Batches` or `predict`."
            )
