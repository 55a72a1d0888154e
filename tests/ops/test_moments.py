"""Weights, variances and logarithms, where rounding and empty sequences could hurt."""

import numpy as np
import pytest

from keras_seqops import layers, ops
from tests import cases, reference
from tests.frameworks import (
    COMPILERS,
    assert_same,
    compiled_vjp,
    needs_autodiff,
    numpy,
    show,
    tensor,
    vjp,
)

pytestmark = pytest.mark.sample(8)

INF = np.inf
layouts = pytest.mark.parametrize(
    "where", [{"lengths": [2]}, {"offsets": [0, 2]}], ids=["padded", "packed"]
)


def one_sequence(steps, where, dtype="float32"):
    x = np.array([*steps, np.nan], dtype)
    return tensor(x if "offsets" in where else x[None])


def weighted_case(layout, mode):
    case = cases.draw("sequence_pool", layout, mode=mode, axis=int(layout != "holes"))
    weights = np.random.default_rng(0).uniform(0.5, 2, case.x.shape[:-1]).astype("float32")
    case.tensors["weights"] = np.where(np.isfinite(case.x[..., 0]), weights, np.nan)
    return case


@needs_autodiff
@pytest.mark.parametrize("compiler", ["eager", *COMPILERS])
@pytest.mark.parametrize(
    ("layout", "mode"),
    [("lengths", "sum"), ("lengths", "std"), ("holes", "mean"), ("offsets", "var")],
)
def test_weights(layout, mode, compiler):
    case = weighted_case(layout, mode)
    cotangent = case.cotangent()
    result, gradient = compiled_vjp(
        lambda x, tensors: case.call(ops, x, tensors),
        compiler,
        *tensor([case.x, cotangent, case.tensors]),
    )
    assert_same(result, case.expected(), 1e-5)
    assert_same(gradient, case.expected_gradient(cotangent), 1e-5)


@needs_autodiff
@pytest.mark.parametrize("mode", ["sum", "mean", "var", "std"])
def test_gradient_of_the_weights(mode):
    case = weighted_case("holes", mode)
    weights, cotangent = case.tensors["weights"], case.cotangent()

    def pool(module, x, weights):
        return case.call(module, x, {**case.tensors, "weights": weights})

    _, gradient = vjp(lambda w: pool(ops, case.x, w), *tensor([weights, cotangent]))
    wide = case.x.astype("float64")
    expected = reference.gradient(lambda w: (pool(reference, wide, w) * cotangent).sum(), weights)
    assert_same(gradient, expected.astype("float32"), 1e-4)


@needs_autodiff
@pytest.mark.parametrize("mode", ["mean", "var", "std"])
def test_weights_that_total_zero_give_zero(mode):
    x = np.array([[1, 2], [3, 5]], "float32")
    result, gradient = vjp(
        lambda x: ops.sequence_pool(x, mode=mode, weights=[[0, 0], [1, -1]]), *tensor([x, x[0]])
    )
    assert (show(result), show(gradient)) == ([0, 0], [[0, 0], [0, 0]])


def test_a_layer_takes_weights_beside_a_keras_mask():
    x = layers.SequenceMask(np.nan)([np.array([[[1.0], [4.0], [9.0]]], "float32"), [2]])
    assert show(layers.SequencePool()(x, weights=x)) == [[np.float32(17 / 5)]]


@layouts
@pytest.mark.parametrize(
    ("dtype", "mean"), [("float32", 1002), ("float32", 2**23), ("float16", 1002)]
)
def test_deviation_around_a_large_mean(where, dtype, mean):
    x = one_sequence([mean - 1, mean + 1], where, dtype)
    assert [show(ops.sequence_pool(x, mode=mode, **where)) for mode in ("var", "std")] == [[1], [1]]


@needs_autodiff
def test_a_constant_sequence_has_a_deviation_of_zero_and_a_finite_gradient():
    x = np.full((3, 7), 0.1, "float32")
    result, gradient = vjp(
        lambda x: ops.sequence_pool(x, [7, 1, 0], mode="std"), *tensor([x, x[:, 0]])
    )
    assert numpy(result).max() < 1e-9
    assert np.isfinite(numpy(gradient)).all()


@layouts
@pytest.mark.parametrize(
    ("logits", "logs", "total"),
    [
        ([0, 120], [-120, 0], 120),
        ([-1e30, 0], [-1e30, 0], 0),
        ([-INF, 3], [-INF, 0], 3),
        ([-INF, -INF], [-np.log(2)] * 2, -INF),
        ([INF, 0], [0, -INF], INF),
        ([np.nan, 0], [np.nan] * 2, np.nan),
    ],
)
def test_logarithms_at_any_logit(logits, logs, total, where):
    x = one_sequence(logits, where)
    np.testing.assert_allclose(
        numpy(ops.sequence_softmax(x, log=True, **where)).ravel(), [*logs, 0], 1e-6
    )
    np.testing.assert_allclose(numpy(ops.sequence_pool(x, mode="logsumexp", **where)), [total])


@needs_autodiff
@layouts
def test_a_logit_of_minus_infinity_leaves_gradients_finite(where):
    x = one_sequence([-INF, 3], where)
    cotangent = tensor(np.array([0, 1, 1], "float32").reshape(x.shape))
    _, of_logs = vjp(lambda x: ops.sequence_softmax(x, log=True, **where), x, cotangent)
    _, of_total = vjp(
        lambda x: ops.sequence_pool(x, mode="logsumexp", **where), x, tensor(np.ones(1, "float32"))
    )
    assert (numpy(of_logs).ravel().tolist(), numpy(of_total).ravel().tolist()) == (
        [0, 0, 0],
        [0, 1, 0],
    )
