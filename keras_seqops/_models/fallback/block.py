"""Unknown code as a step of one plan."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_seqops._backends import arrays
from keras_seqops._layout import Tensor, padded
from keras_seqops._models.fallback.forms import Form
from keras_seqops._models.fallback.samples import Sample
from keras_seqops._models.fallback.subgraph import Subgraph
from keras_seqops._models.graph.calls import Shape, Value, values_in
from keras_seqops._models.program.run import Run
from keras_seqops._models.program.steps import Program, Times
from keras_seqops._models.program.timelines import Timeline


@dataclasses.dataclass
class Block:
    """A subgraph, with the time axes of its results. None is for a result without a batch axis."""

    subgraph: Subgraph
    sample: Sample | None
    forms: list[Form]
    training: bool | None
    programs: dict[Any, Program | None] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        numbers = {n for form in self.forms for n in (form or {}).values() if isinstance(n, int)}
        self.irregular = {n: Timeline(made_from=self.subgraph.timelines[0]) for n in numbers}
        self.times: list[Times | None] = [
            None if form is None else {axis: self._timeline(x) for axis, x in form.items()}
            for form in self.forms
        ]
        self.specs = self._specs()

    def _specs(self) -> list[Value]:
        """Of the results. What a layer declares may be untrue, and a subclassed model has none."""
        specs, outputs = [], self.subgraph.call.outputs
        declared = values_in(outputs)
        seen = self.subgraph.tensors_in(self.sample.results) if self.sample else []
        for x, own, form in itertools.zip_longest(
            declared, seen, self.forms[: len(declared or seen)]
        ):
            if own is not None and not (x and _agree(x.shape, own.shape)):
                free = (0, *form) if form is not None else range(len(own.shape))
                shape = tuple(None if axis in free else n for axis, n in enumerate(own.shape))
                x = Value(shape, own.dtype, x.mask_rank if x else 0)
            specs.append(x)
        masked = self.subgraph.masked.items()
        return [*specs, *(Value(specs[i].shape[:rank], "bool") for i, rank in masked)]

    def _timeline(self, entry: Any) -> Timeline:
        return self.irregular[entry] if isinstance(entry, int) else entry.found(self.subgraph.roots)

    @property
    def batched(self) -> list[bool]:
        if self.sample is None:
            return [bool(x.times) or x.shape[:1] == (None,) for x in self.subgraph.operands]
        return [x.is_batched for x in self.sample.operands]

    def start_irregular(
        self, run: Run, results: Sequence[Tensor], lengths: Callable[..., Tensor]
    ) -> None:
        """`lengths(timeline, width)` gives those of a timeline that no formula describes."""
        batch = run[self.subgraph.timelines[0]].batch
        for x, times in zip(results, self.times, strict=True):
            for axis, timeline in (times or {}).items():
                if timeline in self.irregular.values():
                    width = arrays.shape(x)[axis]
                    own = lengths(timeline, width)
                    known = own if isinstance(own, np.ndarray) else None
                    own = arrays.as_index(arrays.convert(own))
                    run.start(timeline, padded(batch, width, 1, own), known=known)
                    run[timeline].places = None

    def packed(self, run: Run, results: Sequence[Tensor]) -> list[Tensor]:
        return [
            None if times is None else run.packed(arrays.alias(x), times)
            for x, times in zip(results, self.times, strict=True)
        ]


def _agree(declared: Shape, seen: Shape) -> bool:
    return len(declared) == len(seen) and all(
        a in (None, b) for a, b in zip(declared, seen, strict=True)
    )
