"""Seeded random causal models, and others with one layer that needs the future.

`python -m tests.streaming.random_models 500` checks that many of each.
"""

import sys

import keras
import numpy as np
import pytest
from keras import layers as kl
from keras import ops as ko

from keras_seqops import layers, stream
from tests.frameworks import BACKEND, IS_OLDEST_KERAS
from tests.models import misbehaving
from tests.models.alone import floats, randomize
from tests.streaming import blocks
from tests.streaming.cutting import assert_streams

LENGTHS, HISTORY = (41, 47), 512  # enough for three windows in a row, and after stretching
# There, a "same" average has no rule, and Keras refuses some transposed kernels of an even size.
IS_OLDEST_ON_TORCH = IS_OLDEST_KERAS and BACKEND == "torch"
SAME_POOLINGS = kl.MaxPooling1D, kl.MaxPooling1D if IS_OLDEST_ON_TORCH else kl.AveragePooling1D


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def size(rng):
    return int(rng.integers(1, 5))


def transposable(size):
    return size | 1 if IS_OLDEST_ON_TORCH else size


def on_frequencies(layer):
    def apply(x):
        y = layer(kl.Reshape((-1, 4, 1))(x))
        return kl.Dense(4)(kl.Reshape((-1, y.shape[2] * y.shape[3]))(y))

    return apply


def mel(stride):
    return kl.MelSpectrogram(4, stride, num_mel_bins=2, sampling_rate=800, power_to_db=False)


def spectrogram(layer, signal, after=lambda y: y):
    return lambda x: kl.Dense(4, "tanh")(after(layer(signal(x))))


def attention(layer):
    return lambda x: layer(x, x, use_causal_mask=True)


def same_length(rng):
    n, rate = size(rng), pick(rng, 1, 2, 3)
    return pick(
        rng,
        lambda: kl.Conv1D(4, n, padding=pick(rng, "same", "causal"), dilation_rate=rate),
        lambda: kl.SeparableConv1D(4, n, padding="same", activation="tanh"),
        lambda: kl.DepthwiseConv1D(n, padding="same", dilation_rate=rate),
        lambda: pick(rng, *SAME_POOLINGS)(n, 1, "same"),
        lambda: kl.Conv1DTranspose(4, transposable(n), padding="same"),
        lambda: on_frequencies(kl.Conv2D(2, (n, 3), (1, 2), "same")),
        lambda: pick(rng, kl.LSTM, kl.GRU, kl.SimpleRNN)(4, return_sequences=True),
        lambda: kl.RNN([kl.GRUCell(3, "softsign"), kl.LSTMCell(4)], return_sequences=True),
        lambda: attention(pick(rng, kl.MultiHeadAttention(2, 3), kl.GroupQueryAttention(2, 4, 2))),
        lambda: layers.SequenceShift(pick(rng, -2, 1, 3), 0.5),
        lambda: keras.Sequential([kl.ZeroPadding1D((n, 1)), kl.Conv1D(4, n + 2)]),
        lambda: keras.Sequential([kl.LayerNormalization(), kl.Dense(4, "gelu"), kl.Dropout(0.5)]),
        lambda: kl.BatchNormalization(),
    )()


def own_block(rng):
    if rng.integers(2):
        return pick(rng, *blocks.OTHERS.values())()
    return pick(rng, *blocks.ATTENTIONS.values())(pick(rng, *blocks.MASKS.values()))


def resizing(rng):
    n, stride = size(rng), pick(rng, 1, 2, 2)
    return pick(
        rng,
        lambda: kl.Conv1D(4, n, stride, pick(rng, "valid", "causal")),
        lambda: pick(rng, kl.MaxPooling1D, kl.AveragePooling1D)(n, stride),
        lambda: kl.Conv1DTranspose(4, transposable(n + 1), stride, pick(rng, "valid", "same")),
        lambda: kl.UpSampling1D(stride),
        lambda: spectrogram(kl.STFTSpectrogram("real", 4, stride, 4), lambda x: x[..., :1]),
        lambda: spectrogram(mel(stride), lambda x: x[..., 0], kl.Permute((2, 1))),
        lambda: kl.ZeroPadding1D((n, pick(rng, 0, 2))),
        lambda: kl.Cropping1D((pick(rng, 0, 2), pick(rng, 0, 1))),
        lambda: on_frequencies(kl.Conv2D(2, (n, 2), stride)),
        lambda: on_frequencies(
            kl.Conv2DTranspose(1, (transposable(n + 1), transposable(2)), (stride, 1), "same")
        ),
        lambda: on_frequencies(kl.ZeroPadding2D(((n, 1), (0, 1)))),
    )()


