"""`PerSequence` against the stock layer on each sequence alone."""

import keras
import numpy as np
import pytest
from keras import layers as kl

from keras_seqops import data, layers, ops
from keras_seqops._models.keras_versions import average_skips_padding
from tests.frameworks import (
    BACKEND,
    COMPILERS,
    compiled_vjp,
    keras_mask,
    needs_autodiff,
    numpy,
    once_per_backend,
    only,
    reads_ops,
    show,
    tensor,
    vjp,
)
from tests.models.alone import assert_row, flat, floats, pad, randomize, real_steps, run_alone
from tests.models.architectures import Block

pytestmark = pytest.mark.sample(3)


def window(kind, rng):
    size, stride = map(int, rng.integers(1, 5, 2))
    padding = str(rng.choice(["valid", "same", "causal"][: 2 + (kind == "Conv1D")]))
    rate = 1 if stride > 1 else int(rng.integers(1, 4))
    if kind in ("Conv1D", "SeparableConv1D", "Conv1DTranspose"):
        rate = 1 if kind == "Conv1DTranspose" and BACKEND == "tensorflow" else rate  # on a CPU
        return getattr(kl, kind)(2, size, stride, padding, dilation_rate=rate, activation="tanh")
    if kind == "DepthwiseConv1D":
        return kl.DepthwiseConv1D(size, stride, padding, dilation_rate=rate)
    if kind == "Conv2D":
        return kl.Conv2D(2, (size, 2), (stride, 1), padding, dilation_rate=(rate, 1))
    if "Pooling" in kind:
        is_flat = kind.endswith("1D")
        return getattr(kl, kind)(size if is_flat else (size, 2), stride, padding)
    return getattr(kl, kind)(size if kind == "UpSampling1D" else (size - 1, stride - 1))


def shortest(layer):
    """The least length that the stock layer takes."""
    if isinstance(layer, kl.Cropping1D):
        return sum(layer.cropping) + 1
    if getattr(layer, "padding", None) != "valid" or "Transpose" in type(layer).__name__:
        return 1
    size = getattr(layer, "kernel_size", None) or layer.pool_size
    return (size[0] - 1) * getattr(layer, "dilation_rate", [1])[0] + 1


def sequences_of(wrapper, sequences, form, **options):
    """The output for each sequence, from one call on this form, with NaN for padding."""
    lengths = np.array([len(x) for x in sequences])
    if form == "packed":
        values, offsets = data.pack(sequences)
        spare = np.full((2, *values.shape[1:]), np.nan, "float32")
        given = ops.Packed(np.concatenate([values, spare]), offsets)
    else:
        mask = real_steps(lengths, max(lengths) + 2, "post" if form == "lengths" else "gaps")
        given = [pad(sequences, mask, np.nan), lengths if form == "lengths" else mask]
    result = wrapper(given, **options)
    if not isinstance(result, tuple):
        return list(numpy(result))
    assert type(result) is {"packed": ops.Packed, "lengths": ops.Padded, "mask": tuple}[form]
    found = data.to_list(result[0], mask=result[1]) if form == "mask" else data.to_list(result)
    assert np.count_nonzero(numpy(result[0])) == sum(map(np.count_nonzero, found))
    return found


FORMS = ["lengths", "mask", "packed"]
WINDOWS = [
    *(
        f"{kind}1D"
        for kind in ("Conv", "DepthwiseConv", "SeparableConv", "MaxPooling", "AveragePooling")
    ),
    *("Conv1DTranspose", "UpSampling1D", "ZeroPadding1D", "Cropping1D"),
    *("Conv2D", "MaxPooling2D", "AveragePooling2D"),
]


@pytest.mark.parametrize("kind", WINDOWS)
@pytest.mark.parametrize(
    "draws", [1 if BACKEND == "jax" else 6, pytest.param(15, marks=pytest.mark.slow)]
)
def test_windows(kind, draws):
    if "Average" in kind and not average_skips_padding():
        pytest.skip("this Keras counts the padding of a window, and the layer is refused")
    rng = np.random.default_rng([draws, len(kind)])
    features = (3, 2) if kind.endswith("2D") else (2,)
    sequences = floats([3, 0, 12, 1, 10, 2, 9], *features)
    for i in range(draws):
        layer = window(kind, rng)
        layer.build((None, None, *features))
        form = FORMS[(i + len(kind)) % 3]
        found = sequences_of(layers.PerSequence(randomize(layer)), sequences, form)
        for x, y in zip(sequences, found, strict=True):
            if len(x) < shortest(layer):
                assert len(y) == 0
            else:
                message = str(layer.get_config())
                np.testing.assert_allclose(y, *run_alone(layer, x), atol=1e-4, err_msg=message)


