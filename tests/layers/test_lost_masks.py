"""Our layers find the Keras mask that an earlier layer has dropped."""

import warnings

import keras
import numpy as np
import pytest
from keras import layers as kl
from keras import ops as ko

from keras_seqops import layers, unpad
from tests.frameworks import once_per_backend
from tests.models.alone import assert_row, flat, pad, randomize, real_steps, run_alone, tokens
from tests.models.architectures import Table

pytestmark = [once_per_backend, pytest.mark.sample(3)]

SEQUENCES, MASK = tokens([2, 5]), real_steps([2, 5], 6)


@pytest.fixture(autouse=True)
def no_warning():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*cannot tell where the padding is")
        yield


@keras.saving.register_keras_serializable(package="tests")
class Gate(kl.Layer):
    def call(self, x):
        return x * ko.sigmoid(x) + 1


def embedding():
    return kl.Embedding(20, 3, mask_zero=True)


def recurrent():
    return kl.SimpleRNN(3, return_sequences=True)


def model_of(*bodies):
    x = y = keras.Input((None,), dtype="int32")
    for body in bodies:
        y = body(y)
    return randomize(keras.Model(x, y))


def assert_alone(model, stock=None):
    found = flat(model.predict_on_batch(pad(SEQUENCES, MASK)))[0]
    expected = run_alone((stock or model).predict_on_batch, SEQUENCES[0])[0]
    assert_row(found[0], expected, MASK[0])


BETWEEN = {
    "bidirectional": lambda x: kl.Bidirectional(kl.LSTM(2, return_sequences=True))(x),
    "states": lambda x: kl.GRU(2, return_sequences=True, return_state=True)(x)[0],
    "time distributed": lambda x: kl.TimeDistributed(kl.Dense(2))(recurrent()(x)),
    "ops": lambda x: ko.concatenate([ko.tanh(x) + 1, x[..., 1:]], -1),
    "merge": lambda x: kl.Add()([x, recurrent()(x)]),
    "attention": lambda x: kl.Add()([x, kl.MultiHeadAttention(1, 2)(x, x)]),
    "causal convolution": lambda x: kl.Conv1D(2, 2, padding="causal")(x),
    "positions": lambda x: recurrent()(x + Table()(x)),
    "own layer": lambda x: Gate()(x),
    "nested": lambda x: keras.Sequential([kl.Dense(2), recurrent()])(x),
    "our own": lambda x: recurrent()(layers.SequenceReverse()(recurrent()(x))),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_behind_layers_that_keep_the_steps_in_their_places(name, tmp_path):
    model = model_of(embedding(), BETWEEN[name], layers.SequencePool())
    assert_alone(model)
    model.save(tmp_path / "model.keras")
    assert_alone(keras.saving.load_model(tmp_path / "model.keras"), model)
    assert_alone(unpad(model), model)


LAYERS = {
    "last": layers.SequenceLast,
    "reverse": lambda: lambda x: layers.SequenceReverse()(x)[:, 0],
    "mask": layers.SequenceMask,
    "softmax": layers.SequenceSoftmax,
    "lengths": layers.SequenceLengths,
    "truncate": lambda: layers.SequenceTruncate(1, "last"),
    "per sequence": lambda: layers.PerSequence(kl.GlobalMaxPooling1D()),
    "pack": lambda: lambda x: layers.SequenceLast()(layers.Pack()(x)),
    "concat": lambda: lambda x: layers.SequencePool()(layers.SequenceConcat()([x, 2 * x])[0]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_each_kind_of_layer(name):
    assert_alone(model_of(embedding(), recurrent(), lambda x: x + 1, LAYERS[name]()))


@pytest.mark.parametrize("has_input", [True, False])
def test_in_a_sequential_model_and_after_loading(has_input, tmp_path):
    first = [keras.Input((None,), dtype="int32")] * has_input
    model = keras.Sequential([*first, embedding(), recurrent(), layers.SequenceLast()])
    found = model.predict_on_batch(pad(SEQUENCES, MASK))
    steps = model.layers[1](model.layers[0](SEQUENCES[0][None]))
    np.testing.assert_allclose(found[0], flat(steps)[0][0, -1], atol=1e-6)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(loaded.predict_on_batch(pad(SEQUENCES, MASK)), found, atol=1e-6)
    assert len(loaded.layers) == 3


@pytest.mark.parametrize("split", [1, 2])
@pytest.mark.parametrize("nested", ["first", "second"])
def test_across_the_border_of_a_nested_model(nested, split, tmp_path):
    parts = [embedding(), recurrent(), layers.SequenceLast()]
    if nested == "first":
        parts[:split] = [keras.Sequential([keras.Input((None,), dtype="int32"), *parts[:split]])]
    else:
        parts[split:] = [keras.Sequential([keras.Input((None, 3)), *parts[split:]])]
    model_of(*parts).save(tmp_path / "model.keras")
    assert_alone(keras.saving.load_model(tmp_path / "model.keras"))


def test_each_of_two_sequences_keeps_its_own_mask():
    a, b = (keras.Input((None,), dtype="int32") for _ in range(2))
    source, target = (recurrent()(embedding()(x)) for x in (a, b))
    counts = layers.SequenceLengths()(kl.Attention()([target, source]))
    found = keras.Model([a, b], counts).predict_on_batch(
        [np.int32([[1, 0, 0]]), np.int32([[1, 2, 0]])]
    )
    assert found.tolist() == [2]


MOVE = {
    "valid": lambda: kl.Conv1D(2, 2, name="mover"),
    "pooling": lambda: kl.MaxPooling1D(name="mover"),
    "backwards": lambda: kl.GRU(2, return_sequences=True, go_backwards=True, name="mover"),
    "flip": lambda: kl.Lambda(lambda x: ko.flip(x, 1), lambda shape: shape, name="mover"),
}


@pytest.mark.parametrize("name", MOVE)
def test_building_warns_where_a_layer_moves_the_steps(name):
    if name == "backwards" and MOVE[name]().supports_masking:
        pytest.skip("this Keras hands the mask on")
    with pytest.warns(UserWarning, match="'mover' drops the Keras mask.*keras_seqops.unpad"):
        model = model_of(embedding(), MOVE[name](), kl.Dense(2), layers.SequenceLast())
    assert_alone(unpad(model), model)


def test_lengths_that_are_given_need_no_mask():
    x = keras.Input((None,), dtype="int32")
    lengths = layers.SequenceLengths()(y := embedding()(x))
    model = keras.Model(x, layers.SequenceLast()([kl.Conv1D(2, 2)(y), lengths - 1]))
    assert_alone(randomize(model))
