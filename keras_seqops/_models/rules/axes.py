"""Ops and layers that add, drop, move, index or join axes."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_seqops._backends import arrays
from keras_seqops._layout import Tensor, padded
from keras_seqops._models.graph.calls import Call
from keras_seqops._models.program.packing import Packing, from_rows, moved_axis, to_rows
from keras_seqops._models.program.run import Run
from keras_seqops._models.program.steps import Slot
from keras_seqops._models.program.timelines import Timeline
from keras_seqops._models.rules.arithmetic import merged
from keras_seqops._models.rules.planner import Planner
from keras_seqops._models.rules.stepwise import as_axes, stepwise
from keras_seqops._models.rules.table import Refusal, mixes_steps, rule
from keras_seqops._overflow import Overflow
from keras_seqops._primitives.move import move, reverse
from keras_seqops._primitives.rows import lengths_of
from keras_seqops._stock import Layer

_RESHAPES = Refusal("reshapes time or the batch")


def _rearranged(plan: Planner, call: Call, order: Sequence[int | None]) -> Any:
    """`order` has, for each axis of the result, the axis of the input that it is."""
    x = call.x
    if len(call.inputs) > 1 or order[0] != 0 or not set(x.times) <= set(order):
        return Refusal("moves the batch axis, or drops time")
    times = {order.index(axis): timeline for axis, timeline in x.times.items()}
    return plan.run(call, times=dict(sorted(times.items())), ones=x.ones)


@rule("op", "ExpandDims", sees_pairs=True)
def _expand_dims(plan: Planner, call: Call) -> Any:
    rank, old = call.outputs.rank, iter(range(call.x.rank))
    new = {axis % rank for axis in as_axes(call.operation.axis)}
    return _rearranged(plan, call, [None if axis in new else next(old) for axis in range(rank)])


@rule("op", "Squeeze", sees_pairs=True)
def _squeeze(plan: Planner, call: Call) -> Any:
    if call.operation.axis is None:
        return Refusal("may drop any axis")
    gone = {axis % call.x.rank for axis in as_axes(call.operation.axis)}
    return _rearranged(plan, call, [axis for axis in range(call.x.rank) if axis not in gone])


@rule("op", "Transpose Swapaxes Moveaxis", sees_pairs=True)
@rule("keras", "Permute", sees_pairs=True)
def _transpose(plan: Planner, call: Call) -> Any:
    rank = call.x.rank
    sizes = call.operation.compute_output_spec(keras.KerasTensor(tuple(range(1, rank + 1)))).shape
    return _rearranged(plan, call, [size - 1 for size in sizes])


@rule("op", "Reshape")
@rule("keras", "Reshape")
def _reshape(plan: Planner, call: Call) -> Any:
    x, new = call.x, call.outputs.shape
    if x.axis != 1 or len(call.inputs) > 1 or len(new) < 2 or None in (*x.shape[2:], *new[2:]):
        return _RESHAPES
    is_same_batch = new[0] == x.shape[0] or isinstance(call.operation, Layer)
    if not is_same_batch or new[1] not in (None, x.shape[1]):
        return _RESHAPES
    if math.prod(new[2:]) != math.prod(x.shape[2:]):
        return _RESHAPES
    dtype = call.outputs.dtype
    return plan.each_step(
        lambda _, x: arrays.reshape(arrays.cast(x, dtype), (*arrays.shape(x)[:2], *new[2:])),
        x,
        like=call.outputs,
        times=x.times,
        ones=x.ones,
    )


@rule(
    "op", "Split Repeat Roll Cumsum Cumprod Sort Argsort Glu Sparsemax Normalize", sees_pairs=True
)
def _along_another_axis(plan: Planner, call: Call) -> Any:
    if call.operation.axis is None:
        return Refusal("works along all axes")
    return stepwise(plan, call.mapped(plan.made_safe), *as_axes(call.operation.axis))


@rule("op", "Flip", sees_pairs=True)
def _flip(plan: Planner, call: Call) -> Any:
    x, axes = call.x, call.operation.axis
    if axes is None or not x.is_packed or [a % x.rank for a in as_axes(axes)] != [x.axis]:
        return _along_another_axis(plan, call)
    timeline, axis = x.timeline, x.axis

    def flip(run: Run, x: Tensor) -> Tensor:
        return from_rows(reverse(to_rows(x, axis), run[timeline].layout), axis)

    return plan.emit(flip, x, like=call.outputs, times=x.times)


@rule("op", "OneHot")
def _one_hot(plan: Planner, call: Call) -> Any:
    if call.operation.axis not in (-1, call.x.rank):
        return Refusal("puts its classes before the last axis")
    return stepwise(plan, call)


@rule("op", "GetItem", sees_pairs=True)
def _index(plan: Planner, call: Call) -> Any:
    x, key = call.args
    key = list(key) if isinstance(key, (tuple, list)) else [key]
    if call.inputs != [x] or not all(k is None or k is ... or type(k) in (int, slice) for k in key):
        return Refusal("indexes by a tensor")
    rest = [slice(None)] * (x.rank - sum(type(k) in (int, slice) for k in key))
    at = key.index(...) if ... in key else len(key)
    key[at : at + 1] = rest
    entries = [i for i, k in enumerate(key) if k is not None]  # by axis
    if key[0] != slice(None):
        return Refusal("indexes the batch")
    if all(key[entries[axis]] in (slice(None), slice(0, None)) for axis in x.times):
        order = [
            None if k is None else entries.index(i) for i, k in enumerate(key) if type(k) is not int
        ]
        return _rearranged(plan, call, order)
    if not x.is_packed:
        return Refusal("indexes one of several time axes")
    if x.rank == 3 and key[::2] == [slice(None)] * 2 and len(key) == 3 and (cut := _cut(key[1])):
        layer = keras.layers.Cropping1D(cut, name=call.name, autocast=False, dtype=x.dtype)
        if x.shape[1] is None or x.shape[1] > sum(cut):
            return plan.apply(layer, x)
    return _one_step(plan, call, key, entries[x.axis])


def _cut(steps: Any) -> tuple[int, int] | None:
    """The steps that a slice such as `2:-1` takes from either end."""
    if not isinstance(steps, slice) or steps.step not in (None, 1):
        return None
    start, stop = steps.start or 0, steps.stop
    has_end = stop is None or (type(stop) is int and stop < 0)
    return (start, -(stop or 0)) if type(start) is int and start >= 0 and has_end else None


def _one_step(plan: Planner, call: Call, key: list[Any], entry: int) -> Any:
    """`x[:, i]`, `x[:, :1]` and `x[:, -1:]`. An empty sequence gives 0."""
    step = key[entry]
    if step in (slice(None, 1), slice(0, 1), slice(-1, None)):
        step, key[entry] = step.start or 0, slice(None)
    elif type(step) is int:
        key[entry] = 0
    else:
        return Refusal("takes a slice of time")
    found = picked(plan, call.x, step, call.name)
    return plan.each_step(lambda _, x: x[tuple(key)], found, like=call.outputs)


@mixes_steps
def picked(plan: Planner, x: Slot, step: int, name: str) -> Slot:
    timeline, axis = x.timeline, x.axis
    skipped = step if step >= 0 else -step - 1

    def pick(run: Run, x: Tensor) -> Tensor:
        packing = run[timeline]
        if skipped:
            lengths, select = (
                packing.checkable,
                arrays.select if packing.known is None else np.where,
            )
            missing = select(lengths > 0, skipped + 1 - lengths, 0)
            run.limit(missing, 0, Overflow.MISSING, where=name)
        skip = arrays.indices((packing.batch,), skipped) if skipped else None
        source = packing.layout._replace(backwards=step < 0, skip=skip)
        return moved_axis(move(to_rows(x, axis), source, padded(packing.batch, 1, 1)), 1, axis)

    return plan.emit(pick, x, like=x.with_one_step())


@rule("op", "Stack", sees_pairs=True)
def _stack(plan: Planner, call: Call) -> Any:
    parts, rank = list(call.x), call.outputs.rank
    new = call.operation.axis % rank
    if new == 0 or not all(isinstance(x, Slot) and x.times for x in parts):
        return Refusal("stacks before the batch, or tensors without steps")
    return merged(plan, call, parts, rank - 1, new)


@rule("op", "Concatenate", sees_pairs=True)
@rule("keras", "Concatenate", sees_pairs=True)
def _concatenate(plan: Planner, call: Call) -> Any:
    parts, rank, axis = list(call.x), call.outputs.rank, call.operation.axis
    if axis is None or axis % rank == 0 or not all(isinstance(x, Slot) for x in parts):
        return Refusal("joins along the batch, or with a constant")
    if any(axis % rank in x.times for x in parts):
        return _end_to_end(plan, call, axis % rank)
    return merged(plan, call, parts, rank)


def _end_to_end(plan: Planner, call: Call, axis: int) -> Any:
    """Along time. A plain part, such as a class token, counts in full."""
    parts, dtype = list(call.x), call.outputs.dtype
    if any(x.has_fine_mask or (not x.times and x.shape[axis] is None) for x in parts):
        return Refusal("joins steps whose padding is not known")
    if any(list(x.times) not in ([], [axis]) for x in parts):
        return Refusal("joins tensors with another time axis")
    timelines = [x.times.get(axis) for x in parts]
    joined = Timeline(made_from=next(filter(None, timelines)))
    summable = "int32" if dtype == "bool" else dtype

    def join(run: Run, parts: list[Tensor]) -> Tensor:
        packings = [run[timeline] for timeline in timelines if timeline]
        batch, sources, tensors = packings[0].batch, [], []
        width = bound = 0
        for x, timeline in zip(parts, timelines, strict=True):
            own = run[timeline].width if timeline else arrays.shape(x)[axis]
            sources.append(run[timeline].layout if timeline else padded(batch, own, 1))
            tensors.append(to_rows(x, axis) if timeline else moved_axis(x, axis, 1))
            width, bound = width + own, bound + (run[timeline].rows if timeline else batch * own)
        ends = list(itertools.accumulate(map(lengths_of, sources)))
        counts: list[Any] = [
            run[t].known if t else x.capacity for t, x in zip(timelines, sources, strict=True)
        ]
        known: Any = None if any(n is None for n in counts) else sum(counts)
        packing = Packing(ends[-1], batch, width, bound, all(x.is_exact for x in packings), known)
        run.packings[joined] = packing
        pieces = [
            move(arrays.cast(x, summable), source, packing.layout._replace(skip=skip))
            for x, source, skip in zip(tensors, sources, [None, *ends], strict=False)
        ]
        return from_rows(arrays.cast(sum(pieces[1:], pieces[0]), dtype), axis)

    ones = all(x.ones for x in parts)
    return plan.emit(join, parts, like=call.outputs, times={axis: joined}, ones=ones)
