"""A block whose only mixing is attention has that run on packed rows, if its ops allow it."""

import keras
import numpy as np
import pytest
from keras import layers as kl
from keras import ops as ko

from keras_seqops import audit
from keras_seqops._models.fallback import packed_attention
from tests.frameworks import BACKEND, IS_OLDEST_KERAS, needs_autodiff, only
from tests.models import misbehaving as own
from tests.models import random_models as laws
from tests.models.alone import assert_row, floats, pad, randomize, real_steps, run_alone
from tests.models.test_architectures import converted, whole
from tests.models.test_own_code import model_of

pytestmark = [
    needs_autodiff,
    pytest.mark.filterwarnings("ignore:The structure of `inputs`"),
    pytest.mark.filterwarnings("error:You are using a softmax over axis -1 of a tensor of shape"),
    pytest.mark.sample(3),
]
COMPILED = [False, True] if BACKEND == "tensorflow" else [BACKEND == "jax"]
FORMS = [own.by_einsum, own.by_matmul, own.fused]


@pytest.fixture
def runs(monkeypatch):
    """The options of our attention, for each time that it ran or was traced."""
    found, run = [], packed_attention.run
    monkeypatch.setattr(packed_attention, "run", lambda *a: found.append(a[0][1:3]) or run(*a))
    return found


def assert_alone(run, stock, lengths):
    x, mask = floats(lengths, 4), real_steps(lengths, max(lengths) + 1, "pre")
    found = run(pad(x, mask, np.nan))
    for i in np.flatnonzero(lengths):
        assert_row(found[i], *run_alone(whole(stock), x[i]), mask[i])


def assert_gradients(stock, lengths=(9, 2, 4)):
    x, mask = floats(lengths, 4), real_steps(lengths, max(lengths))
    (y, _), *found = laws.measured(converted(stock, value=np.nan), [pad(x, mask, np.nan)], True)
    alone = laws.reference(stock, x, True)
    laws.assert_rows(y, alone, mask)
    laws.assert_gradients(*found, alone, mask)


@pytest.mark.parametrize("mask", ["causal", "all"])
@pytest.mark.parametrize("form", FORMS)
def test_values_and_gradients(form, mask, runs):
    assert_gradients(randomize(model_of(own.RotaryBlock(form, own.MASKS[mask]))))
    assert set(runs) == {(mask == "causal", None)}


@pytest.mark.parametrize("jit_compile", COMPILED)
@pytest.mark.parametrize("window", [None, 21])
@pytest.mark.parametrize("mask", ["window", "triangles", "table", "first and window"])
def test_a_mask_that_changes_beyond_the_first_reading(mask, window, jit_compile, runs):
    """Only an attribute can suggest the window."""
    if IS_OLDEST_KERAS and BACKEND == "tensorflow" and mask == "triangles":
        pytest.skip("its own `triu` fails on a sequence that is shorter than the window")
    stock = randomize(model_of(own.RotaryBlock(sees=own.MASKS[mask], window=window)))
    ours = converted(stock, value=np.nan)
    ours.compile(jit_compile=jit_compile)
    for lengths in (5, 0, 9), (40, 3, 26):
        assert_alone(ours.predict_on_batch, stock, lengths)
    assert ((True, 21) in runs) == (window == 21 and mask != "first and window")


@only("tensorflow")
def test_an_export_for_any_width_keeps_a_window_beyond_the_reading(tmp_path):
    import tensorflow as tf

    stock = randomize(model_of(own.RotaryBlock(sees=own.MASKS["window"], window=170)))
    converted(stock, value=np.nan).export(tmp_path, verbose=False)
    loaded = tf.saved_model.load(str(tmp_path))
    assert_alone(lambda x: loaded.serve(x).numpy(), stock, (3, 260))


def capped(_, q, k, v, seen):
    scores = ko.tanh(ko.einsum("bthf,bskf->bhts", q, k))
    return ko.einsum("bhts,bskf->bthf", ko.softmax(ko.where(seen, scores, -1e9)), v)


