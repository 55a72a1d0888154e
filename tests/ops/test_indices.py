import keras
import numpy as np
import pytest

from keras_seqops import ops
from tests.frameworks import (
    ALL_COMPILERS,
    assert_same,
    compiled,
    has_64_bits,
    on_a_cpu,
    once_per_backend,
    only,
    show,
    tensor,
)

pytestmark = [once_per_backend, pytest.mark.sample(8), pytest.mark.x64]
needs_64_bits = pytest.mark.skipif(not has_64_bits(), reason="64-bit types are off")


@pytest.mark.parametrize("seed", range(12))
def test_as_numpy(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 1200, 1 + seed % 3).tolist())
    order, rank = "CF"[seed % 2], seed % 4
    flat = rng.integers(0, np.prod(shape), (2, 3, 2)[:rank]).astype("int32")
    axis = int(rng.integers(-rank - 1, rank + 1))
    coordinates = np.stack(np.unravel_index(flat, shape, order), axis).astype("int32")
    is_open = (-1, *shape[1:]) if order == "C" else (*shape[:-1], -1)
    for given in shape, is_open:
        assert_same(ops.unravel_index(flat, given, axis=axis, order=order), coordinates)
        assert_same(ops.ravel_multi_index(tensor(coordinates), given, axis=axis, order=order), flat)
        symbolic = ops.unravel_index(
            keras.KerasTensor(flat.shape, "int32"), given, axis=axis, order=order
        )
        assert (symbolic.shape, symbolic.dtype) == (coordinates.shape, "int32")


@pytest.mark.parametrize("compiler", ["eager", *ALL_COMPILERS])
@pytest.mark.parametrize("mode", ["wrap", "clip"])
@pytest.mark.parametrize("dtype", ["int8", "int32", "float32"])
def test_wrap_and_clip(mode, dtype, compiler):
    indices = np.array([[-7, 0, 3, 100], [2, -1, 4, -100]])
    function = compiled(lambda x: ops.ravel_multi_index(x, (3, 300), mode=mode), compiler)
    expected = np.ravel_multi_index(indices, (3, 300), mode).astype("int32")
    assert_same(function(tensor(indices.astype(dtype))), expected)


def test_no_indices():
    assert_same(ops.unravel_index([], (3, 4)), np.zeros((2, 0), "int32"))
    assert_same(ops.ravel_multi_index(np.zeros((2, 0), int), (3, 0)), np.zeros(0, "int32"))


def test_exact_up_to_the_end_of_int32():
    assert_same(ops.ravel_multi_index([65535, 32767], (65536, 32768)), np.array(2**31 - 1, "int32"))
    assert show(ops.unravel_index(2**31 - 1, (65536, 32768))) == [65535, 32767]


@needs_64_bits
@pytest.mark.parametrize("compiler", ["eager", *ALL_COMPILERS])
@pytest.mark.parametrize("shape", [(2**31, 2**31), (-1, 2**31), (2**31, 2**31 + 7)])
def test_exact_in_int64(shape, compiler):
    coordinates = np.array([[2**31 - 1, 3], [2**31 - 2, 1]], "int64")
    flat = coordinates[0] * shape[1] + coordinates[1]

    def both(coordinates, flat):
        return ops.ravel_multi_index(coordinates, shape), ops.unravel_index(flat, shape)

    assert_same(compiled(both, compiler)(*tensor([coordinates, flat])), (flat, coordinates))


@needs_64_bits
def test_an_open_shape_widens_when_the_input_needs_it():
    assert_same(ops.ravel_multi_index([2**30, 1], (-1, 8)), np.array(2**33 + 1, "int64"))
    assert_same(ops.unravel_index(2**40, (-1, 2)), np.array([2**39, 0], "int64"))
    assert_same(ops.ravel_multi_index([2**40 + 1], (8,), mode="wrap"), np.array(1, "int32"))


@pytest.mark.parametrize(
    ("op", "indices", "arguments", "message"),
    [
        (ops.ravel_multi_index, [0, 5], {}, r"from 0 to 3; received 5 in row 1"),
        (
            ops.ravel_multi_index,
            [[0, -1], [0, 0]],
            {},
            r"received -1 in row 0 \(element \(0, 1\)\)",
        ),
        (ops.ravel_multi_index, [0, 1.5], {"mode": "clip"}, r"whole numbers; received 1.5"),
        (ops.ravel_multi_index, [0, 1, 2], {}, r"2 coordinates along axis 0"),
        (ops.ravel_multi_index, [0, 1], {"mode": "warp"}, r"`mode` must be one of"),
        (ops.ravel_multi_index, [0, 1], {"shape": (3, -1)}, r"-1 as its first dimension"),
        (ops.unravel_index, [1, 100], {}, r"from 0 to 11; received 100 in row 1"),
        (ops.unravel_index, [1], {"order": "A"}, r"`order` must be one of"),
        (ops.unravel_index, [1], {"shape": (3.0, 4)}, r"`shape\[0\]` must be a Python integer"),
        (ops.unravel_index, [1], {"shape": (2**40, 2**40)}, r"fewer than 2\*\*63"),
        (ops.unravel_index, np.ones(1, "float16"), {}, r"float16, which rounds"),
    ],
)
def test_bad_input(op, indices, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        op(indices, **{"shape": (3, 4), **arguments})


@only("tensorflow", "jax", "torch")
@on_a_cpu
def test_int32_tensors_do_not_overflow_an_open_shape():
    with pytest.raises(ValueError, match="int64 indices"):
        ops.ravel_multi_index(tensor(np.array([2**30, 1], "int32")), (-1, 8))
