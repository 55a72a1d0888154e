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
                    yield padding, padding.lengths_on_host(self.given, width), (batch, width)
