"""Errors where bad input can be seen, and input in the forms that users have."""

import keras
import numpy as np
import pytest

from keras_seqops import layers, ops
from tests.frameworks import (
    assert_same,
    has_64_bits,
    on_a_cpu,
    once_per_backend,
    only,
    show,
    tensor,
)

pytestmark = once_per_backend
X = np.arange(6, dtype="float32").reshape(2, 3)
ROWS = X.ravel()

BAD_VALUES = [
    (ops.sequence_last, X, {"lengths": [1, -1]}, r"`lengths` must not be negative.*-1 in row 1"),
    (ops.sequence_mask, X, {"lengths": [4, 1]}, r"time steps, 3; received 4 in row 0"),
    (ops.sequence_pool, X, {"lengths": [1, 1.5]}, r"whole numbers; received 1.5 in row 1"),
    (ops.sequence_pool, X, {"lengths": [np.nan, 1]}, r"whole numbers; received nan in row 0"),
    (ops.pack, X, {"mask": [[1, 0, 0], [1, 2, 0]]}, r"only 0 and 1; received 2 in row 1"),
    (ops.sequence_first, ROWS, {"offsets": [2, 4]}, r"start at 0; received 2 in row 0"),
    (ops.sequence_first, ROWS, {"offsets": [0, 4, 3]}, r"never fall; received 3 in row 2"),
    (ops.unpack, ROWS, {"offsets": [0, 7]}, r"number of rows, 6; received 7 in row 1"),
    (ops.sequence_slice, X, {"start": [0, -1], "count": [1, 1]}, r"`start`.*-1 in row 1"),
    (ops.sequence_slice, X, {"start": [0, 0], "count": [-2, 1]}, r"`count`.*-2 in row 0"),
    (
        ops.sequence_slice,
        ROWS,
        {"offsets": [0, 4, 6], "start": [0, 1], "count": [4, 2]},
        r"start 1 and count 2 in row 1, whose length is 2",
    ),
    (ops.sequence_slice, X, {"start": [0, 0], "count": [1, 3], "size": 2}, r"`size`, 2.*row 1"),
    (ops.pack, X, {"lengths": [2, 2], "size": 3}, r"`size`, 3 rows; received 4 steps.*row 1"),
    (ops.unpack, ROWS, {"offsets": [0, 1, 5], "size": 3}, r"`size`, 3; received 4 in row 1"),
    (ops.sequence_expand, X, {"lengths": [1, 5], "size": 3}, r"`size`, 3; received 5 in row 1"),
    (ops.sequence_expand, X, {"offsets": [0, 1, 5], "size": 3}, r"`size`, 3; received 5"),
    (ops.sequence_expand, X, {"mask": [[1, 0], [0, 1]], "size": 1}, r"`size`, 1.*row 1"),
    (ops.lengths_to_mask, np.array([1, 5]), {"size": 3}, r"`size`, 3; received 5 in row 1"),
    (ops.pack_runs, X, {"ids": [[1, 2, 2], [1, 0, 0]], "count": 2}, r"`count`, 2.*received 3"),
    (ops.pack_runs, X, {"ids": [[1, 2, 2], [1, 0, 0]], "size": 3}, r"`size`, 3 rows"),
    (ops.unpack, ROWS, {"offsets": [0, 2], "mask": [[1, 0]]}, r"1 in row 0, whose length is 2"),
    (ops.unpack, ROWS, {"offsets": [0, 4], "mask": [[1, 1], [1, 1]]}, r"each of the 1 sequences"),
    (ops.sequence_truncate, X, {"limit": 3, "size": 2}, r"`size`, 2; received 3 in row 0"),
    (ops.lengths_to_offsets, np.array([2**30] * 2), {}, r"int32 offsets"),
    (ops.segment_ids, np.array([0, 5]), {"size": 3}, r"`size`, 3; received 5 in row 1"),
    (ops.offsets_to_lengths, np.array([0, 2, 1]), {}, r"never fall; received 1 in row 2"),
]
BAD_CALLS = [
    (ops.sequence_mask, np.array([1, 2]), {"lengths": 5}, r"lengths_to_mask"),
    (ops.sequence_mask, np.array([[1], [2]]), {"lengths": 5}, r"lengths_to_mask"),
    (ops.sequence_last, ROWS, {}, r"`x` must have shape \(batch, time, ...\); received \(6,\)"),
    (ops.sequence_last, X, {"lengths": [1, 1, 1]}, r"`lengths` must have shape \(2,\).*\(3,\)"),
    (ops.sequence_last, X, {"lengths": [1]}, r"`lengths` must have shape \(2,\).*\(1,\)"),
    (ops.sequence_last, X, {"lengths": np.ones((2, 3), "int32")}, r"A mask goes in `mask`"),
    (ops.sequence_last, X, {"lengths": [True, False]}, r"mask goes in `mask`"),
    (ops.sequence_last, X, {"lengths": ["1", "2"]}, r"`lengths` must hold numbers"),
    (ops.sequence_last, X, {"lengths": np.ones(2, "float16")}, r"float16, which rounds.*2048"),
    (ops.sequence_last, X, {"lengths": np.ones(2, "bfloat16")}, r"bfloat16, which rounds"),
    (ops.sequence_last, X, {"mask": np.ones((3, 2), bool)}, r"`mask`.*\(2, 3\).*\(3, 2\)"),
    (ops.sequence_last, X, {"lengths": [1, 1], "mask": X > 0}, r"`lengths` and `mask`"),
    (ops.sequence_last, X, {"axis": 2}, r"`axis` must be from -2 to 1; received 2"),
    (ops.pack, X[..., None], {"axis": 2}, r"`axis` must be 1 .* or 0 .*received 2"),
    (ops.sequence_pool, X, {"offsets": [0, 2], "axis": -1}, r"`axis` must be 1 .* or 0"),
    (
        ops.sequence_pool,
        X[None],
        {"lengths": [[1, 1, 1]], "axis": 2},
        r"axes before time, \(1, 2\)",
    ),
    (ops.sequence_pool, X, {"weights": X.T}, r"`weights`.*\(2, 3\); received \(3, 2\)"),
    (ops.sequence_pool, X, {"weights": X, "mode": "max"}, r"`weights` serve the modes"),
    (ops.sequence_pool, X.astype("int32"), {"weights": X, "mode": "sum"}, r"weighted sum.*int32"),
    (ops.sequence_softmax, X, {"log": "no"}, r"`log` must be True or False"),
    (ops.sequence_truncate, X, {"limit": -1}, r"`limit` must be from 0"),
    (ops.sequence_truncate, X, {"limit": None}, r"`limit` must be a Python integer"),
    (ops.sequence_truncate, X, {"limit": 1, "keep": "end"}, r"`keep` must be one of"),
    (ops.sequence_shift, X, {"steps": 2**31}, r"`steps` must be from"),
    (ops.pack_runs, X, {"ids": [1, 1]}, r"`ids` must have the two axes"),
    (ops.diag, ROWS, {"k": 2**32 + 1}, r"`k` must be from"),
    (ops.sequence_last, X, {"offsets": []}, r"`offsets` must have shape \(batch \+ 1,\)"),
    (ops.sequence_mask, X.astype("uint8"), {"value": -2.5}, r"0 to 255 for uint8.*-2.5"),
    (ops.sequence_mask, X.astype("int32"), {"value": np.nan}, r"`value`.*int32.*nan"),
    (ops.sequence_mask, X.astype("float16"), {"value": -1e9}, r"65504.*float16"),
    (ops.sequence_mask, X, {"value": [0, 1]}, r"`value` must be one real number"),
    (ops.sequence_pool, X, {"mode": "avg"}, r"`mode` must be one of.*'avg'"),
    (ops.sequence_pool, X.astype("int32"), {}, r"mean pooling.*int32"),
    (ops.sequence_softmax, X.astype("int32"), {}, r"softmax.*int32"),
    (ops.sequence_align, X, {"padding": "left"}, r"`padding` must be one of.*'left'"),
    (ops.pack, X, {"size": -1}, r"`size` must be from 0.*-1"),
    (ops.pack, X, {"size": 2.0}, r"`size` must be a Python integer; received 2.0"),
    (ops.sequence_expand, X, {}, r"needs one of"),
    (ops.sequence_expand, X, {"offsets": [0, 1]}, r"each of the 1 sequences; received \(2, 3\)"),
    (
        ops.sequence_slice,
        ROWS,
        {"offsets": [0, 4, 6], "start": [0, 0, 0], "count": 1},
        r"`start` must have shape \(2,\).*received \(3,\)",
    ),
]


