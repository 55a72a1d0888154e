"""`keras_seqops.predict` gives each sequence its own result, in order."""

import keras
import numpy as np
import pytest
from keras import layers as kl
from keras import ops as ko

import keras_seqops
from keras_seqops import data
from tests.frameworks import once_per_backend, only
from tests.models.alone import floats, randomize, run_alone
from tests.models.test_architectures import converted
from tests.models.test_own_code import model_of

pytestmark = once_per_backend

LENGTHS = [9, 2, 7, 3, 2]
X = floats(LENGTHS, 4)


def predict(model, x, **options):
    return keras_seqops.predict(model, x, batch_size=2, verbose=0, **options)


@pytest.mark.parametrize("inplace", [False, True])
def test_outputs_with_and_without_steps(inplace):
    def heads(x):
        y, scores = kl.MultiHeadAttention(1, 2)(x, x, return_attention_scores=True)
        return {"all": ko.mean(y, 1), "fewer": kl.Conv1D(2, 2, 2)(y), "scores": scores, "steps": y}

    model = randomize(model_of(heads))
    alone = [run_alone(model, x) for x in X[:2]]
    found = predict(converted(model, value=0, inplace=inplace), (x for x in X))
    assert found["all"].shape == (5, 4)
    assert [len(y) for y in found["fewer"]] == [4, 1, 3, 1, 1]
    for i, expected in enumerate(alone):
        for name, y in zip(sorted(found), expected, strict=True):
            np.testing.assert_allclose(found[name][i], y, atol=1e-5)


def test_a_long_generator_is_read_a_window_at_a_time(monkeypatch):
    monkeypatch.setattr("keras_seqops._predict._BATCHES_AT_ONCE", 2)
    ours, taken, seen = converted(model_of(kl.GlobalMaxPooling1D()), value=0), [], []
    monkeypatch.setattr(keras.utils.Progbar, "update", lambda *_, **__: seen.append(len(taken)))
    found = predict(ours, (taken.append(x) or x for x in X * 2))
    np.testing.assert_allclose(found, [x.max(0) for x in X * 2])
    assert seen[:3] == [4, 4, 8]


def test_groups_of_a_table_with_further_inputs():
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame({"user": list("babab"), "n": [1, 2, 3, 4, 5], "paid": [True] * 5})
    x, extra = keras.Input((None, 2), name="x"), keras.Input((1,), name="extra")
    ours = converted(keras.Model({"x": x, "extra": extra}, ko.sum(x, 1) + extra), value=0)
    found = predict(ours, {"x": table.groupby("user"), "extra": np.float32([[10], [20]])})
    assert found.tolist() == [[16, 12], [29, 23]]


@pytest.mark.parametrize("width", [None, 9])
def test_a_stock_model_whose_output_is_as_wide_as_its_input(width):
    found = predict(model_of(kl.Rescaling(2), shape=(width, 4)), X)
    for y, x in zip(found, X, strict=True):
        np.testing.assert_allclose(y, 2 * x)


@pytest.mark.parametrize("width", [None, 9])
def test_a_stock_model_that_changes_the_lengths_is_refused(width):
    with pytest.raises(ValueError, match=r"cannot tell which steps.*unpad"):
        predict(model_of(kl.MaxPooling1D(2), shape=(width, 4)), X)


def test_padding_that_the_model_would_take_for_steps_is_refused():
    ours = converted(model_of(kl.GlobalAveragePooling1D()), value=np.nan)
    for run in lambda: predict(ours, X), lambda: ours.predict(data.Batches(X), verbose=0):
        with pytest.raises(ValueError, match=r"padded with 0.*`value=nan`"):
            run()
    np.testing.assert_allclose(predict(ours, X, value=np.nan), [x.mean(0) for x in X], atol=1e-6)


def test_keras_predict_says_when_its_rows_are_in_another_order():
    model, batches = (
        model_of(lambda x: x[:, 0]),
        data.Batches(X, batch_size=2, shuffle=True, seed=1),
    )
    with pytest.warns(UserWarning, match="another order.*keras_seqops.predict"):
        found = model.predict(batches, verbose=0)
    np.testing.assert_array_equal(found, [X[i][0] for i in batches.order])


@only("tensorflow", "jax")
@pytest.mark.parametrize("is_converted", [True, False])
def test_a_model_with_several_steps_in_an_execution(is_converted):
    model = model_of(kl.Rescaling(2))
    model = converted(model, value=0) if is_converted else model
    model.compile(steps_per_execution=2)
    for y, x in zip(predict(model, X), X, strict=True):
        np.testing.assert_allclose(y, 2 * x)


def test_it_shows_its_progress(capsys):
    keras_seqops.predict(model_of(lambda x: x[:, 0]), X)
    assert "5/5" in capsys.readouterr().out
