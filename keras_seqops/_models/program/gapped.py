"""Packed data that still has the gaps which a convolution needed between its sequences.

Steps that treat each row by itself run on it as it is, so the next convolution finds them ready.
Like spare rows, the gaps hold anything finite, and get a gradient of 0.
"""

import dataclasses
from typing import Any

from keras_seqops._backends import arrays
from keras_seqops._layout import Layout, Tensor
from keras_seqops._models.program.packing import Packing, from_rows, to_rows
from keras_seqops._primitives.by_column import cleared, moved
from keras_seqops._primitives.rows import PackedRows


@dataclasses.dataclass
class Gapped:
    tensor: Tensor
    axis: int
    packing: Packing
    layout: Layout  # each sequence with the gap that follows it
    gap: int
    is_real: Tensor  # for each row

    def cleared(self, dtype: str) -> Tensor:
        """Its rows, with zeros in the gaps."""
        x = arrays.cast(to_rows(self.tensor, self.axis), dtype)
        return cleared(x, self.layout, self.is_real)


def real_rows(layout: Layout, lengths: Tensor) -> Tensor:
    rows = PackedRows(layout)
    return rows.valid & (rows.step() < rows.spread(lengths))


def without_gaps(x: Any) -> Any:
    if not isinstance(x, Gapped):
        return x
    return from_rows(moved(to_rows(x.tensor, x.axis), x.layout, x.packing.layout, 0), x.axis)
