"""Back to the places of a mask, positions under a mask, and runs of ids."""

import numpy as np
import pytest

from keras_seqops import layers, ops
from tests import cases, reference
from tests.frameworks import (
    COMPILERS,
    STATIC_COMPILER,
    assert_same,
    compiled,
    compiled_vjp,
    keras_mask,
    needs_autodiff,
    only,
    show,
    tensor,
)

pytestmark = pytest.mark.sample(8)

compilers = pytest.mark.parametrize("compiler", ["eager", *COMPILERS])


@needs_autodiff
@compilers
@pytest.mark.parametrize("axis", [0, 1])
def test_unpack_undoes_pack(axis, compiler):
    case = cases.draw("sequence_mask", "holes", axis=axis, value=7)
    cotangent, mask = case.cotangent(), case.tensors["mask"]

    def round_trip(x, mask):
        return ops.unpack(ops.pack(x, mask=mask, axis=axis), mask=mask, value=7, axis=axis)

    result, gradient = compiled_vjp(round_trip, compiler, *tensor([case.x, cotangent, mask]))
    assert_same(result, (case.expected(), mask))
    assert_same(gradient, case.expected_gradient(cotangent), 1e-5)


def test_the_layer_returns_steps_to_their_places():
    x, mask = np.array([[9, 1, 2], [3, 9, 4]], "int32"), np.array([[0, 1, 1], [1, 0, 1]], bool)
    packed, unpack = layers.Pack()([x, mask]), layers.Unpack()
    for values, places in (
        unpack(packed, mask=mask),
        unpack([packed, mask]),
        unpack([*packed, mask]),
    ):
        assert show(values) == [[0, 1, 2], [3, 0, 4]]
        assert show(places) == show(keras_mask(values)) == mask.tolist()


@pytest.mark.parametrize("compiler", COMPILERS)
def test_the_returned_mask_leaves_out_places_that_got_no_step(compiler):
    function = compiled(lambda offsets, mask: ops.unpack([5, 6], offsets, mask=mask), compiler)
    values, mask = function(*tensor([np.array([0, 1], "int32"), np.array([[0, 1, 1]], bool)]))
    assert (show(values), show(mask)) == ([[0, 5, 0]], [[False, True, False]])


@compilers
def test_positions_under_a_mask(compiler):
    mask = tensor(np.array([[0, 0, 1, 1], [1, 0, 1, 1], [0, 0, 0, 0]], "int32"))
    expected = np.array([[0, 0, 0, 1], [0, 0, 1, 2], [0] * 4], "int32")
    assert_same(compiled(lambda mask: ops.position_ids(mask=mask), compiler)(mask), expected)


@pytest.mark.parametrize("shape", [(4, 7), (1, 1), (0, 3), (2, 0)])
def test_runs(shape):
    rng = np.random.default_rng(0)
    x, ids = cases.numbers(rng, (*shape, 2), "float32"), rng.integers(-1, 3, shape).astype("int32")
    for given in ids, ids > 0:
        for options in {}, {"size": 30, "count": 29}:
            assert_same(
                ops.pack_runs(x, given, **options), reference.pack_runs(x, given, **options)
            )


@needs_autodiff
@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize(("size", "count"), [(14, 11), (10, 6)])
def test_runs_compiled(size, count, compiler):
    options = {"size": size, "count": count}
    ids = np.array([[1, 1, 2, 0, 2, 2], [2, 2, 2, 3, 0, 1]], "int32")
    x = cases.numbers(np.random.default_rng(0), ids.shape, "float32")
    expected = reference.pack_runs(x, ids, **options)
    result, gradient = compiled_vjp(
        lambda x, ids: ops.pack_runs(x, ids, **options), compiler, *tensor([x, expected[0], ids])
    )
    assert_same(result, expected)
    assert_same(gradient, np.where(np.isin(x, expected[0]), x, 0), 1e-6)


@only("tensorflow")
@pytest.mark.parametrize("options", [{}, {"size": 12}, {"count": 9}])
def test_runs_of_unknown_shape(options):
    import tensorflow as tf

    ids = np.array([[1, 1, 2, 0, 2, 2], [2, 2, 2, 3, 0, 1]], "int32")
    function = tf.function(
        lambda ids: ops.pack_runs(ids, ids, **options),
        input_signature=[tf.TensorSpec((None, None), "int32")],
    )
    assert_same(function(ids), reference.pack_runs(ids, ids, **options))


@pytest.mark.parametrize("compiler", [c for c in COMPILERS if c in STATIC_COMPILER])
def test_a_static_compiler_asks_for_count(compiler):
    with pytest.raises(Exception, match="needs `count`"):
        compiled(lambda ids: ops.pack_runs(ids, ids), compiler)(tensor(np.ones((1, 2), "int32")))


@pytest.mark.parametrize("compiler", ["eager", *COMPILERS])
def test_unpack_undoes_pack_runs(compiler):
    x, ids = np.int32([[5, 6, 7, 9], [9, 8, 4, 9]]), np.int32([[1, 1, 2, 0], [0, 2, 3, 0]])

    def there_and_back(x, ids):
        return ops.unpack(ops.pack_runs(x, ids, size=6, count=5), mask=ids > 0)[0]

    found = compiled(there_and_back, compiler)(*tensor([x, ids]))
    assert_same(found, np.int32([[5, 6, 7, 0], [0, 8, 4, 0]]))
