"""The kernels against the portable path, on sizes that reach every branch of their loops."""

import itertools

import keras
import numpy as np
import pytest

from keras_seqops import kernels, ops
from keras_seqops._backends import tracing
from keras_seqops._core.sequences import read_sequences
from keras_seqops._primitives.move import move
from tests import cases, reference
from tests.frameworks import assert_same, first, has_64_bits, needs_kernels, numpy, tensor, vjp

pytestmark = [needs_kernels, pytest.mark.usefixtures("device"), pytest.mark.sample(8)]

# Row sizes for every copy loop and unit; several tiles, chunks, teams and threads.
SHAPES = [
    ((5, 37), "float32"),
    ((3, 1100), "float16"),
    ((300, 3, 3), "uint8"),
    ((4, 9, 13), "bfloat16"),
    ((3, 1030, 8), "float32"),
    ((3, 7, 5), "int8"),
    ((4, 21, 13), "float32"),
    ((3, 5, 13), "float64"),
    ((2, 3, 2051), "float32"),
    ((2, 300, 136), "bfloat16"),
    ((4, 40, 2), "float32"),
    ((3, 11), "bool"),
]


def results(case, mode, cotangent=None):
    with kernels.use(mode):
        x, tensors = tensor([case.x, case.tensors])
        if "float" not in case.x.dtype.name:
            return numpy(case.call(ops, x, tensors)), None, None
        if cotangent is None:
            shape = first(case.call(ops, x, tensors)).shape
            cotangent = np.random.default_rng(0).random(tuple(shape)).astype(case.x.dtype)
        y, gradient = vjp(lambda x: case.call(ops, x, tensors), x, tensor(cotangent))
        return numpy(y), numpy(gradient), cotangent


def assert_parity(case, tolerance=None):
    expected, expected_gradient, cotangent = results(case, "off")
    actual, gradient, _ = results(case, "always", cotangent)
    assert_same(actual, expected, tolerance or case.tolerance)
    if case.op in cases.MOVES:
        assert first(actual).tobytes() == first(expected).tobytes()
    if gradient is not None:
        sums = case.op in (*cases.ARITHMETIC, "sequence_expand")
        assert_same(gradient, expected_gradient, sums * cases.ROUNDING[case.x.dtype.name])


@pytest.mark.parametrize(("op", "layout"), cases.EVERY)
@pytest.mark.x64
def test_values_and_gradients(op, layout):
    for seed, (shape, dtype) in enumerate(SHAPES):
        if (op in cases.ARITHMETIC and "float" not in dtype) or (
            "64" in dtype and not has_64_bits()
        ):
            continue
        axis = int((seed + len(layout)) % 3 > 0)
        assert_parity(
            cases.draw(op, layout, seed, shape=shape, axis=axis, dtype=dtype, sized=seed % 2)
        )


@pytest.mark.parametrize("mode", [*cases.POOL_MODES, "softmax"])
@pytest.mark.parametrize("row", [(), (4,), (37,)])
def test_skewed_packed_rows_with_ties(mode, row):
    lengths = [3, 0, 2049, 1024, 1, 256, 257, 0, 1025, 4100] + [2] * 300
    offsets = np.cumsum([0, *lengths]).astype("int32")
    x = np.random.default_rng(0).integers(-3, 4, (offsets[-1] + 300, *row)).astype("float32")
    x[offsets[-1] :] = np.nan
    op, options = (
        ("sequence_softmax", {}) if mode == "softmax" else ("sequence_pool", {"mode": mode})
    )
    # The other modes sum whole numbers, in which the order makes no difference.
    tolerance = 1e-4 if mode in ("var", "std") else None
    assert_parity(cases.Case(op, x, x, {"offsets": offsets}, options), tolerance)


@pytest.mark.parametrize(("op", "layout"), [pair for pair in cases.DISTINCT if pair[1] != "holes"])
@pytest.mark.x64
def test_garbage_indices_are_clamped_alike(op, layout, monkeypatch):
    monkeypatch.setattr(tracing, "host_values", lambda x, wait: None)  # as on an accelerator
    for seed in range(4):
        rng = np.random.default_rng(seed)
        case = cases.draw(op, layout, seed, shape=(300 if seed == 3 else 6, 5, 2), sized=True)
        case.x = case.clean
        dtype = "int64" if seed % 2 and has_64_bits() else "int32"
        limits = np.iinfo(dtype)

        def spoil(index, rng=rng, dtype=dtype, limits=limits):
            if index.ndim > 1:
                return np.nan_to_num(index, posinf=0, neginf=0)
            garbage = rng.choice(
                [-1, 0, 3, 7, limits.min, *[limits.max] * (len(index) < 99)], len(index)
            )
            return np.where(rng.random(len(index)) < 0.4, garbage, index).astype(dtype)

        case.tensors = keras.tree.map_structure(spoil, case.tensors)
        assert_parity(case)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_half_value_converts_and_rounds_as_numpy_does(dtype):
    values = np.arange(2**16, dtype="uint16").view(dtype)
    if dtype == "bfloat16":  # TensorFlow flushes float32 subnormals to zero
        values = values[~(np.abs(values.astype("float32")) < 1e-35)]
    x = np.stack([values, np.roll(values, 1)])[None]
    with np.errstate(all="ignore"):
        totals = x.astype("float32").sum(1)
        expected = {"sum": totals.astype(dtype), "mean": (totals / 2).astype(dtype)}
        for mode, result in expected.items():
            with kernels.use("always"):
                actual = numpy(ops.sequence_pool(tensor(x), mode=mode))
            np.testing.assert_array_equal(actual.astype("float32"), result.astype("float32"))


def test_softmax_is_accurate_over_the_range_of_exp():
    logits = np.linspace(-86, 0, 5000, dtype="float32")
    with kernels.use("always"):
        actual = numpy(ops.sequence_softmax(np.stack([logits, 0 * logits])[None]))[0, 0]
    np.testing.assert_allclose(actual, 1 / (1 + np.exp(-logits.astype("float64"))), rtol=1e-6)


@pytest.mark.parametrize("target_layout", ["lengths", "holes", "offsets"])
@pytest.mark.parametrize("source_layout", ["lengths", "holes", "offsets"])
def test_a_move_that_skips_on_both_sides(source_layout, target_layout):
    rng = np.random.default_rng(0)
    for backwards in itertools.product([False, True], repeat=2):
        sides = []
        for layout, from_end in zip((source_layout, target_layout), backwards, strict=True):
            _, x, where, _ = cases.draw_sequences(rng, layout, 6, 7, (2,), 1, "float32")
            skip = rng.integers(0, 4, 6).astype("int32")
            places = [s[:: 1 - 2 * from_end] for s in reference.places(x, **where)]
            given = read_sequences(x, *map(where.get, ("lengths", "mask", "offsets")), 1)
            layout = given.layout()._replace(skip=tensor(skip), backwards=from_end)
            sides.append((x, [s[n:] for s, n in zip(places, skip, strict=True)], layout))
        (x, origins, source), (like, destinations, target) = sides
        expected = np.full_like(like, 9)
        for steps, places in zip(origins, destinations, strict=True):
            for step, place in zip(steps, places, strict=False):
                expected[place] = x[step]
        for mode in "off", "always":
            with kernels.use(mode):
                assert_same(move(tensor(x), source, target, 9), expected)