def label(value):
    return getattr(value, "__name__", "")


@pytest.mark.parametrize("as_tensors", [False, True])
@pytest.mark.parametrize(("op", "x", "arguments", "message"), BAD_VALUES, ids=label)
@on_a_cpu
def test_bad_values_name_the_row(op, x, arguments, message, as_tensors):
    if as_tensors:
        x = keras.ops.convert_to_tensor(x)
        arguments = {
            name: keras.ops.convert_to_tensor(value) if isinstance(value, list) else value
            for name, value in arguments.items()
        }
    with pytest.raises(ValueError, match=message):
        op(x, **arguments)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(("op", "x", "arguments", "message"), BAD_CALLS, ids=label)
def test_bad_calls_fail_as_early_as_model_construction(op, x, arguments, message, symbolic):
    x = keras.KerasTensor(x.shape, x.dtype.name) if symbolic else x
    with pytest.raises((ValueError, TypeError), match=message) as error:
        op(x, **arguments)
    assert op.__name__ in str(error.value) or not symbolic


@pytest.mark.parametrize(
    ("xs", "arguments", "message"),
    [
        (X, {}, r"`xs` must be a list"),
        ([X, X], {"lengths": [[1, 1]]}, r"an entry for each of the 2"),
        ([X, X[:1]], {}, r"`xs\[1\]` must have the batch and features"),
        ([X, X.astype("int32")], {}, r"`xs\[1\]` must have the dtype"),
        ([X, X], {"size": 5}, r"`size`, 5; received 6 in row 0"),
        ([ROWS, ROWS], {"offsets": [[0, 6], [0, 1, 6]]}, r"`xs\[1\]` must have the batch"),
    ],
)
@on_a_cpu
def test_bad_concat(xs, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ops.sequence_concat(xs, **arguments)


def test_unpadded_lists_get_advice():
    with pytest.raises(ValueError, match="pad_sequences"):
        ops.sequence_last([[1, 2], [3]])


def test_too_many_steps_are_refused_before_any_work():
    with pytest.raises(ValueError, match="at most 2147483647 steps"):
        ops.sequence_expand(X, [1, 1], size=2**30)


@only("tensorflow")
def test_ragged_tensors_get_advice():
    import tensorflow as tf

    ragged = tf.ragged.constant([[1, 2], [3]])
    with pytest.raises(TypeError, match="row_splits"):
        ops.sequence_last(ragged)
    assert show(ops.sequence_last(ragged.values, offsets=ragged.row_splits)) == [2, 3]


@only("tensorflow")
def test_strings_move_too():
    import tensorflow as tf

    words = tf.constant([["a", "b", "?"], ["?", "?", "?"]])
    assert show(ops.sequence_last(words, [2, 0])) == [b"b", b""]
    assert show(ops.sequence_reverse(words, [2, 0]))[0] == [b"b", b"a", b"?"]


@pytest.mark.parametrize("shape", [(2,), (2, 1)])
@pytest.mark.parametrize(
    "dtype",
    [
        "int8",
        "uint8",
        "int16",
        "uint16",
        "int32",
        "uint32",
        "int64",
        "uint64",
        "float32",
        "float64",
    ],
)
@pytest.mark.x64
def test_lengths_in_every_form(dtype, shape):
    lengths = np.array([2, 3], dtype).reshape(shape)
    forms = [lengths, lengths.tolist(), tuple(lengths.tolist()), list(lengths)]
    if has_64_bits() or "64" not in dtype:
        forms.append(tensor(lengths))
    for given in forms:
        assert show(ops.sequence_last(X, given)) == [1, 5]
        assert_same(ops.lengths_to_offsets(given), np.array([0, 2, 5], "int32"))


def test_other_forms_of_input():
    read_only = X[:, ::-1].copy()[:, ::-1]
    read_only.flags.writeable = False
    assert show(ops.sequence_last(read_only, np.array([3, 2])[::-1])) == [1, 5]
    assert show(ops.sequence_last(keras.Variable(X), range(2, 4))) == [1, 5]
    assert show(ops.sequence_last(X, [tensor(np.array(n, "int32")) for n in (2, 3)])) == [1, 5]
    assert show(ops.sequence_mask(X, [2, 3], value=np.float32(7), axis=np.int64(1)))[0] == [0, 1, 7]
    assert show(ops.sequence_last(np.zeros((0, 3), "float32"), [])) == []
    for dtype in ("uint8", "int32", "float16", "bfloat16", "float32"):
        assert show(ops.sequence_last(X, mask=np.array([[1, 1, 0], [0, 0, 1]], dtype))) == [1, 5]


def test_narrow_lengths_are_compared_with_a_wide_time_axis():
    x = np.arange(300, dtype="float32")[None]
    assert show(ops.sequence_last(x, tensor(np.array([100], "int8")))) == [99]


def test_a_float_length_that_is_off_by_a_rounding_error():
    lengths = np.array([np.float32(1 / 41) * np.float32(41), 3.0000002], "float32")
    assert lengths[0] < 1
    for given in lengths, tensor(lengths):
        assert show(ops.sequence_last(X, given)) == [0, 5]
        assert show(ops.lengths_to_offsets(given)) == [0, 1, 4]


@on_a_cpu
def test_variables_are_checked_like_tensors():
    variable = keras.Variable([2, 9], dtype="int32", trainable=False)
    for lengths in variable, variable.value:
        with pytest.raises(ValueError, match="received 9 in row 1"):
            ops.sequence_last(X, lengths)


@pytest.mark.x64
def test_a_list_of_arrays_is_never_narrowed_silently():
    rows = [np.array([1, 2**40 + 5]), np.array([1, 2])]
    for x in rows, [row.tolist() for row in rows]:
        if has_64_bits():
            assert show(ops.sequence_last(x)) == [2**40 + 5, 2]
        else:
            with pytest.raises(ValueError, match="need 64 bits"):
                ops.sequence_last(x)


def test_a_huge_shape_serves_small_indices():
    indices = [0, 70004, 2**31 - 1]
    expected = np.stack(np.unravel_index(indices, (70001, 70003))).tolist()
    for given in indices, tensor(np.array(indices, "int32")):
        assert show(ops.unravel_index(given, (70001, 70003))) == expected


def test_masked_arrays_get_advice():
    with pytest.raises(TypeError, match=r"masked array.*`mask`"):
        ops.sequence_pool(np.ma.masked_greater(X, 4))
    assert show(ops.sequence_last(np.ma.masked_greater(X, 9))) == [2, 5]


@only("torch")
def test_nested_tensors_get_advice():
    import torch

    nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(1)], layout=torch.jagged)
    for call in ops.sequence_pool, layers.SequencePool():
        with pytest.raises(TypeError, match=r"data\.pack"):
            call(nested)


