"""How `unpad` finds the padding, and what it says when it cannot go on."""

import keras
import numpy as np
import pytest
from keras import layers as kl
from keras import ops as ko

from keras_seqops import layers, unpad
from keras_seqops._models.keras_versions import graphs_hold_masks
from tests.frameworks import (
    ALL_COMPILERS,
    BACKEND,
    STATIC_COMPILER,
    compiled,
    on_a_cpu,
    once_per_backend,
    only,
    show,
    tensor,
)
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
from tests.models.test_architectures import converted

pytestmark = [once_per_backend, pytest.mark.sample(3)]


def steps(*rows):
    return tensor(np.float32(rows)[..., None])


def mean_model(width=None, first=None):
    return keras.Sequential(
        [keras.Input((width, 1), name="x"), first or kl.Identity(), kl.GlobalAveragePooling1D()]
    )


def test_a_value_is_padding_only_at_the_ends_but_for_masking_anywhere():
    x = steps([0, 2, 0, 4, 0], [0, 0, 0, 0, 0])
    assert show(converted(mean_model(), value=0)(x)) == [[2], [0]]
    assert show(converted(mean_model(5, kl.Masking()))(x)) == [[3], [0]]


@pytest.mark.parametrize("setting", ["n", {"x": "n"}])
@pytest.mark.parametrize("option", ["mask", "lengths"])
def test_an_input_describes_the_padding(option, setting):
    x, extra = keras.Input((None, 1), name="x"), keras.Input((2,), name="extra")
    n = keras.Input((None,) if option == "mask" else (1,), dtype="int32", name="n")
    total = ko.sum(x, axis=1) + ko.sum(extra, axis=1, keepdims=True)
    model = keras.Model([x, extra, n], [total, ko.sum(n, axis=1)])
    n = np.int32([[0, 1, 1]] if option == "mask" else [[2]])
    found = converted(model, **{option: setting})(
        [steps([1, 2, 4]), *tensor([np.float32([[10, 10]]), n])]
    )
    assert show(found[0]) == [[26 if option == "mask" else 23]]


def test_each_sequence_input_has_its_own_padding():
    a, b, kinds = (keras.Input((None,), dtype="int32", name=name) for name in ("a", "b", "kinds"))
    embed = kl.Embedding(20, 4, mask_zero=True)
    query = embed(a) + kl.Embedding(20, 4)(kinds)
    y = kl.MultiHeadAttention(2, 2)(query, kl.Conv1D(4, 2, padding="same")(embed(b)))
    model = randomize(keras.Model([a, b, kinds], y))
    masks = real_steps([2, 3], 4, "pre"), real_steps([4, 1], 5)
    parts = tokens([2, 3]), tokens([4, 1], 1), tokens([2, 3], 2)
    x = [pad(parts[0], masks[0]), pad(parts[1], masks[1]), pad(parts[2], masks[0], 7)]
    found = converted(model, size={"a": 6, "b": 5}).predict_on_batch(x)
    for i in 0, 1:
        assert_row(found[i], *run_alone(model, *(part[i] for part in parts)), masks[0][i])


def test_words_within_sentences_keep_their_own_mask():
    x = keras.Input((None, None), dtype="int32")
    words = kl.Embedding(9, 1, mask_zero=True, weights=[np.arange(9.0)[:, None]])(x)
    sentences = [
        kl.TimeDistributed(layers.SequencePool())(words),
        layers.SequencePool(axis=2)(words),
    ]
    model = keras.Model(x, [layers.SequencePool()(each) for each in sentences])
    assert [
        show(y) for y in converted(model, graphs_hold_masks())(tensor(np.int32([[[4, 0], [0, 0]]])))
    ] == [[[4]]] * 2


def cure(layer, pool):
    x = keras.Input((None, 1))
    masked = kl.Masking()(x)
    lengths = layers.SequenceLengths()(masked)
    return keras.Model(
        x, pool(layers.SequenceMask()([layer(layers.SequenceMask()(masked)), lengths]))
    )


def running_sum():
    ones = {"kernel_initializer": "ones", "recurrent_initializer": "ones"}
    return kl.SimpleRNN(1, None, go_backwards=True, return_sequences=True, **ones)


def on_masked(body):
    x = keras.Input((None, 1))
    return keras.Model(x, body(x, kl.Masking()(x)))


