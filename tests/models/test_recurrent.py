"""Each way of running a recurrent layer, against the stock layer on each sequence alone."""

import keras
import numpy as np
import pytest
from keras import layers as kl
from keras import ops as ko

from keras_seqops import kernels
from keras_seqops._backends import loops, tracing
from keras_seqops._backends.base.loops import Shapes
from tests.frameworks import (
    BACKEND,
    COMPILERS,
    KERNELS_ON,
    assert_same,
    needs_autodiff,
    numpy,
    on_a_cpu,
    once_per_backend,
    only,
    tensor,
    value_and_gradients,
    vjp,
)
from tests.models.alone import flat, floats, pad, randomize, real_steps
from tests.models.test_architectures import converted

pytestmark = [needs_autodiff, pytest.mark.sample(3)]

# In lanes of 6 rows, the second and the last sequence are cut.
LENGTHS = [4, 6, 0, 1, 5]
MASK = real_steps(LENGTHS, 6, "pre")
X = floats(LENGTHS, 3)
EVERYTHING = {"return_sequences": True, "return_state": True}


class Rooted(kl.Layer):
    """Its gradient is not finite at an input of 0, and its output is not its state."""

    state_size, output_size = [2, 3], 4

    def build(self, shape):
        self.kernel = self.add_weight((shape[-1] + 5, 9))

    def call(self, x, states):
        y = ko.tanh(ko.concatenate([x, *states], 1) @ self.kernel)
        size = ko.sqrt(ko.sum((x * self.kernel[0, :3]) ** 2, 1, keepdims=True))
        return y[:, :4] * size, [y[:, 4:6], y[:, 6:]]


LAYERS = {
    "lstm": lambda: kl.LSTM(3, **EVERYTHING),
    "own cell": lambda: kl.RNN(Rooted(), **EVERYTHING, go_backwards=True),
    "gru": lambda: kl.GRU(3, **EVERYTHING, go_backwards=True),
    "simple": lambda: kl.SimpleRNN(3, use_bias=False, return_state=True),
    "both ways": lambda: kl.Bidirectional(kl.LSTM(2, **EVERYTHING)),
    "stack": lambda: kl.RNN([kl.GRUCell(2, "relu"), kl.SimpleRNNCell(3)], **EVERYTHING),
    "reset before": lambda: kl.GRU(3, reset_after=False, return_state=True),
    "hard gates": lambda: kl.LSTM(3, recurrent_activation="hard_sigmoid", **EVERYTHING),
}


def with_states(layer):
    """A model whose first states are made of a second input, and whose outputs are sums."""
    x, first = keras.Input((None, 3), name="x"), keras.Input((3,), name="first")
    sizes = keras.tree.flatten(getattr(layer, "forward_layer", layer).state_size)
    sizes = sizes * (1 + isinstance(layer, kl.Bidirectional))
    outputs = layer(x, initial_state=[kl.Dense(size)(first) for size in sizes])
    return randomize(keras.Model([x, first], list(outputs)))


def scores(model, x, first):
    """A number for each sequence that depends on all outputs, and on their order in time."""
    outputs = [ko.cumsum(y, 1) * y if y.ndim == 3 else y[:, None] for y in model([x, first])]
    return sum(ko.sum(ko.sin(y), (1, 2)) for y in outputs)


def check(name, compiler="eager"):
    stock, first = with_states(LAYERS[name]()), floats([len(LENGTHS)], 3)[0]
    ours = converted(stock, value={"x": np.nan}, size=None if compiler == "eager" else 19)
    weights, has_steps = stock.trainable_weights, np.float32(np.array(LENGTHS) > 0)

    def alone(x):
        parts = [(x[i : i + 1, 6 - n :], first[i : i + 1]) for i, n in enumerate(LENGTHS) if n]
        return [sum(scores(stock, x, tensor(own))[0] for x, own in parts)] * 2

    def together(x):
        return [ko.sum(scores(ours, x, tensor(first)) * tensor(has_steps))] * 2

    expected = value_and_gradients(
        alone, tensor(pad(X, MASK)), weights, "jit" if BACKEND == "jax" else "eager"
    )
    assert_same(
        value_and_gradients(together, tensor(pad(X, MASK, np.nan)), weights, compiler),
        expected,
        3e-4,
    )
    empty = flat(ours.predict_on_batch([pad(X, MASK, np.nan), first]))[-1][2]
    starts = [layer for layer in stock.layers if isinstance(layer, kl.Dense)]
    assert any(np.allclose(empty, numpy(layer(first))[2, : len(empty)], atol=1e-5)
               for layer in starts if layer.units == len(empty))  # fmt: skip


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    "compiler", [c for c in ["eager", *COMPILERS] if (BACKEND, c) != ("jax", "eager")]
)
def test_values_and_gradients(name, compiler):
    check(name, compiler)


