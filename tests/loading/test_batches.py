"""What `Batches` promises of every epoch."""

import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from keras_seqops import data, layers
from tests.frameworks import IS_OLDEST_KERAS, needs_autodiff, once_per_backend

pytestmark = once_per_backend


def lognormal(count, limit=128, seed=0, sigma=0.6):
    lengths = np.random.default_rng(seed).lognormal(np.log(48) - sigma**2 / 2, sigma, count)
    return np.clip(lengths.round().astype(int), 1, limit)


def numbered(lengths):
    return [np.full(length, i + 1) for i, length in enumerate(lengths)]


def epochs(batches, count=3):
    for _ in range(count):
        yield [batches[i] for i in range(len(batches))]
        batches.on_epoch_end()


def members(epoch):
    return {frozenset(batch[:, 0]) for batch in epoch}


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("arrange", ["given", "balanced", "similar"])
@pytest.mark.parametrize(("count", "batch_size"), [(1, 4), (5, 1), (9, 8), (64, 8), (203, 16)])
def test_every_sample_comes_once_and_within_size(count, batch_size, arrange, shuffle):
    lengths = lognormal(count) * (np.arange(count) % 7 != 3)
    x = numbered(lengths)
    batches = data.Batches(
        x, np.arange(count), batch_size=batch_size, shuffle=shuffle, arrange=arrange, value=-1
    )
    for epoch in epochs(batches):
        assert np.concatenate([y for _, y in epoch]).tolist() == batches.order.tolist()
        assert sorted(batches.order) == list(range(count))
        assert all(len(y) == batch_size for _, y in epoch[:-1])
        for values, y in epoch:
            assert (values > 0).sum() <= batches.size
            expected = data.pad([x[i] for i in y], value=-1, size=values.shape[1]).values
            np.testing.assert_array_equal(values, expected)
        assert len({values.shape[1] for values, _ in epoch}) <= (12 if arrange == "similar" else 1)


@pytest.mark.parametrize(
    ("count", "limit", "sigma"),
    [(320, 128, 0.6), (1000, 128, 0.6), (2000, 512, 0.6), (5000, 512, 1.0), (210, 128, 0.6)],
)
def test_balanced_batches_are_tight_mixed_and_new(count, limit, sigma):
    lengths = lognormal(count, limit, sigma=sigma)
    batches = data.Batches(numbered(lengths), shuffle=True, seed=0)
    assert batches.size <= 1.05 * lengths.sum() / len(batches)
    first, second = epochs(batches, 2)
    shared = [max(len(a & b) for b in members(second)) for a in members(first)]
    assert np.mean(shared) < 12
    assert np.median([(batch > 0).sum(1).std() for batch in first]) > 0.7 * lengths.std()


@pytest.mark.parametrize("limit", [128, 512])
def test_similar_batches_are_full_and_new(limit):
    lengths = lognormal(2000, limit)
    first, second = epochs(data.Batches(numbered(lengths), shuffle=True, arrange="similar"), 2)
    assert lengths.sum() >= 0.8 * sum(batch.size for batch in first)
    assert len(members(first) & members(second)) < len(first) / 10


@pytest.mark.parametrize("arrange", ["given", "balanced", "similar"])
def test_a_seed_repeats_it(arrange):
    def orders(seed):
        batches = data.Batches(numbered(lognormal(200)), shuffle=True, arrange=arrange, seed=seed)
        return [batches.order.tolist() for _ in epochs(batches, 2)]

    assert orders(1) == orders(1) != orders(2)


def test_structures():
    question, answer = [[1, 2, 3], [4], [5, 6]], pa.array([[7], [8, 9], []])
    x = {
        "question": question,
        "question_mask": [[1] * len(q) for q in question],
        "answer": answer,
        "age": pd.Series([1.0, 2.0, 3.0]),
    }
    batches = data.Batches(x, question, [[0.5] * len(q) for q in question], batch_size=2, value=9)
    inputs, y, weights = batches[0]
    assert {name: value.tolist() for name, value in inputs.items()} == {
        "question": [[1, 2, 3], [4, 9, 9]],
        "question_mask": [[1, 1, 1], [1, 0, 0]],
        "answer": [[7, 9], [8, 9]],
        "age": [1, 2],
    }
    assert (y.tolist(), weights.tolist()) == ([[1, 2, 3], [4, 9, 9]], [[0.5] * 3, [0.5, 0, 0]])
    assert batches.size == {"question": 4, "question_mask": 4, "answer": 3}
    assert data.Batches((question, answer, np.eye(3))).size == (6, 3, None)
    assert data.Batches({"ids": question, "mask": x["question_mask"]}).size == 6


