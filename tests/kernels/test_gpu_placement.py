"""What our TensorFlow graphs would copy from a GPU, read from the registry of kernels."""

import functools

import pytest

from keras_seqops import kernels, ops
from keras_seqops._backends import loops
from keras_seqops._backends.base.loops import Shapes
from keras_seqops.kernels._library import Library, load
from tests import cases
from tests.frameworks import BACKEND, KERNELS_ON, assert_same, compiled_vjp, first, tensor

if BACKEND != "tensorflow" or not KERNELS_ON:
    pytest.skip("for TensorFlow with kernels", allow_module_level=True)

import tensorflow as tf
from tensorflow.python.framework.kernels import get_registered_kernels_for_op

from keras_seqops._backends.tensorflow import tracing

BATCH, TIME = 16, 40
pytestmark = pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="has no GPU kernels")


@pytest.fixture(autouse=True)
def as_if_on_a_gpu(monkeypatch):
    monkeypatch.setattr(tracing, "sees_gpu", lambda: True)
    monkeypatch.setattr(Library, "gpus", [])
    monkeypatch.setitem(vars(load("tensorflow")), "gpu_problem", None)


@functools.cache
def gpu_kernels(op_type):
    found = get_registered_kernels_for_op(op_type).kernel
    return [k for device in ("GPU", "DEFAULT") for k in found if k.device_type == device]


def on_host(node, arguments, tensors):
    """For each of a node's input or output `tensors`, whether it lies in host memory."""
    for kernel in gpu_kernels(node.type):
        if not kernel.label and all(
            node.get_attr(rule.name).as_datatype_enum in rule.allowed_values.list.type
            for rule in kernel.constraint
        ):
            names = []
            for argument in arguments:
                count = node.get_attr(argument.number_attr) if argument.number_attr else 1
                names += [argument.name] * count
            if len(names) != len(tensors):  # a list of mixed types, as IdentityN has
                return [x.dtype == tf.int32 for x in tensors]
            return [name in kernel.host_memory_arg for name in names]
    return [True] * len(tensors)


def copies_to_host(graph):
    """The consumer and the size of each tensor that would go from the device to the host."""
    host, copies = {}, []
    for node in graph.get_operations():
        if node.type in ("Placeholder", "Const", "StatelessWhile", "While"):
            host |= {y.ref(): node.type == "Const" or y.dtype == tf.int32 for y in node.outputs}
            if "While" in node.type:
                copies.append(("the condition of a loop", 1))
                for name in "cond", "body":
                    inner = graph._get_function(node.get_attr(name).name).graph
                    copies += copies_to_host(inner)
            continue
        wanted = on_host(node, node.op_def.input_arg, node.inputs)
        for x, needs_host in zip(node.inputs, wanted, strict=True):
            if needs_host and not host[x.ref()]:
                copies.append((f"{node.type} of {x.dtype.name}", x.shape.num_elements()))
        places = on_host(node, node.op_def.output_arg, node.outputs)
        host |= {y.ref(): place for y, place in zip(node.outputs, places, strict=True)}
    return copies


def graphs(case):
    """With the gradient, as a step of Keras and as a function of the user."""
    for name in "one_step_on_data", "function":

        def function(x, tensors):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = first(case.call(ops, x, tensors))
            return y, tape.gradient(y, x, y)

        function.__name__ = name
        traced = tf.function(function, autograph=False)
        yield traced.get_concrete_function(*tensor([case.x, case.tensors])).graph


def variants(op, layout):
    for seed in range({"sequence_pool": len(cases.POOL_MODES), "sequence_align": 2}.get(op, 1)):
        yield cases.draw(op, layout, seed, shape=(BATCH, TIME, 4), sized=True)


def test_a_copy_can_be_seen():
    count = tf.function(lambda mask: tf.reduce_sum(tf.cast(mask, tf.int32), 1))
    graph = count.get_concrete_function(tf.TensorSpec((BATCH, TIME), tf.bool)).graph
    assert copies_to_host(graph) == [("Sum of int32", BATCH * TIME)]


@pytest.mark.parametrize(("op", "layout"), cases.DISTINCT)
def test_the_portable_path_copies_nothing_large_to_the_host(op, layout):
    with kernels.use("off"):
        for case in variants(op, layout):
            for graph in graphs(case):
                # Packed rows are about half of batch x time.
                assert [c for c in copies_to_host(graph) if (c[1] or 0) > 4 * BATCH + 8] == []


@pytest.mark.skipif(not load("tensorflow").manifest.architectures, reason="built without nvcc")
@pytest.mark.parametrize(("op", "layout"), cases.DISTINCT)
def test_with_size_and_a_cuda_build_nothing_waits_for_the_device(op, layout):
    with kernels.use("always"):
        for case in variants(op, layout):
            for graph in graphs(case):
                assert any(node.type.startswith("Seqops") for node in graph.get_operations())
                assert copies_to_host(graph) == []


@pytest.mark.skipif(not load("tensorflow").manifest.architectures, reason="built without nvcc")
def test_nor_does_the_search_for_runs():
    @tf.function
    def function(x):
        ids = tf.cast(x, "int32")  # on the device
        return ops.pack_runs(x, ids, size=BATCH * TIME, count=BATCH).values

    with kernels.use("always"):
        graph = function.get_concrete_function(tf.TensorSpec((BATCH, TIME))).graph
    assert copies_to_host(graph) == []
    assert "Where" not in {node.type for node in graph.get_operations()}


@pytest.mark.parametrize(("op", "layout"), cases.DISTINCT)
def test_the_wide_indices_of_a_gpu_give_the_same_results(op, layout):
    case = cases.draw(op, layout, 3)
    cotangent = case.cotangent()
    with kernels.use("off"):
        result, gradient = compiled_vjp(
            lambda x, tensors: case.call(ops, x, tensors),
            "graph",
            *tensor([case.x, cotangent, case.tensors]),
        )
    assert_same(result, case.expected(), case.tolerance)
    assert_same(gradient, case.expected_gradient(cotangent), 1e-5)


def test_the_dropout_table_of_attention_stays_on_the_device_and_is_the_same(monkeypatch):
    def attend(x):
        return ops.sequence_attention(x, x, x, tf.constant([TIME, 7]), dropout=0.3, seed=0)

    x = tf.random.stateless_normal((2, TIME, 2, 4), (0, 0))
    monkeypatch.setattr(loops, "shapes", lambda x: Shapes.NO_LOOP)
    with kernels.use("off"):
        graph, wide = tf.function(attend).get_concrete_function(x).graph, attend(x)
        monkeypatch.setattr(tracing, "sees_gpu", lambda: False)
        assert_same(wide, attend(x))
    tables = [
        x for node in graph.get_operations() for x in node.outputs if x.shape[2:] == (TIME, TIME)
    ]
    assert tables
    assert tf.int32 not in {x.dtype for x in tables}
    assert [c for c in copies_to_host(graph) if (c[1] or 0) >= TIME * TIME] == []
