"""Exports run in a process without keras_seqops, at sizes other than the traced ones.

Their padding is NaN, because an exporter may turn a selection into a product.
"""

import keras
import numpy as np
import pytest

from keras_seqops import kernels, layers, ops, stream, unpad
from tests import every_layer, processes, reference
from tests.deployment.serve import run
from tests.frameworks import BACKEND, KERNELS_ON, assert_same, numpy, once_per_backend, only
from tests.models.alone import randomize
from tests.models.architectures import AddedTable
from tests.streaming.cutting import assert_streams
from tests.streaming.test_stream import QUEUES, serving_model

pytestmark = once_per_backend
INPUTS = every_layer.make_inputs(4, 5)
INPUTS["x"][~INPUTS["mask"] & (np.arange(5) >= INPUTS["lengths"][:, None])] = np.nan
SUFFIXES = {"tf_saved_model": "saved", "onnx": "model.onnx", "litert": "model.tflite"}
# The format, and whether the layers get `size`.
EXPORTS = {
    "tensorflow": [(kind, sized) for kind in SUFFIXES for sized in (False, True)],
    "jax": [("tf_saved_model", True)],
    "torch": [("onnx", False), ("onnx", True)],
}


@pytest.fixture(autouse=True)
def kernels_always():
    with kernels.use("always"):
        yield


def serve(folder, *artifacts, inputs=INPUTS):
    np.savez(folder / "inputs.npz", **inputs)
    processes.run(
        processes.ROOT / "tests/deployment/serve.py", folder / "inputs.npz", *artifacts, cwd=folder
    )
    return [list(np.load(f"{artifact}.npz").values()) for artifact in artifacts]


def test_the_model_holds_every_layer():
    model, _ = every_layer.build_model()
    assert {type(layer).__name__ for layer in model.layers} >= set(layers.__all__)


