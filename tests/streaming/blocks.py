"""Causal blocks as users write them. Each takes and gives (batch, time, 4)."""

import keras
import numpy as np
from keras import layers as kl
from keras import ops as ko


class Own(kl.Layer):
    """`function(layer, x)` with the given layers, and weights of the given shapes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.supports_masking = function, True
        for name, part in parts.items():
            setattr(self, name, self.add_weight(part) if isinstance(part, tuple) else part)

    def call(self, x):
        return self.function(self, x)

    def build(self, shape):
        self.function(self, ko.ones((1, 5, 4)))

    def compute_output_shape(self, shape):
        return shape


def steps(x):
    return ko.arange(ko.shape(x)[1])


def behind(x):
    return steps(x)[:, None] - steps(x)


MASKS = {
    "causal": lambda x: behind(x) >= 0,
    "sliding": lambda x: (behind(x) >= 0) & (behind(x) < 3),
    "dilated": lambda x: ko.logical_and(steps(x)[:, None] >= steps(x), ko.equal(behind(x) % 2, 0)),
    "first and sliding": lambda x: (behind(x) >= 0) & ((behind(x) < 2) | (steps(x) < 1)),
    "in blocks": lambda x: (behind(x) >= 0) & ko.equal(steps(x)[:, None] // 4, steps(x) // 4),
    "by both lengths": lambda x: steps(x)[:, None] >= steps(x) - ko.shape(x)[1] + ko.shape(x)[1],
    "tril": lambda x: ko.tril(ko.ones((ko.shape(x)[1],) * 2, "bool")),
    "band": lambda x: ko.cast(ko.tri(x.shape[1]) - ko.tri(x.shape[1], k=-4), "bool"),
    "numpy": lambda x: ko.convert_to_tensor(np.tri(x.shape[1], dtype=bool)),
    "buffer": lambda x: ko.convert_to_tensor(np.tri(600, dtype=bool))[: x.shape[1], : x.shape[1]],
    "by data": lambda x: (behind(x) >= 0) & (ko.equal(behind(x), 0) | (x[:, None, :, 0] > 0)),
}
ENDLESS = "sliding", "band"


def with_batch(mask, x):
    return ko.broadcast_to(mask, (ko.shape(x)[0], ko.shape(x)[1], ko.shape(x)[1]))


def rotated(x):
    """Of (batch, time, heads, 2)."""
    angles = ko.cast(steps(x), "float32")[:, None, None] * ko.array([0.3])
    a, b = ko.split(x, 2, -1)
    cos, sin = ko.cos(angles), ko.sin(angles)
    return ko.concatenate([a * cos - b * sin, a * sin + b * cos], -1)


def heads(layer, x):
    parts = ko.split(layer.qkv(x), 3, -1)
    q, k, v = (ko.reshape(part, (ko.shape(x)[0], ko.shape(x)[1], 2, 2)) for part in parts)
    return rotated(q), rotated(k), v


def stock_attention(mask):
    def call(layer, x):
        return x + layer.attend(x, x, attention_mask=with_batch(mask(x), x))

    return Own(call, attend=kl.MultiHeadAttention(2, 3))


def fused_attention(mask):
    def call(layer, x):
        y = ko.dot_product_attention(*heads(layer, x), mask=with_batch(mask(x), x)[:, None])
        return ko.reshape(y, ko.shape(x))

    return Own(call, qkv=kl.Dense(12))


def by_matmul(mask):
    def call(layer, x):
        q, k, v = (ko.transpose(part, (0, 2, 1, 3)) for part in heads(layer, x))
        scores = q @ ko.swapaxes(k, -1, -2) / 2**0.5
        scores += (1 - ko.cast(with_batch(mask(x), x), "float32"))[:, None] * -1e9
        y = ko.transpose(layer.drop(ko.softmax(scores)) @ v, (0, 2, 1, 3))
        return x + ko.reshape(y, (ko.shape(x)[0], -1, 4)) * layer.gain

    return Own(call, qkv=kl.Dense(12), gain=(4,), drop=kl.Dropout(0.5))


def by_einsum(mask):
    """With a learnt bias for each distance, and a softmax of its own."""

    def call(layer, x):
        q, k, v = heads(layer, x)
        bias = ko.transpose(layer.bias(ko.clip(behind(x), 0, 4)), (2, 0, 1))
        scores = ko.tanh(ko.einsum("bqhf,bkhf->bhqk", q, k)) + bias
        scores = ko.where(with_batch(mask(x), x)[:, None], scores, -np.inf)
        weights = ko.exp(scores - ko.max(scores, -1, keepdims=True))
        weights = weights / ko.sum(weights, -1, keepdims=True)
        return ko.reshape(ko.einsum("bhqk,bkhf->bqhf", weights, v), ko.shape(x))

    return Own(call, qkv=kl.Dense(12), bias=kl.Embedding(5, 2))


def heads_as_a_batch(mask):
    def call(layer, x):
        batch, count = ko.shape(x)[:2]
        y = ko.transpose(ko.reshape(layer.dense(x), (batch, count, 2, 2)), (0, 2, 1, 3))
        y = ko.reshape(y, (2 * batch, count, 2))
        seen = ko.broadcast_to(with_batch(mask(x), x)[:, None], (batch, 2, count, count))
        scores = y @ ko.swapaxes(y, 1, 2)
        y = layer.softmax(scores, mask=ko.reshape(seen, ko.shape(scores))) @ y
        return ko.reshape(ko.swapaxes(ko.reshape(y, (batch, 2, count, 2)), 1, 2), ko.shape(x))

    return Own(call, dense=kl.Dense(4), softmax=kl.Softmax())


ATTENTIONS = {
    f.__name__: f
    for f in (stock_attention, fused_attention, by_matmul, by_einsum, heads_as_a_batch)
}


def scanned(layer, x):
    def turn(state, step):
        state = ko.tanh(layer.dense(step) + state * ko.sigmoid(layer.decay))
        return state, state

    first = ko.ones((ko.shape(x)[0], 4))
    return ko.swapaxes(ko.scan(turn, first, ko.swapaxes(x, 0, 1))[1], 0, 1)


def normalized_convolution(layer, x):
    kernel = layer.size * layer.way / ko.sqrt(ko.sum(layer.way**2, (0, 1), keepdims=True))
    return ko.conv(ko.pad(x, [(0, 0), (4, 0), (0, 0)]), kernel, dilation_rate=2)


def on_rows(layer, x):
    rows = ko.reshape(x, (-1, 4))
    rows = layer.dense(rows) * ko.softmax(rows)
    return layer.conv(ko.reshape(rows, ko.shape(x)))


class PassesOn(kl.RNN):
    def call(self, sequences, initial_state=None, mask=None, training=False):
        return super().call(sequences, initial_state=initial_state, mask=mask, training=training)


class PadsFirst(kl.Conv1D):
    def call(self, x):
        return super().call(ko.pad(x, [(0, 0), (2, 0), (0, 0)]))

    def compute_output_shape(self, shape):
        return *shape[:2], 4


class Standardized(kl.Conv1D):
    def convolution_op(self, x, kernel):
        return super().convolution_op(x, kernel / ko.std(kernel, (0, 1), keepdims=True))


def static_features(x):
    """Of the stream's own weights, so that the model has one input."""
    return Own(
        lambda layer, x: layer.dense(
            ko.concatenate([x, ko.tile(layer.fixed, (ko.shape(x)[0], ko.shape(x)[1], 1))], -1)
            + ko.cast(steps(x), "float32")[:, None] / 50
        ),
        fixed=(1, 1, 2),
        dense=kl.Dense(4),
    )(x)


