"""Whole models take the branches for a GPU, with and without XLA, and run on the CPU."""

import keras
import numpy as np
import pytest

from keras_seqops import audit, kernels, stream, unpad
from tests.frameworks import BACKEND, KERNELS_ON, ON_GPU
from tests.models.alone import (
    assert_row,
    flat,
    floats,
    pad,
    randomize,
    real_steps,
    run_alone,
    tokens,
)
from tests.models.architectures import ON_FLOATS, ON_TOKENS, AddedTable
from tests.streaming import test_stream
from tests.streaming.cutting import assert_streams

if BACKEND != "tensorflow" or KERNELS_ON or ON_GPU:
    pytest.skip("for TensorFlow without kernels or a GPU", allow_module_level=True)

import tensorflow as tf

from keras_seqops._backends.tensorflow import tracing

pytestmark = pytest.mark.sample(10)

LENGTHS = [6, 0, 3]
MASK = real_steps(LENGTHS, 7, "pre")


@pytest.fixture(autouse=True)
def as_if_on_a_gpu(monkeypatch):
    monkeypatch.setattr(tracing, "sees_gpu", lambda: True)
    monkeypatch.setattr(tracing, "on_gpu", lambda: True)
    with kernels.use("off"):
        yield


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("name", [*ON_TOKENS, *ON_FLOATS])
def test_each_sequence_gets_its_result_alone_and_training_stays_finite(name, jit_compile):
    has_tokens = name in ON_TOKENS
    model = randomize((ON_TOKENS if has_tokens else ON_FLOATS)[name]())
    sequences = tokens(LENGTHS) if has_tokens else floats(LENGTHS, 3)
    ours = unpad(model, **{} if has_tokens else {"value": np.nan})
    ours.compile("sgd", ["mse"] * len(model.outputs), jit_compile=jit_compile)
    x = pad(sequences, MASK, 0 if has_tokens else np.nan)
    outputs = flat(ours.predict_on_batch(x))
    for i in 0, 2:
        for y, wanted in zip(outputs, run_alone(model, sequences[i]), strict=True):
            assert_row(y[i], wanted, MASK[i])
    if len(outputs) == 1 and model.trainable_weights:
        ours.train_on_batch(x, outputs[0] + 0.01)
        assert all(np.isfinite(weight).all() for weight in ours.get_weights())


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_stream(jit_compile):
    step = stream(model := test_stream.serving_model(), history=16)
    call = tf.function(lambda given: step(given), jit_compile=jit_compile, autograph=False)
    assert_streams(model, test_stream.QUEUES, step=step, call=call)


def test_the_end_of_a_table_is_found_where_a_lookup_beyond_it_gives_zeros(monkeypatch):
    def gather(table, index, *args, axis=0, **kwargs):
        if tf.executing_eagerly() and not (args or kwargs or axis):
            index = tf.clip_by_value(index, 0, table.shape[0] - 1)
        return stock(table, index, *args, axis=axis, **kwargs)

    stock = tf.gather
    monkeypatch.setattr(tf, "gather", gather)
    model = randomize(keras.Sequential([keras.Input((None, 3)), AddedTable()]))
    ours, x = unpad(model, value=0), pad(floats(LENGTHS, 3), MASK)
    free = tf.function(lambda x: ours(x), input_signature=[tf.TensorSpec((None, None, 3))])
    assert_row(free(x)[2].numpy(), run_alone(model, x[2][MASK[2]])[0], MASK[2])
    assert [entry.runs for entry in audit(ours, x).layers] == ["padded"]
    (step,) = ours._runner().conversion.plan_for(False).fallbacks
    assert step.evidence.wide(step.block) <= 30
