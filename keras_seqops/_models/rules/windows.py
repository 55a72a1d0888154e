"""Convolutions, pooling and resampling.

The sequences go into one long row with gaps between them, each placed so that its windows fall as
they would alone. The user's layer runs once on that row.
"""

import math
from typing import Any, NamedTuple

import keras

from keras_seqops._backends import arrays, tracing
from keras_seqops._layout import Layout, Tensor, packed
from keras_seqops._models.graph.calls import Call
from keras_seqops._models.graph.overrides import overridden
from keras_seqops._models.keras_versions import average_skips_padding
from keras_seqops._models.program.gapped import Gapped, real_rows, without_gaps
from keras_seqops._models.program.packing import Packing, as_one_row, from_rows, to_rows
from keras_seqops._models.program.run import Run
from keras_seqops._models.program.timelines import Resize
from keras_seqops._models.rules.planner import Planner
from keras_seqops._models.rules.stepwise import stepwise, with_activation
from keras_seqops._models.rules.table import Refusal, mixes_steps, rule
from keras_seqops._primitives import convolution
from keras_seqops._primitives.by_column import moved
from keras_seqops._primitives.rows import PackedRows, clamp

_MANY_CHANNELS = 32


class Window(NamedTuple):
    span: int
    stride: int
    before: int  # steps of padding; with "same" and a stride, the most
    after: int

    @property
    def resize(self) -> Resize:
        return Resize(1, self.before + self.after + self.stride - self.span, self.stride)


class _Row(NamedTuple):
    """The row is made of cells. Each sequence starts a cell, and is followed by `gap` more."""

    taken: int  # steps of the input in a cell
    given: int  # and of the output
    gap: int
    tail: int  # further cells at the end, which the layer's output lacks
    reach: int = 0  # the window, where "same" padding makes its start depend on the length


def along_time(call: Call, setting: Any) -> Any:
    return setting[_dimension(call)] if isinstance(setting, (list, tuple)) else setting


