"""A loop over the steps of packed sequences, which pays only for the rows.

The rows are cut into lanes of equal width, and a turn of the loop takes one row of each. A sequence
that the end of a lane cuts runs its first steps at the start of the next lane, and its last ones in
its own. No sequence is longer than a lane, so the two parts never run at once.
"""

from collections.abc import Callable

from keras_seqops._backends import arrays, loops
from keras_seqops._backends.base.loops import Tensors
from keras_seqops._layout import Kind, Layout, Size, Tensor
from keras_seqops._primitives.move import move
from keras_seqops._primitives.rows import PackedRows, clamp, clamp_index

# (inputs, states) of some sequences give outputs and states.
Turn = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]


def scan(
    turn: Turn,
    inputs: Tensors,
    start: Tensors,
    layout: Layout,
    longest: Size,
    dtypes: list[str],
    backwards: bool = False,
) -> tuple[Tensors, Tensors]:
    """The outputs for each row, with these `dtypes`, and the last states of each sequence."""
    lanes = _Lanes(layout, longest, backwards)

    def step(states: Tensors, given: Tensors) -> tuple[Tensors, Tensors]:
        sequence, lane, is_running, *inputs = given
        outputs, changed = turn(inputs, [arrays.take(x, sequence) for x in states])
        return [
            arrays.select(is_running, arrays.take(arrays.cast(new, arrays.dtype(old)), lane), old)
            for new, old in zip(changed, states, strict=True)
        ], list(map(arrays.cast, outputs, dtypes))

    given = [*lanes.schedule(), *map(lanes.from_rows, inputs)]
    states, outputs = loops.scan(step, start, given, dtypes)
    return list(map(lanes.to_rows, outputs)), states


class _Lanes:
    """A place is a turn and a lane. The offsets start at 0."""

    def __init__(self, layout: Layout, width: Size, backwards: bool) -> None:
        self._rows = rows = PackedRows(layout)
        self._width, self._count = width, (layout.capacity + width - 1) // width
        width, count = arrays.as_index(width), arrays.as_index(self._count)
        start, length = rows.spread(rows.starts()), rows.spread(rows.lengths)
        ahead = clamp(self._split(start)[1] + length - width)  # the steps that run in the next lane
        step = rows.position - start
        step = length - 1 - step if backwards else step
        place = start + arrays.where(step < ahead, step + length, step) - ahead
        lane, turn = self._split(arrays.select(rows.valid, place))
        self._place_of_row = arrays.select(rows.valid, turn * count + lane, -1)

        turn = arrays.expand_dims(arrays.arange(self._width), 1)
        place = arrays.flatten_steps(turn + arrays.arange(self._count) * width)
        # Where no row runs, the cell gets the first one, so that its gradient stays finite.
        self._is_used = place < rows.offsets[-1:]
        place = arrays.select(self._is_used, place)
        start, length, ahead = (arrays.take(x, place) for x in (start, length, ahead))
        step = place - start + ahead
        step = arrays.where(step < length, step, step - length)
        row = start + (length - 1 - step if backwards else step)
        self._row_of_place = arrays.select(self._is_used, row, -1)
        self._sequence = arrays.take(rows.sequence(), place)

    def schedule(self) -> list[Tensor]:
        """For each turn: the sequence in each lane; the lane of each sequence, and if it runs."""
        width, starts = arrays.as_index(self._width), self._rows.starts()
        turn = arrays.expand_dims(arrays.arange(self._width), 1)
        since = self._split(turn + width - self._split(starts)[1])[1]
        lane = clamp_index(self._split(starts + since)[0], self._count)
        return [self._by_turn(self._sequence), lane, since < self._rows.lengths]

    def from_rows(self, x: Tensor) -> Tensor:
        placed = move(x, *self._layouts())
        return self._by_turn(arrays.select(self._is_used, placed, arrays.stop_gradient(x[:1])))

    def to_rows(self, x: Tensor) -> Tensor:
        return move(arrays.flatten_steps(x), *self._layouts()[::-1])

    def _split(self, row: Tensor) -> tuple[Tensor, Tensor]:
        """Its lane and its turn, if no sequence were cut."""
        width = arrays.as_index(self._width)
        lane = arrays.count_quotient(row, width)
        return lane, row - lane * width

    def _by_turn(self, x: Tensor) -> Tensor:
        return arrays.reshape(x, (self._width, self._count, *arrays.shape(x)[1:]))

    def _layouts(self) -> list[Layout]:
        tables = self._place_of_row, self._row_of_place
        return [Layout(Kind.TABLE, 1, arrays.shape(table), table) for table in tables]