def test_two_inputs_are_balanced_together():
    a, b = lognormal(1600), lognormal(1600, seed=1)
    batches = data.Batches((numbered(a), numbered(b)), shuffle=True)
    assert all(size <= 1.05 * 32 * n.mean() for size, n in zip(batches.size, (a, b), strict=True))
    for epoch in epochs(batches):
        assert all(
            (x > 0).sum() <= size
            for (pair,) in epoch
            for x, size in zip(pair, batches.size, strict=True)
        )


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([[1], [2]], [0]), {}, r"as many samples.*\[1, 2\]"),
        (([],), {}, "at least one"),
        (([[1]],), {"batch_size": 0}, "`batch_size`"),
        (([[1]],), {"arrange": "sorted"}, "`arrange` must be one of"),
        (([[1]],), {"value": 0.5}, "whole number"),
    ],
)
def test_bad_input(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        data.Batches(*arguments, **options)


@needs_autodiff
@pytest.mark.parametrize(("arrange", "workers"), [("balanced", 2), ("similar", 1)])
def test_fit_and_predict(arrange, workers):
    lengths = np.repeat([1, 2, 5], [8, 40, 3])
    x = [np.ones((n, 1), "float32") for n in lengths]
    pool = [keras.layers.Masking(), layers.SequencePool("sum")]
    model = keras.Sequential([keras.Input((None, 1)), *pool, keras.layers.Dense(1, use_bias=False)])
    model.compile(keras.optimizers.SGD(0.02), "mse")
    options = {"batch_size": 8, "arrange": arrange, "workers": workers}
    model.fit(data.Batches(x, 2.0 * lengths, shuffle=True, seed=0, **options), epochs=8, verbose=0)
    batches = data.Batches(x, **options)
    np.testing.assert_allclose(
        model.predict(batches, verbose=0)[:, 0], 2 * lengths[batches.order], 0.01
    )


@needs_autodiff
def test_each_epoch_of_fit_holds_every_sample_once_with_workers():
    class Seen(keras.metrics.Metric):
        def __init__(self):
            super().__init__(name="seen")
            self.counts = self.add_variable((64,), "zeros")

        def update_state(self, y, y_pred, sample_weight=None):
            self.counts.assign_add(keras.ops.sum(y, 0))

        def result(self):
            return keras.ops.sum(keras.ops.cast(keras.ops.equal(self.counts, 1), "float32"))

    model = keras.Sequential(
        [keras.Input((None, 1)), keras.layers.GlobalMaxPooling1D(), keras.layers.Dense(64)]
    )
    model.compile("sgd", "mse", metrics=[Seen()])
    x, y = [np.ones((n % 9 + 1, 1), "float32") for n in range(64)], np.eye(64, dtype="float32")
    batches = data.Batches(x, y, batch_size=8, shuffle=True, seed=0, workers=2)
    assert model.fit(batches, epochs=3, verbose=0).history["seen"] == [64] * 3


@pytest.mark.skipif(IS_OLDEST_KERAS, reason="it adapts to the first batch only")
def test_a_layer_adapts_to_the_real_steps():
    x = [np.float32([[1, 2]]), np.float32([[3, 4], [5, 9], [7, 1]]), np.float32([[0, 0], [8, 8]])]
    layer = keras.layers.Normalization()
    layer.adapt(data.Batches(x, [0, 1, 0], batch_size=2))
    steps = np.concatenate(x)
    found = keras.ops.convert_to_numpy(layer(x[1][None]))[0]
    np.testing.assert_allclose(found, (x[1] - steps.mean(0)) / steps.std(0), atol=1e-5)
