"""A converted model is the user's model, whether it is a copy or converted in place."""

import copy
import pickle

import keras
import numpy as np
import pytest
from keras import layers as kl
from keras import ops as ko

from keras_seqops import audit, unpad
from tests import processes
from tests.frameworks import needs_autodiff, numpy, once_per_backend, only, show, tensor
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
from tests.models.test_architectures import converted
from tests.models.test_own_code import assert_alone, model_of

pytestmark = [once_per_backend, pytest.mark.sample(3)]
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
    found = converted(model, **options).predict_on_batch(x)
    assert found.keys() == {"tags", "class"}
    for i in 0, 1:
        for y, expected in zip(flat(found), alone[i], strict=True):
            assert_row(y[i], expected[0], mask[i])


@pytest.mark.slow
@needs_autodiff
def test_a_subclassed_model_that_is_not_built_trains_and_saves(tmp_path):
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
    assert isinstance(loaded, Tagger)
    stock = Tagger()
    first = tensor(keras.tree.map_structure(lambda x: x[:1], {**x, "ids": x["ids"][:, :2]}))
    stock(first)
    stock.set_weights(model.get_weights())
    assert_row(numpy(loaded(tensor(x))["tags"])[0], numpy(stock(first)["tags"])[0], mask[0])


def test_a_subclassed_model_with_positions_and_attention():
    class Encoder(keras.Model):
        def __init__(self):
            super().__init__()
            self.embed, self.place = kl.Embedding(20, 4), kl.Embedding(64, 4)
            self.attend = kl.MultiHeadAttention(1, 4)

        def call(self, ids):
            x = self.embed(ids) + self.place(ko.arange(ko.shape(ids)[1]))
            return x + self.attend(x, x)

    model, sequences, mask = Encoder(), tokens([2, 5]), real_steps([2, 5], 6)
    (expected,) = run_alone(model.predict_on_batch, sequences[0])
    found = converted(model, value=0, inplace=True).predict_on_batch(pad(sequences, mask))
    assert_row(found[0], expected, mask[0])


