"""Blocks of the user's own stream, with their own masks, positions, scans and kernels."""

import keras
import numpy as np
import pytest
from keras import layers as kl
from keras import ops as ko

from keras_seqops import stream
from tests.frameworks import BACKEND, numpy, on_a_cpu, reads_ops
from tests.models.alone import floats, randomize
from tests.models.test_long_reach import FAR
from tests.models.test_own_code import layer_of
from tests.streaming import blocks
from tests.streaming.blocks import Own, behind, steps
from tests.streaming.cutting import assert_streams
from tests.streaming.test_stream import QUEUES, model_of

pytestmark = [reads_ops, pytest.mark.sample(4)]


@pytest.mark.parametrize("mask", blocks.MASKS)
@pytest.mark.parametrize("attention", blocks.ATTENTIONS)
def test_attention_under_a_mask_of_its_own(attention, mask):
    model = model_of(blocks.ATTENTIONS[attention](blocks.MASKS[mask]))
    step = stream(model, history=None if mask in blocks.ENDLESS else 13)
    assert_streams(randomize(model, 1), QUEUES, step=step)


@pytest.mark.parametrize("name", blocks.OTHERS)
def test_other_blocks(name):
    model = model_of(blocks.OTHERS[name]())
    step = stream(model)
    assert_streams(randomize(model, 1), QUEUES, step=step)


@pytest.mark.parametrize("mask", blocks.ENDLESS)
def test_a_sliding_window_has_no_end(mask):
    model = model_of(blocks.stock_attention(blocks.MASKS[mask]))
    step, (x,) = stream(model), floats([12], 4)
    state = step([x[None, :8], [8], [False], step.initial_state(1)])[2]
    state[0] = state[0] + (2**30 - 9)  # the count of steps, which soon wraps around
    parts = []
    for t in range(8, 12):
        y, _, state = step([x[None, t : t + 1], [1], [False], state])
        parts.append(numpy(y)[0])
    np.testing.assert_allclose(np.concatenate(parts), numpy(model(x[None]))[0, 8:], atol=1e-5)


@pytest.mark.parametrize("mask", ["symbolic", "constant"])
def test_a_window_beyond_any_example_is_kept(mask):
    def far(x):
        if mask == "constant":
            return ko.cast(ko.tri(x.shape[1]) - ko.tri(x.shape[1], k=-300), "bool")
        return (behind(x) >= 0) & (behind(x) < 300)

    model = model_of(blocks.stock_attention(far))
    assert_streams(model, [floats([340], 4)], width=128)


FUTURE = {
    "looks one ahead": (blocks.by_matmul, lambda x: behind(x) >= -1),
    "looks far ahead": (blocks.stock_attention, lambda x: (behind(x) >= 0) | (behind(x) < -900)),
    "late prefix": (blocks.fused_attention, lambda x: (behind(x) >= 0) | ko.equal(steps(x), 700)),
    "by data": (blocks.by_einsum, lambda x: (behind(x) >= 0) | (x[:, None, :, 0] > 50)),
    "from the end": (blocks.stock_attention, lambda x: behind(x) >= ko.flip(steps(x), 0)),
    "by the length": (
        blocks.stock_attention,
        lambda x: (behind(x) >= 0) & (behind(x) < x.shape[1] // 2),
    ),
}


@pytest.mark.parametrize("name", FUTURE)
def test_a_mask_that_shows_the_future_is_refused(name):
    attention, mask = FUTURE[name]
    layer = attention(mask)
    with pytest.raises(ValueError, match=f"cannot run the layer.*{layer.name}"):
        stream(model_of(layer), history=1000)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ko.cumsum(x, 1) / x.shape[1], "follows the length"),
        (lambda x: ko.cumsum(x, 1) * (1 if x.shape[1] < 5000 else ko.tanh(x)), "other ops|follows"),
        (lambda x: x @ (ko.swapaxes(x, 1, 2) @ x), "future|still to come"),
        (
            lambda x: ko.softmax(ko.where(behind(x) >= 0, x @ ko.swapaxes(x, 1, 2), -1e9), 1) @ x,
            "`Softmax`",
        ),
        (
            lambda x: ko.softmax(ko.where(behind(x) >= 0, x @ ko.swapaxes(x, 1, 2), -5.0)) @ x,
            "later steps",
        ),
        (
            lambda x: ko.softmax(ko.where(behind(x) >= 0, x @ ko.swapaxes(x, 1, 2), -1e9)) @ x,
            "`history`",
        ),
        (lambda x: x if isinstance(x, keras.KerasTensor) else ko.flip(x, 1), "along time|depends"),
        (lambda x: ko.cumsum(x, 1) + ko.mean(x, 0), "batch"),
    ],
)
def test_a_refusal_names_the_cause(function, message):
    layer = Own(lambda _, x: function(x))
    with pytest.raises(ValueError, match=f"{layer.name}.*({message})"):
        stream(model_of(layer))