@only("tensorflow")
def test_an_unknown_rank_gets_advice():
    import tensorflow as tf

    with pytest.raises(ValueError, match=r"`lengths` must have a known rank.*ensure_shape"):
        tf.function(lambda n: ops.sequence_last(X, n)).get_concrete_function(
            tf.TensorSpec(None, "int32")
        )


@only("tensorflow", "jax")
def test_float8_moves():
    x = keras.ops.cast(X, "float8_e4m3fn")
    results = ops.sequence_mask(x, [2, 0], value=-1), ops.sequence_last(x, [2, 0])
    assert [show(keras.ops.cast(y, "float32")) for y in results] == [[[0, 1, -1], [-1] * 3], [1, 0]]


@only("jax")
def test_no_op_relies_on_rank_promotion():
    import jax

    with jax.numpy_rank_promotion("raise"):
        assert show(ops.diag_embed(X[:, :1], 1)) == [[[0, 0], [0, 0]], [[0, 3], [0, 0]]]
        assert show(ops.sequence_pool(X[..., None], [2, 0], mode="std", weights=X * 0 + 1)) == [
            [0.5],
            [0],
        ]


def test_a_constructor_error_names_the_layer():
    with pytest.raises(ValueError, match="SequencePool: `mode`"):
        layers.SequencePool("avg")
