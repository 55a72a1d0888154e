"""Samples that are padded on two axes each get their own result."""

import keras
import numpy as np
import pytest
from keras import layers as kl
from keras import ops as ko

from keras_seqops import predict
from tests.frameworks import ALL_COMPILERS, compiled, needs_autodiff, once_per_backend, only, tensor
from tests.models.alone import randomize, run_alone
from tests.models.test_architectures import converted
from tests.models.test_own_code import model_of

pytestmark = [once_per_backend, pytest.mark.sample(3)]

PLACES = [np.s_[:4, :3], np.s_[:6, :6], np.s_[2:, 3:]]
X = np.zeros((3, 6, 6, 1), "float32")
for image, place in zip(X, PLACES, strict=True):
    image[place] = np.random.default_rng(0).normal(size=image[place].shape)


def images(*bodies):
    return randomize(model_of(*bodies, shape=(None, None, 1)))


@pytest.mark.parametrize("masks_itself", [False, True])
def test_each_image_gets_its_own_result(masks_itself):
    def heads(x):
        y = kl.Conv2D(2, 3, padding="same")(kl.Conv2D(2, 2, padding="same")(x))
        return [kl.GlobalAveragePooling2D()(y), y, kl.MaxPooling2D()(y)]

    model = images(*[kl.Masking()] * masks_itself, heads)
    pooled, same, halved = converted(model, value=None if masks_itself else 0).predict(X, verbose=0)
    for i, place in enumerate(PLACES):
        alone = run_alone(model.predict_on_batch, X[i][place])
        expected = [alone[0], np.zeros((6, 6, 2)), np.zeros((3, 3, 2))]
        expected[1][place] = alone[1]
        expected[2][tuple(map(slice, alone[2].shape))] = alone[2]
        for y, wanted in zip((pooled, same, halved), expected, strict=True):
            np.testing.assert_allclose(y[i], wanted, atol=1e-5)


@needs_autodiff
def test_a_training_step_is_over_the_real_pixels():
    model = images(kl.Dense(1, activity_regularizer=keras.regularizers.L1(0.1)))
    model.set_weights([np.float32([[2]]), np.float32([1])])
    ours, real = converted(model, value=0), X[X != 0]
    ours.compile(keras.optimizers.SGD(1.0), "mse")
    loss = ours.train_on_batch(X, np.zeros_like(X))
    y, samples = 2 * real + 1, len(X)
    assert loss == pytest.approx((y**2).mean() + 0.1 * abs(y).sum() / samples, rel=1e-4)
    bias = 1 - 2 * y.mean() - 0.1 * np.sign(y).sum() / samples
    assert model.get_weights()[1] == pytest.approx(bias, rel=1e-4)


def test_columns_of_zeros_are_real_in_sequences_of_known_length():
    ours = converted(images(lambda x: ko.mean(x, (1, 2))), value=0)
    found = predict(ours, [X[0, :4], X[1]], verbose=0)
    np.testing.assert_allclose(found[:, 0], [X[0, :4].mean(), X[1].mean()], atol=1e-6)


@only("tensorflow", "jax")
def test_a_compiled_function_of_the_users_raises_for_such_a_sample():
    run = compiled(converted(images(kl.GlobalMaxPooling2D()), value=0), ALL_COMPILERS[0], unknown=0)
    assert np.asarray(run(tensor(X[1:2]))) == X[1].max()
    with pytest.raises(Exception, match="padded on a second axis"):
        np.asarray(run(tensor(X[:1])))
