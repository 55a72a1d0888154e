"""Code that relates steps only over a distance, or acts otherwise only at late positions."""

import keras
import numpy as np
import pytest
from keras import ops as ko

from tests.frameworks import BACKEND, numpy, once_per_backend, reads_ops, tensor
from tests.models.alone import floats, pad, real_steps
from tests.models.test_architectures import converted
from tests.models.test_own_code import assert_alone, layer_of, model_of, under_xla

pytestmark = [reads_ops, once_per_backend]

KERNEL = np.random.default_rng(0).normal(size=(3, 4, 4)).astype("float32")
STEPS = np.arange(512, dtype="int32")


def delayed(x, n):
    return ko.pad(x, [(0, 0), (n, 0), (0, 0)])[:, :-n]


def places(x):
    return ko.arange(ko.shape(x)[1], dtype="float32")


def gated(x, is_open):
    return x * ko.cast(is_open, "float32")[None, :, None]


def in_a_buffer(x):
    buffer = ko.slice_update(ko.zeros((ko.shape(x)[0], 512, 4)), (0, 40, 0), x)
    return x + buffer[:, : ko.shape(x)[1]]


def by_pairs(x):
    table = tensor(np.eye(256, k=-40, dtype="float32") + np.eye(256, dtype="float32"))
    return ko.matmul(table[: ko.shape(x)[1], : ko.shape(x)[1]], x)


FAR = {
    "causal convolution": lambda x: ko.conv(
        ko.pad(x, [(0, 0), (64, 0), (0, 0)]), KERNEL, dilation_rate=32
    ),
    "same convolution": lambda x: ko.conv(x + 1, KERNEL, padding="same", dilation_rate=32),
    "depthwise": lambda x: ko.depthwise_conv(x + 1, KERNEL[..., :1], 1, "same", dilation_rate=32),
    "delay": lambda x: x + delayed(x, 40),
    "short delays in a row": lambda x: x + delayed(delayed(delayed(x, 12), 12), 12),
    "look ahead": lambda x: x + ko.pad(x + 1, [(0, 0), (0, 40), (0, 0)])[:, 40:],
    "buffer": in_a_buffer,
    "diagonal": lambda x: x + ko.matmul(1 - ko.tri(ko.shape(x)[1], k=40), x),
    "table of gates": lambda x: gated(x, ko.take(STEPS < 40, ko.cast(places(x), "int32"))),
    "table of pairs": by_pairs,
    "table of indices": lambda x: ko.take(x, tensor(STEPS % 40)[: ko.shape(x)[1]], 1),
    "scaled positions": lambda x: gated(x, ko.log(places(x) + 1) < 3.7),
    "clipped length": lambda x: x * ko.maximum(ko.sqrt(ko.cast(ko.shape(x)[1], "float32")) / 6, 1),
    "last steps": lambda x: gated(x, ko.flip(places(x), 0) * 0.25 < 10),
}


@pytest.mark.sample(4)
@pytest.mark.parametrize("name", FAR)
def test_no_short_sequence_shows_it(name):
    ours = converted(model := model_of(layer_of(lambda _, x: FAR[name](x))), value=0)
    for lengths in (3, 5), (30, 20, 25), (50, 45, 7):
        assert_alone(ours, model, lengths, training=False)
    if BACKEND != "torch":
        assert_alone(under_xla(converted(model, value=0)), model, (50, 45, 7))


@pytest.mark.parametrize("least", [10, 19])
def test_a_branch_that_only_longer_sequences_take(least):
    layer = layer_of(lambda _, x: x + delayed(x, 40) if x.shape[1] > least else x)
    ours = converted(model := model_of(layer), value=0)
    for lengths in (3, 5), (22, 3), (50, 45, 7):
        assert_alone(ours, model, lengths, training=False)


def test_only_the_second_input_is_long():
    class Both(keras.layers.Layer):
        def call(self, x, y):
            return x * 2, FAR["same convolution"](y)

    inputs = [keras.Input((None, 4), name=name) for name in "xy"]
    ours = converted(model := keras.Model(inputs, Both()(*inputs)), value=0)
    xs, ys = floats([3, 2], 4), floats([50, 20], 4)
    found = ours(
        [tensor(pad(xs, real_steps([3, 2], 3))), tensor(pad(ys, real_steps([50, 20], 50)))]
    )
    for x, y, row in zip(xs, ys, numpy(found[1]), strict=True):
        expected = numpy(model([tensor(x[None]), tensor(y[None])])[1])[0]
        np.testing.assert_allclose(row[: len(y)], expected, atol=1e-4)


@pytest.mark.parametrize("name", ["delay", "scaled positions"])
def test_it_is_refused_before_the_layer_that_marks_the_padding(name):
    with pytest.raises(ValueError, match="before the layer that marks"):
        converted(model_of(layer_of(lambda _, x: FAR[name](x)), keras.layers.Masking()))
