"""Convolutions hand their row with gaps on, through the layers that treat each step by itself."""

import keras
import numpy as np
import pytest
from keras import layers as kl

from keras_seqops import unpad
from keras_seqops._models.program import gapped
from keras_seqops._primitives import by_column
from tests.frameworks import BACKEND, needs_autodiff, numpy, only, tensor
from tests.models import random_models as laws
from tests.models.alone import assert_row, floats, pad, randomize, real_steps, run_alone
from tests.models.test_own_code import model_of

pytestmark = [
    needs_autodiff,
    pytest.mark.filterwarnings("ignore:The structure of `inputs`"),
    pytest.mark.sample(3),
]
LENGTHS = [9, 1, 14, 2]


def convolution(width, padding="same", **options):
    return kl.Conv1D(4, width, padding=padding, **options)


def with_a_branch(x):
    x = kl.ReLU()(convolution(4)(x))
    return convolution(3)(x) + x


# With the number of convolutions that find their gaps ready.
STACKS = {
    "narrowing": (lambda: [convolution(8), kl.BatchNormalization(), kl.ELU(), convolution(5)], 1),
    "widening": (lambda: [convolution(2, "causal"), convolution(2, "causal", dilation_rate=4)], 0),
    "causal, same": (lambda: [convolution(3, "causal"), kl.Dense(4), convolution(5)], 1),
    "pooled between": (lambda: [convolution(3), kl.MaxPooling1D(2, 1, "same"), convolution(3)], 0),
    "loose ops": (lambda: [convolution(3), lambda x: keras.ops.tanh(x) + 1, convolution(3)], 1),
    "risky op": (lambda: [convolution(3), lambda x: 1 / (1 + x * x), convolution(3)], 0),
    "branch": (lambda: [with_a_branch], 1),
}


@pytest.mark.parametrize("size", [None, 31])
@pytest.mark.parametrize("name", STACKS)
def test_values_and_gradients(name, size, monkeypatch):
    layers, expected = STACKS[name]
    stock, reused, cleared = randomize(model_of(*layers())), [], gapped.cleared
    ours, x, mask = (
        unpad(stock, value=np.nan, size=size),
        floats(LENGTHS, 4),
        real_steps(LENGTHS, 15),
    )
    monkeypatch.setattr(gapped, "cleared", lambda *a: reused.append(a) or cleared(*a))
    (y, _), by_input, by_weights = laws.measured(ours, [pad(x, mask, np.nan)], False)
    assert len(reused) == expected

    alone = laws.reference(stock, x, False)
    laws.assert_rows(y, alone, mask)
    laws.assert_gradients(by_input, by_weights, alone, mask)


@pytest.mark.parametrize("use_bias", [False, True])
@pytest.mark.parametrize(
    ("width", "padding", "rate"),
    [(4, "same", 1), (3, "same", 5), (3, "causal", 2), (40, "same", 1)],
)
def test_many_channels(width, padding, rate, use_bias):
    """On a CPU these have a gradient of our own."""
    wide = kl.Conv1D(33, width, 1, padding, dilation_rate=rate, use_bias=use_bias)
    stock = model_of(kl.Dense(32), wide, kl.ELU(), kl.GlobalAveragePooling1D())
    stock.set_weights([x / 4 for x in randomize(stock).get_weights()])
    x, mask = floats(LENGTHS, 4), real_steps(LENGTHS, 15, "pre")
    (y, _), *gradients = laws.measured(unpad(stock, value=0), [pad(x, mask)], True)
    alone = laws.reference(stock, x, True)
    laws.assert_rows(y, alone, mask)
    laws.assert_gradients(*gradients, alone, mask)


@pytest.mark.parametrize("size", [None, 40])
def test_batch_statistics_leave_the_gaps_out(size):
    first, norm = convolution(4), kl.BatchNormalization(momentum=0)
    stock, x = randomize(model_of(first, norm, convolution(3))), floats(LENGTHS, 4)
    unpad(stock, value=0, size=size)(tensor(pad(x, real_steps(LENGTHS, 15))), training=True)
    steps = np.concatenate([run_alone(first, each)[0] for each in x])
    np.testing.assert_allclose(numpy(norm.moving_mean.value), steps.mean(0), atol=1e-4)
    np.testing.assert_allclose(numpy(norm.moving_variance.value), steps.var(0), atol=1e-4)


def test_nan_does_not_cross_a_gap():
    stock = randomize(model_of(convolution(3), kl.ELU(), convolution(3), convolution(3)))
    ours, x, mask = unpad(stock, value=0), floats(LENGTHS, 4), real_steps(LENGTHS, 14)
    x[1][0] = np.nan
    ours.compile(jit_compile=BACKEND != "torch")
    found = ours.predict_on_batch(pad(x, mask))
    assert np.isnan(found[1, 0]).all()
    for i in 0, 2, 3:
        assert_row(found[i], *run_alone(stock, x[i]), mask[i])


@only("torch")
def test_a_trained_branch_beside_frozen_convolutions(monkeypatch):
    """The second convolution clears the gaps of the tensor that `Dense` keeps for its gradient."""

    def both(x):
        x = kl.SeparableConv1D(4, 3, padding="same", trainable=False)(x)
        return kl.Concatenate()([kl.Dense(4)(x), convolution(3, trainable=False)(x)])

    monkeypatch.setattr(by_column, "_SMALL", 1)
    stock, x = randomize(model_of(both)), floats(LENGTHS, 4)

    def gradient(model, x):
        stock.zero_grad()
        keras.ops.sum(keras.ops.sin(model(x))).backward()
        return numpy(stock.trainable_weights[0].value.grad)

    found = gradient(unpad(stock, value=0), pad(x, real_steps(LENGTHS, 14)))
    laws.assert_close(found, sum(gradient(stock, each[None]) for each in x))


def test_branches_see_the_same_dropout():
    same = convolution(3, use_bias=False, name="same")

    def difference(x):
        x = kl.Dropout(0.5)(convolution(3)(x))
        return same(x) - x

    ours = unpad(model_of(difference), value=0)
    same.set_weights([np.stack([np.zeros((4, 4)), np.eye(4), np.zeros((4, 4))])])
    x = tensor(pad(floats(LENGTHS, 4), real_steps(LENGTHS, 14)))
    np.testing.assert_allclose(numpy(ours(x, training=True)), 0, atol=1e-5)
