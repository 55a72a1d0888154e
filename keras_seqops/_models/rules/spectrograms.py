"""Keras's spectrograms, which are windows over a signal."""

import dataclasses
import math
from typing import Any

import keras

from keras_seqops._layout import Tensor
from keras_seqops._models.graph.calls import Call, Value, record
from keras_seqops._models.graph.overrides import fixed, overridden
from keras_seqops._models.program.steps import Slot
from keras_seqops._models.rules.planner import Planner
from keras_seqops._models.rules.table import Refusal, mixes_steps, rule
from keras_seqops._models.rules.windows import Window, slide


@rule("keras", "STFTSpectrogram")
def _stft(plan: Planner, call: Call) -> Any:
    layer = call.operation
    if layer.data_format != "channels_last" or call.x.axis != 1:
        return Refusal("has its channels first")
    if layer.mode == "angle":
        return Refusal("has no gradient between the sequences")
    span, is_same = layer.frame_length, layer.padding == "same"
    window = Window(span, layer.frame_step, (span - 1) // 2 * is_same, span // 2 * is_same)
    return slide(plan, call, window, 0, False)


@dataclasses.dataclass
class _Frames:
    """The mel frames of a signal that is mirrored already, with time on axis 1."""

    layer: keras.Layer
    skipped: int
    padding: str = "valid"

    def call(self, signal: Tensor) -> Tensor:
        return keras.ops.swapaxes(self.layer(signal), 1, 2)[:, self.skipped :]

    __call__ = call


@rule("keras", "MelSpectrogram")
def _mel(plan: Planner, call: Call) -> Any:
    layer, x, dtype = call.operation, call.x, call.outputs.dtype
    if x.rank != 2 or layer.sequence_length != layer.fft_length or dtype != "float32":
        return Refusal("has no rule for these settings")
    # The layer centres a frame on each stride, so a sequence must start on one.
    stride, half = layer.sequence_stride, layer.fft_length // 2
    skipped = math.ceil(half / stride)
    signal = keras.Input((None,), dtype=x.dtype)
    mirrored = keras.ops.pad(signal, [(0, 0), (skipped * stride, half)], "reflect")
    frames = _Frames(overridden(layer, power_to_db=fixed(False)), skipped)
    like = Value((x.shape[0], None, layer.num_mel_bins), dtype)
    given = Call(frames, (plan.graph(record([signal], mirrored), [x]),), {}, like)
    window = Window(skipped * stride + layer.fft_length - half, stride, 0, 0)
    power = y = keras.Input(like.shape[1:], dtype=dtype)
    if layer.power_to_db:
        y = 10.0 * keras.ops.log10(keras.ops.maximum(y, layer.min_power))
        y = y - 10.0 * math.log10(max(abs(layer.ref_power), layer.min_power))
    after = record([power], keras.ops.swapaxes(y, 1, 2))
    result = plan.graph(after, [slide(plan, given, window, 0, False)])
    has_floor = layer.power_to_db and layer.top_db < math.inf
    return floored(plan, result, layer.top_db) if has_floor else result


@mixes_steps
def floored(plan: Planner, x: Slot, top_db: float) -> Any:
    y = keras.Input(x.shape[1:], dtype=x.dtype)
    floor = keras.ops.max(y, (1, 2), keepdims=True) - top_db
    return plan.graph(record([y], keras.ops.maximum(y, floor)), [x])
