"""A `size` that a compiled program outgrows is an error, or NaN where the program cannot raise."""

import keras
import numpy as np
import pytest

from keras_seqops import layers, ops
from keras_seqops._backends import tracing
from tests.frameworks import BACKEND, COMPILERS, compiled, numpy, only, show, tensor

pytestmark = pytest.mark.sample(8)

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


@pytest.mark.parametrize("compiler", [c for c in COMPILERS if c != "xla"])
@pytest.mark.parametrize("name", CALLS)
def test_an_error_names_the_size_and_the_need(name, compiler):
    call, message = CALLS[name]
    function = compiled(call, compiler)
    numpy(function(tensor(np.ones(3, "int32"))))
    with pytest.raises(Exception, match=message):
        numpy(function(tensor(np.full(3, 3, "int32"))))


@only("tensorflow", "jax")
def test_in_predict_and_fit():
    x, lengths = keras.Input((3,)), keras.Input((), dtype="int32")
    scaled = keras.layers.Dense(3, kernel_initializer="identity")(x)
    model = keras.Model([x, lengths], layers.SequencePool()(layers.Pack(4)([scaled, lengths])))
    model.compile("sgd", "mse", jit_compile=BACKEND == "jax")
    assert show(model.predict([X, np.int32([3, 1, 0])], verbose=0)) == [2, 1, 0]
    with pytest.raises(Exception, match="`size` is 4, but a batch needs 9 rows"):
        model.train_on_batch([X, np.full(3, 3)], np.zeros(3))


def pooled(pair):
    return ops.sequence_pool(pair, mode="sum")


def as_floats(pair):
    return pair._replace(values=keras.ops.cast(pair.values, "float32"))


HAS_DEVICES = only("tensorflow", "jax", "torch")
WIDE = np.tile(np.float32([1, 2, 3]), (4, 1))
# Each gives the sums of the sequences, of which the second is cut and the fourth may be.
CUT = {
    "pack": (lambda n: pooled(ops.pack(WIDE, n, size=3)), True),
    "whole numbers": (lambda n: pooled(as_floats(ops.pack(np.int32(WIDE), n, size=3))), True),
    "last": (lambda n: ops.sequence_last(ops.pack(WIDE, n, size=3)), True),
    "unpack after": (lambda n: ops.unpack(ops.pack(WIDE, n, size=3), size=3)[0][:, 0], True),
    "truncate after": (
        lambda n: pooled(ops.sequence_truncate(ops.pack(WIDE, n, size=3), limit=1)),
        True,
    ),
    "one layer after": (
        lambda n: layers.PerSequence(keras.layers.GlobalMaxPooling1D())(
            ops.pack(WIDE[..., None], n, size=3)
        )[:, 0],
        True,
    ),
    "packed concat": (lambda n: pooled(ops.sequence_concat([ops.pack(WIDE, n)], size=3)), True),
    "unpack": (lambda n: pooled(ops.unpack(ops.pack(WIDE, n), size=2)), False),
    "slice": (lambda n: pooled(ops.sequence_slice(WIDE, n, start=0, count=n, size=2)), False),
    "time first": (lambda n: ops.sequence_concat([WIDE.T], [n], size=2, axis=0)[0][0], False),
    "expand": (lambda n: ops.sequence_expand(WIDE[:, 0], n, size=2)[:, 0], False),
    "expand to a mask": (
        lambda n: ops.sequence_expand(WIDE[:, 0], mask=ops.lengths_to_mask(n, 3), size=2)[:, 0],
        False,
    ),
}


@HAS_DEVICES
@pytest.mark.parametrize("name", CUT)
def test_on_an_accelerator_the_cut_sequences_give_nan(name, monkeypatch):
    monkeypatch.setattr(tracing, "host_values", lambda x, wait: None)
    call, loses_last = CUT[name]
    found = numpy(call(tensor(np.int32([1, 3, 0, 1]))))
    np.testing.assert_array_equal(found, [1, np.nan, 0, np.nan if loses_last else 1])


@HAS_DEVICES
def test_on_an_accelerator_runs_that_do_not_fit_give_nan(monkeypatch):
    monkeypatch.setattr(tracing, "host_values", lambda x, wait: None)
    ids = tensor(np.int32([[1, 2, 2], [1, 0, 0], [1, 0, 0]]))
    for options in {"size": 4, "count": 4}, {"size": 9, "count": 3}:
        found = numpy(pooled(ops.pack_runs(X, ids, **options)))
        np.testing.assert_array_equal(found, [1, 5, *[np.nan] * (options["count"] - 2)])


@only("tensorflow")
def test_under_xla_they_do_too():
    found = compiled(CUT["pack"][0], "xla")(tensor(np.int32([1, 3, 0, 1])))
    np.testing.assert_array_equal(found, [1, np.nan, 0, np.nan])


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
