"""The attention kernel, against the plain loop and the portable path."""

import ctypes
import subprocess

import keras
import numpy as np
import pytest

from keras_seqops import kernels, ops, unpad
from keras_seqops.kernels import _abi
from keras_seqops.kernels._cache import CXX_FLAGS, SOURCES
from keras_seqops.kernels._library import load
from tests import processes, reference
from tests.frameworks import BACKEND, KERNELS_ON, assert_same, numpy, only, tensor, vjp

pytestmark = [
    pytest.mark.skipif(BACKEND != "jax" and not KERNELS_ON, reason="the kernels are off"),
    pytest.mark.sample(8),
]
natively = pytest.mark.parametrize("device", ["native"], indirect=True)
if BACKEND == "jax":
    import jax
elif BACKEND == "torch":
    import torch
elif BACKEND == "tensorflow":
    import tensorflow as tf


@pytest.fixture(autouse=True)
def kernels_always():
    with kernels.use("always"), keras.device("cpu"):
        yield


def draw(seed):
    """Queries, keys and values in one vector. Rows after the sequences hold NaN."""
    rng = np.random.default_rng(seed)
    heads, features, value_features = rng.integers(1, 4), *rng.choice([1, 7, 16, 33], 2)
    lengths = rng.choice([0, 1, 8, 15, 16, 17, 41], (2, 4))
    ours, theirs = np.pad(lengths.cumsum(1), [(0, 0), (1, 0)]).astype("int32")
    theirs = theirs if seed % 2 else ours
    parts = []
    for offsets, columns in (ours, features), (theirs, features), (theirs, value_features):
        parts.append(rng.normal(size=(offsets[-1] + 2, heads, columns)).astype("float32"))
        parts[-1][offsets[-1] :] = np.nan
    ends = np.cumsum([part.size for part in parts]).tolist()
    options = {"causal": seed % 3 == 1, "window": [None, 1, 5, None, 20][seed % 5]}

    def attend(x, **more):
        query, key, value = (
            keras.ops.reshape(x[end - part.size : end], part.shape)
            for part, end in zip(parts, ends, strict=True)
        )
        return ops.sequence_attention(
            query, ops.Packed(key, theirs), value, offsets=ours, **options, **more
        )

    expected = reference.sequence_attention(
        *parts, {"offsets": ours}, {"offsets": theirs}, **options
    )
    return attend, np.concatenate([part.ravel() for part in parts]), expected


def check(seed, kernel_calls):
    attend, x, expected = draw(seed)
    cotangent = np.random.default_rng(seed).normal(size=expected.shape).astype("float32")
    assert_same(attend(tensor(x)), expected, 1e-5)
    options = {"dropout": 0.3, "seed": seed} if seed % 4 == 3 else {}
    results = {}
    for mode in "always", "off":
        with kernels.use(mode):
            results[mode] = numpy(vjp(lambda x: attend(x, **options), *tensor([x, cotangent])))
    assert kernel_calls() == 3
    assert_same(results["always"], results["off"], 2e-5)


@natively
@pytest.mark.parametrize("seed", range(3, {"jax": 5, "tensorflow": 23}.get(BACKEND, 63)))
def test_results_and_gradients(seed, device, kernel_calls):
    check(seed, kernel_calls)


@only("torch")
@pytest.mark.slow
@natively
@pytest.mark.parametrize("floats", [4, 8])
def test_the_forms_for_other_cpus(floats, device, tmp_path, monkeypatch):
    checks = ["-O1", "-fsanitize=undefined", "-fno-sanitize-recover", "-fopenmp-simd"]
    flags = [*CXX_FLAGS, *checks, f"-DSEQOPS_VECTOR_FLOATS={floats}", "-shared"]
    subprocess.run(["g++", *flags, SOURCES / "attention.cc", "-o", tmp_path / "a.so"], check=True)
    library, calls = ctypes.CDLL(str(tmp_path / "a.so")), []

    def counted(entry):
        return lambda *arguments: calls.append(entry) or entry(*arguments)

    for family in "Attention", "AttentionGradient":
        entry = library[f"seqops_cpu_{_abi.entry_name(family)}"]
        monkeypatch.setitem(load("torch").on_cpu, family, counted(entry))
    for seed in range(30):
        calls.clear()
        check(seed, calls.__len__)


def test_threads_change_no_bit(kernel_calls):
    """The batch is worth several threads, and a head by itself is not."""
    x = np.random.default_rng(0).normal(size=(64 * 40, 4, 16)).astype("float32")

    def run(x):
        offsets, x = np.arange(0, len(x) + 1, 64), tensor(x)
        return numpy(vjp(lambda x: ops.sequence_attention(x, x, x, offsets=offsets), x, x))

    assert_same(tuple(part[-64:, 3:] for part in run(x)), run(x[-64:, 3:].copy()))
    assert kernel_calls() == 4


def test_scores_far_apart():
    query = np.array([[[100.0]], [[-100.0]]], "float32")
    key, value = np.array([[[[30.0]], [[-30.0]]], [[[1.0]], [[2.0]]]], "float32")
    assert_same(ops.sequence_attention(query, key, value, offsets=[0, 2]), value)


X = np.random.default_rng(0).normal(size=(7, 2, 3)).astype("float32")


def packed(x):
    return ops.sequence_attention(x, x, x * 2, offsets=[0, 3, 7], causal=True)