@pytest.mark.parametrize(
    ("make", "x", "expected"),
    [
        (
            lambda: cure(kl.Conv1D(1, 2, kernel_initializer="ones"), layers.SequenceLast()),
            [1, 2, 0, 0],
            3,
        ),
        (lambda: cure(running_sum(), layers.SequenceLast()), [1, 2, 0], 3),
        (lambda: cure(kl.MaxPooling1D(2), layers.SequencePool()), [1, 2, 3, 4, 0, 0, 0, 0], 3),
        (
            lambda: on_masked(
                lambda _, y: (
                    0 * kl.MultiHeadAttention(1, 1)(y, y)[:, 0, 0] + layers.SequenceLengths()(y)
                )
            ),
            [1, 2, 3, 0, 0, 0],
            3,
        ),
        (lambda: on_masked(lambda x, y: layers.SequencePool()(kl.Add()([y, x]))), [1, 2, 0], 3),
        (
            lambda: on_masked(lambda _, y: layers.SequenceLast()([y, layers.SequenceLengths()(y)])),
            [0, 0, 1, 2],
            2,
        ),
        (
            lambda: on_masked(lambda _, y: layers.Unpack()(layers.Pack()(y))[0]),
            [0, 1, 2],
            [0, 1, 2],
        ),
    ],
)
def test_models_that_hand_made_masks_got_wrong(make, x, expected):
    np.testing.assert_array_equal(flat(converted(make())(steps(x)))[0].ravel(), expected)


def test_time_is_the_only_axis_that_varies():
    x = keras.Input((3, None, 1))
    y = kl.MaxPooling2D((1, 2))(kl.Conv2D(2, (2, 3), padding="same")(x))
    model, images = (
        randomize(keras.Model(x, [y, kl.GlobalAveragePooling2D()(y)])),
        floats([4, 7], 3, 1),
    )
    images[0][:, 0] = 0  # a blank line is no padding
    found = converted(model, value=0).predict_on_batch(
        pad(images, real_steps([4, 7], 9)).swapaxes(1, 2)
    )
    for i, image in enumerate(images):
        for y, expected in zip(found, run_alone(model, image.swapaxes(0, 1)), strict=True):
            assert_row(y[i], expected, np.ones(0, bool))


@pytest.mark.parametrize("mask_zero", [False, True])
def test_segment_ids_of_0_are_no_padding(mask_zero):
    ids, segments = (keras.Input((None,), dtype="int32", name=name) for name in ("ids", "segments"))
    y = kl.Embedding(20, 2, mask_zero=mask_zero)(ids) + kl.Embedding(2, 2)(segments)
    model = randomize(keras.Model([ids, segments], ko.mean(y, axis=1)))
    x = [np.int32([[3, 4, 5, 0]]), np.int32([[0, 0, 1, 0]])]
    found = converted(model, value=0).predict_on_batch(x)
    np.testing.assert_allclose(found[0], *run_alone(model, x[0][0, :3], x[1][0, :3]), atol=1e-6)


def test_a_branch_beside_a_later_masking_layer_shares_its_padding():
    x = keras.Input((None, 1))
    beside = kl.GlobalMaxPooling1D()(x)
    model = keras.Model(x, [beside, kl.GlobalAveragePooling1D()(kl.Masking()(kl.Rescaling(2)(x)))])
    assert [show(y) for y in converted(model)(steps([-1, -3, 0]))] == [[[-1]], [[-4]]]


def test_a_step_that_a_sequence_lacks_is_an_error():
    x = keras.Input((None, 1))
    ours = converted(keras.Model(x, x[:, 2]), value=0)
    assert show(ours(steps([1, 2, 3, 0], [0, 0, 0, 0]))) == [[3], [0]]
    with pytest.raises(ValueError, match="1 steps too short for the step that is taken"):
        ours(steps([1, 2, 0, 0]))


def test_an_output_as_wide_as_the_input_has_the_inputs_places():
    ours = converted(on_masked(lambda _, y: kl.UpSampling1D()(kl.MaxPooling1D()(y))))
    found = ours.predict_on_batch(steps([0, 0, 1, 2], [0, 1, 2, 3]))
    assert found[..., 0].tolist() == [[0, 0, 2, 2], [2, 2, 0, 0]]


@pytest.mark.skipif(keras.__version__.startswith("3.12"), reason="its steps take no None")
def test_an_optional_input_stays_optional():
    class Shift(kl.Layer):
        def call(self, x, by=None):
            return x if by is None else x + by[:, None]

    x, by = keras.Input((None, 1), name="x"), keras.Input((1,), name="by", optional=True)
    ours = converted(keras.Model([x, by], ko.mean(Shift()(x, by), axis=1)), value=0)
    given = steps([1, 3, 0], [2, 2, 2])
    assert show(ours([given, None])) == [[2], [2]]
    assert show(ours([given, tensor(np.float32([[1], [2]]))])) == [[3], [4]]


@pytest.mark.parametrize("width", [None, 4])
def test_an_input_without_known_padding_is_refused_unless_it_is_said_to_have_none(width):
    a, b = keras.Input((width, 1), name="a"), keras.Input((width, 1), name="b")
    model = keras.Model([a, b], ko.mean(kl.Masking()(a), 1) + ko.mean(b, 1))
    with pytest.raises(ValueError, match=r"no padding for the inputs \['b'\].*'b': None"):
        unpad(model)
    assert show(converted(model, value={"b": None})([steps([2, 0, 0, 0])] * 2)) == [[2.5]]


