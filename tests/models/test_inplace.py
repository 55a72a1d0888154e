"""A model keeps its identity: wholly with `inplace`, and its layers and weight files without."""

import keras
import numpy as np
import pytest
from keras import layers as kl
from keras import ops as ko

from keras_seqops import audit, unpad
from tests.frameworks import needs_autodiff, numpy, once_per_backend, only, show, tensor
from tests.models.alone import assert_row, flat, floats, pad, randomize, real_steps, tokens
from tests.models.test_architectures import converted
from tests.models.test_own_code import assert_alone, model_of

pytestmark = once_per_backend
registered = keras.saving.register_keras_serializable(package="tests")

X = np.float32([[[-3], [0]], [[1], [2]]])


@registered
class Tagger(keras.Model):
    def __init__(self, mask_zero=False, **kwargs):
        super().__init__(**kwargs)
        self.mask_zero = mask_zero
        self.embed = kl.Embedding(20, 4, mask_zero=mask_zero)
        self.window = kl.Conv1D(4, 3, padding="same")
        self.recur = kl.SimpleRNN(4, return_sequences=True, go_backwards=True)
        self.pool, self.head = kl.GlobalMaxPooling1D(), kl.Dense(3, "softmax")

    def call(self, inputs):
        y = self.recur(ko.tanh(self.window(self.embed(inputs["ids"]))))
        return {"tags": self.head(y), "class": self.pool(y) + inputs["extra"]}

    def get_config(self):
        return {"mask_zero": self.mask_zero}


def tagger_inputs(ids, real):
    extra = np.float32(real.sum(1, keepdims=True) * np.arange(4))
    return {"ids": ids, "real": real, "n": real.sum(1).astype("int32"), "extra": extra}


@pytest.mark.parametrize("options", [{}, {"mask": "real"}, {"lengths": "n"}, {"value": {"ids": 0}}])
def test_a_subclassed_model(options):
    sequences, mask = (
        tokens([2, 5]),
        real_steps([2, 5], 6, "post" if "lengths" in options else "pre"),
    )
    model, x = Tagger(mask_zero=not options), tagger_inputs(pad(sequences, mask), mask)
    model(tensor(x))
    randomize(model)
    alone = [
        flat(model.predict_on_batch(tagger_inputs(ids[None], np.ones((1, len(ids)), bool))))
        for ids in sequences
    ]
    assert converted(model, inplace=True, **options) is model
    found = model.predict_on_batch(x)
    assert found.keys() == {"tags", "class"}
    for i in 0, 1:
        for y, expected in zip(flat(found), alone[i], strict=True):
            assert_row(y[i], expected[0], mask[i])


@pytest.mark.slow
@needs_autodiff
def test_a_subclassed_model_that_is_not_built_trains_and_saves_as_stock(tmp_path):
    mask = real_steps([2, 5], 6)
    x, model = (
        tagger_inputs(pad(tokens([2, 5]), mask), mask),
        converted(Tagger(), inplace=True, mask="real"),
    )
    model.compile(keras.optimizers.Adam(0.05), {"tags": "categorical_crossentropy", "class": None})
    y = {"tags": np.eye(3, dtype="float32")[x["ids"] % 3], "class": x["extra"]}
    first, *_, last = model.fit(x, y, epochs=5, verbose=0).history["loss"]
    assert last < first
    report = audit(model, x)
    assert report.ok
    assert [entry.layer for entry in report.layers] == [model.name]
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert type(loaded) is Tagger
    assert not audit(loaded, x, mask="real").ok
    expected = loaded(
        tensor(keras.tree.map_structure(lambda x: x[:1], {**x, "ids": x["ids"][:, :2]}))
    )
    assert_row(numpy(model(tensor(x))["tags"])[0], numpy(expected["tags"])[0], mask[0])


class Penalized(keras.Model):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return super().compute_loss(x, y, y_pred, sample_weight, training) + 10


