"""On the pretend CUDA device: what only a device shows."""

import keras
import numpy as np
import pytest
from keras import layers as kl
from keras import ops as ko

from keras_seqops import audit, ops, stream, unpad
from keras_seqops._models.rules.recurrent import on_cudnn
from tests.frameworks import IS_PRETEND_CUDA, numpy, tensor
from tests.models import architectures, misbehaving, test_recurrent
from tests.models.alone import floats, pad, randomize, real_steps, run_alone, tokens
from tests.streaming.cutting import assert_streams

if not IS_PRETEND_CUDA:
    pytest.skip("for the pretend CUDA device", allow_module_level=True)

import torch

from tests.devices import pretend_cuda

IDS = pad(tokens([6, 2, 4]), real_steps([6, 2, 4], 6))


def test_the_device_notes_each_kind_of_fault():
    x = tensor(np.float32([1, 2]))
    for kind, run in [
        (RuntimeError, lambda: x + torch.ones(2)),
        (TypeError, x.numpy),
        (IndexError, lambda: x.index_select(0, tensor(np.int32([2])))),
    ]:
        with pytest.raises(kind):
            run()
        assert pretend_cuda.faults.pop()


def test_a_wait_that_is_not_listed_is_a_fault(monkeypatch):
    monkeypatch.delitem(pretend_cuda.WAITS, "_core.sizes")
    ops.pack(tensor(np.ones((2, 3), "float32")), tensor(np.int32([1, 2])))
    assert "waits for the device" in pretend_cuda.faults.pop()


class Stack(kl.Layer):
    """Its stock layers get the Keras mask of its own embedding."""

    def __init__(self):
        super().__init__()
        self.embed, self.recur = architectures.Positions(), kl.GRU(4, return_sequences=True)

    def call(self, ids):
        return self.recur(self.embed(ids))


BLOCKS = {
    "windows": lambda: kl.Conv1D(4, 3, padding="same"),
    "recurrent": lambda: kl.Bidirectional(kl.LSTM(2, return_sequences=True)),
    "attention": lambda: lambda x: kl.MultiHeadAttention(2, 2)(x, x),
    "joined": lambda: lambda x: kl.MaxPooling1D()(ko.concatenate([x, x], 1)),
    "own block": architectures.Block,
    "own positions": architectures.AddedTable,
    "alone": lambda: kl.Lambda(lambda x: x - ko.median(x, 1, keepdims=True), lambda shape: shape),
    "own rnn": lambda: misbehaving.Wraps(kl.GRU(4, return_sequences=True)),
}


@pytest.mark.parametrize("first", [architectures.embed, architectures.Positions, Stack])
@pytest.mark.parametrize("name", BLOCKS)
def test_a_training_step_waits_once_more_than_the_stock_step(name, first):
    x = keras.Input((None,), dtype="int32")
    y = first(x) if first is architectures.embed else first()(x)
    for _ in range(3):
        y = BLOCKS[name]()(y)
    stock, counts = keras.Model(x, kl.GlobalMaxPooling1D()(y)), []
    for model in stock, unpad(stock):
        model.compile("adam", "mse", metrics=["mae"])
        for _ in range(2):
            pretend_cuda.waits.clear()
            model.train_on_batch(IDS, np.ones((3, 4), "float32"))
        counts.append(len(pretend_cuda.waits))
    assert counts[1] <= counts[0] + 1
    assert len([place for place in pretend_cuda.waits if place]) == 1


@pytest.fixture
def cudnn(monkeypatch):
    """The number of rows in each call with packed sequences. `gain` spoils those on the device."""

    class Calls(list):
        gain = 1

    def noted(stock):
        def run(rows, sizes, *rest):
            outputs, *states = stock(rows, sizes, *rest)
            if rows.is_cuda and isinstance(sizes, torch.Tensor) and sizes.dtype is torch.int64:
                calls.append(len(rows))
                outputs = outputs * calls.gain
            return outputs, *states

        return run

    calls = Calls()
    for name in "lstm", "gru", "rnn_tanh":
        monkeypatch.setattr(torch, name, noted(getattr(torch, name)))
    on_cudnn.has_passed.cache_clear()
    yield calls
    on_cudnn.has_passed.cache_clear()


@pytest.mark.parametrize("name", ["lstm", "gru", "simple", "both ways"])
def test_cudnn_gets_only_the_real_steps(name, cudnn):
    test_recurrent.check(name)
    assert set(cudnn[1:]) == {sum(test_recurrent.LENGTHS)}


def test_a_cudnn_that_fails_its_check_is_not_used(cudnn, caplog):
    cudnn.gain = 1.2
    test_recurrent.check("lstm")
    assert len(cudnn) == 1
    assert "failed a check" in caplog.text


def test_a_stream_keeps_the_memory_of_an_lstm():
    model = keras.Sequential([keras.Input((None, 4)), kl.LSTM(3, return_sequences=True)])
    assert_streams(randomize(model), [floats([13, 7], 4)])


class Segments(kl.Layer):
    """Most example tokens lie beyond one table, and most example widths beyond the other."""

    def __init__(self):
        super().__init__()
        self.segments, self.places = kl.Embedding(2, 4), kl.Embedding(6, 4)

    def build(self, _):
        self.segments.build()
        self.places.build()

    def call(self, ids):
        return self.segments(ids - 1) + self.places(ko.arange(ko.shape(ids)[1]))

    def compute_output_shape(self, shape):
        return *shape, 4


def test_example_data_looks_up_nothing_out_of_range():
    model = randomize(keras.Sequential([keras.Input((None,), dtype="int32"), Segments()]))
    ids = np.int32([[1, 2, 2, 1, 1, 2], [2, 1, 0, 0, 0, 0]])
    found = numpy(unpad(model, value=0)(tensor(ids)))
    np.testing.assert_allclose(found[1, :2], run_alone(model, ids[1, :2])[0], atol=1e-6)
    assert audit(model, np.maximum(ids, 1), lengths=np.int32([6, 2])).ok
    assert_streams(model, [[ids[0]]], step=stream(model), width=2)


def test_a_fault_of_a_stream_gives_nan_in_its_row():
    x = keras.Input((None, 4))
    model = keras.Model(x, kl.MultiHeadAttention(1, 2)(x, x, use_causal_mask=True))
    step, given = stream(model, history=3), np.ones((2, 4, 4), "float32")
    y = numpy(step([given, [3, 4], [False] * 2, step.initial_state(2)])[0])
    assert np.isnan(y).any((1, 2)).tolist() == [False, True]
