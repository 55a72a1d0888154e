"""A `size` that a compiled program outgrows is reported once, wherever no device must wait."""

import keras
import numpy as np
import pytest

from keras_seqops import layers, ops
from tests.frameworks import BACKEND, COMPILERS, compiled, numpy, only, show, tensor

X = np.tile(np.array([1, 2, 3], "float32"), (3, 1))
CALLS = {
    "pack": (lambda n: ops.pack(X, n, size=4), "`size` is 4, but a batch needs 9 rows"),
    "unpack": (
        lambda n: ops.unpack(X.ravel(), ops.lengths_to_offsets(n), size=2),
        "`size` is 2, but a sequence needs 3 steps",
    ),
    "lengths_to_mask": (lambda n: ops.lengths_to_mask(n, 1), "`size` is 1, but a sequence needs 3"),
    "segment_ids": (
        lambda n: ops.segment_ids(ops.lengths_to_offsets(n), 5),
        "`size` is 5, but a batch needs 9 rows",
    ),
    "expand": (
        lambda n: ops.sequence_expand(X, mask=ops.lengths_to_mask(n, 3), size=2),
        "`size` is 2, but a sequence needs 3 steps",
    ),
    "pack_runs": (
        lambda n: ops.pack_runs(X, ops.sequence_mask(X, n), size=9, count=3),
        "`count` is 3, but a batch holds 9 sequences",
    ),
}


def warnings(caplog):
    return [r.getMessage() for r in caplog.records if r.name == "keras_seqops" and r.levelno >= 30]


@pytest.mark.parametrize("compiler", [c for c in COMPILERS if c != "xla"])
@pytest.mark.parametrize("name", CALLS)
def test_one_warning_names_the_size_and_the_need(name, compiler, caplog, monkeypatch):
    monkeypatch.setattr("keras_seqops._overflow._told", set())
    call, message = CALLS[name]
    function = compiled(call, compiler)
    numpy(function(tensor(np.ones(3, "int32"))))
    assert warnings(caplog) == []
    for _ in range(2):
        numpy(function(tensor(np.full(3, 3, "int32"))))
    (warning,) = warnings(caplog)
    assert message in warning


@only("tensorflow", "jax")
def test_in_predict_and_fit(caplog):
    x, lengths = keras.Input((3,)), keras.Input((), dtype="int32")
    scaled = keras.layers.Dense(3, kernel_initializer="identity")(x)
    model = keras.Model([x, lengths], layers.SequencePool()(layers.Pack(4)([scaled, lengths])))
    model.compile("sgd", "mse", jit_compile=BACKEND == "jax")
    inputs = [X, np.full(3, 3)]
    assert show(model.predict(inputs, verbose=0)) == [2, 1, 0]
    assert len(warnings(caplog)) == 1
    model.fit(inputs, np.zeros(3), epochs=2, verbose=0)
    assert len(warnings(caplog)) == 2


@only("jax")
def test_an_export_of_a_used_trace_holds_no_callback():
    import jax

    function, lengths = jax.jit(CALLS["pack"][0]), tensor(np.ones(3, "int32"))
    assert "cpu_callback" in function.lower(lengths).as_text()
    assert (
        "cpu_callback"
        not in jax.export.export(jax.jit(lambda n: function(n)[0]))(lengths).mlir_module()
    )


@only("tensorflow")
def test_a_trace_holds_no_callback():
    import tensorflow as tf

    function = tf.function(CALLS["pack"][0]).get_concrete_function(tf.TensorSpec([3], "int32"))
    assert "PyFunc" not in str(function.graph.as_graph_def())
