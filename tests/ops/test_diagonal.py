import itertools

import keras
import numpy as np
import pytest

from keras_seqops import ops
from keras_seqops._backends import arrays
from keras_seqops._backends.base import Arrays
from tests import reference
from tests.cases import numbers
from tests.frameworks import (
    ALL_COMPILERS,
    assert_same,
    compiled_vjp,
    needs_autodiff,
    once_per_backend,
    tensor,
)

pytestmark = [once_per_backend, pytest.mark.sample(8)]
RNG = np.random.default_rng(0)


def embed(x, k):
    side = x.shape[-1] + abs(k)
    result = np.zeros((*x.shape[:-1], side, side), x.dtype)
    for index in np.ndindex(x.shape[:-1]):
        result[index] = np.diag(x[index], k)
    return result


@pytest.mark.parametrize("axes", list(itertools.permutations([0, 1, -2, -1], 2)))
def test_extracts_as_numpy(axes):
    x, k = numbers(RNG, (2, 3, 4, 3), "float32"), 1 if axes[0] < 0 else -1
    expected = np.diagonal(x, k, *axes)
    assert_same(ops.diag(x, k, *axes), expected)
    assert ops.diag(keras.KerasTensor(x.shape), k, *axes).shape == expected.shape
    # The form that exports use.
    assert_same(Arrays.diagonal(arrays, tensor(x), k, axes[0] % 4, axes[1] % 4), expected)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "bfloat16", "float32"])
@pytest.mark.parametrize("k", [-2, 0, 1])
def test_embeds_as_numpy(dtype, k):
    x = numbers(RNG, (2, 3), dtype)
    assert_same(ops.diag(x[0], k), np.diag(x[0], k))
    assert_same(ops.diag_embed(x, k), embed(x, k))
    assert_same(Arrays.diag_embed(arrays, tensor(x), k), embed(x, k))
    assert_same(ops.diag(embed(x, k), k, -2, -1), x)


def test_infinities_stay_on_the_diagonal():
    x = np.array([np.inf, np.nan], "float32")
    assert_same(ops.diag(x), np.diag(x))


def test_empty_input():
    for shape, k in [((0,), 0), ((0,), 2), ((0, 3), 1), ((3, 0), -5)]:
        x = np.zeros(shape, "float32")
        assert_same(ops.diag(x, k), np.diag(x, k))
    assert_same(ops.diag_embed(np.zeros((0, 2), "float32")), np.zeros((0, 2, 2), "float32"))
    assert_same(ops.diag(np.zeros((0, 2, 2), "float32"), 0, 1, 2), np.zeros((0, 2), "float32"))


@needs_autodiff
@pytest.mark.parametrize("compiler", ["eager", *ALL_COMPILERS])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x: ops.diag(x, 1), lambda x: np.diagonal(x, 1)),
        (lambda x: ops.diag(x, -1, 3, 2), lambda x: np.diagonal(x, -1, 3, 2)),
        (lambda x: ops.diag_embed(x, -1), lambda x: embed(x, -1)),
    ],
)
def test_gradients(ours, theirs, compiler):
    x = numbers(RNG, (2, 3, 2, 3), "float32")
    cotangent = numbers(RNG, theirs(x).shape, "float32")
    y, gradient = compiled_vjp(ours, compiler, tensor(x), tensor(cotangent))
    expected = reference.gradient(lambda x: (theirs(x) * cotangent).sum(), x)
    assert_same(y, theirs(x))
    assert_same(gradient, expected.astype("float32"), 1e-6)


@pytest.mark.parametrize(
    ("shape", "arguments", "message"),
    [
        ((2, 3), {"k": 3}, r"`k`.*\(2, 3\); received 3"),
        ((2, 3), {"k": -2}, r"`k`.*received -2"),
        ((2, 3), {"k": 0.5}, r"`k` must be a Python integer"),
        ((2, 3), {"axis2": -2}, r"must differ"),
        ((2, 3), {"axis1": 2}, r"`axis1` must be from -2 to 1"),
        ((), {}, r"at least one axis"),
    ],
)
def test_bad_input(shape, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ops.diag(np.zeros(shape, "float32"), **arguments)
