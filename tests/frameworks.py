"""Autodiff and compilers of the active backend behind one set of names."""

import os
import sys
from importlib.metadata import entry_points

import keras
import numpy as np
import pytest

BACKEND = keras.config.backend()
IS_OLDEST_KERAS = keras.__version__.startswith("3.12.")
KERNELS_ON = BACKEND in ("tensorflow", "torch") and os.getenv("KERAS_SEQOPS_KERNELS") != "off"

if BACKEND == "tensorflow":
    import tensorflow as tf
elif BACKEND == "jax":
    import jax
elif BACKEND == "torch":
    import torch

IS_PRETEND_CUDA = "tests.devices.pretend_cuda" in sys.modules
if BACKEND == "torch":
    ON_GPU = IS_PRETEND_CUDA or torch.cuda.is_available()
elif BACKEND == "tensorflow":
    ON_GPU = bool(tf.config.get_visible_devices("GPU"))
else:  # asking JAX would start it before its flags are set
    ON_GPU = BACKEND == "jax" and any("cuda" in x.name for x in entry_points(group="jax_plugins"))

# "graph" has every size unknown; the others need static shapes.
ALL_COMPILERS = {"tensorflow": ["graph", "xla"], "jax": ["jit"], "torch": ["compile"]}.get(
    BACKEND, []
)
if BACKEND == "torch" and (IS_OLDEST_KERAS or IS_PRETEND_CUDA):
    ALL_COMPILERS = []  # the ops of that Keras break the graph, and so does that device
STATIC_COMPILER = ALL_COMPILERS[-1:]
# XLA and torch.compile never see a kernel, so one of the two runs of a backend covers them.
COMPILERS = [c for c in ALL_COMPILERS if c == "graph" or not KERNELS_ON]


def only(*backends):
    reason = f"for {' and '.join(backends)}"
    return pytest.mark.skipif(BACKEND not in backends, reason=reason)


needs_autodiff = only("tensorflow", "jax", "torch")
reads_ops = only("tensorflow", "jax", "torch")
needs_kernels = pytest.mark.skipif(not KERNELS_ON, reason="the kernels are not in use")
once_per_backend = pytest.mark.skipif(
    BACKEND in ("tensorflow", "torch") and not (KERNELS_ON or ON_GPU),
    reason="covered by the run with kernels",
)
on_a_cpu = pytest.mark.skipif(ON_GPU, reason="an accelerator takes another path")


def tensor(x):
    def convert(array):
        if BACKEND == "torch" and array.dtype.name in ("uint16", "uint32", "uint64"):
            return torch.from_numpy(array.copy())  # Keras would widen these
        return keras.ops.convert_to_tensor(array, array.dtype.name)

    return keras.tree.map_structure(convert, x)


def numpy(x):
    if isinstance(x, (tuple, list)):
        return tuple(numpy(part) for part in x)
    return x if isinstance(x, np.ndarray) else keras.ops.convert_to_numpy(x)


def show(x):
    return numpy(x).tolist()


def first(result):
    return result[0] if isinstance(result, (tuple, list)) else result


def assert_same(actual, expected, tolerance=0.0):
    """Equal in shape, dtype and value. Without a tolerance, signs of zeros count too."""
    if isinstance(expected, tuple):
        for part, expected_part in zip(actual, expected, strict=True):
            assert_same(part, expected_part, tolerance)
        return
    actual, expected = numpy(actual), numpy(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if "float" not in expected.dtype.name:
        np.testing.assert_array_equal(actual, expected)
        return
    actual, expected = actual.astype("float64"), expected.astype("float64")
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
    if not tolerance:
        zeros = expected == 0
        np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]))


def vjp(function, x, cotangent):
    """`function(x)` and the gradient of its first output. It can be differentiated again."""
    if BACKEND == "tensorflow":
        with tf.GradientTape() as tape:
            tape.watch(x)
            result = function(x)
        gradient = tape.gradient(first(result), x, cotangent)
        assert not isinstance(gradient, tf.IndexedSlices)
        return result, gradient
    if BACKEND == "jax":

        def with_result(x):
            result = function(x)
            return first(result), result

        _, pull_back, result = jax.vjp(with_result, x, has_aux=True)
        return result, pull_back(cotangent)[0]
    nested = x.requires_grad
    x = x if nested else x.detach().requires_grad_()
    result = function(x)
    return result, torch.autograd.grad(first(result), x, cotangent, create_graph=nested)[0]


def value_and_gradients(function, x, weights, compiler="eager"):
    """`function(x)` gives a scalar and more. This gives the more, and the scalar's gradients."""
    if BACKEND == "jax":

        def stateless(x, values):
            with keras.StatelessScope(zip(weights, values, strict=True), collect_losses=True):
                return function(x)

        values = [weight.value for weight in weights]
        both = jax.grad(stateless, (0, 1), has_aux=True)
        (by_x, by_weights), more = (both if compiler == "eager" else jax.jit(both))(x, values)
    elif BACKEND == "tensorflow":

        def both(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                value, more = function(x)
            given = [x, *(weight.value for weight in weights)]
            found = tape.gradient(value, given, unconnected_gradients="zero")
            return more, list(map(tf.convert_to_tensor, found))

        more, (by_x, *by_weights) = compiled(both, compiler, unknown=0)(x)
    else:
        value, more = function(x := x.detach().requires_grad_())
        given = [x, *(weight.value for weight in weights)]
        by_x, *by_weights = torch.autograd.grad(value, given, materialize_grads=True)
    return numpy(more), numpy(by_x), numpy(by_weights)


def compiled(function, compiler, torch_backend="aot_eager", unknown=2):
    """On TensorFlow, the first `unknown` axes of each argument have no size while tracing."""
    if compiler == "eager":
        return function
    if compiler == "jit":
        return jax.jit(function)
    if compiler == "compile":
        torch.compiler.reset()
        return torch.compile(function, fullgraph=True, backend=torch_backend)
    traced = tf.function(lambda *a: function(*a), jit_compile=compiler == "xla", autograph=False)

    def with_unknown_sizes(*arguments):
        specs = tf.nest.map_structure(
            lambda x: tf.TensorSpec([None] * min(x.ndim, unknown) + x.shape[unknown:], x.dtype),
            arguments,
        )
        return traced.get_concrete_function(*specs)(*arguments)

    return with_unknown_sizes


def compiled_vjp(function, compiler, x, cotangent, *arguments, unknown=2):
    """`vjp` of `function(x, *arguments)`, with the arguments traced too."""
    if compiler == "compile":
        function = compiled(function, compiler)
        return vjp(lambda x: function(x, *arguments), x, cotangent)

    def both(x, cotangent, *arguments):
        return vjp(lambda x: function(x, *arguments), x, cotangent)

    return compiled(both, compiler, unknown=unknown)(x, cotangent, *arguments)


def has_64_bits():
    mode = getattr(keras.config, "x64_mode", None)
    return BACKEND != "jax" if mode is None else mode() != "off"


def keras_mask(x):
    """The Keras mask of `x`, as the next layer would get it."""

    class Probe(keras.layers.Layer):
        def call(self, x, mask=None):
            seen.append(mask)
            return x

        def compute_mask(self, x, previous_mask):
            return None

    seen = []
    Probe(autocast=False)(x)
    return seen[-1]
