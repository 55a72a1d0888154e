"""What is known of a time axis before any data is seen."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from keras_seqops._backends import arrays
from keras_seqops._layout import Tensor
from keras_seqops._primitives.rows import clamp

# Two ways to compute lengths count as one if they agree on all of these.
_LENGTHS = np.concatenate([np.arange(4096), 2**24 + np.arange(4096)])


class Resize(NamedTuple):
    """n steps become (n * times + plus) // over, or none if that is negative or n is 0."""

    times: int = 1
    plus: int = 0
    over: int = 1

    def __call__(self, n: Any) -> Any:
        return (n * self.times + self.plus) // self.over

    def of_table(self, table: np.ndarray) -> np.ndarray:
        return np.maximum(self(table), 0) * (table > 0)

    def of_counts(self, counts: Tensor) -> Tensor:
        grown = clamp(counts * self.times + self.plus)
        return arrays.select(counts > 0, arrays.count_quotient(grown, self.over))


@dataclasses.dataclass(eq=False)
class Timeline:
    """Tensors on one timeline have the same lengths. A root gets its lengths from the data."""

    parent: "Timeline | None" = None
    resize: Resize = dataclasses.field(default_factory=Resize)
    table: np.ndarray = dataclasses.field(default_factory=lambda: _LENGTHS)  # by the root's length
    family: list["Timeline"] = dataclasses.field(default_factory=list)  # a root's descendants
    made_from: "Timeline | None" = None  # for a root that is no input's

    @property
    def root(self) -> "Timeline":
        return self if self.parent is None else self.parent.root

    @property
    def input(self) -> "Timeline":
        """The timeline of the input that it goes back to."""
        root = self.root
        return root if root.made_from is None else root.made_from.input

    def length(self, of_root: int) -> int:
        before = of_root if self.parent is None else self.parent.length(of_root)
        return max(self.resize(before), 0) if before else 0

    def resized(self, resize: Resize) -> "Timeline":
        table = resize.of_table(self.table)
        for other in self.root, *self.root.family:
            if np.array_equal(other.table, table):
                return other
        self.root.family.append(Timeline(self, resize, table))
        return self.root.family[-1]

    def width(self, of_root: int | None) -> int | None:
        before = of_root if self.parent is None else self.parent.width(of_root)
        return before if before is None or self.parent is None else max(self.resize(before), 1)

    def never_matches(self, other: "Timeline") -> bool:
        agree = (self.table == other.table) & (self.table > 0)
        return self.root is other.root and not agree.any()
