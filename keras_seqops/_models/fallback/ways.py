"""The ways to run unknown code on a whole batch at once. Each is right only for some code."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras

from keras_seqops._backends import arrays
from keras_seqops._layout import Layout, Tensor
from keras_seqops._models import private
from keras_seqops._models.fallback import hooks
from keras_seqops._models.fallback.job import Job
from keras_seqops._models.fallback.opening import Opener, inside, open_call
from keras_seqops._models.fallback.parts import Play, Script, stock_parts, without_noise
from keras_seqops._models.fallback.region import Region
from keras_seqops._models.fallback.side_by_side import run_side_by_side
from keras_seqops._models.graph.calls import values_in
from keras_seqops._models.program.frames import Frame, Run, moved_axis, sizes_differ
from keras_seqops._models.program.steps import Program, Slot
from keras_seqops._models.program.timelines import Timeline

# Operands and results have the form of their slots. None says that the way does not apply.
Function = Callable[[Job, Run, Sequence[Tensor], Script, bool], list[Tensor] | None]


class Way(NamedTuple):
    how: str
    why: str
    function: Function


def _on_rows(job: Job, run: Run, tensors: Sequence[Tensor], script: Script, is_probe: bool) -> Any:
    region, frame = job.region, run[job.region.timelines[0]]
    every = [*(x.times for x in region.operands), *filter(None, job.times)]
    if job.irregular or any(len(times) > 1 for times in every) or _rematerializes(region):
        return None
    tensors = [
        run[slot.timeline].made_safe(x, slot.axis) if slot.times else x
        for slot, x in zip(region.operands, tensors, strict=True)
    ]
    play = Play(region, script, job.programs, run, is_on_rows=True, is_probe=is_probe)
    with play.directed():
        results = region(tensors)
    for x, times in zip(results, job.times, strict=True):
        if not set(play.timelines).issuperset((times or {}).values()):
            return None  # only a rule starts the windows of each sequence where they belong
        sizes = {0: frame.batch} if times == {} else {}
        for axis, timeline in (times or {}).items():
            sizes[0], sizes[axis] = run[timeline].row_shape
        if any(sizes_differ(x.shape[axis], size) for axis, size in sizes.items()):
            return None
    return None if play.is_off_script else list(map(arrays.alias, results))


def _padded(with_zeros: bool, with_rules: bool = True) -> Function:
    """With zeros, the code also gets Keras masks that the stock model would not give it."""

    def function(
        job: Job, run: Run, tensors: Sequence[Tensor], script: Script, is_probe: bool
    ) -> Any:
        region, first = job.region, job.region.timelines[0]
        inner = run.cropped(region.timelines) if run[first].is_full else run.viewed()
        layouts = {timeline: inner[timeline].at_the_end() for timeline in region.timelines}
        given = padded_operands(job, inner, tensors, layouts, with_zeros)
        masks = keras_masks(
            region, inner, layouts, to_all=with_zeros and "mask" in region.call.parameters
        )
        if with_rules and not _rematerializes(region):
            play = Play(
                region, script, job.programs, inner, False, is_probe, trusts_masks=with_zeros
            )
            with play.directed():
                results = region(given, masks)
            if play.is_off_script:
                return None
        else:
            with hooks.handled(stock_parts(region) if is_probe else [], without_noise):
                results = region(given, masks)
        for x, times in zip(results, job.times, strict=True):
            known = [(a, t) for a, t in (times or {}).items() if t not in job.irregular.values()]
            if any(sizes_differ(x.shape[axis], inner[timeline].width) for axis, timeline in known):
                return None
        run.spoil(inner.spoilt)
        # A cut at some number of steps is the commonest cause of such lengths.
        job.start_irregular(
            run,
            results,
            lambda _, width: keras.ops.minimum(run[first].lengths, arrays.as_index(width)),
        )
        return job.packed(run, results)

    return function


def _opened(job: Job, run: Run, tensors: Sequence[Tensor], script: Script, is_probe: bool) -> Any:
    program = plan_opened(job, is_probe)
    return None if program is None else run_opened(job, program, run, tensors)


def plan_opened(job: Job, is_probe: bool) -> Program | None:
    region, call = job.region, job.region.call
    is_simple = region.calls == [call] and region.operands == call.inputs and None not in job.times
    graph = open_call(call) if is_simple else None
    if graph is None:
        return None
    planner = Opener(job.training, is_probe)
    outputs = values_in(inside(planner, call, graph))
    outputs += [
        planner.keras_mask(dataclasses.replace(outputs[i], has_holes=False)) for i in region.masked
    ]
    return Program(call.inputs, planner.steps, outputs)


def run_opened(job: Job, program: Program, run: Run, tensors: Sequence[Tensor]) -> Any:
    results = []
    for slot, x, times in zip(program.outputs, program(run, tensors), job.times, strict=True):
        if list(slot.times) != list(times or ()):
            return None
        for axis, timeline in (times or {}).items():
            if timeline in job.irregular.values():
                run.frames[timeline] = run[slot.times[axis]]
        results.append(
            x if slot.times == times else run.packed(run.padded(x, slot.times), times or {})
        )
    return results


ON_ROWS = Way("packed", "was tested on packed rows", _on_rows)
SIDE_BY_SIDE = Way("packed", "was tested with several sequences in a row", run_side_by_side)
WITH_ZEROS = Way("padded", "was tested with padding at the end", _padded(with_zeros=True))
WITH_STOCK_PADDING = Way(
    "padded", "was tested with the stock model's padding", _padded(with_zeros=False)
)
UNTOUCHED = WITH_STOCK_PADDING._replace(function=_padded(with_zeros=False, with_rules=False))
OPENED = Way("packed", "was tested with a rule for each op inside", _opened)


def as_stock(
    job: Job, run: Run, tensors: Sequence[Tensor], inputs: Sequence[Tensor]
) -> list[Tensor]:
    """With the steps in their places and the stock model's padding, so as right as that model.

    `inputs` has, for each operand that is an input of the model, the tensor as it was given.
    """
    region = job.region
    layouts = {t: _places(run[t]) for t in region.timelines}
    ours = padded_operands(job, run, tensors, layouts, with_zeros=job.sample is None)
    given = [x if own is None else own for x, own in zip(ours, inputs, strict=True)]
    results = region(given, keras_masks(region, run, layouts, to_all=False))
    return from_places(job, run, results, layouts)


def at_full_width(job: Job, run: Run, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Padded at the end with zeros, for code that takes one width only."""
    layouts = {timeline: run[timeline].at_the_end() for timeline in job.region.timelines}
    given = padded_operands(job, run, tensors, layouts, with_zeros=True)
    results = job.region(given, keras_masks(job.region, run, layouts, to_all=False))
    return from_places(job, run, results, {})