@once_per_backend
@pytest.mark.parametrize("name", ["own cell", "stack"])
def test_other_cells_on_a_padded_batch_with_an_empty_sequence(name, monkeypatch):
    monkeypatch.setattr(loops, "shapes", lambda x: Shapes.NO_LOOP)
    check(name, "jit" if BACKEND == "jax" else "eager")


@only("jax")
@on_a_cpu
@pytest.mark.slow
@pytest.mark.parametrize("name", ["lstm", "gru", "simple"])
def test_the_kernel_on_jax(name, kernel_calls):
    with kernels.use("always"):
        check(name, "jit")
    assert kernel_calls() >= 2


@once_per_backend
@pytest.mark.parametrize("name", ["lstm", "gru", "simple", "both ways"])
def test_where_a_mask_would_cost_cudnn_the_layer_gets_none(name, monkeypatch):
    masks, kind = [], kl.RNN.call

    def noted(self, sequences, initial_state=None, mask=None, training=False):
        masks.append((mask, ko.shape(sequences)[0]))
        return kind(self, sequences, initial_state, mask, training)

    monkeypatch.setattr(tracing, "masks_cost_cudnn", lambda *_: True)
    monkeypatch.setattr(tracing, "packs_for_cudnn", lambda *_: False)
    monkeypatch.setattr(kl.RNN, "call", noted)
    check(name, "jit" if BACKEND == "jax" else "eager")
    assert all(mask is None for mask, _ in masks)
    assert any(batch == len(LENGTHS) for _, batch in masks if isinstance(batch, int))


def convolving(units, **options):
    return keras.Sequential([kl.Reshape((-1, 3, 1)), kl.ConvLSTM1D(units, 2, **options)])


@pytest.mark.parametrize("kind", [kl.LSTM, kl.GRU, kl.SimpleRNN, convolving])
@pytest.mark.parametrize("rates", [(0.4, 0), (0.3, 0.4)])
def test_a_sequence_keeps_its_dropout_masks(kind, rates):
    """With the same seed, the stock layer draws the same ones for a batch padded at the end."""
    options = {"dropout": rates[0], "recurrent_dropout": rates[1], "seed": 1}
    stock, other = (
        randomize(
            keras.Sequential([keras.Input((None, 3)), kind(4, return_sequences=True, **options)])
        )
        for _ in range(2)
    )
    mask = real_steps(LENGTHS, 6)
    x, ours = tensor(pad(X, mask)), converted(other, value=0)
    found, expected = (numpy(model(x, training=True))[mask] for model in (ours, stock))
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert not np.allclose(found, numpy(stock(x))[mask], atol=1e-2)


def classifier(kind):
    return randomize(keras.Sequential([keras.Input((None, 3)), kind(3)]))


@pytest.mark.parametrize("kind", [kl.LSTM, kl.GRU])
@pytest.mark.parametrize("in_graph", [False, True][: 1 + (BACKEND == "tensorflow")])
def test_a_second_derivative(kind, in_graph):
    stock, x = classifier(kind), tensor(np.stack(floats([4, 4], 3)))

    def second(model):
        def slope(x):
            return vjp(model, x, ko.ones((2, 3)))[1]

        return vjp(slope, x, x)[1]

    ours, run = converted(stock, value=0), second
    if in_graph:
        import tensorflow as tf

        run = tf.function(second, autograph=False)
    assert_same(run(ours), second(stock), 1e-3)


@only("jax")
@pytest.mark.parametrize("mode", ["off", "auto"])
def test_forward_mode_on_jax(mode):
    import jax

    stock, x = classifier(kl.LSTM), tensor(np.stack(floats([4, 4], 3)))
    with kernels.use(mode):
        found = jax.jit(jax.jacfwd(converted(stock, value=0)))(x)
    assert_same(found, jax.jit(jax.jacfwd(stock))(x), 1e-4)


@pytest.mark.skipif(not KERNELS_ON, reason="for the kernel")
@pytest.mark.parametrize("kind", [kl.LSTM, kl.GRU, kl.SimpleRNN])
def test_the_kernel_on_several_threads_and_panels(kind, kernel_calls):
    lengths = np.random.default_rng(0).integers(1, 9, 17)
    stock = keras.Sequential([keras.Input((None, 3)), kl.Masking(), kind(70)])
    x, dy = tensor(pad(floats(lengths, 3), real_steps(lengths, 8))), tensor(floats([17], 70)[0])
    assert_same(vjp(converted(stock), x, dy), vjp(stock, x, dy), 1e-4)
    assert kernel_calls()


@once_per_backend
def test_a_cell_that_relies_on_its_batch_runs_padded():
    class Fixed(kl.SimpleRNNCell):
        def call(self, x, states, training=False):
            return super().call(ko.reshape(x, (5, 3)), states)

    stock = keras.Sequential([keras.Input((6, 3), 5), kl.Masking(), kl.RNN(Fixed(2), name="rnn")])
    x = pad(floats([4, 6, 2, 1, 5], 3), real_steps([4, 6, 2, 1, 5], 6))
    assert_same(converted(stock)(tensor(x)), stock(tensor(x)), 1e-5)
