"""What would run on a GPU or TPU, and with which arguments. Plain code stands in for kernels."""

import types

import keras
import numpy as np
import pytest
from keras import layers as kl

from keras_seqops import kernels, ops, unpad
from keras_seqops._backends import loops, tracing
from keras_seqops._backends.base.loops import Shapes
from keras_seqops._primitives.attention import variable
from tests.frameworks import BACKEND, IS_OLDEST_KERAS, numpy, once_per_backend, only, tensor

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
            assert options["query_seq_lengths"].min() > 0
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


@only("torch")
@pytest.mark.skipif(IS_OLDEST_KERAS, reason="the loop of its own RNN waits at each step")
def test_a_batch_waits_for_its_device_once(monkeypatch):
    from torch.overrides import TorchFunctionMode

    x = keras.Input((None,), dtype="int32")
    y = kl.Conv1D(4, 3, 2, "same")(kl.Conv1D(4, 2)(kl.Embedding(9, 4, mask_zero=True)(x)))
    y = kl.Bidirectional(kl.GRU(2, return_sequences=True))(kl.MultiHeadAttention(2, 2)(y, y))
    model, waits = unpad(keras.Model(x, kl.GlobalMaxPooling1D()(y))), []
    monkeypatch.setattr(loops, "shapes", lambda x: Shapes.NO_LOOP)
    monkeypatch.setattr(tracing, "masks_cost_cudnn", lambda x: True)
    stock = tracing.host_values
    monkeypatch.setattr(tracing, "host_values", lambda x, wait: stock(x, wait) if wait else None)

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, _, args=(), kwargs=None):
            names = "item", "tolist", "numpy", "__int__", "__bool__", "__index__", "nonzero"
            waits.extend([function.__name__] * (function.__name__ in names))
            return function(*args, **kwargs or {})

    ids = tensor(np.int32([[1, 2, 3, 4, 5], [0, 1, 2, 3, 0]]))
    with kernels.use("off"), Watch():
        model(ids)
    assert waits == ["tolist"]
