"""Blocks with attention masks and relative positions run with several sequences in a row."""

import numpy as np
import pytest

from keras_seqops import audit
from keras_seqops._models.program.bins import Bins
from tests.frameworks import BACKEND, needs_autodiff
from tests.models import misbehaving as own
from tests.models.alone import assert_row, floats, pad, randomize, real_steps, run_alone
from tests.models.test_architectures import converted, whole
from tests.models.test_own_code import model_of

pytestmark = [needs_autodiff, pytest.mark.sample(3)]
COMPILED = [False, True] if BACKEND == "tensorflow" else [BACKEND == "jax"]
# The second has as many steps as the first, and does not fit the rows that the first gets.
BATCHES = [[24, 12, 12, 12, 12, 0], [24, 16, 16, 16, 0, 0]]


@pytest.mark.parametrize("jit_compile", COMPILED)
@pytest.mark.parametrize("period", [None, 32])
def test_each_sequence_gets_its_result_alone(period, jit_compile):
    """With a period, the block is right at the start of a row and wrong further on."""
    stock = randomize(model_of(own.Decodes(period, name="block")))
    ours = converted(stock, value=np.nan)
    ours.compile(jit_compile=jit_compile)
    for lengths in [*BATCHES, [24, 22, 0, 0, 0, 0]]:
        x, mask = floats(lengths, 4), real_steps(lengths, 24, "pre")
        found = ours.predict_on_batch(pad(x, mask, np.nan))
        for i in np.flatnonzero(lengths):
            assert_row(found[i], *run_alone(whole(stock), x[i]), mask[i])
    (entry,) = audit(ours, pad(x, mask, np.nan)[:2]).layers
    assert ("several sequences in a row" in entry.reason) == (period is None)


@pytest.mark.parametrize("jit_compile", COMPILED)
def test_no_sequence_lies_further_on_than_was_read(jit_compile):
    """These would fill one row best, whose last sequence would cross the period."""
    stock, lengths = randomize(model_of(own.Decodes(64))), [30, 25, 20]
    x, mask, ours = floats(lengths, 4), real_steps(lengths, 30), converted(stock, value=0)
    ours.compile(jit_compile=jit_compile)
    for found, sequence, real in zip(ours.predict_on_batch(pad(x, mask)), x, mask, strict=True):
        assert_row(found, *run_alone(whole(stock), sequence), real)


@pytest.mark.parametrize("jit_compile", COMPILED)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nan_in_a_real_step_stays_in_its_sequence(bad, jit_compile):
    stock, lengths = randomize(model_of(own.Decodes(), own.Decodes())), BATCHES[0][:-1]
    x, mask, ours = floats(lengths, 4), real_steps(lengths, 24), converted(stock, value=0)
    x[1][3, 0] = bad
    ours.compile(jit_compile=jit_compile)
    found = ours.predict_on_batch(pad(x, mask))
    assert np.isnan(found[1, 3:12]).all()
    for i in 0, 2, 3, 4:
        assert_row(found[i], *run_alone(whole(stock), x[i]), mask[i])


@pytest.mark.parametrize("jit_compile", COMPILED)
def test_training_gives_the_weights_of_each_sequence_alone(jit_compile, monkeypatch):
    stock, other = (randomize(model_of(own.Decodes())) for _ in range(2))
    lengths, seen = [9, 4, 3, 2], []
    x, mask = floats(lengths, 4), real_steps(lengths, 9)
    ours = converted(other, value=0)
    filled = Bins.filled
    monkeypatch.setattr(Bins, "filled", lambda *a: seen.append(a[0].shape) or filled(*a))
    ours.compile("sgd", "mse", jit_compile=jit_compile)
    ours.train_on_batch(pad(x, mask), pad(x, mask) * 0)
    assert any(not isinstance(shape[0], int) or np.prod(shape) < 24 for shape in seen)

    first, change = stock.get_weights(), 0
    stock.compile("sgd", "mse")
    for sequence in x:
        stock.train_on_batch(sequence[None], sequence[None] * 0)
        moved = [a - b for a, b in zip(stock.get_weights(), first, strict=True)]
        change += np.concatenate(list(map(np.ravel, moved))) * len(sequence) / sum(lengths)
        stock.set_weights(first)
    found = [np.ravel(a - b) for a, b in zip(other.get_weights(), first, strict=True)]
    np.testing.assert_allclose(np.concatenate(found), change, atol=1e-5)
