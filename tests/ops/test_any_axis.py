"""Time on a later axis, and Keras masks of any rank."""

import keras
import numpy as np
import pytest

from keras_seqops import layers, ops
from tests import cases, reference
from tests.frameworks import COMPILERS, assert_same, compiled, keras_mask, numpy, show, tensor

pytestmark = pytest.mark.sample(8)

OPS = [
    f"sequence_{name}" for name in ("mask", "first", "last", "reverse", "shift", "pool", "softmax")
]
RNG = np.random.default_rng(0)
X = cases.numbers(RNG, (2, 3, 2, 4, 2), "float32")
WHERE = {
    "lengths": {"lengths": RNG.integers(0, 5, (2, 3, 2)).astype("int32")},
    "lengths of the batch": {"lengths": np.array([3, 0], "int32")},
    "mask": {"mask": RNG.random((2, 3, 2, 4)) < 0.6},
    "mask of batch and time": {"mask": RNG.random((2, 4)) < 0.6},
    "mask with axes of 1": {"mask": RNG.random((2, 1, 1, 4)) < 0.6},
}
# Two documents of up to three sentences of up to three words.
WORDS = np.array([[[1, 2, 0], [0, 0, 0], [0, 4, 0]], [[3, 3, 3], [0, 0, 0], [0, 0, 0]]], "int32")


def one_at_a_time(op, where):
    ((name, index),) = where.items()
    results = []
    for place in np.ndindex(X.shape[:3]):
        rank = index.ndim - (name == "mask")
        own = index[tuple(min(i, n - 1) for i, n in zip(place[:rank], index.shape, strict=False))]
        results.append(getattr(reference, op)(X[place][None], **{name: own[None]})[0])
    return np.reshape(results, X.shape[:3] + results[0].shape)


@pytest.mark.parametrize("form", WHERE)
@pytest.mark.parametrize("op", OPS)
def test_ops_and_layers(op, form):
    expected = one_at_a_time(op, WHERE[form])
    assert_same(getattr(ops, op)(X, axis=3, **WHERE[form]), expected, 1e-5)
    layer = getattr(layers, op.title().replace("_", ""))(axis=-2)
    inputs = [X, *WHERE[form].values()]
    assert_same(layer(inputs), expected, 1e-5)
    assert layer([keras.KerasTensor(a.shape, a.dtype.name) for a in inputs]).shape == expected.shape


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("form", ["lengths", "mask of batch and time"])
def test_compiled(form, compiler):
    function = compiled(lambda x, where: ops.sequence_softmax(x, axis=-2, **where), compiler)
    assert_same(
        function(*tensor([X, WHERE[form]])), one_at_a_time("sequence_softmax", WHERE[form]), 1e-5
    )


def embedded(words):
    table = keras.initializers.Constant(np.arange(5.0)[:, None])
    return keras.layers.Embedding(5, 1, embeddings_initializer=table, mask_zero=True)(words)


def test_words_then_sentences(tmp_path):
    words = keras.Input((None, None), dtype="int32")
    sentences = layers.SequencePool(axis=2)(embedded(words))
    keras.Model(words, layers.SequencePool()(sentences)).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert show(model.predict(WORDS, verbose=0)) == [[2.75], [3]]


def test_a_step_is_valid_if_any_part_of_it_is():
    x = embedded(WORDS)
    assert show(layers.SequenceLengths()(x)) == [2, 1]
    last = layers.SequenceLast()(x)
    assert show(keras_mask(last)) == [[False, True, False], [True] * 3]
    assert show(layers.SequencePool()(last)) == [[4], [3]]
    for layer in (
        layers.SequenceReverse(),
        layers.SequenceAlign("pre"),
        layers.SequenceTruncate(1, "last"),
    ):
        y = layer(x)
        assert_same(keras_mask(y), numpy(y)[..., 0] > 0)


def test_a_keras_mask_that_ends_before_time_marks_whole_sequences():
    x = layers.SequenceMask(np.nan)([WORDS.astype("float32"), [1, 2]])
    y = layers.SequencePool("sum", axis=2)(x)
    assert show(y) == [[3, 0, 0], [9, 0, 0]]
    assert show(keras_mask(y)) == [[True, False, False], [True, True, False]]


def test_square_scores_take_a_mask_over_their_last_axis():
    scores, mask = np.zeros((1, 2, 2), "float32"), np.array([[1, 0]])
    softmax = layers.SequenceSoftmax(axis=-1)
    assert show(softmax(scores, mask=mask)) == show(softmax([scores, mask > 0])) == [[[1, 0]] * 2]
    assert show(softmax(ops.Padded(scores, mask))) == [[[1, 0], [0, 0]]]
    with pytest.raises(ValueError, match="may be lengths or a mask"):
        softmax([scores, mask])
