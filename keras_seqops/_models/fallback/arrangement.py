"""Where the steps of a few symbolic sequences lie in the tensors that some code gets."""

import dataclasses
import enum
import math
from collections.abc import Sequence

import numpy as np

from keras_seqops._models.program.steps import Times
from keras_seqops._models.program.timelines import Timeline
from keras_seqops._symbols import field
from keras_seqops._symbols.field import Symbols, Unreadable

RootLengths = tuple[int, ...]  # of one sequence


class Placing(enum.Enum):
    PADDED = enum.auto()
    PACKED = enum.auto()
    WITH_SPARE_ROWS = enum.auto()  # packed, in a batch of two as under XLA
    SIDE_BY_SIDE = enum.auto()  # behind a gap, which shows what depends on where a sequence starts
    AS_BATCH = enum.auto()  # each step is a sequence of its own, and so are two spare rows


@dataclasses.dataclass
class Arrangement:
    roots: Sequence[Timeline]
    sequences: Sequence[RootLengths]
    placing: Placing = Placing.PADDED
    names: Sequence[int] = ()  # of the sequences, if not their places in this batch

    @property
    def is_packed(self) -> bool:
        return self.placing in (Placing.PACKED, Placing.WITH_SPARE_ROWS)

    def lengths(self, timeline: Timeline) -> np.ndarray:
        root = self.roots.index(timeline.root)
        return np.array([timeline.length(own[root]) for own in self.sequences])

    def _starts(self, timeline: Timeline) -> tuple[tuple[int, int], np.ndarray]:
        """The batch and time axes, and where each sequence starts if those are flattened."""
        lengths = self.lengths(timeline)
        count, longest, total = len(lengths), int(lengths.max()), int(lengths.sum())
        if self.placing is Placing.PADDED:
            return (count, longest), np.arange(count) * longest
        if self.placing is Placing.AS_BATCH:
            return (total + 2, 1), np.cumsum(lengths) - lengths
        if self.is_packed:
            shape = (1, total) if self.placing is Placing.PACKED else (2, total // 2 + 5)
            return shape, np.cumsum(lengths) - lengths
        starts = np.array([longest - 1 + lengths[i % 2 : i : 2].sum() for i in range(count)])
        width = int((starts + lengths).max()) + 1
        return (2, width), starts + np.arange(count) % 2 * width

    def shape(self, timeline: Timeline) -> tuple[int, int]:
        return self._starts(timeline)[0]

    def sizes(self, times: Times) -> dict[int, int]:
        """Of the batch axis and the time axes of a tensor, by axis."""
        sizes = {0: len(self.sequences)}
        for axis, timeline in times.items():
            sizes[0], sizes[axis] = self.shape(timeline)
        return sizes

    def owners(self, timeline: Timeline) -> tuple[np.ndarray, np.ndarray]:
        """For each place, (batch, time): its sequence or -1, and its step."""
        shape, starts = self._starts(timeline)
        sequence, step = np.full((2, math.prod(shape)), -1)
        for i, (start, n) in enumerate(zip(starts, self.lengths(timeline), strict=True)):
            sequence[start : start + n], step[start : start + n] = i, np.arange(n)
        return sequence.reshape(shape), step.reshape(shape)

    def joined(self, parts: Sequence[Symbols], times: Times, fill: Symbols | float) -> Symbols:
        """One tensor from that of each sequence, which has a batch of 1."""
        if not times:
            return np.concatenate(parts)
        sizes = self.sizes(times)
        result = np.empty([sizes.get(axis, n) for axis, n in enumerate(parts[0].shape)])
        result[...] = fill
        for i, x in enumerate(parts):
            if len(times) > 1:
                result[i : i + 1][tuple(map(slice, x.shape))] = x
            else:
                ((axis, timeline),) = times.items()
                is_own = self.owners(timeline)[0] == i
                np.moveaxis(result, axis, 1)[is_own] = np.moveaxis(x, axis, 1)[0]
        return result

    def part(self, x: Symbols, times: Times, i: int) -> Symbols:
        """The way back, for one sequence."""
        shapes = [((x.shape[0], x.shape[axis]), self.shape(own)) for axis, own in times.items()]
        if any(a != b for a, b in shapes) or (not times and len(x) != len(self.sequences)):
            raise Unreadable("gives a result of another shape")
        if len(times) == 1:
            ((axis, timeline),) = times.items()
            steps = np.moveaxis(x, axis, 1)[self.owners(timeline)[0] == i]
            return np.moveaxis(steps[None], 1, axis)
        ends = {axis: self.lengths(timeline)[i] for axis, timeline in times.items()}
        return x[i : i + 1][tuple(slice(ends.get(axis)) for axis in range(x.ndim))]

    def noise(self, timelines: Sequence[Timeline], draw: int, shape: tuple[int, ...]) -> Symbols:
        """Random numbers, named by the sequence and the steps that get them, if only one does."""
        indices, names = list(np.indices(shape, sparse=True)), np.array(self.names or range(99))
        sequence = None
        if self.placing is Placing.PADDED and shape[:1] == (len(self.sequences),):
            sequence = names[indices[0]]
        for axis in () if self.placing is Placing.PADDED else range(1, len(shape)):
            for timeline in [t for t in timelines if self.shape(t) == (shape[0], shape[axis])][:1]:
                owner, step = (x[indices[0], indices[axis]] for x in self.owners(timeline))
                sequence, indices[axis] = names[owner] if sequence is None else sequence, step
        if sequence is not None:
            indices[0] = sequence
        return field.symbols(field.hashed(("noise", draw, sequence is None), *indices))
