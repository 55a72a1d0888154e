"""Results without steps, for the steps that are settled so far."""

from typing import Any

import keras

from keras_seqops import ops
from keras_seqops._backends import arrays
from keras_seqops._layout import Tensor
from keras_seqops._models.graph.calls import Call
from keras_seqops._models.program.steps import Slot
from keras_seqops._models.rules import axes, over_time
from keras_seqops._models.streaming.chunked import StreamPlanner, form_of
from keras_seqops._models.streaming.chunks import StreamRun, chunk_of, steps_from
from keras_seqops._primitives.rows import widen

_MOST_STEPS = 2**30  # beyond these, a mean weighs each chunk as if there were no more
_JOINS = {"max": keras.ops.maximum, "min": keras.ops.minimum, "logsumexp": keras.ops.logaddexp}


@form_of(over_time.pooled)
def pooled(plan: StreamPlanner, x: Slot, mode: Any) -> Slot:
    clock, axis, dtype = x.timeline, x.axis, x.dtype
    shape = tuple(size for i, size in enumerate(x.shape) if i not in (0, axis))
    wide = "int32" if dtype == "bool" else "float32" if dtype.endswith("float16") else dtype
    parts: Any = {"var": ["mean", "var"], "std": ["mean", "var"], "sqrt": ["sum"]}.get(mode, [mode])
    count, *states = plan.state("count", (), "int32"), *(plan.state(p, shape, wide) for p in parts)

    def pool(run: StreamRun, x: Tensor) -> Tensor:
        chunk = chunk_of(run, clock)
        x = widen(arrays.cast(chunk.by_stream(x, axis), wide))
        earlier, more = run.state[count], arrays.cast(chunk.counts, "int32")
        new = [ops.sequence_pool(x, more, mode=part) for part in parts]
        run.changed[count] = total = arrays.clip(earlier + more, 0, _MOST_STEPS)
        total = arrays.like(arrays.cast(arrays.clip(total, 1, _MOST_STEPS), wide), new[0])
        share = arrays.like(arrays.cast(more, wide), new[0]) / total if "mean" in parts else None
        old = [run.state[state] for state in states]
        for state, a, b, both in zip(
            states, old, new, _joined(parts[0], old, new, share), strict=True
        ):
            run.changed[state] = arrays.select(more > 0, arrays.select(earlier > 0, both, b), a)
        y = run.changed[states[-1]]
        y = arrays.sqrt(y) if mode == "std" else y / arrays.sqrt(total) if mode == "sqrt" else y
        return arrays.expand_dims(arrays.cast(y, dtype), axis)

    return plan.each_step(pool, x, like=x.with_one_step())


def _joined(mode: str, old: list[Tensor], new: list[Tensor], share: Tensor) -> list[Tensor]:
    """`share` is that of the new steps."""
    if mode != "mean":
        return [_JOINS.get(mode, keras.ops.add)(old[0], new[0])]
    change = new[0] - old[0]
    variances = [
        a + share * (b - a + (1 - share) * change * change)
        for a, b in zip(old[1:], new[1:], strict=True)
    ]
    return [old[0] + share * change, *variances]


def accumulated(plan: StreamPlanner, call: Call) -> Slot:
    """`cumsum` or `cumprod` along time."""
    clock, axis, dtype = call.x.timeline, call.x.axis, call.outputs.dtype
    is_sum = type(call.operation).__name__ == "Cumsum"
    shape = tuple(size for i, size in enumerate(call.x.shape) if i not in (0, axis))
    wide = "float32" if dtype.endswith("float16") else dtype
    state = plan.state("total", shape, wide)

    def accumulate(run: StreamRun, x: Tensor) -> Tensor:
        chunk, neutral = chunk_of(run, clock), int(not is_sum)
        x = arrays.select(chunk.mask(), arrays.cast(chunk.by_stream(x, axis), wide), neutral)
        earlier = arrays.expand_dims(arrays.select(chunk.before > 0, run.state[state], neutral), 1)
        y = earlier + keras.ops.cumsum(x, 1) if is_sum else earlier * keras.ops.cumprod(x, 1)
        run.changed[state] = arrays.select(chunk.lengths > 0, y[:, -1])
        return chunk.packed(arrays.cast(y, dtype), axis)

    return plan.each_step(accumulate, call.x, like=call.outputs, times=call.x.times)


@form_of(axes.picked)
def picked(plan: StreamPlanner, x: Slot, step: int, name: str) -> Slot:
    clock, axis = x.timeline, x.axis
    state: Any = plan.last_steps(x, max(-step, 1), "step")

    def pick(run: StreamRun, x: Tensor) -> Tensor:
        chunk = chunk_of(run, clock)
        x = chunk.by_stream(x, axis)
        if step < 0:
            chunk.recalled(x, state)
        else:
            comes = (chunk.before <= step) & (chunk.lengths > step)
            found = arrays.cast(
                steps_from(x, step - chunk.before, 1), arrays.dtype(run.state[state])
            )
            run.changed[state] = arrays.select(comes, found, run.state[state])
        return arrays.expand_dims(run.changed[state][:, 0], axis)

    return plan.each_step(pick, x, like=x.with_one_step())
