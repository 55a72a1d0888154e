"""The moves that rules are made of. Each adds steps to a program and gives their slots."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_seqops._backends import arrays
from keras_seqops._layout import Tensor, padded
from keras_seqops._models.graph.calls import Call, Value, values_in
from keras_seqops._models.graph.masks import mask_of, mask_or_ones, with_mask
from keras_seqops._models.program.gapped import Gapped
from keras_seqops._models.program.packing import from_rows, to_rows
from keras_seqops._models.program.run import Run
from keras_seqops._models.program.steps import Slot, Step, Times
from keras_seqops._models.program.timelines import Timeline
from keras_seqops._overflow import Overflow
from keras_seqops._primitives.move import move
from keras_seqops._stock import Layer


@dataclasses.dataclass
class Direct:
    """A step that only calls the user's layer or op."""

    operation: keras.Operation

    def __call__(self, _: Run, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = callable_of(self.operation)
        if args and isinstance(x := args[0], Gapped):
            return dataclasses.replace(x, tensor=call(x.tensor, *args[1:], **kwargs))
        return call(*args, **kwargs)


def callable_of(operation: keras.Operation) -> Callable[..., Any]:
    """An op needs none of what Keras does around the `call` of a layer."""
    is_op = isinstance(operation, keras.Operation) and not isinstance(operation, Layer)
    return operation.call if is_op else operation


class Builder:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.mixes_steps = False  # one of them may

    def emit(
        self, function: Callable[..., Any], *arguments: Any, like: Any = None, **facts: Any
    ) -> Any:
        """`function(run, *arguments)` gives tensors `like` these values, with these facts."""
        self.mixes_steps = True
        return self.each_step(function, *arguments, like=like, **facts)

    def each_step(
        self, function: Callable[..., Any], *arguments: Any, like: Any = None, **facts: Any
    ) -> Any:
        """The same, for a function that is right on the chunks of a stream too."""

        def slot(x: Any) -> Any:
            is_value = isinstance(x, Value)
            return Slot(x.shape, x.dtype, x.mask_rank, **facts) if is_value else Slot((), "")

        results = None if like is None else keras.tree.map_structure(slot, like)
        flat = [] if like is None else keras.tree.flatten(results)
        self.steps.append(Step(function, arguments, flat))
        return results

    def run(self, call: Call, **facts: Any) -> Any:
        """The call as it stands, on whatever form its slots have."""
        y = self.each_step(
            Direct(call.operation), call.args, call.kwargs, like=call.outputs, **facts
        )
        x = call.args[0] if call.args else None
        keeps_steps = isinstance(x, Slot) and isinstance(y, Slot) and y.times == x.times
        if keeps_steps and not (y.has_fine_mask or values_in((call.args[1:], call.kwargs))):
            self.allow_gaps()
        return y

    def allow_gaps(self) -> None:
        """The last step takes its argument as it lies."""
        self.steps[-1] = self.steps[-1]._replace(takes_gaps=True)

    def changed(self, slot: Slot, function: Callable[[Run, Tensor], Tensor], **facts: Any) -> Slot:
        """The same data in another form. A fine Keras mask takes the same way."""

        def both(run: Run, x: Tensor) -> Tensor:
            mask = mask_of(x)
            is_fine = mask is not None and (slot.has_holes or len(mask.shape) > 2)
            return with_mask(function(run, x), function(run, mask) if is_fine else None)

        result = dataclasses.replace(slot, **facts)
        self.steps.append(Step(both if slot.has_fine_mask else function, (slot,), [result]))
        return result

    def without_mask(self, slot: Slot) -> Slot:
        """On packed rows, a Keras mask over batch and time would only mislead."""
        return self.changed(slot, lambda _, x: arrays.alias(x))

    def made_safe(self, slot: Slot) -> Slot:
        if not slot.is_packed:
            return slot
        timeline, axis = slot.timeline, slot.axis
        return self.changed(slot, lambda run, x: run[timeline].made_safe(x, axis))

    def padded(self, slot: Slot) -> Slot:
        """As a plain tensor, with zeros after each sequence."""
        times = slot.times
        return self.changed(slot, lambda run, x: run.padded(x, times), times={}) if times else slot

    def padded_with_mask(self, slot: Slot) -> Slot:
        result = self.padded(slot)
        if list(slot.times) != [1] or slot.has_fine_mask:
            return result
        timeline = slot.timeline
        return self.changed(result, lambda run, x: with_mask(x, run[timeline].mask()))

    def packed(self, slot: Slot, times: Times) -> Slot:
        """From a plain tensor that is padded at the end on these axes."""
        if not times:
            return slot
        return self.changed(slot, lambda run, x: run.packed(x, times), times=times)

    def packed_by_its_mask(self, slot: Slot, made_from: Timeline) -> Slot:
        """On a new timeline, from the Keras mask of a plain tensor padded at the end."""
        timeline = Timeline(made_from=made_from)

        def start(run: Run, x: Tensor) -> None:
            batch, width = arrays.shape(x)[:2]
            lengths = arrays.sum(arrays.as_index(mask_of(x)), 1)
            run.start(timeline, padded(batch, width, 1, lengths))

        self.emit(start, slot)
        return self.packed(slot, {1: timeline})

    def require_same(self, ours: Timeline, theirs: Timeline, name: str) -> None:
        if ours.never_matches(theirs):
            n = 100
            raise ValueError(
                f"{name} merges sequences whose lengths differ: {n} steps have become "
                f"{ours.table[n]} on one side and {theirs.table[n]} on the other."
            )

        def check(run: Run) -> None:
            a, b = run[ours].checkable, run[theirs].checkable
            is_mixed = isinstance(a, np.ndarray) != isinstance(b, np.ndarray)
            difference = abs(run[ours].lengths - run[theirs].lengths if is_mixed else a - b)
            run.limit(difference, 0, Overflow.MERGE, where=name)

        self.each_step(check)

    def aligned(self, slot: Slot, timeline: Timeline, name: str) -> Slot:
        """On `timeline`, whose lengths it must have."""
        own, axis = slot.timeline, slot.axis
        if own is timeline:
            return slot
        self.require_same(timeline, own, name)

        def align(run: Run, x: Tensor) -> Tensor:
            return from_rows(move(to_rows(x, axis), run[own].layout, run[timeline].layout), axis)

        return self.changed(slot, align, times={axis: timeline})

    def ones(self, timeline: Timeline, shape: Any) -> Slot:
        """The mask of a timeline."""
        return self.each_step(
            lambda run: from_rows(arrays.full((run[timeline].rows,), True, "bool")),
            like=Value(tuple(shape[:2]), "bool"),
            times={1: timeline},
            ones=True,
        )

    def keras_mask(self, x: Slot) -> Slot:
        """The Keras mask that `x` has in the stock model."""
        if list(x.times) == [1] and not x.has_fine_mask:
            return self.ones(x.timeline, x.shape)
        rank, like = x.mask_rank, Value(x.shape[: x.mask_rank], "bool")
        times = {axis: timeline for axis, timeline in x.times.items() if axis < rank}
        maker = Call(mask_or_ones, (x, rank), {}, like), 0
        return self.each_step(
            lambda _, x: mask_or_ones(x, rank), x, like=like, times=times, maker=maker
        )

    def require_unmasked(self, mask: Slot, name: str) -> None:
        """A layer's own mask must agree with the padding, since no other layer will see it."""
        if mask.ones:
            return
        timeline = mask.timeline

        def check(run: Run, mask: Tensor) -> None:
            left_out = run[timeline].count(~arrays.cast(to_rows(mask), "bool"))
            run.limit(left_out, 0, Overflow.MASKED, where=name)

        self.each_step(check, mask)

    def require_positions(self, timeline: Timeline, count: int, name: str) -> None:
        self.each_step(
            lambda run: run.limit(run[timeline].checkable, count, Overflow.POSITIONS, where=name)
        )

    def by_position(self, table: Any, rank: int, axis: int, timeline: Timeline, name: str) -> Slot:
        """Packed, from a tensor that broadcasts to `rank` and has positions on `axis` of that."""
        ones = (1,) * (rank - len(table.shape))
        like = Value((*ones, *table.shape), keras.backend.standardize_dtype(table.dtype))
        count = like.shape[axis]
        if count is not None:
            self.require_positions(timeline, count, name)

        def gather(run: Run, table: Tensor) -> Tensor:
            table, positions = arrays.convert(table), run[timeline].positions()
            rows = to_rows(arrays.reshape(table, (*ones, *arrays.shape(table))), axis)
            positions = positions if count is None else arrays.clip(positions, 0, count - 1)
            return from_rows(arrays.take(rows, positions), axis)

        return self.each_step(gather, table, like=like)