OTHERS = {
    "mean": kl.GlobalAveragePooling1D,
    "max": lambda: kl.GlobalMaxPooling1D(keepdims=True),
    "groups": lambda: kl.GroupNormalization(2),
    "softmax": lambda: kl.Softmax(1),
    "simple": lambda: kl.SimpleRNN(2, return_sequences=True, go_backwards=True),
    "gru": lambda: kl.GRU(2, zero_output_for_mask=True),
    "cells": lambda: kl.RNN([kl.LSTMCell(3), kl.GRUCell(2)], go_backwards=True),
    "both ways": lambda: kl.Bidirectional(kl.LSTM(2, return_sequences=True)),
    "heads": lambda: kl.MultiHeadAttention(2, 3, 5, dropout=0.1),
    "groups of heads": lambda: kl.GroupQueryAttention(2, 4, 2),
    "luong": kl.Attention,
    "bahdanau": kl.AdditiveAttention,
    "dense": lambda: kl.Dense(2, lambda x: x * keras.ops.tanh(x)),
    "einsum": lambda: kl.EinsumDense("abc,cde->abde", (None, 2, 2), bias_axes="de"),
    "layer norm": kl.LayerNormalization,
    "rms": kl.RMSNormalization,
    "batch norm": kl.BatchNormalization,
    "distributed": lambda: kl.TimeDistributed(kl.Dense(2)),
    "model": lambda: keras.Sequential([kl.Conv1D(2, 2, 2, "same"), kl.GRU(2)]),
    "block": Block,
}


def on_one(layer, **options):
    def call(x):
        if isinstance(layer, (kl.MultiHeadAttention, kl.GroupQueryAttention)):
            return layer(x, x, **options)
        return layer([x, x] if isinstance(layer, kl.Attention) else x, **options)

    return call


@pytest.mark.parametrize("name", OTHERS)
def test_other_layers(name):
    layer, sequences = OTHERS[name](), floats([4, 0, 1, 4], 4)
    wrapper = layers.PerSequence(layer)
    wrapper(keras.Input((None, 4)))
    randomize(wrapper)
    for form in [FORMS[len(name) % 3]] if BACKEND == "jax" else FORMS:
        for x, y in zip(sequences, sequences_of(wrapper, sequences, form), strict=True):
            expected = run_alone(on_one(layer), x)[0] if len(x) else np.zeros_like(y)
            np.testing.assert_allclose(y, expected, atol=1e-4)


@needs_autodiff
@pytest.mark.parametrize("compiler", ["eager", *COMPILERS])
def test_gradients(compiler):
    stack = [kl.Conv1D(4, 3, 2, "same"), kl.MaxPooling1D(2, 1, "same"), kl.GroupNormalization(2)]
    model = keras.Sequential([keras.Input((None, 4)), *stack, Block(), kl.AveragePooling1D(2, 1)])
    wrapper, lengths = layers.PerSequence(randomize(model)), np.array([5, 0, 5], "int32")
    wrapper([keras.Input((None, 4)), keras.Input((), dtype="int32")])
    sequences, mask = floats(lengths, 4), real_steps(lengths, 8)
    x, cotangent = pad(sequences, mask, np.nan), floats([3], 3, 4)[0]
    _, gradient = compiled_vjp(
        lambda x, n: wrapper([x, n]), compiler, *tensor([x, cotangent, lengths])
    )
    for i in 0, 2:
        _, expected = vjp(model, tensor(sequences[i][None]), tensor(cotangent[i : i + 1, :2]))
        assert_row(numpy(gradient)[i], numpy(expected)[0], mask[i])
    assert not numpy(gradient)[1].any()


def test_a_keras_mask_comes_in_and_a_new_one_goes_out():
    x = kl.Masking()(tensor(np.float32([[[0], [1], [2], [3]], [[4], [0], [0], [0]]])))
    kept = layers.PerSequence(kl.Conv1D(1, 2, padding="same", kernel_initializer="ones"))(x)
    assert show(kept) == [[[0], [3], [5], [3]], [[4], [0], [0], [0]]]
    assert show(keras_mask(kept)) == [[False, True, True, True], [True, False, False, False]]
    cut = layers.PerSequence(kl.Conv1D(1, 2, kernel_initializer="ones"), size=2)(x)
    assert show(cut) == [[[3], [5]], [[0], [0]]]
    assert show(keras_mask(cut)) == [[True, True], [False, False]]


def test_states_come_in_and_go_out():
    layer = kl.LSTM(2, return_sequences=True, return_state=True)
    sequences, state = floats([2, 0], 3), floats([2, 2], 2, seed=1)
    (values, offsets), *found = layers.PerSequence(layer)(data.pack(sequences), initial_state=state)
    expected = run_alone(layer, sequences[0], initial_state=[tensor(s[:1]) for s in state])
    assert show(offsets) == [0, 2, 2]
    np.testing.assert_allclose(numpy(values), expected[0], atol=1e-5)
    for ours, alone, initial in zip(flat(found), expected[1:], state, strict=True):
        np.testing.assert_allclose(ours, [alone, initial[1]], atol=1e-5)