@registered
class Largest(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.scale = kl.Dense(1, kernel_initializer="ones")

    def call(self, x):
        return ko.max(self.scale(x), 1)


def subclassed():
    model = Largest()
    model(X)
    return model


def sequential():
    scale = kl.Dense(1, kernel_initializer="ones")
    return keras.Sequential([keras.Input((None, 1)), scale, kl.GlobalMaxPooling1D()])


def functional():
    return model_of(*sequential().layers, shape=(None, 1))


def saved(model, path):
    keras.saving.save_model(model, path / "model.keras")
    return keras.saving.load_model(path / "model.keras", compile=False)


def inside_a_clone(model, _):
    return keras.models.clone_model(model_of(model, shape=(None, 1))).layers[1]


DUPLICATES = {
    "save": saved,
    "deepcopy": lambda model, _: copy.deepcopy(model),
    "pickle": lambda model, _: pickle.loads(pickle.dumps(model)),
    "clone": lambda model, _: keras.models.clone_model(model),
    "json": lambda model, _: keras.models.model_from_json(model.to_json()),
    "inside a clone": inside_a_clone,
    "inside a file": lambda model, path: saved(model_of(model, shape=(None, 1)), path).layers[1],
}


@pytest.mark.parametrize("duplicate", DUPLICATES)
@pytest.mark.parametrize("make", [sequential, functional, subclassed])
def test_it_stays_converted(make, duplicate, tmp_path):
    stock = make()
    other = DUPLICATES[duplicate](converted(stock, value=0), tmp_path)
    assert isinstance(other, type(stock))
    assert other.predict_on_batch(X).tolist() == [[-3], [2]]
    assert stock.predict_on_batch(X).tolist() == [[0], [2]]


@needs_autodiff
def test_a_checkpoint_of_a_model_converted_in_place_goes_on_training(tmp_path):
    model, path = converted(sequential(), value=0, inplace=True), tmp_path / "best.keras"
    model.compile(keras.optimizers.SGD(0.0), "mae")
    model.fit(X, np.zeros((2, 1)), verbose=0, callbacks=[keras.callbacks.ModelCheckpoint(path)])
    loaded = keras.saving.load_model(path)
    assert loaded.train_on_batch(X, np.zeros((2, 1))) == 2.5
    assert show(loaded.optimizer.iterations) == 2


def test_a_format_that_cannot_hold_it_is_refused(tmp_path):
    ours, path = converted(functional(), value=0), tmp_path / "model.h5"
    path.write_text("earlier")
    with pytest.raises(ValueError, match=r"cannot be saved as `\.h5`"):
        ours.save(path)
    assert path.read_text() == "earlier"
    with pytest.raises(ValueError, match=r"cannot be saved as `\.h5`"):
        keras.saving.save_model(ours, path)


@pytest.mark.slow
def test_a_file_does_not_load_as_the_stock_model_without_this_package(tmp_path):
    converted(sequential(), value=0).save(tmp_path / "model.keras")
    program = "import sys, keras; keras.saving.load_model(sys.argv[1])"
    assert "keras_seqops" in processes.run("-c", program, tmp_path / "model.keras", status=1)


@pytest.mark.parametrize("make", [sequential, functional, subclassed])
def test_a_copy_has_the_layers_of_the_stock_model(make):
    def summary(model):
        model.summary(print_fn=(lines := []).append)
        return lines

    stock = make()
    ours = converted(stock, value=0)
    assert (ours.layers, ours.name, summary(ours)) == (stock.layers, stock.name, summary(stock))
    assert all(ours.get_layer(x.name) is x for x in stock.layers)
    ours.trainable = False
    assert not stock.trainable_weights


def test_a_model_that_is_built_from_its_layers_is_stock():
    ours = converted(functional(), value=0)
    for model in keras.Model(ours.input, ours.output), type(ours)(ours.input, ours.output):
        assert show(model(X)) == [[0], [2]]
        assert show(converted(model, value=0)(X)) == [[-3], [2]]


def test_a_copy_grows_by_itself():
    stock = sequential()
    ours = converted(stock, value=0)
    ours.add(kl.Dense(1, kernel_initializer=keras.initializers.Constant(2)))
    assert (show(ours(X)), len(ours.weights)) == ([[-6], [4]], 4)
    assert (show(stock(X)), len(stock.weights)) == ([[0], [2]], 2)


def test_a_call_on_the_instance_is_converted():
    stock = functional()
    stock.call = lambda inputs, training=None, mask=None: ko.min(inputs, 1) + 1
    assert show(converted(stock, value=0)(-X)) == [[4], [-1]]
    assert show(stock(-X)) == [[1], [-1]]


@needs_autodiff
def test_a_copy_goes_on_training_as_the_stock_model_would():
    """The schedule, loss and metric have no config, and the exclusions are in none."""

    class Falling(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.1 / (1 + ko.cast(step, "float32"))

    def trained(convert):
        model, optimizer = sequential(), keras.optimizers.AdamW(Falling(), weight_decay=2.0)
        optimizer.exclude_from_weight_decay(var_names=["bias"])
        model.compile(optimizer, lambda y, p: (y - p) ** 4, metrics=[lambda y, p: ko.add(y, p)])
        model.train_on_batch(*batch)
        other = convert(model)
        logs = other.fit(*batch, epochs=2, verbose=0).history
        return model, [*logs.values()], other.get_weights()

    batch = X[1:], np.zeros((1, 1), "float32")
    (stock, *found), (_, *expected) = trained(lambda x: unpad(x, value=0)), trained(lambda x: x)
    for a, b in zip(*map(keras.tree.flatten, (found, expected)), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4)
    assert show(stock.optimizer.iterations) == 1


@needs_autodiff
def test_a_copy_of_a_converted_model_that_has_trained_has_its_own_metrics():
    first = converted(model_of(kl.Identity(), shape=(None, 1)), value=0)
    first.compile(loss="mae", metrics=["mse"])
    assert first.evaluate(X, 0 * X, verbose=0) == pytest.approx([2, 14 / 3])
    assert unpad(first, value=2).evaluate(X, 0 * X, verbose=0) == pytest.approx([4 / 3, 10 / 3])
    results = {name: float(x) for name, x in first.get_metrics_result().items()}
    assert results == pytest.approx({"loss": 2, "mse": 14 / 3})


@needs_autodiff
def test_a_copy_does_not_scale_a_loss_that_the_stock_model_does_not():
    model = sequential()
    model.dtype_policy = "mixed_float16"
    model.compile("sgd", "mse", auto_scale_loss=False)
    assert isinstance(unpad(model, value=0).optimizer, keras.optimizers.SGD)


@only("tensorflow", "torch")
def test_a_step_of_the_users_runs_unless_it_bypasses_the_conversion():
    class Own(Largest):
        def test_step(self, batch):
            x = batch[0] if isinstance(batch, (tuple, list)) else batch
            return {"total": ko.sum(self(x) if self.is_direct else self.scale(x))}

    stock = Own()
    stock.compile()
    stock.is_direct = True
    assert unpad(stock, value=0).evaluate(X, verbose=0, return_dict=True)["total"] == -1
    stock.is_direct = False
    with pytest.raises(ValueError, match=r"`test_step` of .* calls no converted model"):
        unpad(stock, value=0).evaluate(X, verbose=0)


@pytest.mark.slow
@only("jax")
def test_it_trains_in_nnx_mode():
    program = """if True:
        import keras, keras_seqops, numpy as np
        assert keras.config.is_nnx_enabled()
        scale = keras.layers.Dense(1, kernel_initializer="ones")
        model = keras.Sequential([keras.Input((None, 1)), scale, keras.layers.GlobalMaxPooling1D()])
        model = keras_seqops.unpad(model, value=0)
        model.compile("sgd", "mae")
        x, y = np.float32([[[-3], [0]], [[1], [2]]]), np.zeros((2, 1))
        assert model.fit(x, y, verbose=0).history["loss"] == [2.5]
    """
    processes.run("-c", program, KERAS_NNX_ENABLED="true")


class Penalized(keras.Model):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return super().compute_loss(x, y, y_pred, sample_weight, training) + 10


@needs_autodiff
@pytest.mark.parametrize("inplace", [False, True])
def test_a_functional_model_keeps_its_class_and_loss(inplace):
    x = keras.Input((None, 1))
    model = Penalized(x, kl.GlobalMaxPooling1D()(x))
    model.compile(optimizer := keras.optimizers.SGD(), "mae")
    assert model.test_on_batch(X, np.zeros((2, 1))) == 11
    ours = converted(model, value=0, inplace=inplace)
    assert isinstance(ours, Penalized)
    assert (ours is model, ours.optimizer is optimizer) == (inplace, inplace)
    assert ours.evaluate(X, np.zeros((2, 1)), verbose=0) == 12.5
    assert ours.predict_on_batch(X).tolist() == [[-3], [2]]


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


@pytest.mark.parametrize("name", ["model.weights.h5", "model.keras"])
def test_weights_load_between_stock_and_converted_models(name, tmp_path):
    stock, other, path = with_head(), randomize(with_head(), 1), tmp_path / name
    (stock.save if name.endswith("keras") else stock.save_weights)(path)
    ours = converted(other, value=0)
    ours.load_weights(path)
    assert_alone(ours, stock)
    randomize(ours, 2)
    (ours.save if name.endswith("keras") else ours.save_weights)(path)
    stock.load_weights(path)
    np.testing.assert_array_equal(stock.get_weights()[0], ours.get_weights()[0])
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
