"""What the steps of a program share while one batch runs."""

from collections.abc import Callable
from typing import Any, TypeVar

import keras
import numpy as np

from keras_seqops import _overflow
from keras_seqops._backends import arrays, tracing
from keras_seqops._layout import Layout, Tensor
from keras_seqops._models.private import is_building
from keras_seqops._models.program.packing import Packing, sizes_differ
from keras_seqops._models.program.timelines import Timeline
from keras_seqops._overflow import Overflow
from keras_seqops._primitives.rows import clamp, lengths_of

T = TypeVar("T")


class Run:
    """The packings of one batch, and the sequences whose results cannot be trusted."""

    def __init__(self) -> None:
        self.packings: dict[Timeline, Packing] = {}
        self._shared: dict[tuple[Callable[..., Any], Timeline], Any] = {}
        self.known: dict[Any, Tensor] = {}  # by input: its lengths or mask, if the caller has them
        self.invalid: Tensor = None
        self.is_stale = False  # the batch has shown a step that its plan does not hold

    def __getitem__(self, timeline: Timeline) -> Packing:
        if timeline not in self.packings:
            assert timeline.parent is not None
            self.packings[timeline] = self[timeline.parent].resized(timeline.resize)
        return self.packings[timeline]

    def once(self, function: Callable[["Run", Packing], T], timeline: Timeline) -> T:
        """For what each block of a model needs again."""
        if (function, timeline) not in self._shared:
            self._shared[function, timeline] = function(self, self[timeline])
        return self._shared[function, timeline]

    def cropped(self, timelines: list[Timeline]) -> "Run":
        """The same batch, with padded forms no wider than its longest sequence."""
        result = Run()
        for timeline in {*timelines, *(timeline.root for timeline in timelines)}:
            result.packings[timeline] = self[timeline].with_width(self[timeline].longest())
        return result

    def viewed(self) -> "Run":
        """The same batch, for code whose tensors may not leave it, such as a branch of a graph."""
        result = Run()
        result.packings = dict(self.packings)
        return result

    def start(
        self,
        root: Timeline,
        places: Layout,
        size: int | None = None,
        known: np.ndarray | None = None,
    ) -> None:
        """`size` is a limit only in a trace. An eager call reads lengths that are not `known`."""
        lengths, is_padded = lengths_of(places), len(places.shape) == 2
        known = tracing.eager_counts(lengths) if known is None else known
        size = None if known is not None and size is not None and known.sum() > size else size
        bound = places.batch * places.capacity if is_padded else places.capacity
        if size is not None:
            needed = self.limit(arrays.offsets_from(lengths)[1:], size, Overflow.MODEL, lengths > 0)
            lengths = clamp(needed, size) - clamp(needed - lengths, size)
            bound = arrays.smallest(bound, size)
        width = places.capacity if is_padded else None
        packing = self.packings[root] = Packing(
            lengths, places.batch, width, bound, size is None, known
        )
        packing.places = places

    def padded(self, x: Tensor, times: dict[int, Timeline]) -> Tensor:
        """From the form that a slot with these times has, with zeros after each sequence."""
        for axis, timeline in times.items():
            packing = self[timeline]
            x = packing.unpack(x, axis) if len(times) == 1 else packing.fitted(x, axis)
        return x

    def packed(self, x: Tensor, times: dict[int, Timeline]) -> Tensor:
        """The way back, from any width."""
        for axis, timeline in times.items():
            packing = self[timeline]
            x = packing.pack(x, axis) if len(times) == 1 else packing.fitted(x, axis)
        return x

    def checked(self, x: Tensor, root: Timeline) -> Tensor:
        """An input, which must have the batch and width that the padding of `root` describes."""
        packing, shape = self[root], arrays.shape(x)
        expected = packing.batch, packing.width
        if any(map(sizes_differ, shape, expected)):
            raise ValueError(
                f"Inputs that share their padding must have one batch and width, {expected}; "
                f"received {shape}. If each has its own, say so with a dict by input."
            )
        return arrays.with_shape(x, (*expected, *shape[2:]))

    def limit(
        self, counts: Tensor, limit: int, kind: Overflow, matters: Tensor = None, where: str = ""
    ) -> Tensor:
        """`counts`, one for each sequence. Beyond `limit`, raises if it can, or else gives NaN."""
        known: Any = counts
        if not isinstance(counts, np.ndarray):
            known = tracing.host_values(counts := arrays.as_index(counts), wait=False)
        if known is not None:
            if known.max(initial=0) > limit and not is_building():
                _overflow.report(kind.name, limit, known.max(), where)
            return counts
        counts = tracing.watch(counts, limit, kind)
        self.invalidate(counts > limit if matters is None else (counts > limit) & matters)
        return counts

    def invalidate(self, sequences: Tensor) -> None:
        if sequences is not None:
            self.invalid = sequences if self.invalid is None else self.invalid | sequences

    def marked(self, x: Tensor) -> Tensor:
        """A result with the batch first, and NaN for the invalid sequences."""
        if self.invalid is None or not x.shape or not keras.backend.is_float_dtype(x.dtype):
            return x
        return arrays.select(~self.invalid, x, float("nan"))
