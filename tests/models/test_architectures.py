"""`unpad` gives each sequence what the stock model gives it alone."""

import warnings

import keras
import numpy as np
import pytest

from keras_seqops import unpad
from tests.frameworks import BACKEND, KERNELS_ON, once_per_backend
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
from tests.models.architectures import ON_FLOATS, ON_TOKENS, AddedTable

pytestmark = pytest.mark.sample(3)

LENGTHS = [6, 0, 3, 6]


def converted(model, may_warn=False, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore" if may_warn else "error", "`unpad`:")
        return unpad(model, **options)


def whole(model):
    """One program for each length, where JAX would compile each op."""
    return model.predict_on_batch if BACKEND == "jax" else model


@pytest.mark.parametrize("name", [*ON_TOKENS, *ON_FLOATS])
def test_each_sequence_gets_its_result_alone(name):
    has_tokens = name in ON_TOKENS
    model = randomize((ON_TOKENS if has_tokens else ON_FLOATS)[name]())
    sequences = tokens(LENGTHS) if has_tokens else floats(LENGTHS, 3)
    by_hand = name == "made_safe_by_hand"
    alone = {
        i: run_alone(model if by_hand else whole(model), x)
        for i, x in enumerate(sequences)
        if len(x)
    }
    options = {} if has_tokens else {"value": np.nan}
    # With kernels the rows are exact; without, there are spare ones.
    ours = converted(model, size=None if KERNELS_ON else 19, **options)
    if BACKEND == "tensorflow":  # XLA is its default on a GPU
        ours.compile(jit_compile=not KERNELS_ON)
    assert [id(w) for w in ours.weights] == [id(w) for w in model.weights]
    for side in "post", "pre":
        mask = real_steps(LENGTHS, 9, side)
        outputs = flat(ours.predict_on_batch(pad(sequences, mask, 0 if has_tokens else np.nan)))
        assert all(np.isfinite(y).all() for y in outputs)
        for i, expected in alone.items():
            for y, wanted in zip(outputs, expected, strict=True):
                assert_row(y[i], wanted, mask[i])


def test_the_shape_at_which_one_layer_is_tried_does_not_reach_the_next():
    class ByBatch(keras.layers.Layer):
        def call(self, x):
            return x * (x.shape[0] or 1)

    x = keras.Input((None, 3))
    y = keras.layers.Masking()(x)
    model = randomize(keras.Model(x, ByBatch()(y) + AddedTable()(y) + ByBatch()(y)))
    (sequence,) = floats([4], 3)
    found, expected = (run_alone(each, sequence) for each in (converted(model, True), model))
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.slow
@once_per_backend
@pytest.mark.parametrize("name", [*ON_TOKENS, *ON_FLOATS])
def test_a_saved_model_of_fixed_width_gives_a_sequence_its_result_alone(name, tmp_path):
    has_tokens, mask = name in ON_TOKENS, real_steps(LENGTHS, 7, "pre")
    build, options = (ON_TOKENS[name], {}) if has_tokens else (ON_FLOATS[name], {"value": 0})
    x = pad(tokens(LENGTHS) if has_tokens else floats(LENGTHS, 3), mask)
    free, fixed = randomize(build()), build(width=7)
    fixed.set_weights(free.get_weights())
    converted(fixed, **options).save(tmp_path / "model.keras")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "`unpad`")
        loaded = keras.saving.load_model(tmp_path / "model.keras")
    outputs = flat(loaded.predict_on_batch(x))
    stock = free if name == "made_safe_by_hand" else whole(free)
    for y, wanted in zip(outputs, run_alone(stock, x[2][mask[2]]), strict=True):
        assert_row(y[2], wanted, mask[2])