@pytest.mark.slow
@pytest.mark.sample(2)
@pytest.mark.parametrize(("kind", "sized"), EXPORTS.get(BACKEND, []))
def test_every_layer(kind, sized, tmp_path, every=1):
    model, names = every_layer.build_model(sized)
    outputs = dict(zip(names, model.outputs, strict=True))
    if sized and (kind, False) in EXPORTS[BACKEND]:  # which covers the layers that take no `size`
        others = every_layer.build_model(False)[0].outputs
        names = [
            name for name, x in zip(names, others, strict=True) if x.shape != outputs[name].shape
        ]
    names = names[::every]
    # The time to convert to ONNX grows faster than the graph.
    step = 8 if (BACKEND, kind) == ("tensorflow", "onnx") else len(names)
    artifacts = []
    for start in range(0, len(names), step):
        part = keras.Model(model.inputs, [outputs[name] for name in names[start : start + step]])
        part(list(every_layer.make_inputs(3, 3).values()))
        artifacts.append(tmp_path / f"{start}-{SUFFIXES[kind]}")
        part.export(str(artifacts[-1]), format=kind, verbose=False)
    results = [result for part in serve(tmp_path, *artifacts) for result in part]
    expected = every_layer.expected_outputs(**INPUTS, sized=sized)
    assert_same(results, tuple(expected[name] for name in names), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", sorted({kind for kind, _ in EXPORTS.get(BACKEND, [])}))
def test_packed_inputs(kind, tmp_path):
    given = [keras.Input((3,), name="values"), keras.Input((), dtype="int32", name="offsets")]
    weights = layers.SequenceSoftmax(packed=True)(given)
    outputs = [
        layers.SequenceLast(packed=True)(given),
        layers.SequencePool(packed=True)(given),
        layers.Unpack(5)([weights, given[1]]).values,
    ]
    model = keras.Model(given, outputs)
    model([np.ones((3, 3), "float32"), np.array([0, 1, 3], "int32")])
    artifact = tmp_path / SUFFIXES[kind]
    # On JAX, Keras would give the two first axes one name, and so one size.
    shapes = {"jax2tf_kwargs": {"polymorphic_shapes": [["rows, 3", "batch + 1"]]}}
    model.export(str(artifact), format=kind, verbose=False, **(shapes if BACKEND == "jax" else {}))
    x, lengths = INPUTS["x"], INPUTS["lengths"]
    inputs = dict(zip(("values", "offsets"), reference.pack(x, lengths=lengths), strict=True))
    expected = [reference.sequence_last, reference.sequence_pool, reference.sequence_softmax]
    results = serve(tmp_path, artifact, inputs=inputs)[0]
    assert_same(results, tuple(op(x, lengths=lengths) for op in expected), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", sorted({kind for kind, _ in EXPORTS.get(BACKEND, [])}))
def test_ops_without_a_layer(kind, tmp_path):
    x, cells = keras.Input((None, 3), name="x"), keras.Input((None, 2), dtype="int32", name="cells")
    runs = ops.pack_runs(x, cells[..., 0] // 2, size=30, count=25)
    model = keras.Model([x, cells], [*runs, ops.position_ids(mask=cells[..., 0] > 1)])
    model([every_layer.make_inputs(3, 3)[name] for name in ("x", "cells")])
    model.export(str(artifact := tmp_path / SUFFIXES[kind]), format=kind, verbose=False)
    ids = INPUTS["cells"][..., 0] // 2
    positions = (((ids > 0).cumsum(1) - 1) * (ids > 0)).astype("int32")
    assert_same(
        serve(tmp_path, artifact)[0], (*reference.pack_runs(INPUTS["x"], ids, 30, 25), positions)
    )


@pytest.mark.slow
@only("tensorflow", "jax")
def test_every_way_to_a_saved_model_after_training(tmp_path):
    tf = pytest.importorskip("tensorflow")
    if BACKEND == "jax" and tf.__version__.startswith("2.19"):
        pytest.skip("this TensorFlow cannot read what this JAX exports")
    x, lengths = keras.Input((None, 3), name="x"), keras.Input((), dtype="int32", name="lengths")
    dense = keras.layers.Dense(2)
    y = layers.SequenceLast()(layers.SequenceReverse()([dense(x), lengths]))
    model = keras.Model([x, lengths], y)
    model.compile("sgd", "mse", jit_compile=BACKEND == "jax")
    data = [every_layer.make_inputs(3, 3)[name] for name in ("x", "lengths")]
    model.fit(data, np.ones((3, 2)), verbose=0)
    model.predict(data, verbose=0)

    specs = [tf.TensorSpec(array.shape, array.dtype, array.name) for array in (x, lengths)]
    paths = [tmp_path / name for name in ("export", "archive", "save", "traced archive")]
    model.export(str(paths[0]), verbose=False)
    archive = keras.export.ExportArchive()
    archive.track_and_add_endpoint("serve", model, [specs])
    archive.write_out(str(paths[1]), verbose=False)
    if BACKEND == "tensorflow":
        function = tf.function(lambda x, lengths: model([x, lengths]), input_signature=specs)
        tf.saved_model.save(model, paths[2], signatures=function)
        function = tf.function(lambda x, lengths: model([x, lengths]))
        with kernels.use("auto"):  # a trace made in "always" is refused; see the next test
            function.get_concrete_function(*specs)
        archive = keras.export.ExportArchive()
        archive.track(model)
        archive.add_endpoint("serve", function)
        archive.write_out(str(paths[3]), verbose=False)
    else:
        del paths[2:]

    steps = keras.ops.convert_to_numpy(dense(INPUTS["x"]))
    for (result,) in serve(tmp_path, *paths):
        assert_same(result, reference.sequence_first(steps, lengths=INPUTS["lengths"]), 1e-5)


@only("tensorflow")
@pytest.mark.skipif(not KERNELS_ON, reason="the kernels are not in use")
def test_a_concrete_function_that_already_holds_the_op_is_refused(tmp_path):
    import tensorflow as tf

    function = tf.function(lambda x: layers.SequenceLast()(x))
    concrete = function.get_concrete_function(tf.TensorSpec((None, None)))
    with pytest.raises(ValueError, match="traced with keras_seqops kernels"):
        tf.saved_model.save(tf.Module(), tmp_path, signatures=concrete)
    assert not (tmp_path / "saved_model.pb").exists()


@only("tensorflow")
@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", ["onnx", "litert"])
def test_an_export_made_beside_a_gpu(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("keras_seqops._backends.tensorflow.tracing.sees_gpu", lambda: True)
    with kernels.use("off"):
        test_every_layer(kind, False, tmp_path, every=8)
        test_a_converted_model(kind, tmp_path)


@only("tensorflow")
@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "row"), [("float32", ()), ("float16", ()), ("float16", (8,))])
def test_a_trace_that_was_called_before_the_exporter_came(dtype, row):
    import onnxruntime
    import tensorflow as tf
    import tf2onnx

    x = np.multiply.outer([[1, 2, np.nan], [3, np.nan, np.nan]], np.ones(row)).astype(dtype)
    inputs = {"x": x, "n": np.array([2, 1], "int32")}
    specs = [tf.TensorSpec(array.shape, array.dtype, name) for name, array in inputs.items()]
    function = tf.function(lambda x, n: ops.sequence_pool(x, n), input_signature=specs)
    with kernels.use("auto"):
        function(*inputs.values())
        model, _ = tf2onnx.convert.from_function(function, specs)
    (result,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    assert_same(result, np.multiply.outer([1.5, 3], np.ones(row)).astype(dtype))


@only("tensorflow")
@pytest.mark.slow
def test_litert_with_static_shapes_which_its_delegate_takes_over(tmp_path):
    x = keras.Input((5, 3), 4, name="x")
    lengths = keras.Input((), 4, dtype="int32", name="lengths")
    names = ["sequence_mask", "sequence_pool", "sequence_softmax", "sequence_last"]
    model = keras.Model([x, lengths], [getattr(ops, name)(x, lengths) for name in names])
    model.export(str(tmp_path / "model.tflite"), format="litert", verbose=False)
    expected = [getattr(reference, name)(INPUTS["x"], lengths=INPUTS["lengths"]) for name in names]
    assert_same(serve(tmp_path, tmp_path / "model.tflite")[0], tuple(expected), 1e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:`unpad`")
@pytest.mark.parametrize("kind", sorted({kind for kind, _ in EXPORTS.get(BACKEND, [])}))
def test_a_converted_model(kind, tmp_path):
    x, lengths = keras.Input((None, 3), name="x"), keras.Input((), dtype="int32", name="lengths")
    y = AddedTable()(keras.layers.Conv1D(4, 3, padding="same")(x))
    y = keras.layers.BatchNormalization()(y + keras.layers.MultiHeadAttention(2, 2)(y, y))
    if BACKEND != "torch":  # whose exporter unrolls a recurrent layer
        y = keras.layers.Bidirectional(keras.layers.LSTM(2, return_sequences=True))(y)
    last = keras.layers.MaxPooling1D(2)(y)[:, -1] * keras.ops.cast(lengths[:, None], "float32")
    model = unpad(randomize(keras.Model([x, lengths], [y, last])), lengths="lengths")
    model([every_layer.make_inputs(3, 3)[name] for name in ("x", "lengths")])
    model.export(str(artifact := tmp_path / SUFFIXES[kind]), format=kind, verbose=False)
    expected = model.predict_on_batch([INPUTS["x"], INPUTS["lengths"]])
    assert_same(serve(tmp_path, artifact)[0], tuple(expected), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", sorted({kind for kind, _ in EXPORTS.get(BACKEND, [])}))
def test_a_streaming_model(kind, tmp_path):
    import onnxruntime

    model, artifact = (
        serving_model(BACKEND != "torch", has_own_block=True),
        tmp_path / SUFFIXES[kind],
    )
    step = stream(model, history=13)
    names = [x.name for x in step.inputs]
    first = [np.ones((3, 4, 4), "float32"), np.int32([4, 0, 2]), np.zeros(3, bool)]
    step.export(str(artifact), format=kind, verbose=False)

    def call(given):
        results = run(
            str(artifact), dict(zip(names, numpy(keras.tree.flatten(given)), strict=True))
        )
        return results[:2], results[2:4], results[4:]

    assert_streams(model, QUEUES, step=step, call=call)
    if kind == "onnx":
        found = [x.name for x in onnxruntime.InferenceSession(artifact).get_outputs()]
        assert found == [
            "y_0",
            "y_1",
            "y_0_lengths",
            "y_1_lengths",
            *(f"next_{x}" for x in names[3:]),
        ]
    given = [*first, *numpy(step.initial_state(3))]
    (elsewhere,) = serve(tmp_path, artifact, inputs=dict(zip(names, given, strict=True)))
    assert_same(elsewhere, tuple(keras.tree.flatten(call(given))))
