"""The promise, for every op on every layout: values, gradients and compiled forms."""

import numpy as np
import pytest

from keras_seqops import ops
from tests import cases, reference
from tests.cases import DISTINCT, EVERY, draw
from tests.frameworks import (
    COMPILERS,
    assert_same,
    compiled,
    compiled_vjp,
    first,
    has_64_bits,
    needs_autodiff,
    numpy,
    only,
    tensor,
    vjp,
)

pytestmark = pytest.mark.sample(8)

EMPTY_SHAPES = [(0, 3, 2), (3, 0, 2), (0, 0), (2, 3, 0)]


def run(case):
    return case.call(ops, tensor(case.x), tensor(case.tensors))


@pytest.mark.parametrize(("op", "layout"), EVERY)
def test_values(op, layout):
    for seed, shape in enumerate([(4, 5, 2), (3, 4), (1, 1), (3, 6, 2, 17), (4, 5, 2)]):
        case = draw(op, layout, seed, shape=shape, axis=1 - seed % 2, sized=seed > 2)
        assert_same(run(case), case.expected(), case.tolerance)


@pytest.mark.parametrize(("op", "layout"), DISTINCT)
def test_empty_axes(op, layout):
    for seed, shape in enumerate(EMPTY_SHAPES, 2):
        case = draw(op, layout, seed, shape=shape, sized=seed % 2)
        assert_same(run(case), case.expected())


@only("tensorflow")
@pytest.mark.parametrize(("op", "layout"), DISTINCT)
def test_empty_axes_that_are_unknown_while_tracing(op, layout):
    for seed, shape in enumerate(EMPTY_SHAPES[:2], 2):
        case = draw(op, layout, seed, shape=shape, sized=True)
        function = compiled(lambda x, tensors, case=case: case.call(ops, x, tensors), "graph")
        assert_same(function(tensor(case.x), tensor(case.tensors)), case.expected())


@pytest.mark.parametrize(
    "dtype",
    [
        *["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"],
        *["float16", "bfloat16", "float64", "complex64"],
    ],
)
@pytest.mark.x64
def test_moves_take_every_dtype(dtype):
    if dtype in ("int64", "float64") and not has_64_bits():
        pytest.skip("64-bit types are off")
    for seed, op in enumerate(cases.MOVES):
        case = draw(op, cases.LAYOUTS[op][-1], dtype=dtype, sized=True, axis=seed % 2)
        assert_same(run(case), case.expected())


@pytest.mark.parametrize(
    "dtype", ["float16", "bfloat16", "float64", "int32", "int64", "uint8", "bool"]
)
@pytest.mark.parametrize("layout", ["holes", "offsets"])
@pytest.mark.x64
def test_reductions_keep_the_dtype(dtype, layout):
    if dtype.endswith("64") and not has_64_bits():
        pytest.skip("64-bit types are off")
    is_float = "float" in dtype
    modes = cases.POOL_MODES if is_float else ["max", "min", "sum"][: 2 + (dtype != "bool")]
    calls = [draw("sequence_pool", layout, dtype=dtype, mode=mode) for mode in modes]
    for case in calls + [draw("sequence_softmax", layout, dtype=dtype)] * is_float:
        assert_same(run(case), case.expected(), case.tolerance)


@needs_autodiff
@pytest.mark.parametrize(("op", "layout"), EVERY)
def test_gradients(op, layout):
    for seed in range(8 if op == "sequence_pool" else 2):
        case = draw(op, layout, seed, axis=1 - seed % 2, sized=seed % 2)
        cotangent, tensors = case.cotangent(), tensor(case.tensors)
        _, gradient = vjp(
            lambda x, case=case, tensors=tensors: case.call(ops, x, tensors),
            tensor(case.x),
            tensor(cotangent),
        )
        assert_same(gradient, case.expected_gradient(cotangent), 1e-5)


@needs_autodiff
@pytest.mark.parametrize("op", ["sequence_last", "sequence_slice", "pack", "unpack"])
def test_gradients_of_wide_rows(op):
    case = draw(op, cases.LAYOUTS[op][-1 if op == "unpack" else 1], shape=(3, 3, 32), sized=True)
    cotangent = case.cotangent()
    result, gradient = vjp(lambda x: case.call(ops, x), tensor(case.x), tensor(cotangent))
    assert_same(result, case.expected())
    assert_same(gradient, case.expected_gradient(cotangent), 1e-5)


@needs_autodiff
@pytest.mark.parametrize(("op", "layout"), DISTINCT)
def test_second_gradients(op, layout):
    for seed in {"sequence_pool": (1, 3, 5, 6), "sequence_softmax": (0, 1)}.get(op, (1,)):
        case = draw(op, layout, seed, shape=(3, 4))
        weights = case.cotangent()
        direction = cases.numbers(np.random.default_rng(1), case.x.shape, "float32")

        def square(x, case=case):
            y = first(case.call(ops, x, tensor(case.tensors)))
            return y * y

        def slope(x, case=case, weights=weights):
            return reference.gradient(lambda x: (case.values(x) ** 2 * weights).sum(), x)

        _, actual = vjp(
            lambda x, square=square, weights=weights: vjp(square, x, tensor(weights))[1],
            tensor(case.clean),
            tensor(direction),
        )
        nudge = 1e-3 * direction.astype("float64")
        expected = (slope(case.clean + nudge) - slope(case.clean - nudge)) / 2e-3
        assert_same(actual, expected.astype("float32"), 1e-4)


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize(("op", "layout"), DISTINCT)
def test_compiled_values_and_gradients(op, layout, compiler):
    for seed in {"sequence_pool": (1, 3, 5, 7), "sequence_softmax": (0, 1)}.get(op, (0,)):
        case = draw(op, layout, seed, sized=True, axis=int(layout != "holes"))
        cotangent = case.cotangent()
        result, gradient = compiled_vjp(
            lambda x, tensors, case=case: case.call(ops, x, tensors),
            compiler,
            *tensor([case.x, cotangent, case.tensors]),
        )
        assert_same(result, case.expected(), case.tolerance)
        assert_same(gradient, case.expected_gradient(cotangent), 1e-5)


@only("jax")
@pytest.mark.parametrize(("op", "layout"), DISTINCT)
def test_jvp_and_vmap(op, layout):
    import jax

    pair = [draw(op, layout, seed, sized=True, shape=(3, 2, 2)) for seed in (3, 43)]
    case = pair[0]
    if layout == "offsets":  # the two must have one shape
        pair[1] = case
    tangent = cases.numbers(np.random.default_rng(1), case.x.shape, "float32")

    def push_forward(x, tensors):
        return jax.jvp(lambda x: first(case.call(ops, x, tensors)), [x], [tangent])

    stacked = jax.tree.map(lambda *parts: np.stack(parts), *[(c.x, c.tensors) for c in pair])
    values, slopes = numpy(jax.jit(jax.vmap(push_forward))(*stacked))
    for member, value, slope in zip(pair, values, slopes, strict=True):
        nudge = 1e-4 * tangent.astype("float64")
        expected = (
            member.values(member.clean + nudge) - member.values(member.clean - nudge)
        ) / 2e-4
        assert_same(value, member.values(member.x), case.tolerance)
        assert_same(slope, expected.astype("float32"), 1e-5)
