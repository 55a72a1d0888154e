"""Where the steps of a chunk lie in their streams.

All counts follow from the number of input steps so far, so that is the only counter in the state.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from keras_seqops._backends import arrays
from keras_seqops._layout import Size, Tensor
from keras_seqops._models.program.packing import from_rows, moved_axis, to_rows
from keras_seqops._models.program.run import Run
from keras_seqops._models.program.timelines import Resize, Timeline
from keras_seqops._overflow import Overflow
from keras_seqops._primitives.rows import clamp


@dataclasses.dataclass(eq=False)
class Clock(Timeline):
    """Tensors on one clock get as many steps from each chunk. `table` is for a stream's end."""

    settled: np.ndarray = dataclasses.field(default_factory=lambda: Timeline().table)
    period: int = 1  # the product of the strides before it
    growth: int = 1  # and of the stretches

    def after(self, settled: Resize, total: Resize) -> "Clock":
        return Clock(
            table=total.of_table(self.table),
            settled=settled.of_table(self.settled),
            period=self.period * total.over,
            growth=self.growth * total.times,
        )


class StateSpec(NamedTuple):
    name: str
    shape: tuple[int, ...]  # after the batch
    dtype: str


class StreamRun(Run):
    """One chunk of each stream. A step reads `state`, and leaves the next in `changed`."""

    packings: dict[Timeline, Any]  # each is a `Chunk`

    def __init__(self, state: Sequence[Tensor], ends: Tensor, last_position: int) -> None:
        super().__init__()
        self.state, self.changed, self.ends = state, list(state), ends
        self.owns_state = False  # no one else holds it, so it may be written in place
        self.last_position = last_position  # up to here the counter has not wrapped around


@dataclasses.dataclass
class Chunk:
    """Stands for a `Packing`, and has just what a rule that works step by step may ask of one.

    Without a `size` its packed form holds the padding too, so that packing is a reshape.
    """

    run: StreamRun
    batch: Size
    width: Size
    before: Tensor  # the steps of each stream before this chunk
    lengths: Tensor  # and with it
    size: int | None = None  # rows, which are enough for the real steps

    def __post_init__(self) -> None:
        self.shared: dict[Any, Any] = {}  # what several steps compute alike

    @property
    def rows(self) -> Size:
        return self.size or self.batch * self.width

    @functools.cached_property
    def _tables(self) -> tuple[Tensor, Tensor]:
        """The row of each place, and the place of each row. A spare one has any."""
        offsets, rows = arrays.offsets_from(self.counts), arrays.arange(self.rows)
        stream = arrays.sum(arrays.as_index(arrays.expand_dims(rows, 1) >= offsets[1:-1]), 1)
        step = clamp(rows - arrays.take(offsets, stream), self.width - 1)
        by_place = arrays.expand_dims(offsets[:-1], 1) + arrays.arange(self.width)
        return clamp(by_place, self.rows - 1), stream * self.width + step

    @property
    def counts(self) -> Tensor:
        return self.lengths - self.before

    @property
    def checkable(self) -> Tensor:
        return self.lengths

    def following(self, settled: Resize, total: Resize, width: Size) -> "Chunk":
        lengths = arrays.where(
            self.run.ends, total.of_counts(self.lengths), settled.of_counts(self.lengths)
        )
        return Chunk(self.run, self.batch, width, settled.of_counts(self.before), lengths)

    def by_stream(self, x: Tensor, axis: int) -> Tensor:
        """From the packed form, as (batch, width, ...)."""
        rows = to_rows(x, axis)
        if self.size:
            return arrays.take(rows, self._tables[0])
        return arrays.reshape(rows, (self.batch, self.width, *arrays.shape(rows)[1:]))

    def packed(self, x: Tensor, axis: int) -> Tensor:
        rows = arrays.flatten_steps(x)
        return from_rows(arrays.take(rows, self._tables[1]) if self.size else rows, axis)

    def places(self, kept: int = 0, ahead: int = 0) -> Tensor:
        """The number in its stream of each step, with some earlier ones and some more places."""
        return arrays.expand_dims(self.before - kept, 1) + arrays.arange(self.width + kept + ahead)

    def mask(self, kept: int = 0, ahead: int = 0) -> Tensor:
        places = self.places(kept, ahead)
        is_there = places < arrays.expand_dims(self.lengths, 1)
        return is_there & (places >= 0) if kept else is_there

    def recalled(self, x: Tensor, state: int | None) -> Tensor:
        """(batch, width, ...) after the earlier steps that a state keeps, which then moves on."""
        if state is None:
            return x
        earlier = self.run.state[state]
        joined = arrays.concatenate([earlier, arrays.cast(x, arrays.dtype(earlier))], 1)
        self.run.changed[state] = steps_from(joined, self.counts, int(earlier.shape[1]))
        return joined

    def positions(self) -> Tensor:
        self.run.limit(self.lengths, self.run.last_position, Overflow.POSITIONS)
        return arrays.cast(
            to_rows(self.packed(arrays.select(self.mask(), self.places()), 1)), "int32"
        )

    def count(self, flags: Tensor) -> Tensor:
        flags = self.by_stream(arrays.expand_dims(flags, 0), 1) & self.mask()
        return arrays.sum(arrays.as_index(flags), 1)

    def spread(self, x: Tensor, axis: int = 1) -> Tensor:
        x = moved_axis(x, axis, 1)
        shape = self.batch, self.width, *arrays.shape(x)[2:]
        return self.packed(arrays.broadcast_to(x, shape), axis)

    def made_safe(self, x: Tensor, axis: int) -> Tensor:
        """Nothing is differentiated, so only a whole number can do harm: as an index or divisor."""
        if "int" not in arrays.dtype(x):
            return x
        return self.packed(arrays.select(self.mask(), self.by_stream(x, axis), 1), axis)


def chunk_of(run: Run, clock: Timeline) -> Chunk:
    return cast(StreamRun, run).packings[clock]


def steps_from(x: Tensor, start: Tensor, count: Size) -> Tensor:
    """`count` steps of each row of (batch, time, ...). Those that it lacks are any of its own."""
    width = arrays.shape(x)[1]
    places = clamp(arrays.expand_dims(start, 1) + arrays.arange(count), width - 1)
    return arrays.take_steps(x, places, 1)
