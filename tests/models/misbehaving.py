"""Subclassed layers that do what `unpad` must not overlook. Each takes and gives four features."""

import keras
import numpy as np
from keras import layers as kl
from keras import ops as ko


class Own(kl.Layer):
    """Its weights start as zeros, which hides what it does with them."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.kernel = self.add_weight(shape=(4, 4), initializer="zeros")
        self.gate = self.add_weight(shape=(4,), initializer="zeros")

    def compute_output_shape(self, shape, *_):
        return shape

    def change(self):
        """What a user may do to its attributes after converting."""


def width_of(x):
    return ko.cast(ko.shape(x)[1], "float32")


def positions_of(x):
    return ko.cast(ko.arange(ko.shape(x)[1]), "float32")


class StepByStep(Own):
    def call(self, x):
        return x + ko.tanh(x @ self.kernel) * ko.clip(self.gate, -0.2, 9.0)


class RootWithoutEpsilon(Own):
    def call(self, x):
        return x / ko.sqrt(ko.mean(x * x, -1, keepdims=True)) + self.gate


class AddsPositions(Own):
    def call(self, x):
        return x + ko.sin(positions_of(x)[:, None] * self.gate)


class DividesByWidth(Own):
    def call(self, x):
        return x + self.gate / width_of(x)


class ChangesWhenWide(Own):
    """Beyond all widths of the first probe."""

    def call(self, x):
        return x * ko.where(width_of(x) > 20, 1.5, 1.0)


class ChangesAtOneWidth(Own):
    def call(self, x):
        return x * ko.where(ko.equal(width_of(x), 23), 1.5, 1.0)


class GatedMixing(Own):
    def call(self, x):
        return x + ko.mean(x, 1, keepdims=True) * self.gate


class RunningMean(Own):
    def call(self, x):
        return ko.cumsum(x, 1) / (1 + positions_of(x)[:, None]) + self.gate


class Attends(Own):
    def call(self, x):
        return ko.softmax((x @ self.kernel) @ ko.swapaxes(x, 1, 2) / 4) @ x


class AttendsWithBias(Own):
    def call(self, x, bias):
        scores = (x @ self.kernel) @ ko.swapaxes(x, 1, 2) / 4
        return ko.softmax(scores + bias + 0.1 * positions_of(x)) @ x

    def compute_output_shape(self, x_shape):
        return x_shape


class Decodes(kl.Layer):
    """It makes its own causal mask. Its positions are relative, unless it is told otherwise."""

    def __init__(self, period=None, **kwargs):
        super().__init__(**kwargs)
        self.period, self.attention = period, kl.MultiHeadAttention(2, 2)

    def build(self, shape):
        self.attention.build(shape, shape)

    def call(self, x):
        ours, theirs = positions_of(x)[:, None], positions_of(x)
        seen = (ours >= theirs) & (ours - theirs < 5)
        if self.period:
            seen = seen & ko.equal(ours // self.period, theirs // self.period)
        return x + self.attention(x, x, attention_mask=seen[None])

    def compute_output_shape(self, shape):
        return shape


class Rotary(kl.Layer):
    def call(self, x, positions=None):
        steps = positions_of(x)[None] if positions is None else ko.cast(positions, "float32")
        angles = ko.expand_dims(ko.expand_dims(steps, 2), 3)
        a, b = ko.split(x, 2, -1)
        cos, sin = ko.cos(angles), ko.sin(angles)
        return ko.concatenate([a * cos - b * sin, a * sin + b * cos], -1)

    def compute_output_shape(self, shape):
        return shape


def behind(x):
    """For each query and key, by how many steps the key comes first."""
    return positions_of(x)[:, None] - positions_of(x)


def causal(_, x):
    return behind(x) >= 0


def by_einsum(self, q, k, v, seen):
    q = ko.reshape(q, (*ko.shape(q)[:2], 1, 2, 2))
    scores = ko.einsum("btkgh,bskh->bkgts", q, k) * (1 + self.gate[0])
    return ko.einsum("bkgts,bskh->btkgh", ko.softmax(ko.where(seen, scores, -1e9)), v)


def by_matmul(_, q, k, v, seen):
    q, k, v = (ko.swapaxes(ko.repeat(x, 2 // x.shape[2], 2), 1, 2) for x in (q, k, v))
    scores = ko.matmul(q, ko.swapaxes(k, 2, 3)) / 3 + (ko.cast(seen, "float32") - 1) * 1e9
    return ko.swapaxes(ko.matmul(ko.softmax(scores), v), 1, 2)


def fused(_, q, k, v, seen):
    k, v = ko.repeat(k, 2, 2), ko.repeat(v, 2, 2)
    return ko.dot_product_attention(q, k, v, mask=ko.expand_dims(ko.expand_dims(seen, 0), 0))


class RotaryBlock(Own):
    """Two heads of queries share one of keys. `sees(self, x)` gives the mask."""

    def __init__(self, attend=by_einsum, sees=causal, window=None, **kwargs):
        super().__init__(**kwargs)
        self.attend, self.sees, self.window = attend, sees, window
        self.rotary = Rotary()
        self.sides = [kl.EinsumDense("btd,dhf->bthf", (None, heads, 2)) for heads in (2, 1, 1)]

    def build(self, shape):
        for side in self.sides:
            side.build(shape)

    def call(self, x):
        q, k, v = (side(x) for side in self.sides)
        y = self.attend(self, self.rotary(q), self.rotary(k), v, self.sees(self, x))
        return x + ko.matmul(ko.reshape(y, (*ko.shape(x)[:2], 4)), self.kernel)


def _from_table(_, x):
    table = np.tri(64, dtype=bool) & ~np.tri(64, k=-21, dtype=bool)
    return ko.convert_to_tensor(table)[: ko.shape(x)[1], : ko.shape(x)[1]]


# All but the first two look causal on short sequences.
MASKS = {
    "causal": causal,
    "all": lambda _, x: ko.abs(behind(x)) >= 0,
    "window": lambda self, x: (behind(x) >= 0) & (behind(x) < (self.window or 21)),
    "triangles": lambda self, x: (
        ko.triu(ko.cast(behind(x) >= 0, "int32"), 1 - (self.window or 21)) > 0
    ),
    "table": _from_table,
    "first and window": lambda _, x: (behind(x) >= 0) & ((behind(x) < 21) | (positions_of(x) < 2)),
}


class MixesLater(Own):
    mixes = False

    def call(self, x):
        return x - ko.max(x, 1, keepdims=True) / 2 if self.mixes else x + self.gate

    def change(self):
        self.mixes = True


class Switched(Own):
    """`function(self, x, *values)` gets single numbers that are not trained."""

    def __init__(self, function, *dtypes):
        super().__init__()
        self.function = function
        self.switches = [self.add_weight((), "zeros", dtype, trainable=False) for dtype in dtypes]

    def call(self, x):
        return self.function(self, x, *(ko.cast(each, "float32") for each in self.switches))


class Heated(Own):
    temperature = 1.0

    def call(self, x):
        return x / self.temperature

    def change(self):
        self.temperature = 1.7


class MixesInTraining(Own):
    def call(self, x, training=False):
        return x - ko.mean(x, 1, keepdims=True) / 2 if training else x


class ReversesGradient(Own):
    def call(self, x):
        @ko.custom_gradient
        def reverse(x):
            return x + 0, lambda *args, upstream=None: -(args[0] if upstream is None else upstream)

        return reverse(x)


class MixesOnlyGradients(Own):
    def call(self, x):
        mean = ko.mean(x, 1, keepdims=True)
        return x + mean - ko.stop_gradient(mean)


class Penalizes(Own):
    """A sum over the real steps."""

    def call(self, x):
        self.add_loss(0.01 * ko.sum(ko.square(x + self.gate)))
        return x


class Halves(Own):
    def call(self, x):
        return x[:, ::2] + self.gate

    def compute_output_shape(self, shape):
        return shape[0], None, 4


class KeepsTheFirstSteps(Halves):
    def call(self, x):
        return x[:, :21] + self.gate


class Returns(Own):
    def call(self, parts):
        return {"y": parts["a"] + parts["b"] * self.gate, "more": (parts["a"] * 2, None)}

    def compute_output_spec(self, parts):
        def like():
            return keras.KerasTensor(parts["a"].shape)

        return {"y": like(), "more": (like(), like())}


class Table(Own):
    """Without a batch axis, and not the same at each width."""

    def call(self, x):
        return positions_of(x)[:, None] / width_of(x) * self.gate

    def compute_output_shape(self, shape):
        return shape[1:]


class Wraps(kl.Layer):
    """Stock layers inside code of the user's."""

    def __init__(self, inner, reads_width=False, **kwargs):
        super().__init__(**kwargs)
        self.inner, self.dense, self.reads_width = inner, kl.Dense(4), reads_width

    def build(self, shape):
        self.dense.build(shape)
        is_attention = isinstance(self.inner, kl.MultiHeadAttention)
        self.inner.build(*[shape] * (1 + is_attention))

    def call(self, x):
        y = self.dense(x + 0.1 * ko.sin(positions_of(x))[:, None] if self.reads_width else x)
        is_attention = isinstance(self.inner, kl.MultiHeadAttention)
        return x + ko.tanh(self.inner(*[y] * (1 + is_attention)))

    def compute_output_shape(self, shape):
        return shape