def alone(x):
    """The same, in plain ops that any transform can see through."""
    results = []
    for part in x[:3], x[3:]:
        scores = keras.ops.einsum("qhf,khf->hqk", part, part) / 3**0.5
        weights = keras.ops.softmax(scores - 1e9 * tensor(1 - np.tri(len(part), dtype="float32")))
        results.append(keras.ops.einsum("hqk,khf->qhf", weights, part * 2))
    return keras.ops.concatenate(results)


@only("torch")
def test_a_second_derivative_on_torch(kernel_calls):
    def second(attend):
        x = tensor(X).requires_grad_()
        (slope,) = torch.autograd.grad(attend(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    assert_same(second(packed), second(alone), 1e-3)
    assert kernel_calls()


@only("tensorflow")
@pytest.mark.parametrize(
    ("mode", "in_graph"), [("reverse", False), ("reverse", True), ("forward", False)]
)
def test_a_second_derivative_on_tensorflow(mode, in_graph, kernel_calls):
    def second(attend, x):
        def slope(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                loss = tf.reduce_sum(attend(x) ** 2)
            return tape.gradient(loss, x)

        if mode == "reverse":
            return vjp(slope, x, x)[1]
        with tf.autodiff.ForwardAccumulator(x, x) as accumulator:
            result = slope(x)
        return accumulator.jvp(result)

    ours = tf.function(second, autograph=False) if in_graph else second
    assert_same(ours(packed, tensor(X)), second(alone, tensor(X)), 1e-3)
    assert bool(kernel_calls()) == (mode == "reverse")


@only("tensorflow")
def test_shapes_that_a_graph_learns_too_late_are_refused():
    @tf.function(input_signature=[tf.TensorSpec((None, 2, 3))] * 2)
    def attend(key, value):
        return ops.sequence_attention(X, ops.Packed(key, [0, 3, 7]), value, offsets=[0, 3, 7])

    assert attend.get_concrete_function().output_shapes == X.shape
    with pytest.raises(tf.errors.InvalidArgumentError):
        attend(X, X[:5])


@only("jax")
@pytest.mark.parametrize("name", ["hessian", "vmap", "checkpoint", "shard_map"])
def test_transforms_on_jax(name):
    def transformed(attend):
        def loss(x):
            return (attend(x) ** 2).sum()

        if name == "hessian":
            return jax.jvp(jax.grad(loss), (X,), (X,))[1]
        if name == "vmap":
            return jax.vmap(jax.grad(loss))(np.stack([X, -2 * X]))
        if name == "checkpoint":
            return jax.grad(jax.checkpoint(loss))(X)
        mesh, rows = (
            jax.sharding.Mesh(jax.devices()[:1], "rows"),
            jax.sharding.PartitionSpec("rows"),
        )
        return jax.shard_map(attend, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)(X)

    assert_same(jax.jit(lambda: transformed(packed))(), transformed(alone), 1e-3)


@only("jax")
def test_a_trace_that_ran_the_kernel_exports_without_it(kernel_calls):
    function = jax.jit(jax.grad(lambda x: (packed(x) ** 2).sum()))
    expected = numpy(function(X))
    assert kernel_calls() == 2
    assert_same(jax.export.export(function)(X).call(X), expected, 1e-4)
    assert kernel_calls() == 0


TWO_DEVICES = """
import jax, numpy as np
from keras_seqops import ops

x = np.random.default_rng(0).normal(size=(4, 5, 2, 3)).astype("float32")
function = jax.jit(jax.grad(lambda x: (ops.sequence_attention(x, x, x, [5, 0, 2, 3]) ** 2).sum()))
mesh = jax.sharding.Mesh(jax.devices(), "batch")
shared = jax.device_put(x, jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("batch")))
print(["seqops_xla" in function.lower(given).as_text() for given in (x, shared)])
np.testing.assert_allclose(function(shared), function(x), 1e-4, 1e-5)
"""


@only("jax")
@pytest.mark.slow
def test_several_devices_take_the_portable_path():
    settings = {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    output = processes.run("-c", TWO_DEVICES, KERAS_SEQOPS_KERNELS="always", **settings)
    assert "[True, False]" in output


def test_a_converted_model_trains_alike(kernel_calls):
    x = np.random.default_rng(0).normal(size=(3, 6, 4)).astype("float32")
    x[1, 2:] = x[2] = 0
    inputs = keras.Input((None, 4))
    steps = keras.layers.MultiHeadAttention(2, 3)(inputs, inputs)
    model = keras.Model(inputs, keras.layers.GlobalAveragePooling1D()(steps))
    start, weights = model.get_weights(), {}
    for mode in "always", "off":
        model.set_weights(start)
        converted = unpad(model, value=0)
        converted.compile(keras.optimizers.SGD(1.0), "mse")
        with kernels.use(mode):
            converted.train_on_batch(x, np.ones((3, 4), "float32"))
        weights[mode] = tuple(model.get_weights())
    assert kernel_calls() >= 2
    assert_same(weights["always"], weights["off"], 1e-5)


@only("torch")
def test_long_sequences_go_to_torch_s_own_kernel_if_it_can_take_them(kernel_calls):
    x = np.ones((1025, 1, 2), "float32")
    for offsets, window, calls in ([0, 1025], None, 0), ([0, 1025], 9, 1), ([0, 1, 1025], None, 1):
        assert_same(ops.sequence_attention(x, x, x, offsets=offsets, window=window), x, 1e-5)
        assert kernel_calls() == calls
