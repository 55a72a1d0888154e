"""Where the TensorFlow op is emitted, and where it must not be."""

import logging
import shutil
import subprocess
import sys

import keras
import numpy as np
import pytest

from keras_seqops import kernels, layers, ops
from keras_seqops._layout import Kind, Layout, single
from keras_seqops._primitives.move import move
from keras_seqops.kernels import _abi, _choose
from keras_seqops.kernels._library import load
from tests import reference
from tests.frameworks import BACKEND, KERNELS_ON, assert_same, numpy

if BACKEND != "tensorflow" or not KERNELS_ON:
    pytest.skip("for TensorFlow with kernels", allow_module_level=True)

import tensorflow as tf

from keras_seqops._backends.tensorflow import tracing
from keras_seqops.kernels import _tensorflow

pytestmark = pytest.mark.sample(8)

X = np.arange(24, dtype="float32").reshape(4, 3, 2)
LENGTHS = np.array([2, 3, 0, 1], "int32")
LAST = reference.sequence_last(X, lengths=LENGTHS)


@pytest.fixture(autouse=True)
def default_mode_on_the_cpu():
    with kernels.use("auto"), tf.device("CPU"):
        yield


def small_model(**options):
    x, lengths = keras.Input((None, 2)), keras.Input((), dtype="int32")
    model = keras.Model([x, lengths], layers.SequenceLast()([keras.layers.Dense(1)(x), lengths]))
    model.compile("sgd", "mse", **options)
    return model


@pytest.mark.parametrize("steps_per_execution", [1, 2])
@pytest.mark.parametrize(
    ("mode", "jit_compile", "runs"),
    [("auto", False, 1), ("off", False, 0), ("auto", True, 0), ("always", True, 0)],
)
def test_the_op_runs_in_fit_but_never_under_xla(
    mode, jit_compile, runs, steps_per_execution, kernel_calls
):
    model = small_model(jit_compile=jit_compile, steps_per_execution=steps_per_execution)
    options = {"batch_size": 2, "verbose": 0}
    with kernels.use(mode):
        model.fit([X, LENGTHS], LAST[:, :1], epochs=3, **options)
        assert kernel_calls() == runs * 3 * 2 * 2  # epochs, batches, forward and gradient
        model.evaluate([X, LENGTHS], LAST[:, :1], **options)
        assert kernel_calls() == runs * 2
        model.predict([X, LENGTHS], **options)
        assert kernel_calls() == runs * 2
    assert model.jit_compile is jit_compile


@pytest.mark.parametrize(("mode", "runs"), [("auto", 0), ("always", 1)])
def test_only_always_reaches_a_function_of_the_user(mode, runs, kernel_calls):
    with kernels.use(mode):
        assert_same(tf.function(lambda x, n: ops.sequence_last(x, n))(X, LENGTHS), LAST)
    assert kernel_calls() == runs


def test_a_function_first_traced_in_fit_can_be_compiled_later():
    last = tf.function(
        lambda x: ops.sequence_last(x, LENGTHS), input_signature=[tf.TensorSpec(X.shape)]
    )
    model = keras.Sequential([keras.layers.Dense(2), keras.layers.Lambda(last, output_shape=(2,))])
    model.compile("sgd", "mse", jit_compile=False)
    model.fit(tf.data.Dataset.from_tensors((X, LAST)), verbose=0, shuffle=False)
    assert_same(tf.function(lambda x: last(x), jit_compile=True)(X), LAST)


def test_xla_rejects_a_trace_that_the_user_made_in_always():
    last = tf.function(
        lambda x: ops.sequence_last(x, LENGTHS), input_signature=[tf.TensorSpec(X.shape)]
    )
    with kernels.use("always"):
        concrete = last.get_concrete_function()
    with pytest.raises(tf.errors.InvalidArgumentError, match="SeqopsMove"):
        tf.function(lambda x: concrete(x), jit_compile=True)(X)


def test_the_shape_function():
    @tf.function(input_signature=[tf.TensorSpec((None, 5, 2)), tf.TensorSpec((None,), "int32")])
    def function(x, lengths):
        packed = ops.pack(x, lengths, size=7)
        return ops.sequence_reverse(x, lengths), ops.sequence_last(x, lengths), packed.values

    with kernels.use("always"):
        graph = function.get_concrete_function().graph
    assert [op.type for op in graph.get_operations()].count("SeqopsMove") == 3
    assert [tuple(y.shape) for y in graph.outputs] == [(None, 5, 2), (None, 2), (7, 2)]


def test_the_op_refuses_indices_that_do_not_fit():
    layout = Layout(Kind.LENGTHS, 4, (4, 3), tf.constant(LENGTHS[:2]))
    with pytest.raises(tf.errors.InvalidArgumentError, match="must fit the data"):
        move(tf.constant(X), layout, single(4))


def test_variables_jacobians_and_forward_mode():
    variable = tf.Variable(X)
    for mode in "auto", "off":
        with kernels.use(mode):
            with (
                tf.GradientTape() as tape,
                tf.autodiff.ForwardAccumulator(variable, tf.constant(X)) as forward,
            ):
                y = ops.sequence_last(variable, LENGTHS)
            assert_same(forward.jvp(y), LAST)
            assert_same(np.tensordot(numpy(tape.jacobian(y, variable)), X, 3), LAST)