class OwnConvolution(kl.Conv1D):
    def convolution_op(self, x, kernel):
        return super().convolution_op(x - ko.mean(x, 1, keepdims=True) / 2, kernel)


class Does(Own):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, x):
        return self.function(self, x)


LOUD = 40.0  # the data of a random model may hold one such step


def _routed(_, x):
    chosen = ko.one_hot(ko.argmax(x, -1), 4)
    return x * ko.cast(ko.sum(ko.cumsum(chosen, 1) * chosen, -1, keepdims=True) <= 9, "float32")


def _ranked(_, x):
    score = ko.sum(x, -1)
    rank = ko.sum(ko.cast(score[:, None, :] > score[:, :, None] + 0.01, "float32"), -1)
    return x * ko.cast(rank < 25, "float32")[..., None]


# These mix steps only for some data, weights or widths.
RARELY_MIXING = {
    "floor": lambda _, x: ko.maximum(x, ko.max(x, (1, 2), keepdims=True) - LOUD / 2),
    "clip by norm": lambda _, x: x / ko.maximum(ko.sqrt(ko.sum(x * x, (1, 2), True) + 1) / LOUD, 1),
    "segments": lambda _, x: x + ko.cumsum(ko.cast(ko.abs(x) > LOUD / 4, "float32"), 1),
    "capacity": _routed,
    "rank": _ranked,
    "shut gate": lambda self, x: x + ko.relu(self.gate - 0.3) * ko.flip(x, 1),
    "over the batch": lambda _, x: ko.where(ko.max(x) > LOUD / 4, x / 2, x),
    "late steps": lambda _, x: ko.where(positions_of(x)[:, None] < 21, x, ko.roll(x, -1, 1)),
    "branch on the width": lambda _, x: x / 2 if (x.shape[1] or 0) > 25 else x,
    "one width": lambda _, x: x * ko.where(ko.equal(width_of(x), 23), 1.5, 1.0),
}