@needs_autodiff
def test_a_functional_model_keeps_its_class_optimizer_and_loss():
    x = keras.Input((None, 1))
    model = Penalized(x, kl.GlobalMaxPooling1D()(x))
    model.compile(optimizer := keras.optimizers.SGD(), "mae")
    assert model.test_on_batch(X, np.zeros((2, 1))) == 11
    with pytest.warns(UserWarning, match="without the `compute_loss` of Penalized.*inplace=True"):
        unpad(model, value=0)
    converted(model, value=0, inplace=True)
    assert (type(model), model.optimizer) == (Penalized, optimizer)
    assert model.evaluate(X, np.zeros((2, 1)), verbose=0) == 12.5
    assert model.predict_on_batch(X).tolist() == [[-3], [2]]


def test_a_second_call_replaces_the_options_and_a_failed_one_leaves_them():
    model = converted(model_of(kl.GlobalMaxPooling1D(), shape=(None, 1)), value=0, inplace=True)
    assert converted(model, value=2, inplace=True).predict_on_batch(X).tolist() == [[0], [1]]
    with pytest.raises(ValueError, match="names 'm'"):
        unpad(model, mask="m", inplace=True)
    assert show(model(X)) == [[0], [1]]


def test_it_stays_converted_inside_another_model_and_with_more_layers():
    inner = keras.Sequential([keras.Input((None, 1)), kl.Rescaling(2)])
    outer = model_of(
        converted(inner, value=0, inplace=True), kl.GlobalMaxPooling1D(), shape=(None, 1)
    )
    assert show(converted(outer)(X)) == [[-6], [4]]
    inner.add(kl.GlobalMaxPooling1D())
    assert show(inner(X)) == [[-6], [4]]


@pytest.mark.slow
@only("tensorflow", "jax")  # for SavedModel
def test_export_writes_the_converted_model(tmp_path):
    import tensorflow as tf

    pooled = kl.Lambda(lambda x: ko.max(x, 1), (1,))
    converted(model_of(pooled, shape=(2, 1)), value=0, inplace=True).export(
        str(tmp_path), verbose=False
    )
    assert tf.saved_model.load(str(tmp_path)).serve(X).numpy().tolist() == [[-3], [2]]


def with_head():
    return randomize(
        model_of(kl.Conv1D(4, 2), kl.Dense(2, name="hidden"), kl.Dense(2, name="head"))
    )


def test_a_copy_has_the_stock_layers_by_name():
    stock = with_head()
    ours = converted(stock, value=0)
    assert ours.get_layer("hidden") is stock.get_layer("hidden")
    ours.get_layer("head").trainable = False
    assert len(ours.trainable_weights) == 4


@pytest.mark.parametrize("name", ["model.weights.h5", "model.keras"])
def test_weights_load_between_stock_and_converted_models(name, tmp_path):
    stock, other, path = with_head(), randomize(with_head(), 1), tmp_path / name
    (stock.save if name.endswith("keras") else stock.save_weights)(path)
    ours = converted(other, value=0)
    ours.load_weights(path)
    assert_alone(ours, stock)
    randomize(ours, 2)
    (ours.save if name.endswith("keras") else ours.save_weights)(path)
    target = converted(stock, value=0) if name.endswith("keras") else stock
    target.load_weights(path)
    assert_alone(ours, stock)


@needs_autodiff
def test_a_file_of_weights_holds_the_optimizer(tmp_path):
    models = [converted(with_head(), value=0) for _ in range(2)]
    for model in models:
        model.compile("adam", "mse")
    models[0].train_on_batch(np.stack(floats([3, 3], 4)), np.ones((2, 2, 2)))
    models[0].save_weights(tmp_path / "model.weights.h5")
    models[1].optimizer.build(models[1].trainable_weights)
    models[1].load_weights(tmp_path / "model.weights.h5")
    assert show(models[1].optimizer.iterations) == 1