def test_options_reach_the_layer():
    layer, sequences = kl.MultiHeadAttention(2, 2), floats([3, 2], 4)
    found = sequences_of(layers.PerSequence(layer), sequences, "mask", use_causal_mask=True)
    (expected,) = run_alone(on_one(layer, use_causal_mask=True), sequences[1])
    np.testing.assert_allclose(found[1], expected, atol=1e-5)


@pytest.mark.parametrize("form", FORMS)
def test_batch_statistics_are_over_the_real_steps(form):
    layer, sequences = kl.BatchNormalization(momentum=0), floats([3, 0, 2], 2)
    found = sequences_of(layers.PerSequence(layer), sequences, form, training=True)
    steps = np.concatenate(sequences)
    expected = (steps - steps.mean(0)) / np.sqrt(steps.var(0) + layer.epsilon)
    np.testing.assert_allclose(np.concatenate(found), expected, atol=1e-4)
    np.testing.assert_allclose(numpy(layer.moving_variance), steps.var(0), atol=1e-5)


def test_spatial_dropout_draws_for_each_sequence():
    wrapper, ones = (
        layers.PerSequence(kl.SpatialDropout1D(0.5, seed=0)),
        np.ones((3, 40), "float32"),
    )
    a, b = sequences_of(wrapper, [ones, ones], "packed", training=True)
    assert set(a.flat) == {0, 2}
    assert (a == a[0]).all()
    assert (a != b).any()


class Running(kl.Layer):
    def call(self, x):
        return keras.ops.cumsum(x, axis=1)


@once_per_backend
@pytest.mark.parametrize(
    "make",
    [
        kl.Flatten,
        Running,
        lambda name: kl.LayerNormalization(axis=[1, 2], name=name),
        pytest.param(
            lambda name: kl.Dense(2, lambda x: x - keras.ops.flip(x, 1), name=name), marks=reads_ops
        ),
        lambda name: keras.Sequential([kl.Dense(2), Running(name=name)]),
        lambda name: kl.GRU(2, stateful=True, name=name),
    ],
)
def test_any_other_layer_is_refused_by_name(make):
    with pytest.raises(ValueError, match="culprit"):
        layers.PerSequence(make(name="culprit"))(keras.Input((5, 2), batch_size=2))


@only("torch")
def test_long_sequences_which_convolutions_leave_transposed():
    windows = [kl.Conv1D(64, 4, 2, "same"), kl.MaxPooling1D(3, 2, "same"), kl.Conv1D(64, 3)]
    model = keras.Sequential([keras.Input((None, 2)), *windows, kl.GlobalAveragePooling1D()])
    lengths, wrapper = [901, 0, 5, 702], layers.PerSequence(randomize(model))
    sequences, mask, ones = (
        floats(lengths, 2),
        real_steps(lengths, 903),
        np.ones((4, 64), "float32"),
    )
    y, gradient = vjp(lambda x: wrapper([x, mask]), *tensor([pad(sequences, mask, np.nan), ones]))
    for i in 0, 3:
        expected = vjp(model, *tensor([sequences[i][None], ones[:1]]))
        assert_row(numpy(y)[i], numpy(expected[0])[0], mask[i])
        assert_row(numpy(gradient)[i], numpy(expected[1])[0], mask[i])
    assert not numpy(y)[1:3].any()


@once_per_backend
def test_shapes_and_saving_with_arguments_and_pairs(tmp_path):
    x, n, state = keras.Input((7, 2)), keras.Input((), dtype="int32"), keras.Input((3,))
    shorter = layers.PerSequence(kl.Conv1D(2, 3, 2))([x, n])
    rows = layers.PerSequence(kl.MultiHeadAttention(1, 2))(ops.pack(shorter), use_causal_mask=True)
    last = layers.PerSequence(kl.GRU(3), packed=True)(list(rows), initial_state=state)
    model = randomize(keras.Model([x, n, state], [shorter.values, last]))
    assert model.output_shape == [(None, 3, 2), (None, 3)]
    model.save(tmp_path / "model.keras")
    given = [floats([2], 7, 2)[0], np.int32([7, 2]), floats([2], 3)[0]]
    found = keras.saving.load_model(tmp_path / "model.keras").predict_on_batch(given)
    for a, b in zip(found, model.predict_on_batch(given), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-6)
    np.testing.assert_array_equal(found[1][1], given[2][1])  # too short, and so empty
