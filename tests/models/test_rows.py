"""Keras's own steps choose the number of rows for each batch."""

import keras
import numpy as np
import pytest
from keras import layers as kl

from keras_seqops import data
from keras_seqops._models.training.buckets import Buckets
from tests.frameworks import BACKEND, IS_OLDEST_KERAS, needs_autodiff, once_per_backend, only
from tests.models.alone import floats, pad, randomize, real_steps
from tests.models.test_architectures import converted
from tests.models.test_own_code import model_of

pytestmark = [needs_autodiff, once_per_backend, pytest.mark.sample(3)]

LENGTHS = [2, 3, 1, 2, 2, 30, 28, 29]
X = pad(floats(LENGTHS, 4), real_steps(LENGTHS, 32))
Y = np.ones((8, 4), "float32")
USES_XLA = BACKEND != "torch"


def sources(kind):
    if kind == "arrays":
        return {"x": X, "y": Y, "batch_size": 2}
    if kind == "Batches":
        return {"x": data.Batches(floats(LENGTHS, 4), Y, batch_size=2)}
    if kind == "tf.data":
        tf = pytest.importorskip("tensorflow")
        return {"x": tf.data.Dataset.from_tensor_slices((X, Y)).batch(2)}
    torch = pytest.importorskip("torch")
    pairs = torch.utils.data.TensorDataset(*map(torch.from_numpy, (X, Y)))
    return {"x": torch.utils.data.DataLoader(pairs, 2)}


@pytest.fixture
def rows(monkeypatch):
    """The rows that `Dense` is called or traced on."""
    seen, call = [], kl.Dense.call

    def noted(self, x, training=None):
        seen.extend([int(np.prod(x.shape[:2]))] if None not in tuple(x.shape) else [])
        return call(self, x)

    monkeypatch.setattr(kl.Dense, "call", noted)
    return seen


def pooled():
    return randomize(model_of(kl.Dense(4), kl.GlobalAveragePooling1D()))


def expected_loss(model):
    kernel, bias = model.get_weights()
    return np.mean([((x @ kernel + bias).mean(0) - 1) ** 2 for x in floats(LENGTHS, 4)])


@pytest.mark.parametrize(
    ("kind", "steps", "inplace"),
    [("arrays", 1, False), ("Batches", 3, True), ("tf.data", 2, False), ("DataLoader", 1, True)],
)
def test_no_size_is_needed(kind, steps, inplace, rows):
    model, steps = pooled(), 1 if IS_OLDEST_KERAS and BACKEND == "torch" else steps
    expected, ours = expected_loss(model), converted(model, value=0, inplace=inplace)
    ours.compile(keras.optimizers.SGD(0.0), "mse", jit_compile=USES_XLA, steps_per_execution=steps)
    assert ours.evaluate(**sources(kind), verbose=0) == pytest.approx(expected, rel=1e-4)
    rows.clear()
    history = ours.fit(**sources(kind), shuffle=False, verbose=0).history
    assert history["loss"] == [pytest.approx(expected, rel=1e-4)]
    assert rows[-1] >= 57
    assert min(rows) <= (8 if steps < 3 else 40)  # where a padded batch has 60 or 64


def test_a_subclassed_model_needs_none_either(rows):
    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.pool = kl.Dense(4), kl.GlobalAveragePooling1D()

        def call(self, x):
            return self.pool(self.dense(x))

    model = converted(Own(), value=0, inplace=True)
    model.compile(loss="mse", jit_compile=USES_XLA)
    model.test_on_batch(X[:2], Y[:2])
    assert rows[-1] <= 8
    assert model.evaluate(X, Y, verbose=0) == pytest.approx(expected_loss(model), rel=1e-4)


@pytest.mark.parametrize("jit_compile", [False, True][: 1 + USES_XLA])
def test_a_fuller_batch_than_size_gets_more_rows(jit_compile, rows):
    model = pooled()
    expected, ours = expected_loss(model), converted(model, value=0, size=10)
    ours.compile(keras.optimizers.SGD(0.0), "mse", jit_compile=jit_compile)
    history = ours.fit(X, Y, batch_size=2, validation_data=(X, Y), shuffle=False, verbose=0).history
    assert history == {
        "loss": [pytest.approx(expected, rel=1e-4)],
        "val_loss": [pytest.approx(expected, rel=1e-4)],
    }
    assert 10 in rows or not jit_compile


@only("jax")
def test_no_batch_costs_the_weights():
    model = randomize(model_of(lambda x: x + kl.UpSampling1D()(kl.MaxPooling1D()(kl.Dense(4)(x)))))
    ours, before = converted(model, value=0), model.get_weights()
    ours.compile("sgd", "mse")
    with pytest.raises(Exception, match="lengths differ"):
        ours.fit(X[:2], X[:2], verbose=0)
    np.testing.assert_array_equal(model.get_weights()[0], before[0])


@pytest.mark.parametrize("seed", range(20))
def test_an_epoch_compiles_few_sizes_and_wastes_few_rows(seed):
    rng, buckets = np.random.default_rng(seed), Buckets()
    needed = np.clip(rng.lognormal(np.log(48) - 0.18, 0.6, (200, 32)), 1, 128).astype(int).sum(1)
    first = [buckets.rows_for(n, 32 * 128, "shape") for n in needed]
    assert (first >= needed).all()
    assert len(set(first)) <= 3  # a short last batch is the fourth
    assert np.mean([buckets.rows_for(n, 32 * 128, "shape") for n in needed]) <= 1.13 * needed.max()


@pytest.mark.slow
@only("torch")
def test_a_loss_under_torch_compile_is_over_the_real_steps():
    model = randomize(model_of(kl.Dense(4)))
    kernel, bias = model.get_weights()
    expected = np.mean((np.concatenate(floats(LENGTHS, 4)) @ kernel + bias - 1) ** 2)
    ours = converted(model, value=0)
    ours.compile(keras.optimizers.SGD(0.0), "mse", jit_compile=True)
    with pytest.importorskip("torch").compiler.set_stance(force_backend="eager"):  # for speed
        history = ours.fit(X, np.ones_like(X), shuffle=False, verbose=0).history
    assert history["loss"] == [pytest.approx(expected, rel=1e-4)]


def _long_run(needed):
    buckets, sizes = Buckets(), []
    for n in needed.tolist():
        sizes.append(buckets.rows_for(n, 32 * 128, "shape"))
        buckets.observe(n, "shape")
    assert (sizes >= needed).all()
    return np.array(sizes)


def test_a_long_run_gets_the_sizes_that_suit_it():
    shares = []
    for seed in range(10):
        lengths = np.random.default_rng(seed).lognormal(np.log(48) - 0.18, 0.6, (4000, 32))
        sizes = _long_run(needed := np.clip(lengths, 1, 128).astype(int).sum(1))
        assert len(set(sizes)) <= 6
        shares.append(1 - needed[2000:].sum() / sizes[2000:].sum())
    assert np.mean(shares) < 0.055


def test_a_long_run_of_even_batches_adds_one_size_at_most():
    needed = np.random.default_rng(0).integers(1495, 1501, 2000)
    sizes = _long_run(needed)
    assert (len(set(sizes)), sizes[-1]) == (2, 1500)
