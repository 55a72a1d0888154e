"""What `Batches` and `predict` know of the data reaches a converted model and its losses."""

import keras
import numpy as np
import pytest
from keras import layers as kl
from keras import ops as ko

from keras_seqops import data, predict
from tests.frameworks import needs_autodiff, numpy, once_per_backend, only
from tests.models.alone import floats
from tests.models.test_architectures import converted
from tests.models.test_own_code import model_of

pytestmark = [once_per_backend, pytest.mark.sample(3)]

X = [np.float32(x)[:, None] for x in ([0, 0, 3], [8, 0], [0], [1, 0, 2, 0, 0, 3])]
MEANS = np.float32([[1], [4], [0], [1]])


class Mean(keras.Model):
    def __init__(self):
        super().__init__()
        self.scale, self.pool = kl.Dense(1, kernel_initializer="ones"), kl.GlobalAveragePooling1D()

    def call(self, x):
        return self.pool(self.scale(x))


def mean(*first):
    return model_of(*first, *Mean().layers, shape=(None, 1))


@pytest.mark.parametrize(("make", "value"), [(mean, 0), (Mean, 0), (mean, np.nan)])
def test_real_steps_that_look_like_padding_stay_real(make, value):
    ours = converted(make(), value=value)
    np.testing.assert_allclose(predict(ours, X, verbose=0), MEANS, atol=1e-6)
    np.testing.assert_allclose(ours.predict(data.Batches(X), verbose=0), MEANS, atol=1e-6)


@needs_autodiff
@pytest.mark.parametrize(("make", "steps"), [(mean, 1), (Mean, 2)])
def test_they_do_in_training_and_validation(make, steps):
    ours, batches = converted(make(), value=0), data.Batches(X, 0 * MEANS, batch_size=2)
    ours.compile(keras.optimizers.SGD(0.0), "mae", steps_per_execution=steps)
    history = ours.fit(batches, validation_data=batches, verbose=0).history
    assert history == {"loss": [pytest.approx(1.5)], "val_loss": [pytest.approx(1.5)]}


def test_steps_that_the_model_masks_are_still_padding():
    for options in {}, {"value": 0}:
        found = predict(converted(mean(kl.Masking()), **options), X, verbose=0)
        assert found.ravel().tolist() == [3, 8, 0, 2]


@only("tensorflow", "torch")
def test_a_step_that_loses_the_lengths_raises_if_they_matter():
    class Doubles(Mean):
        def predict_step(self, batch):
            return self(2 * batch[0])

    ours = converted(Doubles(), value=0)
    assert predict(ours, [[[1.0]], [[2.0], [4.0]]], verbose=0).tolist() == [[2], [6]]
    with pytest.raises(ValueError, match=r"a real step looks like padding.*other tensors"):
        predict(ours, X, verbose=0)


def test_batches_may_not_pad_an_input_that_is_said_to_have_no_padding():
    a, b = keras.Input((None, 1), name="a"), keras.Input((None, 1), name="b")
    ours = converted(keras.Model([a, b], ko.mean(a, 1) + ko.mean(b, 1)), value={"a": 0, "b": None})
    with pytest.raises(ValueError, match=r"pad x\[1\], but `unpad` knows no padding"):
        ours.predict(data.Batches((X, X)), verbose=0)


@needs_autodiff
def test_the_padding_of_targets_does_not_count_for_an_output_without_padding():
    model = model_of(kl.GlobalMaxPooling1D(), kl.RepeatVector(5), shape=(None, 2))
    ours, x = converted(model, value=0), floats([5, 1, 2], 2)
    ours.compile(loss="mse", metrics=["mae"])
    errors = np.concatenate([own - own.max(0) for own in x])
    found = ours.evaluate(data.Batches(x, x, batch_size=2), verbose=0)
    assert found == pytest.approx([(errors**2).mean(), abs(errors).mean()], rel=1e-5)


@needs_autodiff
def test_nor_does_it_where_an_output_has_more_steps_than_its_target():
    ours = converted(model_of(kl.Identity(), shape=(None, 1)), value=0)
    ours.compile(loss="mae")
    x, y = [[[1.0], [2.0], [3.0]], [[4.0], [99.0]]], [[[0.0]] * 3, [[0.0]]]
    assert ours.evaluate(data.Batches(x, y), verbose=0) == 2.5


@needs_autodiff
def test_nor_does_it_in_the_labels_of_ctc():
    ours, x, y = converted(model_of(kl.Identity()), value=9), floats([5, 4], 4), [[1, 2], [3]]
    ours.compile(loss=keras.losses.CTC())
    alone = [keras.losses.CTC()(np.int32([b]), a[None]) for a, b in zip(x, y, strict=True)]
    found = ours.evaluate(data.Batches(x, y, value=9, y_value=2), verbose=0)
    assert found == pytest.approx(np.mean(numpy(alone)), rel=1e-4)


@pytest.mark.parametrize(
    "options",
    [{"arrange": "similar"}, {"shuffle": True}, {"arrange": "similar", "max_steps": 7}],
    ids=str,
)
def test_rows_come_in_the_order_of_the_data(options):
    x = floats([2, 6, 1, 6, 2, 1], 4)
    batches = data.Batches(x, batch_size=2, seed=1, **options)
    assert batches.order.tolist() != list(range(6))
    ours = converted(model_of(lambda x: [ko.max(x, 1), 2 * x]), value=0)
    largest, steps = ours.predict(batches, verbose=0)
    np.testing.assert_array_equal(largest, [own.max(0) for own in x])
    np.testing.assert_array_equal(steps, 2 * data.pad(x).values)
    assert batches.order.tolist() == list(range(6))
