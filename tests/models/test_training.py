"""A converted model trains, saves and composes like any other."""

import re

import keras
import numpy as np
import pytest
from keras import layers as kl

from keras_seqops import unpad
from keras_seqops._models.keras_versions import models_override_training
from tests.frameworks import (
    keras_mask,
    needs_autodiff,
    on_a_cpu,
    once_per_backend,
    only,
    show,
    tensor,
)
from tests.models.alone import (
    assert_row,
    flat,
    floats,
    pad,
    randomize,
    real_steps,
    run_alone,
    tokens,
)
from tests.models.architectures import ON_FLOATS, ON_TOKENS, AddedTable, Block, Positions, Scaled
from tests.models.test_architectures import converted

pytestmark = pytest.mark.sample(3)

LENGTHS = [4, 2, 0, 3]


def after_one_step(model, x, y, loss="mse"):
    before = model.get_weights()
    model.compile(keras.optimizers.SGD(1.0), loss)
    found = model.train_on_batch(x, y)
    after = model.get_weights()
    model.set_weights(before)
    return found, after


@needs_autodiff
@pytest.mark.parametrize("size", [None, 11])
def test_a_step_on_padded_data_is_the_stock_step_on_unpadded(size):
    x = keras.Input((None,), dtype="int32")
    y = kl.Conv1D(4, 3, padding="same", activity_regularizer="l2", kernel_regularizer="l1")(
        Positions()(x)
    )
    y = kl.BatchNormalization(momentum=0.5)(Scaled()(AddedTable()(y)))
    y = kl.BatchNormalization(trainable=False)(keras.ops.sqrt(y * y))
    y = kl.LSTM(2)(y + kl.MultiHeadAttention(2, 2)(y, y))
    model, sequences, target = randomize(keras.Model(x, y)), tokens([4, 4]), np.ones((2, 2))
    loss, weights = after_one_step(model, np.stack(sequences), target)
    x = pad(sequences, real_steps([4, 4], 7, "pre"))
    our_loss, our_weights = after_one_step(unpad(model, size=size), x, target)
    assert our_loss == pytest.approx(loss, rel=1e-4)
    for ours, expected in zip(our_weights, weights, strict=True):
        np.testing.assert_allclose(ours, expected, atol=2e-4, rtol=2e-4, equal_nan=False)


@needs_autodiff
@pytest.mark.parametrize("loss", ["sparse_categorical_crossentropy", "categorical_crossentropy"])
def test_losses_and_metrics_skip_the_padding(loss):
    perfect = kl.Embedding(20, 20, mask_zero=True, weights=[9 * np.eye(20)])
    model = keras.Sequential(
        [
            keras.Input((None,), dtype="int32"),
            perfect,
            kl.Dense(20, "softmax", kernel_initializer="identity"),
        ]
    )
    model.compile("sgd", loss, metrics=["accuracy"])
    x = pad(tokens(LENGTHS), real_steps(LENGTHS, 6, "pre"))
    y = np.where(x, x, 7)
    y = y if loss.startswith("sparse") else np.eye(20, dtype="float32")[y]
    found, accuracy = unpad(model).train_on_batch(x, y)
    assert accuracy == 1
    assert found == pytest.approx(np.log(1 + 19 * np.exp(-9)), rel=1e-2)
    assert all(np.isfinite(w).all() for w in model.get_weights())


@needs_autodiff
@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision(policy):
    keras.config.set_dtype_policy(policy)
    try:
        x = keras.Input((None,), dtype="int32")
        y = kl.BatchNormalization()(kl.Conv1D(4, 2, padding="same")(Block()(Positions()(x))))
        model = keras.Model(x, kl.GlobalMaxPooling1D()(AddedTable()(y)))
        ours = unpad(model, size=12)
    finally:
        keras.config.set_dtype_policy("float32")
    sequences = tokens(LENGTHS)
    x = pad(sequences, real_steps(LENGTHS, 6))
    found, (expected,) = ours.predict_on_batch(x), run_alone(model.predict_on_batch, sequences[0])
    assert found.dtype == expected.dtype
    np.testing.assert_allclose(found[0].astype(float), expected.astype(float), atol=0.1)
    assert np.isfinite(after_one_step(ours, x, np.ones((4, 4)))[0])


def test_training_reaches_the_inside_of_a_block():
    class Moody(kl.Layer):
        def call(self, x, training=False):
            return x * 2 if training else x - keras.ops.mean(x, axis=1, keepdims=True)

    x = keras.Input((None, 1))
    ours = unpad(
        keras.Model(x, [Moody()(x), Moody()(x, training=True), kl.Dropout(0.999999)(x)]), value=0
    )
    x = tensor(np.float32([[[1], [3], [0]]]))
    fixed = [-1, 1, 0] if models_override_training() else [2, 6, 0]
    assert [show(y[0, :, 0]) for y in ours(x)] == [[-1, 1, 0], fixed, [1, 3, 0]]
    assert [show(y[0, :, 0]) for y in ours(x, training=True)] == [[2, 6, 0], [2, 6, 0], [0, 0, 0]]


