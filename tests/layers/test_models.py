"""The layers and bare ops among Keras's own, in the three kinds of model."""

import keras
import numpy as np
import pytest

from keras_seqops import layers, ops
from tests import reference
from tests.frameworks import (
    KERNELS_ON,
    assert_same,
    keras_mask,
    needs_autodiff,
    numpy,
    on_a_cpu,
    show,
    tensor,
)

pytestmark = pytest.mark.sample(8)

TOKENS = np.array([[0, 0, 3, 1], [2, 2, 1, 0], [0, 0, 0, 0], [0, 4, 0, 4]], "int32")
X = np.arange(24, dtype="float32").reshape(4, 3, 2)
LENGTHS = np.array([1, 3, 0, 2], "int32")


def reloaded(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras", safe_mode=True)


def test_sequential(tmp_path):
    embedding = keras.layers.Embedding(5, 3, mask_zero=True)
    model = keras.Sequential(
        [
            keras.Input((None,), dtype="int32"),
            embedding,
            layers.SequenceAlign("pre"),
            layers.SequenceReverse(),
            layers.SequenceMask(np.nan),
            layers.SequenceLast(),
        ]
    )
    expected = reference.sequence_first(numpy(embedding(TOKENS)), mask=TOKENS > 0)
    assert_same(reloaded(model, tmp_path).predict(TOKENS, verbose=0), expected)


def test_lengths_restore_a_mask_that_a_layer_drops():
    tokens = keras.Input((None,), dtype="int32")
    x = layers.SequenceAlign()(keras.layers.Embedding(5, 3, mask_zero=True)(tokens))
    lengths = layers.SequenceLengths()(x)
    states = keras.layers.GRU(2, return_sequences=True)(x)
    model = keras.Model(tokens, layers.SequenceLast()(layers.SequenceMask()([states, lengths])))
    assert_same(numpy(model(TOKENS))[:1], numpy(model(TOKENS[:1, 2:])), 1e-6)
    assert show(model(TOKENS))[2] == [0, 0]


def test_explicit_lengths_win_over_a_keras_mask():
    x = keras.layers.Masking()(X)
    y = layers.SequenceMask()([x, [0, 1, 2, 3]])
    assert show(layers.SequenceLengths()(y)) == [0, 1, 2, 3]
    assert show(layers.SequenceLengths()(x)) == [3, 3, 3, 3]


def test_no_mask_in_means_no_mask_out():
    assert keras_mask(layers.SequenceReverse()(layers.SequenceMask()(tensor(X)))) is None
    assert show(layers.SequenceLengths()(X)) == [3] * 4


def test_a_mask_keyword_works():
    mask = np.arange(3) < LENGTHS[:, None]
    assert_same(layers.SequenceLast()(X, mask=mask), reference.sequence_last(X, mask=mask))


def test_the_later_axes_of_a_keras_mask_need_not_be_those_of_the_data():
    class MaskedByWord(keras.layers.Identity):
        def compute_mask(self, x, mask=None):
            return tensor(np.array([[[True, False, False], [False, False, False]]]))

    x = MaskedByWord()(tensor(np.float32([[[4, 5], [9, 9]]])))
    assert show(layers.SequencePool()(x)) == [[4, 5]]
    assert show(keras_mask(layers.SequenceReverse()(x))) == [[True, False]]


def test_a_column_of_lengths_is_no_mask():
    expected = reference.sequence_last(X, lengths=LENGTHS)
    assert_same(layers.SequenceLast()([X, LENGTHS[:, None]]), expected)
    assert_same(layers.SequenceLast(axis=0)([X.swapaxes(0, 1), LENGTHS[:, None]]), expected)
    one_sequence, its_mask = X[0][:, None], np.array([[1], [1], [0]])
    assert show(layers.SequenceLast(axis=0)([one_sequence, its_mask])) == [[2, 3]]


def test_results_feed_the_next_layer():
    packed = layers.Pack()([X, LENGTHS])
    expected = reference.sequence_pool(X, lengths=LENGTHS)
    assert_same(layers.SequencePool(packed=True)(packed), expected, 1e-6)
    assert_same(layers.SequencePool()(layers.Unpack()(packed)), expected, 1e-6)
    assert_same(layers.SequencePool()(packed), expected, 1e-6)
    with pytest.raises(ValueError, match="packed=True"):
        layers.SequencePool(packed=True)(ops.Padded(X, LENGTHS))
    with pytest.raises(ValueError, match=r"\[values, offsets\]"):
        layers.SequencePool(packed=True)(packed.values)


@on_a_cpu
def test_masked_indices_may_hold_anything():
    cells, mask = np.array([[[1, 2], [-1, -1]]]), np.array([[True, False]])
    assert show(layers.Ravel((3, 4))(cells, mask=mask)) == [[6, -1]]
    with pytest.raises(ValueError, match="inside `shape`"):
        layers.Ravel((3, 4))(cells)


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (layers.Diag(mode="extract"), (3,), r"\(batch, ..., h, w\)"),
        (layers.Diag(), (), r"\(batch, ..., n\)"),
        (layers.Ravel((3, 4)), (), r"batch axis"),
        (layers.Ravel((3, 4)), (5, 3), r"2 coordinates"),
        (layers.SequenceLast(), (), r"\(batch, time, ...\)"),
        (layers.SequenceSlice(), (3,), r"\[x, start, count\]"),
        (layers.SequenceExpand(), (3,), r"\[x, lengths\]"),
    ],
)
def test_wrong_inputs_fail_at_construction(layer, shape, message):
    with pytest.raises(ValueError, match=message):
        layer(keras.Input(shape))


