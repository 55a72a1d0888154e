"""Seeded random models, and a check against the stock model.

`python -m tests.models.random_models 1000` checks that many, and prints the counts.
"""

import collections
import importlib
import sys
import warnings

import keras
import numpy as np
from keras import layers as kl
from keras import ops as ko

from keras_seqops import unpad
from tests.frameworks import BACKEND, IS_OLDEST_KERAS, numpy, tensor, value_and_gradients
from tests.models import misbehaving as own
from tests.models.alone import floats, pad, randomize, real_steps

# Few enough that JAX meets most of its programs again. No first reading of code has 23 or 30 steps.
LENGTHS = [(6, 23, 2), (30, 3, 23), (3, 6, 1)]


def same_length(rng):
    """A stock layer that mixes steps, and keeps their number and four features."""
    makers = [
        lambda: kl.Conv1D(4, 3, padding="same"),
        lambda: kl.Conv1D(4, 2, padding="causal", dilation_rate=2, activation="tanh"),
        lambda: kl.MaxPooling1D(2, 1, "same"),
        lambda: kl.GroupNormalization(1),
        lambda: kl.SimpleRNN(4, return_sequences=True, go_backwards=True),
        lambda: kl.MultiHeadAttention(2, 2),
        lambda: kl.Bidirectional(kl.LSTM(2, return_sequences=True)),
        lambda: kl.RNN([kl.GRUCell(3), kl.LSTMCell(4, "softsign")], return_sequences=True),
    ]
    return makers[rng.integers(len(makers))]()


def stock(x, rng, _):
    layer = same_length(rng)
    return layer(x, x) if isinstance(layer, kl.MultiHeadAttention) else layer(x)


def convolutions(x, rng, _):
    for _ in range(2):
        x = kl.ELU()(
            kl.Conv1D(4, int(rng.integers(2, 4)), 1, ("same", "causal")[rng.integers(2)])(x)
        )
    return x


def wide_convolution(x, rng, _):
    wide = kl.Conv1D(32, int(rng.integers(2, 5)), 1, ("same", "causal")[rng.integers(2)])
    return kl.Dense(4)(ko.tanh(wide(kl.Dense(32)(x)) / 16))


def shared(x, rng, _):
    dense = kl.Dense(4)
    tied = kl.Lambda(lambda x: x @ ko.transpose(dense.kernel), output_shape=lambda shape: shape)
    return tied(dense(ko.tanh(dense(x))))


def additive_mask(x, rng, real):
    if real is None:
        return own.Attends()(x)
    return own.AttendsWithBias()(x, (ko.cast(real, "float32")[:, None] - 1) * 1e9)


def rotary_block(x, rng, _):
    attend = (own.by_einsum, own.by_matmul, own.fused)[rng.integers(3)]
    sees = [*own.MASKS.values()][rng.integers(len(own.MASKS))]
    return own.RotaryBlock(attend, sees, (None, 4, 21)[rng.integers(3)])(x)


def structures(x, *_):
    found = own.Returns()({"a": x, "b": kl.Dense(4)(x)})
    return found["y"] + found["more"][0]


def conv_lstm(x, rng, _):
    layer = kl.ConvLSTM1D(2, 3, return_sequences=True, go_backwards=bool(rng.integers(2)))
    return kl.Reshape((-1, 4))(layer(kl.Reshape((-1, 4, 1))(x)))


def rarely_mixing(x, rng, _):
    return own.Does([*own.RARELY_MIXING.values()][rng.integers(len(own.RARELY_MIXING))])(x)


def framework_ops(x, rng, _):
    module = importlib.import_module({"jax": "jax.numpy"}.get(BACKEND, BACKEND))
    functions = [
        lambda _, x: module.tanh(x) + module.sin(x),
        lambda _, x: module.roll(x, 1, 2),
        lambda _, x: module.roll(x, 1, 1),
        lambda _, x: module.cumsum(x, 1) / 4,
        lambda _, x: x + module.einsum("btf,bsf,bsg->btg", *[module.tanh(x)] * 3) / 50,
    ]
    return own.Does(functions[rng.integers(len(functions))])(x)


class Whole(keras.Model):
    """A subclassed model around the layers of a functional one."""

    def __init__(self, body):
        super().__init__()
        self.body, self.attend, self.inputs = body, kl.MultiHeadAttention(1, 2), body.inputs

    def call(self, inputs):
        (x,) = inputs
        return self.body([x + self.attend(x, x)])


def applying(make):
    return lambda x, *_: make()(x)