def forward_over_reverse(function, x):
    with tf.autodiff.ForwardAccumulator(x, x) as forward:
        result = slope(function, x)
    return forward.jvp(result)


def tangent(function, x):
    with tf.autodiff.ForwardAccumulator(x, x) as forward:
        y = function(x)
    return forward.jvp(y)


def slope(function, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = tf.reduce_sum(function(x) ** 3)
    return tape.gradient(loss, x)


def reverse_over_reverse(function, x):
    return slope(lambda x: slope(function, x), x)


@pytest.mark.parametrize(
    ("derivative", "where"),
    [
        (tangent, "inside"),
        (tangent, "outside"),
        (forward_over_reverse, "inside"),
        (reverse_over_reverse, "outside"),
    ],
)
@pytest.mark.parametrize("op", ["sequence_reverse", "sequence_pool", "sequence_softmax"])
def test_other_derivatives_and_a_graph(op, derivative, where):
    def function(x):
        return getattr(ops, op)(x, LENGTHS)

    x = tf.sin(tf.constant(X))
    with kernels.use("off"):
        expected = derivative(function, x)
    with kernels.use("always"):
        if where == "inside":
            found = tf.function(lambda x: derivative(function, x), autograph=False)(x)
        else:
            found = derivative(tf.function(function), x)
    assert_same(found, numpy(expected), 1e-4)


def test_without_a_way_to_see_tangents_no_kernel_runs(monkeypatch, kernel_calls):
    monkeypatch.delattr(sys.modules["tensorflow.python.eager.forwardprop_util"], "pack_tangents")
    assert_same(ops.sequence_last(X, LENGTHS), LAST)
    assert kernel_calls() == 0


@pytest.mark.parametrize("mode", ["off", "auto", "always"])
def test_in_a_dataset(mode):
    def prepare(x, lengths):
        values, offsets = ops.pack(x, lengths)
        return layers.SequenceReverse(packed=True)([values, offsets]), offsets

    with kernels.use(mode):
        batches = tf.data.Dataset.from_tensor_slices((X, LENGTHS)).batch(3).map(prepare, 2)
    for batch, part in zip(batches, [np.s_[:3], np.s_[3:]], strict=True):
        reversed_x = reference.sequence_reverse(X[part], lengths=LENGTHS[part])
        assert_same(batch, reference.pack(reversed_x, lengths=LENGTHS[part]))


def test_gpu_tensors_take_the_portable_path_if_cuda_cannot_run(monkeypatch, kernel_calls, caplog):
    monkeypatch.setattr(_tensorflow, "device_of", lambda x: "cuda")
    monkeypatch.setitem(vars(load("tensorflow")), "gpu_problem", "No CUDA.")
    _choose._warn_once.cache_clear()
    with caplog.at_level(logging.WARNING, "keras_seqops"):
        for _ in range(2):
            assert_same(ops.sequence_last(X, LENGTHS), LAST)
    assert (kernel_calls(), caplog.text.count("No CUDA.")) == (0, 1)
    with kernels.use("always"), pytest.raises(RuntimeError, match="No CUDA"):
        ops.sequence_last(X, LENGTHS)


@pytest.mark.skipif(not load("tensorflow").manifest.architectures, reason="built without nvcc")
def test_a_cuda_build_registers_a_gpu_kernel_and_brings_its_own_runtime():
    from tensorflow.python.framework.kernels import get_registered_kernels_for_op

    for family in _abi.FAMILIES:
        registered = get_registered_kernels_for_op(f"Seqops{family}").kernel
        assert sorted(kernel.device_type for kernel in registered) == ["CPU", "GPU"]
    # TensorFlow exports stubs of CUDA's functions, which would take the place of missing ones.
    command = [shutil.which("nm"), "-D", "--undefined-only", load("tensorflow").path]
    assert (
        "cuda"
        not in subprocess.run(command, capture_output=True, text=True, check=True).stdout.lower()
    )


def test_cpu_scopes_and_datasets_are_not_on_the_gpu(monkeypatch):
    monkeypatch.setattr(tracing, "sees_gpu", lambda: True)
    seen = [tracing.on_gpu()]

    def look(x):
        seen.append(tracing.on_gpu())
        return x

    with tf.device(None):
        tf.data.Dataset.range(1).map(look)
        tf.function(look).get_concrete_function(tf.TensorSpec(()))
    assert seen == [False, False, True]


def test_the_gradient_runs_on_the_device_of_its_forward_op():
    @tf.function
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            with tf.device("CPU:7"):
                y = ops.sequence_last(x, LENGTHS)
        return tape.gradient(y, x)

    with kernels.use("always"):
        nodes = gradient.get_concrete_function(tf.TensorSpec(X.shape)).graph.get_operations()
    assert [node.device[-5:] for node in nodes if node.type == "SeqopsMove"] == ["CPU:7"] * 2