def test_float_lengths_survive_mixed_precision(tmp_path):
    x, lengths = keras.Input((None, 1)), keras.Input(())
    half = keras.layers.Activation("linear", dtype="mixed_float16")(x)
    model = keras.Model([x, lengths], layers.SequenceLast(dtype="mixed_float16")([half, lengths]))
    data = np.zeros((1, 2050, 1), "float32")
    data[0, 2048] = 7
    result = reloaded(model, tmp_path)([data, np.array([2049], "float32")])
    assert_same(result, np.array([[7]], "float16"))


def test_constants_in_a_functional_model_are_saved(tmp_path):
    x, lengths = keras.Input((3, 2), batch_size=4), keras.Input((1,), batch_size=4)
    outputs = [
        ops.sequence_mask(x, LENGTHS, value=-np.inf),
        ops.sequence_last(X, lengths),
        layers.SequenceSlice()([x, 1, [0, 1, 2, 2]]).values,
    ]
    model = reloaded(keras.Model([x, lengths], outputs), tmp_path)
    expected = (
        reference.sequence_mask(X, value=-np.inf, lengths=LENGTHS),
        reference.sequence_last(X, lengths=LENGTHS),
        reference.sequence_slice(X, [1] * 4, [0, 1, 2, 2])[0],
    )
    assert_same(model([X, LENGTHS[:, None]]), expected)


class Subclassed(keras.Model):
    def __init__(self, size=None):
        super().__init__()
        self.pack, self.unpack = layers.Pack(), layers.Unpack(size)
        self.dense, self.pool = keras.layers.Dense(1), layers.SequencePool()

    def call(self, inputs):
        values, offsets = self.pack(inputs)
        return self.pool(self.unpack([self.dense(values), offsets]).values)


@needs_autodiff
def test_subclassed_model_learns_despite_nan_padding():
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 6, 64).astype("int32")
    x = reference.sequence_mask(
        rng.normal(size=(64, 5, 2)).astype("float32"), np.nan, lengths=lengths
    )
    y = reference.sequence_pool(x, lengths=lengths) @ [[2], [-1]]
    # Only a compiler needs the size.
    model = Subclassed(None if KERNELS_ON else 5)
    jit_compile = not KERNELS_ON and keras.config.backend() != "torch"
    model.compile(keras.optimizers.SGD(0.5), "mse", jit_compile=jit_compile)
    model.fit([x, lengths], y, batch_size=32, epochs=15, verbose=0)
    np.testing.assert_allclose(numpy(model.dense.kernel), [[2], [-1]], atol=0.01)