KEEP_LENGTHS = [
    *[stock] * 4,
    *[rarely_mixing] * 6,
    *[framework_ops] * 2,
    *[rotary_block] * 3,
    convolutions,
    wide_convolution,
    shared,
    additive_mask,
    structures,
    conv_lstm,
    lambda x, rng, _: own.Wraps(same_length(rng))(x),
    lambda x, rng, _: own.Wraps(same_length(rng), reads_width=True)(x),
    lambda x, *_: x + own.Table()(x),
    lambda x, *_: x - x[:, -1:] / 2,
    lambda x, *_: ko.cumsum(ko.flip(x, 1), 1) / 4,
    lambda x, *_: ko.roll(x, 1, 1),
    lambda x, *_: x * ko.softmax(x, 1),
    lambda x, *_: ko.swapaxes(kl.Dense(4)(ko.swapaxes(x, 0, 1)), 0, 1),
    lambda x, *_: kl.Lambda(lambda x: x - ko.min(x, 1, keepdims=True) / 2, lambda s: s)(x),
    applying(lambda: kl.Dense(4, lambda x: ko.log(ko.abs(x) + 0.1))),
    applying(lambda: kl.Dense(4, activity_regularizer="l2")),
    applying(lambda: keras.Sequential([kl.Dense(4), own.GatedMixing()])),
    applying(lambda: own.OwnConvolution(4, 1)),
    *map(
        applying,
        [
            kl.LayerNormalization,
            own.StepByStep,
            own.RootWithoutEpsilon,
            own.AddsPositions,
            own.DividesByWidth,
            own.ChangesWhenWide,
            own.GatedMixing,
            own.RunningMean,
            own.Attends,
            own.Decodes,
            lambda: own.Decodes(period=32),
            own.MixesLater,
            own.Heated,
            own.MixesInTraining,
            own.ReversesGradient,
            own.MixesOnlyGradients,
            own.Penalizes,
        ],
    ),
]
CHANGE_LENGTHS = [
    applying(lambda: kl.Conv1D(4, 3, 2, "same")),
    applying(lambda: kl.ZeroPadding1D((1, 0))),
    applying(own.Halves),
    lambda x, *_: ko.pad(x, [(0, 0), (2, 1), (0, 0)])[:, 1:-1],
    lambda x, *_: kl.ZeroPadding1D()(x)[:, 1::2],
    applying(own.KeepsTheFirstSteps),
    lambda x, *_: ko.concatenate([x[:, :1], x], 1),
]
HEADS = [
    lambda x: x,
    lambda x: x,
    lambda x: kl.GlobalMaxPooling1D()(x),
    lambda x: kl.Lambda(lambda x: ko.mean(x, 1), (4,))(x),
]


def random_model(rng):
    """And the options of `unpad`."""
    x = y = keras.Input((None, 4), name="x")
    mask = real = keras.Input((None,), dtype="bool", name="real") if rng.random() < 0.4 else None
    for _ in range(rng.integers(1, 5)):
        resizes = rng.random() < 0.15
        pieces = CHANGE_LENGTHS if resizes else KEEP_LENGTHS
        y, real = pieces[rng.integers(len(pieces))](y, rng, real), None if resizes else real
    y = HEADS[rng.integers(len(HEADS))](y)
    if mask is None:
        model = keras.Model([x], y)
        if rng.random() < 0.15:
            (model := Whole(model))([tensor(np.ones((1, 6, 4), "float32"))])
        return model, {"value": np.nan}
    return keras.Model([x, mask], [y, ko.cast(mask, "float32")]), {"mask": "real"}


def reference(model, sequences, training):
    """For each sequence alone: its result, its losses, and the gradients of a sum over it."""
    found = []
    for x in sequences:
        real = [np.ones((1, len(x)), bool)] * (len(model.inputs) - 1)
        found.append(measured(model, [x[None], *real], training))
    return found


def measured(model, inputs, training):
    def function(x):
        y = keras.tree.flatten(model([x, *tensor(inputs[1:])], training=training))[0]
        return ko.sum(ko.sin(y)), (y, sum(model.losses, ko.zeros(())))

    return value_and_gradients(function, tensor(inputs[0]), model.trainable_weights)


def assert_close(found, expected, tolerance=2e-3):
    scale = max(np.abs(expected).max(initial=0), 1)
    np.testing.assert_allclose(found, expected, atol=tolerance * scale, rtol=0, equal_nan=False)


def assert_rows(found, alone, mask):
    for y, ((expected, _), _, _), real in zip(found, alone, mask, strict=True):
        wanted = np.zeros_like(y)
        keeps_places = y.ndim == 2 and (len(y), expected.shape[1]) == (len(real), real.sum())
        if keeps_places and y[~real].any():  # its width only happens to be the input's
            keeps_places = False
        wanted[real if keeps_places else slice(expected.shape[1])] = expected[0]
        assert_close(y, wanted)


