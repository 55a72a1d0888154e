"""Windows keep the last steps of their input, and the user's layer runs on those and the chunk."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_seqops._backends import arrays, tracing
from keras_seqops._layout import Tensor
from keras_seqops._models.graph.calls import Call
from keras_seqops._models.graph.overrides import fixed, overridden
from keras_seqops._models.program.packing import moved_axis
from keras_seqops._models.program.steps import Slot
from keras_seqops._models.program.timelines import Resize
from keras_seqops._models.rules import spectrograms, windows
from keras_seqops._models.rules.windows import Window
from keras_seqops._models.streaming.chunked import StreamPlanner, form_of
from keras_seqops._models.streaming.chunks import StreamRun, chunk_of, steps_from
from keras_seqops._primitives.rows import clamp


def _on_time_second(layer: keras.Layer, axis: int, x: Tensor) -> Tensor:
    return moved_axis(layer(moved_axis(x, 1, axis)), axis, 1)


@form_of(windows.slide)
def _slide(plan: StreamPlanner, call: Call, window: Window, fill: float, averages: bool) -> Any:
    layer, axis = call.operation, call.x.axis
    if layer.padding == "same" and window.stride > 1:
        plan.refuse('has "same" padding and a stride, so its first window depends on the length')
    is_2d = call.x.rank > 3
    valid = (
        functools.partial(_cut_afterwards, layer, axis, window) if is_2d else _valid(layer, axis)
    )
    return sliding(plan, call.x, call.outputs, window, valid, fill, averages)


def _cut_afterwards(layer: keras.Layer, axis: int, window: Window, x: Tensor) -> Tensor:
    """In two dimensions the other keeps its padding, so that of time is cut off afterwards."""
    return _on_time_second(layer, axis, x)[:, window.before : -window.after or None]


def _valid(layer: keras.Layer, axis: int) -> Callable[[Tensor], Tensor]:
    layer, (rate,) = (
        overridden(layer, padding=fixed("valid")),
        getattr(layer, "dilation_rate", (1,)),
    )
    if rate == 1:
        return functools.partial(_on_time_second, layer, axis)
    (taps,) = layer.kernel_size
    undilated = overridden(layer, dilation_rate=fixed((1,)), strides=fixed((taps,)))

    def valid(x: Tensor) -> Tensor:
        batch, width, features = arrays.shape(x)
        if not isinstance(width, int) or (count := width - (taps - 1) * rate) >= rate:
            return _on_time_second(layer, axis, x)
        # A narrow chunk reads few of the kept steps, and TensorFlow would compute for all.
        read = arrays.concatenate([x[:, i * rate : i * rate + count] for i in range(taps)], 2)
        read = arrays.reshape(read, (batch, count * taps, features))
        return _on_time_second(undilated, axis, read)

    return valid


def sliding(
    plan: StreamPlanner,
    x: Slot,
    like: Any,
    window: Window,
    valid: Callable[[Tensor], Tensor],
    fill: Any,
    averages: bool = False,
) -> Slot:
    """`valid` gives a step for each window that lies within its input, (batch, time, ...)."""
    clock, axis, kept, (_, stride, before, after) = x.timeline, x.axis, window.span - 1, window
    settled, total = window._replace(after=0).resize, window.resize
    result, state = plan.clock_after(clock, settled, total), plan.last_steps(x, kept)

    def slide(run: StreamRun, x: Tensor) -> Tensor:
        own = target = chunk_of(run, clock)
        joined = own.recalled(own.by_stream(x, axis), state)
        if result is not clock:
            width = (own.width + after + stride - 1) // stride
            target = run.packings[result] = own.following(settled, total, width)

        def through(joined: Tensor) -> Tensor:
            if result is clock:
                return valid(joined)
            start = target.before * stride - own.before + (kept - before)
            return valid(steps_from(joined, start, (target.width - 1) * stride + window.span))

        if after or (before and (fill or averages)):
            joined = arrays.concatenate([joined, joined[:, :after]], 1)
            joined = arrays.select(own.mask(kept, after), joined, fill)
        y = through(joined)
        if (
            not isinstance(target.width, int) or y.shape[1] != target.width
        ):  # a spectrogram adds frames beyond its input
            y = y[:, : target.width]
        if averages:  # the padding must not count
            ones = arrays.like(arrays.cast(own.mask(kept, after), arrays.dtype(y)), joined)
            y = y / through(ones)
        return target.packed(y, axis)

    return plan.each_step(slide, x, like=like, times={axis: result})


@form_of(windows.mirrored)
def _mirrored(plan: StreamPlanner, call: Call, before: int, after: int) -> Any:
    """The first step of the result is step `before`, so it waits for that many more."""
    clock, axis, repeats_end = call.x.timeline, call.x.axis, call.operation.mode != "reflect"
    settled, total, kept = Resize(1, -before), Resize(1, before + after), max(2 * before, after + 1)
    result, state = plan.clock_after(clock, settled, total), plan.last_steps(call.x, kept)

    def mirror(run: StreamRun, x: Tensor) -> Tensor:
        own = chunk_of(run, clock)
        joined = own.recalled(own.by_stream(x, axis), state)
        target = run.packings[result] = own.following(
            settled, total, own.width + 2 * before + after
        )
        lengths, first = (arrays.expand_dims(n, 1) for n in (own.lengths, own.before - kept))
        places = windows.mirrored_place(target.places() - before, lengths, repeats_end) - first
        places = clamp(places, kept + own.width - 1)
        return target.packed(arrays.take_steps(joined, places, 1), axis)

    return plan.each_step(mirror, call.x, like=call.outputs, times={axis: result})


@form_of(spectrograms.floored)
def _floored(plan: StreamPlanner, *_: Any) -> Any:
    plan.refuse(
        "has a floor below its loudest frame, which may be still to come. Build it with "
        "`top_db=float('inf')` or `power_to_db=False`"
    )


@form_of(windows.stretch)
def _stretch(plan: StreamPlanner, call: Call, total: Resize, gap: int) -> Any:
    layer, clock, axis, times = call.operation, call.x.timeline, call.x.axis, total.times
    lag = max(_steps_cut(call), -total.plus)
    settled, kept = Resize(times, -lag), gap + max(-(-lag // times), 0)
    result, state = plan.clock_after(clock, settled, total), plan.last_steps(call.x, kept)

    def stretch(run: StreamRun, x: Tensor) -> Tensor:
        own = chunk_of(run, clock)
        joined = own.recalled(arrays.select(own.mask(), own.by_stream(x, axis)), state)
        width = own.width * times + total.plus + max(lag, 0)
        target = own if result is clock else own.following(settled, total, width)
        run.packings[result], start = target, target.before + (kept - own.before) * times
        y = steps_from(_on_time_second(layer, axis, joined), start, target.width)
        return target.packed(y, axis)

    return plan.each_step(stretch, call.x, like=call.outputs, times={axis: result})


def _steps_cut(call: Call) -> int:
    """How many steps the layer cuts from the start of its output. Zero padding adds some."""
    layer = call.operation
    if isinstance(layer, keras.layers.ZeroPadding1D):
        return -layer.padding[0]
    if isinstance(layer, keras.layers.ZeroPadding2D):
        return -windows.along_time(call, layer.padding)[0]
    if not hasattr(layer, "kernel_size"):
        return 0
    # Each version of Keras has its own sums for this, so the op is asked where a first step goes.
    names = "kernel_size", "strides", "output_padding", "dilation_rate"
    size, stride, more, dilation = (windows.along_time(call, getattr(layer, x)) for x in names)
    reach = windows.span_of(call)
    x = np.eye(2 * reach + 1, dtype="float32")[reach].reshape(1, -1, 1)
    with tracing.outside_traces():
        y = keras.ops.conv_transpose(
            x,
            np.ones((size, 1, 1), "float32"),
            stride,
            layer.padding,
            more,
            "channels_last",
            dilation,
        )
        return reach * stride - int(keras.ops.convert_to_numpy(y).ravel().argmax())