def block(x, rng):
    kind = rng.integers(4 if BACKEND != "numpy" else 3)
    if kind != 2:
        return (same_length, resizing, None, own_block)[kind](rng)(x)
    branches = [pick(rng, x, same_length(rng)(x)), same_length(rng)(same_length(rng)(x))]
    return ko.tanh(kl.Dense(4)(pick(rng, kl.Add, kl.Multiply, kl.Concatenate)()(branches)))


HEADS = [
    kl.GlobalAveragePooling1D,
    kl.GlobalMaxPooling1D,
    layers.SequenceLast,
    lambda: layers.SequencePool("std"),
    lambda: lambda x: x[:, -1] + x[:, 0],
    lambda: lambda x: ko.logsumexp(x, 1) - ko.sum(x, 1) / 50 * ko.min(x, (1, 2))[:, None],
    lambda: kl.GRU(2),
]
NEED_THE_FUTURE = [
    lambda: kl.Bidirectional(kl.GRU(2, return_sequences=True)),
    lambda: kl.LSTM(4, return_sequences=True, go_backwards=True),
    lambda: lambda x: kl.MultiHeadAttention(2, 2)(x, x),
    lambda: lambda x: kl.Attention()([x, x]),
    lambda: lambda x: x - ko.mean(x, 1, keepdims=True),
    lambda: lambda x: x * x[:, -1:],
    lambda: lambda x: kl.GRU(4, return_sequences=True)(x, initial_state=kl.GRU(4)(x)),
    lambda: lambda x: ko.flip(x, 1),
    lambda: lambda x: ko.roll(x, -1, 1),
    lambda: lambda x: ko.softmax(x @ ko.swapaxes(x, 1, 2)) @ x,
    lambda: lambda x: ko.concatenate([x, x], 1),
    lambda: kl.Softmax(1),
    lambda: kl.GroupNormalization(1),
    lambda: kl.Conv1D(4, 3, 2, "same"),
    lambda: on_frequencies(kl.UpSampling2D(interpolation="bilinear")),
    layers.SequenceReverse,
    layers.SequenceSoftmax,
    misbehaving.Attends,
    lambda: blocks.by_matmul(lambda x: blocks.behind(x) >= -1),
    lambda: blocks.stock_attention(lambda x: abs(blocks.behind(x)) < 3),
    misbehaving.DividesByWidth,
    lambda: misbehaving.Wraps(kl.GRU(4, return_sequences=True, go_backwards=True)),
    lambda: kl.Lambda(lambda x: x - ko.max(x, 1, keepdims=True), lambda shape: shape),
]


def build(rng, spoiler=None):
    x = y = keras.Input((None, 4))
    count = rng.integers(1, 4)
    place = rng.integers(count)
    for i in range(count):
        y = block(spoiler()(y) if spoiler and i == place else y, rng)
    return randomize(keras.Model(x, [y, pick(rng, *HEADS)()(y)]))


def check_causal(seed):
    model, (a, b) = build(np.random.default_rng(seed)), LENGTHS
    assert_streams(model, [floats([a, b], 4), floats([b], 4, seed=1)], seed, HISTORY)


def check_refused(seed):
    model = build(np.random.default_rng(seed), NEED_THE_FUTURE[seed % len(NEED_THE_FUTURE)])
    with pytest.raises(ValueError, match="`stream` cannot run the layer"):
        stream(model, history=HISTORY)


if __name__ == "__main__":
    for seed in range(int(sys.argv[1])):
        for check in check_causal, check_refused:
            try:
                check(seed)
            except (Exception, pytest.fail.Exception) as error:
                print(seed, check.__name__, "FAILS:", repr(error)[:300], flush=True)
        keras.backend.clear_session(free_memory=seed % 20 == 0)
    print("Checked", sys.argv[1], "of each.")