def assert_gradients(by_input, by_weights, alone, mask):
    assert_close(by_input, pad([each[1][0] for each in alone], mask))
    for i, gradient in enumerate(by_weights):
        assert_close(gradient, sum(each[2][i] for each in alone))


def is_unstable(model, sequences, training, alone):
    """Whether the last bit of the data moves the stock model by a quarter of the tolerance."""
    moved = reference(model, [np.nextafter(x, np.float32(9)) for x in sequences], training)
    pairs = zip(*map(keras.tree.flatten, (alone, moved)), strict=True)
    return any(abs(a - b).max() > 5e-4 * max(abs(a).max(), 1) for a, b in pairs)


def check(seed):
    """Raises for a wrong result, and says how the model was run."""
    rng = np.random.default_rng(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model, options = random_model(rng)
        ours = unpad(model, **options, size=64 if seed % 8 == 4 else None)
    randomize(model, seed)
    layers = getattr(model, "body", model).layers
    for layer in layers:
        getattr(layer, "change", lambda: None)()
    lengths, training = LENGTHS[rng.integers(len(LENGTHS))], bool(rng.integers(2))
    sequences = floats(lengths, 4, seed=seed)
    sequences[rng.integers(3)][0] += own.LOUD * (rng.random(4) < 0.2)
    mask = real_steps(lengths, max(lengths) + 1, ("post", "pre")[rng.integers(2)])
    inputs = [pad(sequences, mask, np.nan), mask][: len(model.inputs)]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "`unpad`")
        alone = reference(model, sequences, training)
        if not all(np.isfinite(x).all() for x in keras.tree.flatten(alone)):
            return "the stock model gives NaN"
        (y, loss), by_input, by_weights = measured(ours, inputs, training)
    try:
        assert_rows(y, alone, mask)
        assert_gradients(by_input, by_weights, alone, mask)
    except AssertionError:
        if is_unstable(model, sequences, training, alone):
            return "the stock model is unstable"
        raise
    regularizes = any(layer.activity_regularizer for layer in layers)
    regularizes = regularizes and not IS_OLDEST_KERAS  # whose regularizers are sums
    if not (regularizes and any(isinstance(layer, own.Penalizes) for layer in layers)):
        assert_close(loss, sum(each[0][1] for each in alone) / (len(alone) if regularizes else 1))
    if seed % 8 == 1:
        full = [np.stack(floats([6] * 3, 4)), np.ones((3, 6), bool)][: len(inputs)]
        found, expected = (measured(each, full, training) for each in (ours, model))
        for a, b in zip(*map(keras.tree.flatten, (found, expected)), strict=True):
            assert_close(a, b)
    if seed % 4 or BACKEND not in ("jax", "tensorflow"):
        return "right"
    return check_compiled(
        ours, model, inputs, sequences, mask, is_xla=seed % 8 == 4 or BACKEND == "jax"
    )


def compiled_gradients(model, inputs, is_xla):
    def total(x):
        return ko.sum(
            ko.sin(keras.tree.flatten(model([x, *tensor(inputs[1:])], training=True))[0])
        ), ()

    return value_and_gradients(
        total, tensor(inputs[0]), model.trainable_weights, "xla" if is_xla else "graph"
    )[2]


def check_compiled(ours, model, inputs, sequences, mask, is_xla):
    ours.compile(jit_compile=is_xla)
    y = keras.tree.flatten(ours.predict_on_batch(inputs))[0]
    assert_rows(numpy(y), reference(model, sequences, False), mask)
    try:
        gradients = compiled_gradients(ours, inputs, is_xla)
    except ValueError as error:
        if not is_xla or "must run at its own length" not in str(error):
            raise
        return "right, and refused in a compiled function"
    for found, expected in zip(
        gradients, zip(*(x[2] for x in reference(model, sequences, True)), strict=True), strict=True
    ):
        assert_close(found, sum(expected))
    return "right, also under XLA" if is_xla else "right, also in a graph"


def main(stop, start=0):
    counts = collections.Counter()
    warnings.simplefilter("ignore")
    for seed in range(start, stop):
        try:
            counts[check(seed)] += 1
        except Exception as error:
            counts["wrong" if isinstance(error, AssertionError) else "crashed"] += 1
            print(seed, type(error).__name__, " ".join(str(error).split())[:200], flush=True)
        if seed % 100 == 99:
            print(f"after {seed + 1 - start}: {dict(counts)}", flush=True)
            keras.utils.clear_session()
    print(BACKEND, dict(counts))
    return bool(counts["wrong"] + counts["crashed"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