def with_distances(_, q, k, v, seen):
    scores = ko.einsum("bthf,bskf->bhts", q, k) - own.behind(q) / 4
    return ko.einsum("bhts,bskf->bthf", ko.softmax(ko.where(seen, scores, -1e9)), v)


def by_length(self, q, k, v, seen):
    return own.by_einsum(self, q * ko.log(own.width_of(q) + 1), k, v, seen)


def over_queries(_, q, k, v, seen):
    weights = ko.softmax(ko.where(seen, ko.einsum("bthf,bskf->bhts", q, k), -1e9), 2)
    return ko.einsum("bhts,bskf->bthf", weights, v)


def otherwise_for_one_step(self, q, k, v, seen):
    return own.fused(self, q, k, v, seen) * (2 if q.shape[1] == 1 else 1)


@pytest.mark.parametrize(
    "form", [capped, with_distances, by_length, over_queries, otherwise_for_one_step]
)
def test_what_only_looks_like_our_attention(form, runs):
    assert_gradients(randomize(model_of(own.RotaryBlock(form))), (4, 2))
    assert not runs


def cut_after_softmax(_, q, k, v, seen):
    weights = ko.softmax(ko.where(seen, ko.einsum("bthf,bskf->bhts", q, k), -1e9))
    return ko.einsum("bhts,bskf->bthf", ko.triu(weights, -22), v)


def with_far_distances(_, q, k, v, seen):
    scores = ko.einsum("bthf,bskf->bhts", q, k) - ko.maximum(own.behind(q) - 20, 0)
    return ko.einsum("bhts,bskf->bthf", ko.softmax(ko.where(seen, scores, -1e9)), v)


def with_a_gated_window(self, q, k, v, seen):
    return own.by_einsum(self, q, k, v, seen & ((own.behind(q) < 22) | (ko.max(self.gate) > 9)))


@pytest.mark.sample(2)
@pytest.mark.parametrize("form", [cut_after_softmax, with_far_distances, with_a_gated_window])
def test_what_is_our_attention_only_on_short_sequences(form):
    stock = randomize(model_of(own.RotaryBlock(form)))
    assert_alone(converted(stock, value=np.nan).predict_on_batch, stock, (9, 2, 30))


@pytest.mark.parametrize("jit_compile", COMPILED)
def test_nan_stays_in_its_sequence(jit_compile):
    stock, lengths = randomize(model_of(own.RotaryBlock(), own.RotaryBlock())), [6, 5, 2]
    x, mask, ours = floats(lengths, 4), real_steps(lengths, 6), converted(stock, value=0)
    x[1][3, 0] = np.nan
    ours.compile(jit_compile=jit_compile)
    found = ours.predict_on_batch(pad(x, mask))
    assert np.isnan(found[1, 3:5]).all()
    for i in 0, 2:
        assert_row(found[i], *run_alone(whole(stock), x[i]), mask[i])
    assert all("only by attention" in x.reason for x in audit(ours, pad(x, mask)[::2]).layers)


class Checkpointed(own.Decodes):
    def call(self, x):
        from torch.utils.checkpoint import checkpoint

        return checkpoint(super().call, x, use_reentrant=False)


@only("torch")
def test_attention_that_runs_again_for_its_gradient(runs):
    assert_gradients(randomize(model_of(Checkpointed())))
    assert not runs


def test_stock_attention_under_a_mask_of_the_block(runs):
    block = own.Decodes()
    block.attention, block.window = kl.MultiHeadAttention(2, 2, dropout=0.5), 5
    stock = randomize(model_of(block))
    functions = keras.ops.einsum, keras.ops.softmax
    assert_alone(converted(stock, value=np.nan).predict_on_batch, stock, (9, 2, 4))
    assert set(runs) == {(True, 5)}
    assert (keras.ops.einsum, keras.ops.softmax) == functions
