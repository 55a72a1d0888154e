"""What would run on a GPU or TPU, and with which arguments. Plain code stands in for kernels."""

import types

import numpy as np
import pytest

from keras_seqops import kernels, ops
from keras_seqops._backends import loops, tracing
from keras_seqops._backends.base.loops import Shapes
from keras_seqops._primitives.attention import variable
from tests.frameworks import BACKEND, numpy, once_per_backend, only, tensor

pytestmark = once_per_backend
OFFSETS = np.int32([0, 3, 3, 8])
X = np.random.default_rng(0).normal(size=(9, 2, 8)).astype("float16")


def flash_on_torch(query, key, value, ours, theirs, longest, _, scale, window_size):
    """As torch documents it. Rows of no sequence are left unwritten."""
    import torch

    assert ours.dtype == theirs.dtype == torch.int32
    assert longest >= ours.diff().max()
    parts = [query[: ours[0]]]
    for i in range(len(ours) - 1):
        q, k, v = (
            query[ours[i] : ours[i + 1]],
            *(x[theirs[i] : theirs[i + 1]] for x in (key, value)),
        )
        scores = torch.einsum("qhf,khf->hqk", q.float(), k.float()) * scale
        if window_size == (-1, 0):
            scores = scores + torch.full_like(scores, -torch.inf).triu(1)
        parts.append(torch.einsum("hqk,khf->qhf", scores.softmax(-1), v.float()).to(q.dtype))
    return torch.cat([*parts, torch.full_like(query[ours[-1] :], torch.nan)])


def require_within(lengths, width):
    assert 0 < lengths.min() <= lengths.max() <= width


@pytest.fixture
def gpu(monkeypatch):
    """Notes the calls of the kernel. Its `gain` spoils it."""
    found = types.SimpleNamespace(calls=0, gain=1)
    if BACKEND == "torch":
        module = pytest.importorskip("torch.nn.attention.varlen")
        name, kernel = "varlen_attn", flash_on_torch
    else:
        import jax

        module, name, stock = jax.nn, "dot_product_attention", jax.nn.dot_product_attention

        def kernel(*parts, **options):
            assert parts[0].shape[1] % 2 == 0
            jax.debug.callback(require_within, options["query_seq_lengths"], parts[0].shape[1])
            parts = [x.astype("float32") for x in parts]
            return stock(*parts, **{**options, "implementation": "xla"}).astype("float16")

    def noted(*parts, **options):
        if BACKEND == "jax" and options.get("implementation") != "cudnn":
            return stock(*(x.astype("float32") for x in parts), **options)
        found.calls += 1
        return kernel(*parts, **options) * found.gain

    monkeypatch.setattr(module, name, noted)
    monkeypatch.setattr(loops, "shapes", lambda x: Shapes.NO_LOOP)
    monkeypatch.setattr(tracing, "fuses_attention", lambda x: True)
    variable.has_passed.cache_clear()
    with kernels.use("auto"):
        yield found
    variable.has_passed.cache_clear()


def assert_attends(x, causal=False):
    found = numpy(ops.sequence_attention(*[tensor(x)] * 3, offsets=OFFSETS, causal=causal))
    expected = np.zeros(x.shape)
    for row in range(8):
        start = OFFSETS[row >= OFFSETS][-1]
        seen = x[start : row + 1 if causal else OFFSETS[row < OFFSETS][0]].astype("float64")
        weights = np.exp(np.einsum("hf,khf->kh", x[row], seen) / 8**0.5)
        expected[row] = np.einsum("kh,khf->hf", weights / weights.sum(0), seen)
    np.testing.assert_allclose(found, expected, atol=2e-2)


@only("torch", "jax")
@pytest.mark.parametrize("causal", [False, True])
def test_half_precision_takes_the_frameworks_kernel_after_one_check(gpu, causal):
    for calls in 2, 3:
        assert_attends(X, causal)
        assert gpu.calls == calls


@only("torch", "jax")
def test_a_kernel_that_fails_its_check_is_not_used(gpu, caplog):
    gpu.gain = 1.2
    assert_attends(X)
    assert gpu.calls == 1
    assert "failed a check" in caplog.text


@only("torch", "jax")
def test_long_sequences_have_a_check_of_their_own(gpu):
    for length, calls in (100, 2), (200, 4), (130, 5):
        x = tensor(np.ones((length, 1, 8), "float16"))
        ops.sequence_attention(x, x, x, offsets=np.int32([0, length]))
        assert gpu.calls == calls


@only("jax")
def test_cudnn_gets_no_length_beyond_the_width(gpu):
    import jax

    def attend(offsets):
        return ops.sequence_attention(*[tensor(X)] * 3, offsets=offsets, longest=4)

    found = numpy(jax.jit(attend)(OFFSETS))
    assert np.isnan(found).any((1, 2)).tolist() == [False] * 3 + [True] * 5 + [False]
    assert gpu.calls == 2


@only("torch", "jax")
def test_other_calls_run_padded(gpu):
    assert_attends(X.astype("float32"))
    with kernels.use("off"):
        assert_attends(X)
    x = tensor(X)
    ops.sequence_attention(x, x, x, offsets=OFFSETS, window=2)
    ops.sequence_attention(x, x, x, offsets=OFFSETS, dropout=0.5, seed=0)
    assert gpu.calls == 0


@only("jax")
def test_a_tpu_gets_no_fused_attention_that_would_share_one_mask(monkeypatch):
    monkeypatch.setattr("jax.default_backend", lambda: "tpu")
    assert not tracing.fuses_attention(tensor(X))
    assert loops.shapes(tensor(X)) is Shapes.NO_LOOP


@only("tensorflow")
def test_a_tpu_is_no_cpu(monkeypatch):
    monkeypatch.setattr(
        "tensorflow.config.get_visible_devices", lambda kind: ["x"] * (kind == "TPU")
    )
    assert loops.shapes(tensor(X)) is Shapes.NO_LOOP