@on_a_cpu
def test_a_step_that_sees_no_key_is_a_fault():
    layer = blocks.stock_attention(lambda x: (behind(x) >= 0) & (x[:, None, :, 0] > 0))
    step, x = stream(model_of(layer), history=4), np.ones((1, 2, 4), "float32")
    step([x, [2], [False], step.initial_state(1)])
    with pytest.raises(ValueError, match="hides all earlier steps from 2 steps"):
        step([-x, [2], [False], step.initial_state(1)])


def test_a_mask_that_a_layer_of_the_model_makes_and_attention_of_loose_ops():
    x = keras.Input((None, 4))
    mask = kl.Lambda(lambda x: blocks.with_batch(behind(x) >= 0, x), (None, None), dtype="bool")(x)
    y = kl.MultiHeadAttention(2, 2)(x, kl.Conv1D(4, 3, padding="same")(x), attention_mask=mask)
    y = ko.softmax(ko.where(mask, y @ ko.swapaxes(y, 1, 2), -1e9)) @ y
    assert_streams(randomize(keras.Model(x, y)), QUEUES, history=13)


def test_a_mask_that_is_kept_as_a_weight():
    def call(layer, x):
        count = ko.shape(x)[1]
        scores = ko.where(layer.seen[:, :count, :count] > 0, x @ ko.swapaxes(x, 1, 2), -1e9)
        return ko.softmax(scores) @ x

    layer = Own(call)
    layer.seen = layer.add_weight((1, 32, 32), trainable=False)
    model = model_of(layer)
    with pytest.raises(ValueError, match="later steps"):
        stream(model, history=13)
    layer.seen.assign(np.tri(32)[None])
    assert_streams(model, QUEUES, history=64)


class Joins(kl.Layer):
    def call(self, x, fixed):
        return ko.concatenate([x, ko.repeat(fixed[:, None], ko.shape(x)[1], 1)], -1)

    def compute_output_shape(self, x_shape, fixed_shape):
        return *x_shape[:2], 6


class Reads(kl.Layer):
    """Attention to a memory, by hand."""

    def call(self, x, memory, real):
        scores = ko.where(real[:, None], ko.einsum("bqf,bkf->bqk", x, memory), -1e9)
        return ko.softmax(scores) @ memory + ko.cast(steps(x), "float32")[:, None]


def test_static_features_and_a_memory_with_a_mask():
    x, fixed, memory = keras.Input((None, 4)), keras.Input((2,)), keras.Input((5, 4))
    real = keras.Input((5,), dtype="bool")
    y = kl.GRU(4, return_sequences=True)(Joins()(x, fixed))
    y = kl.MultiHeadAttention(2, 2)(y, memory, attention_mask=real[:, None])
    model = randomize(keras.Model([x, fixed, memory, real], Reads()(y, memory, real)))
    plain = [floats([2], 2)[0], floats([2], 5, 4)[0], np.arange(5) < [[3], [0]]]
    assert_streams(model, QUEUES, plain=plain)


@pytest.mark.parametrize("options", [{"power_to_db": False}, {"top_db": np.inf}])
def test_a_mel_spectrogram_without_its_floor(options):
    mel = kl.MelSpectrogram(16, 6, num_mel_bins=3, sampling_rate=800, min_power=1e-3, **options)
    model = model_of(mel, kl.Permute((2, 1)), shape=(None,))
    assert_streams(model, [floats([50, 23]), floats([31])], width=9)


def test_the_floor_of_a_mel_spectrogram_is_refused_with_its_cure():
    with pytest.raises(ValueError, match=r"mel.*top_db"):
        stream(model_of(kl.MelSpectrogram(16, 6, num_mel_bins=3, name="mel"), shape=(None,)))


def test_weights_stay_live_behind_a_raw_op():
    tanh = getattr(__import__({"jax": "jax.numpy"}.get(BACKEND, BACKEND), fromlist=["_"]), "tanh")  # noqa: B009
    layer = Own(lambda own, x: ko.cumsum(x, 1) * tanh(ko.convert_to_tensor(own.gain)), gain=(4,))
    step = stream(model := model_of(layer))
    assert_streams(randomize(model, 1), QUEUES, step=step)


def test_the_functions_of_keras_are_its_own_afterwards():
    before = keras.ops.arange, keras.ops.scan
    stream(model_of(blocks.OTHERS["scan"]()))
    assert (keras.ops.arange, keras.ops.scan) == before


@pytest.mark.parametrize(
    "name", ["causal convolution", "short delays in a row", "look ahead", "table of gates"]
)
def test_code_that_only_a_long_stream_shows_to_need_a_state(name):
    assert_streams(model_of(layer_of(lambda _, x: FAR[name](x))), [floats([70], 4)], width=24)
