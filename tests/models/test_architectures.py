"""`unpad` gives each sequence what the stock model gives it alone."""

import warnings

import numpy as np
import pytest

from keras_seqops import unpad
from tests.frameworks import BACKEND, KERNELS_ON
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
from tests.models.architectures import ON_FLOATS, ON_TOKENS

LENGTHS = [6, 0, 3, 6]


def converted(model, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "`unpad`")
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
    assert [id(w) for w in ours.weights] == [id(w) for w in model.weights]
    for side in "post", "pre":
        mask = real_steps(LENGTHS, 9, side)
        outputs = flat(ours.predict_on_batch(pad(sequences, mask, 0 if has_tokens else np.nan)))
        assert all(np.isfinite(y).all() for y in outputs)
        for i, expected in alone.items():
            for y, wanted in zip(outputs, expected, strict=True):
                assert_row(y[i], wanted, mask[i])
