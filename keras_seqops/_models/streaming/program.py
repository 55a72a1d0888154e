"""A graph as a function of a chunk and a state."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from keras_seqops._backends import arrays, tracing
from keras_seqops._core.sequences import read_sequences
from keras_seqops._layout import Tensor
from keras_seqops._models import private
from keras_seqops._models.fallback.identity import Knowledge
from keras_seqops._models.graph.calls import Graph, Value
from keras_seqops._models.graph.quiet import DROPPED_MASK, quietly
from keras_seqops._models.plan.conversion import Conversion
from keras_seqops._models.program.packing import moved_axis, sizes_differ
from keras_seqops._models.program.steps import Program, Slot
from keras_seqops._models.rules.stepwise import require_no_step_of
from keras_seqops._models.streaming import own, recurrent, unknown  # noqa: F401
from keras_seqops._models.streaming.chunked import StreamPlanner, Unstreamable
from keras_seqops._models.streaming.chunks import Chunk, Clock, StreamRun, chunk_of
from keras_seqops._primitives.rows import lengths_of


class _Plan(NamedTuple):
    program: Program
    planner: StreamPlanner
    root: Clock


class StreamProgram:
    """`axes` has the time axis of each input with steps, and `masks` lists those that are masks."""

    def __init__(
        self,
        graph: Graph,
        axes: dict[Value, int],
        masks: list[Value],
        history: int | None,
        caller: str = "stream",
    ) -> None:
        self.graph, self.axes, self._masks, self._history = graph, axes, masks, history
        conversion = Conversion(graph)
        conversion.start({}, {}, [False])
        self._marks = {padding.carrier: padding.value for padding in conversion.padding.values()}
        try:
            self.plan = self._planned()
        except Unstreamable as error:
            raise error.for_the_user(caller) from None

    def _planned(self) -> _Plan:
        planner = StreamPlanner(self._history, functools.partial(unknown.planned, Knowledge()))
        root = Clock()
        inputs = [Slot(x.shape, x.dtype, source=x) for x in self.graph.inputs]
        for slot, x in zip(inputs, self.graph.inputs, strict=True):
            if x in self.axes:
                slot.times, slot.is_input, slot.ones = {self.axes[x]: root}, True, x in self._masks
                if x in self._marks:
                    require_no_step_of(planner, slot, self._marks[x], "stream")
                    slot.never = self._marks[x]
        outputs = planner.graph(self.graph, inputs)
        for slot in outputs:
            if slot.is_deferred or len(slot.times) > 1:
                error = Unstreamable("gives no batch of steps")
                error.names.append(slot.maker[0].name)
                raise error
        return _Plan(Program(inputs, planner.steps, outputs), planner, root)

    def __call__(
        self, inputs: Sequence[Tensor], lengths: Tensor, ends: Tensor, state: Sequence[Tensor]
    ) -> list[list[Tensor]]:
        """The outputs, their lengths and the next state."""
        program, planner, root = self.plan
        # In the long run the counts repeat with the strides, so the counter can be set back.
        half = max(2**29 // planner.growth // planner.period, 1) * planner.period
        run = StreamRun(state, arrays.cast(ends, "bool"), half // planner.period // 2)
        chunk, given = self._read(run, inputs, lengths)
        run.packings[root] = chunk
        run.changed[0] = arrays.where(chunk.lengths < 2 * half, chunk.lengths, chunk.lengths - half)
        with quietly(DROPPED_MASK):
            results = program(run, given)
        pairs = [_output(run, chunk, *pair) for pair in zip(program.outputs, results, strict=True)]
        following = [
            arrays.select(~run.ends, arrays.cast(x, spec.dtype))
            for x, spec in zip(run.changed, planner.states, strict=True)
        ]
        run.packings.clear()  # they point back at the run, and that cycle would keep the old state
        return [[y for y, _ in pairs], [count for _, count in pairs], following]

    def _read(
        self, run: StreamRun, inputs: Sequence[Tensor], lengths: Tensor
    ) -> tuple[Chunk, list[Tensor]]:
        tensors = dict(zip(self.graph.inputs, inputs, strict=True))
        steps = {x: moved_axis(tensors[x], axis, 1) for x, axis in self.axes.items()}
        first = next(iter(steps.values()))
        batch, width = arrays.shape(first)[:2]
        others = {"`ends`": [run.ends], "the state": run.state, "`x`": inputs}
        for name, x in ((name, x) for name, every in others.items() for x in every):
            if sizes_differ(x.shape[0], batch):
                raise ValueError(f"The chunk has {batch} rows, but {name} has {x.shape[0]}.")
        if any(sizes_differ(x.shape[1], width) for x in steps.values()):
            raise ValueError(
                "All inputs with steps must have one width, since they share `lengths`."
            )
        if private.is_building() or tracing.infers_shapes_only(first):
            lengths = lengths * 0
        counts = lengths_of(read_sequences(first, lengths, None, None, 1).layout())
        before = arrays.as_index(run.state[0])
        chunk = Chunk(run, batch, arrays.at_least(width, 1), before, before + counts)
        for x, own_steps in steps.items():
            clean = arrays.select(chunk.mask(), arrays.at_least_one(own_steps, 1))
            tensors[x] = chunk.packed(clean, self.axes[x])
        return chunk, list(tensors.values())


def _output(run: StreamRun, given: Chunk, slot: Slot, x: Tensor) -> tuple[Tensor, Tensor]:
    if not slot.times:
        return arrays.alias(run.marked(x)), arrays.full((given.batch,), 1, "int32")
    chunk = chunk_of(run, slot.timeline)
    y = arrays.select(chunk.mask(), chunk.by_stream(x, slot.axis))
    return run.marked(moved_axis(y, 1, slot.axis)), arrays.cast(chunk.counts, "int32")