def test_a_layer_that_mixes_steps_before_the_padding_is_marked_is_refused():
    def model(first):
        return keras.Sequential(
            [keras.Input((None, 1)), first, kl.Masking(), kl.GlobalAveragePooling1D()]
        )

    with pytest.raises(ValueError, match="early may mix steps before the layer that marks"):
        unpad(model(kl.AveragePooling1D(2, 1, name="early")))
    with pytest.raises(ValueError, match="own may mix steps before the layer that marks"):
        unpad(model(kl.Lambda(lambda x: ko.cumsum(x, 1), name="own")))
    for first in kl.ReLU(), *[kl.Lambda(lambda x: ko.abs(x))] * (BACKEND != "numpy"):
        assert show(converted(model(first))(steps([2, 4, 0]))) == [[3]]


def test_a_step_that_the_model_masks_is_padding_beside_the_same_value():
    assert show(converted(mean_model(first=kl.Masking()), value=0)(steps([2, 0, 4, 0]))) == [[3]]


def test_a_keras_mask_wins_over_the_value():
    ours, x = converted(mean_model(), value=0), steps([0, 3, 9, 9])
    assert show(ours(x, mask=tensor(np.array([[True, True, False, False]])))) == [[1.5]]


def stateful():
    return keras.Sequential([keras.Input((3, 1), 2), kl.Masking(), kl.GRU(1, stateful=True)])


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: kl.Dense(1), {}, "PerSequence"),
        (lambda: keras.Sequential([kl.Dense(1)]), {}, "built"),
        (mean_model, {}, "(?s)mask=.*lengths=.*value="),
        (mean_model, {"mask": "m"}, r"names 'm', but the inputs are \['x'\]"),
        (mean_model, {"mask": np.ones((1, 2))}, "name of an input"),
        (mean_model, {"lengths": {"x": "x"}}, r"shape \(batch,\)"),
        (mean_model, {"value": 0, "size": {"y": 3}}, "names 'y'"),
        (mean_model, {"value": 0, "size": -1}, "`size` must be from 0"),
        (mean_model, {"value": 0, "mask": "x"}, "one of"),
        (stateful, {}, "stateful"),
        (lambda: on_masked(lambda _, y: y + kl.Conv1D(1, 2)(y)), {}, "lengths differ"),
    ],
)
def test_bad_input(make, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        unpad(make(), **options)


def there_and_back(_, y):
    return kl.Add(name="skip")([y, kl.UpSampling1D()(kl.MaxPooling1D()(y))])


def test_lengths_that_differ_only_sometimes_are_checked_in_each_batch():
    ours = converted(on_masked(there_and_back))
    assert show(ours(steps([1, 2, 0]))) == [[[3], [4], [0]]]
    with pytest.raises(ValueError, match="skip: Sequences whose lengths differ"):
        ours(steps([1, 2, 3, 0]))


@on_a_cpu
def test_a_masked_step_that_is_not_padding_is_ambiguous():
    ours = converted(mean_model(first=kl.Masking()), graphs_hold_masks(), value=9)
    with pytest.raises(ValueError, match="own mask leaves out 1 steps"):
        ours(steps([1, 0, 2, 9]))


def test_size_is_no_limit_for_an_eager_call_or_for_keras():
    ours, x = converted(mean_model(), value=0, size=3), steps([1, 3], [2, 2], [0, 0])
    assert show(ours(x)) == ours.predict_on_batch(x).tolist() == [[2], [2], [0]]


@only("tensorflow", "jax")
def test_in_the_users_own_function_an_overflow_raises_where_it_can():
    ours = compiled(converted(mean_model(), value=0, size=3), ALL_COMPILERS[0], unknown=0)
    with pytest.raises(Exception, match="`size` is 3, but a batch needs 4 rows"):
        show(ours(steps([1, 3], [2, 2], [0, 0])))


@only("tensorflow")  # the others raise on a CPU
def test_elsewhere_an_overflow_gives_nan_for_the_cut_sequences():
    ours = compiled(converted(mean_model(), value=0, size=3), STATIC_COMPILER[0], unknown=0)
    np.testing.assert_array_equal(ours(steps([1, 3], [2, 2], [0, 0])), [[2], [np.nan], [0]])


def test_slices_of_tokens_and_masks_count_from_the_ends_of_each_sequence():
    ids = keras.Input((None, 1), dtype="int32")
    outputs = [keras.ops.pad(ids[:, 1:-1], [(0, 0), (1, 0), (0, 0)]), (ids > 2)[:, 2:]]
    model = unpad(keras.Model(ids, outputs), value=0)
    inner, flags = model.predict_on_batch(np.int32([[0, 1, 2, 3], [4, 5, 6, 1]])[..., None])
    assert inner[..., 0].tolist() == [[0, 2, 0], [0, 5, 6]]
    assert flags[..., 0].tolist() == [[True, False], [True, False]]