OTHERS = {
    "running mean": lambda: Own(
        lambda _, x: ko.cumsum(x, 1) / ko.cast(steps(x) + 1, "float32")[:, None]
    ),
    "constant on the left": lambda: Own(
        lambda _, x: ko.sqrt(ko.cast(2, "float32")) * ko.cumsum(x, 1)
    ),
    "loose cumsum": lambda: lambda x: ko.tanh(ko.cumsum(x, 1)) * ko.cumprod(ko.cos(x / 9), 1),
    "scan": lambda: Own(scanned, dense=built(kl.Dense(4)), decay=(4,)),
    "normalized convolution": lambda: Own(normalized_convolution, way=(3, 4, 4), size=(4,)),
    "standardized convolution": lambda: Standardized(4, 3, padding="causal"),
    "spectral norm": lambda: kl.SpectralNormalization(kl.Conv1D(4, 2, padding="causal")),
    "subclass of RNN": lambda: PassesOn(kl.GRUCell(4), return_sequences=True),
    "subclass of Conv1D": lambda: PadsFirst(4, 3),
    "table": lambda: Own(lambda layer, x: x + layer.table[: ko.shape(x)[1]], table=(600, 4)),
    "on rows": lambda: Own(on_rows, dense=kl.Dense(4), conv=kl.Conv1D(4, 2, padding="causal")),
    "tiled": lambda: static_features,
    "mirrored": lambda: keras.Sequential(
        [
            kl.Lambda(lambda x: ko.pad(x, [(0, 0), (2, 1), (0, 0)], "reflect"), (None, 4)),
            kl.Conv1D(4, 4),
        ]
    ),
}


def built(layer):
    layer.build((None, 4))
    return layer
