"""Where a rule could differ from the stock layer, or take a subclass for it."""

import keras
import numpy as np
import pytest
from keras import layers as kl
from keras import ops as ko

from keras_seqops import unpad
from tests.frameworks import needs_autodiff, numpy, once_per_backend, tensor
from tests.models.alone import assert_row, flat, floats, pad, randomize, real_steps, run_alone
from tests.models.test_architectures import converted
from tests.models.test_own_code import assert_alone, model_of, without_xla

pytestmark = [once_per_backend, pytest.mark.sample(3)]


class Unscaled(kl.MultiHeadAttention):
    def __init__(self):
        super().__init__(2, 16)
        self._inverse_sqrt_key_dim = 1.0


class Gate(kl.Layer):
    def call(self, x, mask=None):
        return ko.sigmoid(x)


class Gated(kl.MultiHeadAttention):
    def __init__(self):
        super().__init__(2, 2, dropout=0.1)

    def build(self, query_shape, value_shape):
        super().build(query_shape, value_shape)
        self._softmax = Gate()


@pytest.mark.parametrize("kind", [Unscaled, Gated])
def test_a_subclass_of_attention_that_changes_a_part(kind):
    model = randomize(model_of(lambda x: kind()(x, x)))
    assert_alone(without_xla(converted(model, True, value=0)), model)


@pytest.mark.parametrize("dropout", [0, 0.1])
@pytest.mark.parametrize("causal", [False, True])
def test_a_query_whose_keys_are_all_masked(causal, dropout):
    attention = kl.MultiHeadAttention(2, 2, dropout=dropout)
    model = model_of(
        lambda x: attention(x, x, attention_mask=x[:, None, :, 0] > 9, use_causal_mask=causal)
    )
    assert_alone(converted(randomize(model), value=0), model)


@pytest.mark.parametrize(
    "make",
    [
        lambda: kl.GroupNormalization(2, dtype="mixed_bfloat16"),
        lambda: kl.Bidirectional(kl.GRU(2), dtype="mixed_bfloat16"),
    ],
)
def test_a_layer_keeps_its_precision(make):
    keras.utils.set_random_seed(0)  # some weights magnify the rounding beyond the tolerance
    model, (x,) = model_of(make()), floats([5], 4)
    x += 300  # bfloat16 cannot tell these steps apart
    (found,) = flat(converted(model, value=0)(tensor(pad([x], real_steps([5], 7)))))
    (expected,) = run_alone(model, x)
    assert found.dtype == expected.dtype
    assert_row(np.float32(found[0]), np.float32(expected), real_steps([5], 7)[0], tolerance=2e-2)


@needs_autodiff
@pytest.mark.parametrize(
    "make",
    [
        lambda: [kl.Dense(1, kernel_initializer=keras.initializers.Constant(-0.5)), ko.exp],
        lambda: [kl.Dense(1, "exponential", kernel_initializer=keras.initializers.Constant(-0.5))],
        lambda: [kl.Conv1D(1, 2, padding="causal", activation=lambda x: ko.log(ko.abs(x)))],
    ],
)
def test_spare_rows_and_gaps_do_not_poison_the_gradient(make):
    stock = model_of(kl.Normalization(mean=100.0, variance=1.0), *make())
    ours = unpad(stock, value=0, size=32)
    ours.compile(keras.optimizers.SGD(1e-4), "mse")
    before = numpy(stock.layers[2].kernel).copy()
    x = pad([100 + x for x in floats([5, 9], 4)], real_steps([5, 9], 9))
    ours.train_on_batch(x, np.ones((2, 9, 1), "float32"))
    change = abs(numpy(stock.layers[2].kernel) - before)
    assert (change > 0).all()
    assert np.isfinite(change).all()


def test_the_last_step_kept_as_an_axis_is_broadcast():
    model = randomize(model_of(lambda x: x - kl.Dense(4)(x[:, -1:])))
    assert_alone(converted(model, value=0).predict_on_batch, model)