def from_places(
    job: Job, run: Run, results: list[Tensor], layouts: dict[Timeline, Layout]
) -> list[Tensor]:
    has_steps = arrays.as_index(run[job.region.timelines[0]].lengths > 0)
    job.start_irregular(run, results, lambda _, width: has_steps * arrays.as_index(width))
    packed = []
    for x, times in zip(results, job.times, strict=True):
        for axis, timeline in (times or {}).items():
            if timeline in layouts:
                x = run[timeline].moved(x, axis, layouts[timeline], run[timeline].at_the_end())
        packed.append(run.packed(arrays.alias(x), times or {}))
    return packed


def padded_operands(
    job: Job, run: Run, tensors: Sequence[Tensor], layouts: dict[Timeline, Layout], with_zeros: bool
) -> list[Tensor]:
    results = []
    for i, (slot, x) in enumerate(zip(job.region.operands, tensors, strict=True)):
        if slot.is_packed:
            x = run[slot.timeline].unpack(x, slot.axis, layouts[slot.timeline])
        for axis, timeline in () if slot.is_packed else slot.times.items():
            frame = run[timeline]
            x = frame.moved(frame.fitted(x, axis), axis, frame.at_the_end(), layouts[timeline])
        for axis, timeline in () if with_zeros or job.sample is None else slot.times.items():
            assert job.sample is not None
            filler = arrays.cast(arrays.convert(job.sample.filler(slot, i, axis)), arrays.dtype(x))
            real = run[timeline].mask(layouts[timeline])
            x = moved_axis(
                arrays.select(real, moved_axis(x, axis, 1), moved_axis(filler, axis, 1)), 1, axis
            )
        results.append(x)
    return results


def keras_masks(
    region: Region, run: Run, layouts: dict[Timeline, Layout], to_all: bool
) -> dict[Slot, Tensor]:
    return {
        slot: run[slot.timeline].mask(layouts[slot.timeline])
        for slot in region.data
        if list(slot.times) == [1] and (slot.mask_rank or (to_all and slot.rank > 2))
    }


def _places(frame: Frame) -> Layout:
    is_padded = frame.places is not None and len(frame.places.shape) == 2
    return frame.places if is_padded and frame.places else frame.at_the_end()


def _rematerializes(region: Region) -> bool:
    """The backward pass would run the code again, without us."""
    return any(map(private.rematerializes, region.layers()))