def settings(model):
    """Its config, without the addresses by which Keras marks shared objects."""
    return re.sub(r', "shared_object_id": \d+', "", model.to_json())


@once_per_backend
def test_it_saves_and_the_stock_model_is_left_alone(tmp_path):
    x = keras.Input((None, 4), name="x")
    inner = keras.Sequential([kl.Conv1D(4, 2), Block()])
    model = randomize(keras.Model({"x": x}, {"steps": inner(x), "last": inner(x)[:, -1]}))
    sequences, mask = floats(LENGTHS, 4), real_steps(LENGTHS, 5)
    config, before = settings(model), flat(model({"x": tensor(pad(sequences, mask))}))
    ours = unpad(model, value=np.nan, size={"x": 10})
    assert settings(model) == config
    for a, b in zip(flat(model({"x": tensor(pad(sequences, mask))})), before, strict=True):
        np.testing.assert_array_equal(a, b)
    ours.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    found = loaded.predict_on_batch({"x": pad(sequences, mask, np.nan)})
    assert found.keys() == {"steps", "last"}
    for y, alone in zip(flat(found), flat(model({"x": tensor(sequences[3][None])})), strict=True):
        assert_row(y[3], alone[0], mask[3])


@once_per_backend
def test_outputs_keep_their_names_shapes_and_masks():
    model = ON_TOKENS["transformer"](width=6)
    ours, mask = converted(model), real_steps(LENGTHS, 6, "pre")
    assert ours.output_names == model.output_names
    assert (ours.input_shape, ours.output_shape) == (model.input_shape, model.output_shape)
    assert show(keras_mask(ours(tensor(pad(tokens(LENGTHS), mask)))[0])) == mask.tolist()


@once_per_backend
def test_a_converted_model_converts_again():
    model, sequences, mask = (
        randomize(ON_FLOATS["fcn"]()),
        floats(LENGTHS, 3),
        real_steps(LENGTHS, 6),
    )
    found = unpad(unpad(model, value=-1), size=9).predict_on_batch(pad(sequences, mask, -1))
    assert_row(found[1], *run_alone(model, sequences[1]), mask[1])


@once_per_backend
@pytest.mark.skipif(keras.__version__.startswith("3.12"), reason="it refuses an unused input")
def test_frozen_layers_and_an_input_that_only_gives_the_lengths_survive_saving(tmp_path):
    x, n = keras.Input((None, 1), name="x"), keras.Input((), dtype="int32", name="n")
    y = kl.Dense(1)(kl.Conv1D(2, 2, trainable=False)(x))
    ours = unpad(keras.Model([x, n], keras.ops.max(y, axis=1)), lengths="n")
    stock = keras.Model(x, keras.ops.max(y, axis=1))
    ours.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert len(loaded.trainable_weights) == len(ours.trainable_weights) == 2
    given = [floats([2], 4, 1)[0], np.int32([4, 2])]
    expected = run_alone(stock, given[0][1, :2])
    np.testing.assert_allclose(loaded.predict_on_batch(given)[1:], expected, atol=1e-6)


@needs_autodiff
@once_per_backend
def test_a_model_that_was_compiled_with_a_custom_loss_converts():
    def own_loss(y, predicted):
        return keras.ops.abs(y - predicted)

    model = keras.Sequential([keras.Input((None, 1)), kl.Masking(), kl.GlobalMaxPooling1D()])
    model.compile("sgd", own_loss)
    ours = unpad(model)
    ours.compile("sgd", own_loss)
    assert ours.test_on_batch(np.float32([[[-3], [0]]]), np.zeros((1, 1))) == 3


@only("torch")
@on_a_cpu
@pytest.mark.slow
def test_a_compiled_step_traces_its_gradients_as_the_stock_step_does(monkeypatch):
    import torch

    def noting(step):
        def run(batch):
            seen.append(getattr(torch._dynamo.config, "trace_autograd_ops", None))
            return step(batch)

        return run

    stock, seen = keras.Sequential([keras.Input((None, 1)), kl.Dense(1)]), []
    monkeypatch.setattr(torch, "compile", noting)
    for model in stock, converted(stock, value=0):
        model.compile("sgd", "mse", jit_compile=True)
        model.train_on_batch(*[np.ones((1, 2, 1), "float32")] * 2)
    assert seen[0] == seen[1]
