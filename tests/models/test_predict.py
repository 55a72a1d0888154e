"""`keras_seqops.predict` gives each sequence its own result, in order."""

import warnings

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

pytestmark = [once_per_backend, pytest.mark.sample(3)]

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
    monkeypatch.setattr("keras_seqops._predict.predict._BATCHES_AT_ONCE", 2)
    ours, taken, seen = converted(model_of(kl.GlobalMaxPooling1D()), value=0), [], []
    monkeypatch.setattr(keras.utils.Progbar, "update", lambda *_, **__: seen.append(len(taken)))
    found = predict(ours, (taken.append(x) or x for x in X * 2))
    np.testing.assert_allclose(found, [x.max(0) for x in X * 2])
    assert seen[:3] == [4, 4, 8]


def test_groups_of_a_table_with_further_inputs():
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame({"user": list("babab"), "n": [1, 2, 3, 4, 5], "paid": [True] * 5})
    x, extra = keras.Input((None, 2), name="x"), keras.Input((1,), name="extra")
    ours = converted(keras.Model({"x": x, "extra": extra}, ko.sum(x, 1) * extra), value=0)
    found = predict(ours, {"x": table.groupby("user"), "extra": np.float32([[10], [20]])})
    assert found.tolist() == [[60, 20], [180, 60]]


@pytest.mark.parametrize("width", [None, 9])
def test_a_stock_model_whose_output_is_as_wide_as_its_input(width):
    found = predict(model_of(kl.Rescaling(2), shape=(width, 4)), X)
    for y, x in zip(found, X, strict=True):
        np.testing.assert_allclose(y, 2 * x)


class Halves(keras.Model):
    def __init__(self):
        super().__init__()
        self.window = kl.Conv1D(2, 2, 2, "same")

    def call(self, x):
        return {"mean": ko.mean(y := self.window(x), 1), "steps": y}


STOCK_MODELS = {
    "rules": lambda: model_of(lambda x: [ko.mean(y := kl.Conv1D(2, 2, 2, "same")(x), 1), y]),
    "alone": lambda: model_of(lambda x: [ko.median(x, 1), ko.sort(x, 1)]),
    "subclassed": Halves,
}


@pytest.mark.parametrize("name", STOCK_MODELS)
def test_a_stock_model_gives_each_sequence_its_own_result(name):
    model, sequences = STOCK_MODELS[name](), floats([5, 2, 5], 4)
    sequences[0][-1] = 0
    alone = [run_alone(model.predict_on_batch, x) for x in sequences]
    kind = type(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "`unpad`")
        found = predict(model, sequences)
    pooled, steps = found.values() if isinstance(found, dict) else found
    np.testing.assert_allclose(pooled, [each[0] for each in alone], atol=1e-5)
    for y, (_, expected) in zip(steps, alone, strict=True):
        np.testing.assert_allclose(y, expected, atol=1e-5)
    assert type(model) is kind


def test_a_stock_model_that_changes_between_calls():
    model = keras.Sequential([keras.Input((None, 1)), kl.GlobalMaxPooling1D()])
    x = [[[-1.0]], [[-2.0], [-3.0]]]
    assert predict(model, x).tolist() == [[-1], [-2]]
    model.add(kl.Dense(1, kernel_initializer="ones"))
    model.set_weights([np.float32([[2]]), np.float32([1])])
    assert predict(model, x).tolist() == [[-1], [-3]]


def test_a_stock_model_with_the_output_of_a_tokenizer():
    ids, real = (keras.Input((None,), dtype="int32", name=x) for x in ("ids", "padding_mask"))
    model = keras.Model(
        {"ids": ids, "padding_mask": real}, ko.mean(ko.cast(ids * real, "float32"), 1)
    )
    x = {"ids": [[4, 0], [1, 2, 3]], "padding_mask": [[1, 1], [1, 1, 1]]}
    assert predict(model, x).tolist() == [2, 2]


@only("tensorflow")
@pytest.mark.parametrize("mask_zero", [False, True])
def test_strings_for_a_model_that_takes_them(mask_zero):
    model = keras.Sequential(
        [
            keras.Input((), dtype="string"),
            kl.TextVectorization(vocabulary=["a", "b"]),
            kl.Embedding(4, 1, mask_zero=mask_zero, weights=[np.arange(4.0)[:, None] - 9]),
            kl.GlobalMaxPooling1D(),
        ]
    )
    model = converted(model) if mask_zero else model
    assert predict(model, ["a b b", "c", "a"]).tolist() == [[-6], [-8], [-7]]


def test_strings_need_a_preprocessor():
    with pytest.raises(TypeError, match=r"holds strings.*no `preprocessor`"):
        predict(model_of(kl.Dense(1)), ["a"])


@pytest.mark.parametrize("place", [0, 2])
def test_a_window_of_empty_sequences(place, monkeypatch):
    monkeypatch.setattr("keras_seqops._predict.predict._BATCHES_AT_ONCE", 1)
    x = [[[1.0] * 4], [[2.0] * 4]]
    x[place:place] = [[], []]
    found = predict(converted(model_of(kl.GlobalMaxPooling1D()), value=0), iter(x))
    assert found[:, 0].tolist() == [own[0][0] if own else 0 for own in x]


def test_padding_that_the_model_would_take_for_steps_is_refused():
    ours = converted(model_of(kl.Masking(-1), kl.GlobalAveragePooling1D()))
    for run in lambda: predict(ours, X), lambda: ours.predict(data.Batches(X), verbose=0):
        with pytest.raises(ValueError, match=r"padded with 0.*`value=-1`"):
            run()
    np.testing.assert_allclose(predict(ours, X, value=-1), [x.mean(0) for x in X], atol=1e-6)


def test_a_stock_models_predict_says_when_its_rows_are_in_another_order():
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
