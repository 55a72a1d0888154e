"""JAX lowers programs for CUDA without one. Only the plugin's answers are made up."""

import functools
import types

import keras
import numpy as np
import pytest
from keras import layers as kl

from keras_seqops import kernels, stream, unpad
from keras_seqops._primitives.attention import variable
from tests.frameworks import BACKEND, ON_GPU
from tests.models.architectures import ON_FLOATS, ON_TOKENS

if BACKEND != "jax" or ON_GPU:
    pytest.skip("for JAX without a GPU", allow_module_level=True)

import jax
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental import rnn
from jax.interpreters import mlir

pytestmark = pytest.mark.sample(12)

POLICIES = "float32", "mixed_bfloat16", "mixed_float16"
LAYERS = {
    "lstm": lambda: kl.LSTM(8),
    "lstm with states": lambda: kl.LSTM(8, return_sequences=True, return_state=True),
    "both ways": lambda: kl.Bidirectional(kl.LSTM(8, dropout=0.1)),
    "gru without bias": lambda: kl.GRU(8, use_bias=False),
    "attention": lambda: lambda x: kl.MultiHeadAttention(2, 8)(x, x, use_causal_mask=True),
}
IDS = np.ones((3, 6), "int32")


@pytest.fixture(autouse=True)
def cuda(monkeypatch):
    if rnn.gpu_rnn is None:
        pytest.skip("this jaxlib has no binding for cuDNN")
    sizes = "compute_rnn_workspace_reserve_space_sizes"
    monkeypatch.setattr(rnn.gpu_rnn, sizes, lambda *_: (64, 64), raising=False)
    plugin = types.SimpleNamespace(build_rnn_descriptor=lambda *_: b"")
    for primitive, name in (
        (rnn.rnn_fwd_p, "_rnn_fwd_lowering"),
        (rnn.rnn_bwd_p, "_rnn_bwd_lowering"),
    ):
        if lowering := getattr(rnn.gpu_rnn, name, None):
            mlir.register_lowering(primitive, functools.partial(lowering, plugin, "cu"), "cuda")
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(cudnn, "check_is_flash_attention", lambda *_, **__: None)
    monkeypatch.setattr(variable, "has_passed", lambda *_: True)
    with kernels.use("auto"):
        yield
    keras.config.set_dtype_policy("float32")


def on_cuda(monkeypatch, function, *arguments):
    with monkeypatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def training_step(model):
    def loss(values, others, x):
        ys, _ = model.stateless_call(values, others, x, training=True)
        return sum(y.astype("float32").sum() for y in keras.tree.flatten(ys))

    variables = model.trainable_variables, model.non_trainable_variables
    return functools.partial(jax.grad(loss), *([x.value for x in own] for own in variables))


def with_layer(name):
    x = keras.Input((None,), dtype="int32")
    return keras.Model(x, LAYERS[name]()(kl.Embedding(10, 8, mask_zero=True)(x)))


@pytest.mark.parametrize("policy", POLICIES[:2])
@pytest.mark.parametrize("name", [*ON_TOKENS, *ON_FLOATS])
def test_a_training_step_lowers_and_never_calls_the_host(name, policy, monkeypatch):
    keras.config.set_dtype_policy(policy)
    if name in ON_TOKENS:
        model, x = unpad(ON_TOKENS[name](), size=12), IDS
    else:
        model, x = unpad(ON_FLOATS[name](), value=0, size=12), np.ones((3, 6, 3), "float32")
    text = on_cuda(monkeypatch, training_step(model), x)
    assert "callback" not in text
    assert "seqops" not in text.lower().replace("keras_seqops", "")


@pytest.mark.sample(len(LAYERS) * len(POLICIES))
@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("name", LAYERS)
def test_cudnn_is_asked_only_for_what_it_takes(name, policy, monkeypatch):
    keras.config.set_dtype_policy(policy)
    text = on_cuda(monkeypatch, training_step(unpad(with_layer(name))), IDS)
    assert ("cudnn_rnn" in text) == (policy == "float32" and name not in list(LAYERS)[-2:])
    assert ("cudnn$fmha" in text) == (policy != "float32" and name == "attention")


@pytest.mark.parametrize("policy", POLICIES[:2])
def test_a_stream_lowers(policy, monkeypatch):
    keras.config.set_dtype_policy(policy)
    step = stream(with_layer("lstm"))
    given = [IDS, IDS[:, 0], np.zeros(3, bool), step.initial_state(3)]
    assert "callback" not in on_cuda(monkeypatch, lambda x: step(x), given)


@pytest.mark.parametrize(("name", "policy"), [("lstm", "float32"), ("attention", "mixed_float16")])
def test_an_export_that_is_made_beside_a_gpu_asks_for_no_cudnn(name, policy, monkeypatch):
    keras.config.set_dtype_policy(policy)
    model = unpad(with_layer(name))
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    exported = jax.export.export(jax.jit(lambda x: model(x)), platforms=["cpu"])(IDS)
    assert "cudnn" not in exported.mlir_module()