def _cells(steps: int, stride: int) -> int:
    return -(-max(steps, 0) // stride)


def _dimension(call: Call) -> int:
    """Which of the layer's own dimensions time is."""
    is_channels_first = getattr(call.operation, "data_format", None) == "channels_first"
    return call.x.axis - 1 - is_channels_first


def _refusal(call: Call) -> Refusal | None:
    fits = len(call.inputs) == 1 and 0 <= _dimension(call) < call.x.rank - 2
    return None if fits else Refusal("takes time for its channels")


def span_of(call: Call) -> int:
    layer = call.operation
    size = along_time(call, layer.pool_size if hasattr(layer, "pool_size") else layer.kernel_size)
    return (size - 1) * along_time(call, getattr(layer, "dilation_rate", 1)) + 1


@rule("keras", "Conv1D DepthwiseConv1D SeparableConv1D Conv2D DepthwiseConv2D SeparableConv2D")
@with_activation
def _convolution(plan: Planner, call: Call) -> Any:
    return convolved(plan, call)


@rule("keras", "MaxPooling1D MaxPooling2D")
def _max_pooling(plan: Planner, call: Call) -> Any:
    return convolved(plan, call, fill=-math.inf)


@rule("keras", "AveragePooling1D AveragePooling2D")
def _average_pooling(plan: Planner, call: Call) -> Any:
    is_same = call.operation.padding == "same"
    if is_same and not average_skips_padding():
        return Refusal("counts the padding of a window in this version of Keras")
    return convolved(plan, call, averages=is_same)


def convolved(plan: Planner, call: Call, fill: float = 0, averages: bool = False) -> Any:
    if refusal := _refusal(call):
        return refusal
    layer = call.operation
    span, stride = span_of(call), along_time(call, layer.strides)
    if span == stride == 1:
        return plan.run(call, times=call.x.times)
    before = {"valid": 0, "same": (span - 1) // 2, "causal": span - 1}[layer.padding]
    after = span // 2 if layer.padding == "same" else 0
    return slide(plan, call, Window(span, stride, before, after), fill, averages)


@mixes_steps
def slide(plan: Planner, call: Call, window: Window, fill: float, averages: bool) -> Any:
    (span, stride, before, after), padding = window, call.operation.padding
    if padding == "valid":
        row = _Row(stride, 1, 0, _cells(span, stride))
    else:
        row = _Row(stride, 1, _cells(max(before, after), stride), 1, span * (padding == "same"))
        if stride == 1 and not (fill or averages):
            return _keeping_gaps(plan, call, row, window)
    return _on_gapped_row(plan, call, row, window.resize, fill, averages)


@rule("keras", "Conv1DTranspose Conv2DTranspose")
@with_activation
def _transposed_convolution(plan: Planner, call: Call) -> Any:
    if refusal := _refusal(call):
        return refusal
    layer = call.operation
    reach = span_of(call) + (along_time(call, layer.output_padding) or 0)
    return _stretch(plan, call, _cells(reach, along_time(call, layer.strides)))


@rule("keras", "UpSampling1D UpSampling2D ZeroPadding1D ZeroPadding2D Cropping1D Cropping2D")
def _resampling(plan: Planner, call: Call) -> Any:
    if getattr(call.operation, "interpolation", "nearest") != "nearest":
        return Refusal("interpolates between steps")
    return _refusal(call) or _stretch(plan, call, 0)


@rule("op", "Pad")
def _pad(plan: Planner, call: Call) -> Any:
    x, widths = call.x, [tuple(pair) for pair in call.operation.pad_width]
    value = (*call.args[1:], call.kwargs.get("constant_values"))[0]
    is_static = all(len(pair) == 2 and {type(n) for n in pair} == {int} for pair in widths)
    if len(call.inputs) > 1 or not is_static or len(widths) != x.rank or any(widths[0]):
        return Refusal("pads the batch, or by a tensor")
    if not any(widths[x.axis]):
        return stepwise(plan, call)
    if call.operation.mode in ("reflect", "symmetric") and sum(map(any, widths)) == 1:
        return mirrored(plan, call, *widths[x.axis])
    has_zeros = call.operation.mode == "constant" and (value is None or value == 0)
    if not has_zeros or x.axis != 1 or x.rank not in (3, 4) or any(widths[-1]):
        return Refusal("pads time in a way that no stock layer does")
    options = {"name": call.name, "autocast": False, "dtype": x.dtype}
    if x.rank == 3:
        return plan.apply(keras.layers.ZeroPadding1D(widths[1], **options), x)
    return plan.apply(keras.layers.ZeroPadding2D(widths[1:3], "channels_last", **options), x)


@mixes_steps
def mirrored(plan: Planner, call: Call, before: int, after: int) -> Any:
    """Each sequence is mirrored at its own ends, again and again if it is short."""
    axis, source = call.x.axis, call.x.timeline
    target = source.resized(Resize(1, before + after))
    repeats_end = call.operation.mode != "reflect"

    def mirror(run: Run, x: Tensor) -> Tensor:
        packing, rows = run[source], PackedRows(run[target].layout)
        lengths, starts = rows.spread(packing.lengths), rows.spread(packing.layout.tensor[:-1])
        place = mirrored_place(rows.step() - before, lengths, repeats_end)
        found = arrays.take(to_rows(x, axis), arrays.select(rows.valid, starts + place))
        return from_rows(arrays.select(rows.valid, found), axis)

    return plan.emit(mirror, call.x, like=call.outputs, times={axis: target})


def mirrored_place(place: Tensor, lengths: Tensor, repeats_end: bool) -> Tensor:
    period = keras.ops.maximum(2 * (lengths - 1 + int(repeats_end)), 1)
    place = keras.ops.mod(place, period)
    return arrays.where(place < lengths, place, period - int(repeats_end) - place)


def _stretch(plan: Planner, call: Call, gap: int) -> Any:
    """For a layer that makes `times * n + plus` steps of n, and starts them alike for any n."""
    axis, shape, n = call.x.axis, call.x.shape, 2**16
    short, long = (
        call.operation.compute_output_shape((*shape[:axis], width, *shape[axis + 1 :]))[axis]
        for width in (n, n + 1)
    )
    return stretch(plan, call, Resize(long - short, short - (long - short) * n), gap)


@mixes_steps
def stretch(plan: Planner, call: Call, resize: Resize, gap: int) -> Any:
    times, plus, _ = resize
    row = _Row(1, times, max(gap, _cells(plus, times)), _cells(-plus, times) + 1)
    return _on_gapped_row(plan, call, row, resize)


def _on_gapped_row(
    plan: Planner, call: Call, row: _Row, resize: Resize, fill: float = 0, averages: bool = False
) -> Any:
    layer, axis, dtype = call.operation, call.x.axis, call.outputs.dtype
    before, after = call.x.timeline, call.x.timeline.resized(resize)

    def apply(run: Run, x: Tensor) -> Tensor:
        source, target = run[before], run[after]
        gapped, offsets = _gapped_layout(source, row)

        def through(rows: Tensor, fill: float, spare: float) -> Tensor:
            result = layer(as_one_row(moved(rows, source.layout, gapped, fill), axis))
            result = to_rows(result, axis)
            placed = packed(source.batch, arrays.shape(result)[0], offsets * row.given)
            return moved(result, placed, target.layout, spare)

        rows = through(arrays.cast(to_rows(x, axis), dtype), fill, 0)
        if averages:  # the gaps must not count
            ones = arrays.full((source.rows, *[1] * (len(x.shape) - 2)), 1, dtype)
            rows = rows / through(ones, 0, 1)
        return from_rows(rows, axis)

    return plan.emit(apply, call.x, like=call.outputs, times={axis: after})


def _keeping_gaps(plan: Planner, call: Call, row: _Row, window: Window) -> Any:
    """For a convolution that leaves each step in its row."""
    layer, axis, timeline, dtype = call.operation, call.x.axis, call.x.timeline, call.outputs.dtype
    on_row = _on_one_row(layer, window) if dtype == "float32" and axis == 1 else None

    def convolve(run: Run, x: Any) -> Gapped:
        packing = run[timeline]
        if isinstance(x, Gapped) and x.gap >= row.gap:
            layout, gap, is_real, rows = x.layout, x.gap, x.is_real, x.cleared(dtype)
        else:
            layout, gap = _gapped_layout(packing, row)[0], row.gap
            is_real = real_rows(layout, packing.lengths)
            rows = arrays.cast(to_rows(without_gaps(x), axis), dtype)
            rows = moved(rows, packing.layout, layout, 0)
        chosen = on_row if on_row and tracing.convolves_rows(rows) else layer
        result = to_rows(chosen(as_one_row(rows, axis)), axis)
        return Gapped(from_rows(result, axis), axis, packing, layout, gap, is_real)

    result = plan.emit(convolve, call.x, like=call.outputs, times=call.x.times)
    plan.allow_gaps()
    return result


def _on_one_row(layer: keras.Layer, window: Window) -> Any:
    """A plain `Conv1D` that runs by our primitive, or None."""
    if not isinstance(layer, keras.layers.Conv1D) or layer.groups != 1:
        return None
    taps = convolution.Taps(window.before, window.after, layer.dilation_rate[0])

    def call(self: Any, inputs: Tensor) -> Tensor:
        x, kernel = to_rows(inputs), arrays.convert(self.kernel)
        bias = arrays.convert(self.bias) if self.use_bias else None
        # Our gradient pays for a kernel that trains and fills a product. TensorFlow has no other
        # for a dilated one.
        if taps.dilation > 1 or (self.trainable and min(kernel.shape[1:]) >= _MANY_CHANNELS):
            y = convolution.convolve(x, kernel, bias, taps)
        else:
            y = arrays.convolve_row(x, kernel, bias, *taps)
        return as_one_row(y) if self.activation is None else self.activation(as_one_row(y))

    return overridden(layer, call=call)


def _gapped_layout(packing: Packing, row: _Row) -> tuple[Layout, Tensor]:
    """The layout of the row with its gaps, and the cell at which each sequence starts."""
    stride, skip = row.taken, None
    own = arrays.count_quotient(packing.lengths + (stride - 1), stride)
    offsets = arrays.offsets_from(own + row.gap)
    cells = None
    if packing.is_exact and packing.known is not None:
        cells = int(((packing.known + (stride - 1)) // stride + row.gap).sum())
    elif packing.is_exact:
        cells = tracing.exact_size(offsets[-1])
    if cells is None:
        cells = (packing.rows + packing.batch * (stride - 1)) // stride + packing.batch * row.gap
        cells += (cells + row.tail) % 2  # for `from_rows`
    if row.reach and stride > 1:
        # The row's width is a multiple of the stride, for which the layer pads least.
        padding = clamp((own - 1) * stride + row.reach - packing.lengths)
        skip = arrays.count_quotient(padding, 2) - max(row.reach - stride, 0) // 2
    layout = packed(packing.batch, (cells + row.tail) * stride, offsets * stride)
    return layout._replace(skip=skip), offsets
