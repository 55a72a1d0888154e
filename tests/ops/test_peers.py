"""Results recorded from MXNet and PaddlePaddle, and the inputs that those and others got wrong."""

import json
from pathlib import Path

import numpy as np
import pytest

from keras_seqops import ops
from tests.frameworks import assert_same, has_64_bits, needs_autodiff, numpy, show, tensor, vjp

pytestmark = [pytest.mark.sample(8), pytest.mark.x64]

LINES = (Path(__file__).parents[1] / "data" / "peer_cases.jsonl").read_text().splitlines()
CASES = [json.loads(line) for line in LINES]
OUR_OPS = {
    "sequence_pad": "unpack",
    "sequence_unpad": "pack",
    "sequence_expand_as": "sequence_expand",
}
OUR_ARGUMENTS = {"length": "count", "maxlen": "size"}


def decode(encoded):
    return np.array(encoded["data"], encoded["dtype"]).reshape(encoded["shape"])


def test_all_recorded_cases_are_here():
    sources = [case["source"] for case in CASES]
    assert (sources.count("mxnet 1.9.1"), sources.count("paddle 2.6.2")) == (100, 100)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_recorded_case(case):
    given = {**{name: decode(x) for name, x in case["inputs"].items()}, **case["attrs"]}
    arguments = {OUR_ARGUMENTS.get(name, name): value for name, value in given.items()}
    x = next(arguments.pop(name) for name in ("x", "values", "indices") if name in arguments)

    def call(x):
        if case["op"] == "sequence_concat":
            offsets = [arguments["offsets"], arguments["offsets2"]]
            return ops.sequence_concat([x, arguments["values2"]], offsets=offsets)
        return getattr(ops, OUR_OPS.get(case["op"], case["op"]))(x, **arguments)

    tolerance = (
        1e-5 if case["op"] in ("sequence_pool", "sequence_softmax", "sequence_expand_as") else 0
    )
    result = call(x)
    outputs = (
        dict(zip(("y", result._fields[1]), result, strict=True))
        if isinstance(result, tuple)
        else {"y": result}
    )
    for name, actual in outputs.items():
        expected = decode(case["outputs"][name])
        expected = expected.astype("int32") if expected.dtype.kind == "i" else expected
        assert_same(actual, expected, tolerance)
    if "grad" in case and not needs_autodiff.args[0]:
        _, gradient = vjp(call, tensor(x), tensor(decode(case["cotangent"])))
        np.testing.assert_allclose(numpy(gradient), decode(case["grad"]), tolerance, tolerance)


def floats(values, dtype="float32"):
    return tensor(np.array(values, dtype))


@needs_autodiff
def test_last_of_an_empty_sequence_is_zero_with_no_gradient():
    x = floats([[1, 2], [3, 4]])
    y, gradient = vjp(lambda x: ops.sequence_last(x, [2, 0]), x, floats([5, 6]))
    assert (show(y), show(gradient)) == ([2, 0], [[0, 5], [0, 0]])


@needs_autodiff
def test_gradient_of_last_without_lengths():
    _, gradient = vjp(ops.sequence_last, floats([[1, 2], [3, 4]]), floats([5, 6]))
    assert show(gradient) == [[0, 5], [0, 6]]


@pytest.mark.skipif(not has_64_bits(), reason="64-bit types are off")
def test_fill_value_is_exact_in_float64():
    assert show(ops.sequence_mask(np.ones((1, 2)), [1], value=0.1)) == [[1, 0.1]]


@pytest.mark.parametrize("where", [{"lengths": [2, 2]}, {"offsets": [0, 2, 4]}])
@pytest.mark.parametrize("logit", [100, -1000, 3e38, -3e38, np.inf, -np.inf])
def test_softmax_at_any_logit(logit, where):
    x = np.array([[logit, logit], [logit, 0]], "float32")
    y = numpy(ops.sequence_softmax(x.ravel() if "offsets" in where else x, **where))
    np.testing.assert_allclose(y.ravel(), [0.5, 0.5, logit > 0, logit < 0], atol=1e-7)


@needs_autodiff
@pytest.mark.parametrize("where", [{"lengths": [2, 2]}, {"mask": [[1, 1, 0]] * 2}])
def test_nan_in_a_softmax_stays_out_of_the_padding(where):
    x, cotangent = floats([[[np.nan], [0], [0]], [[0]] * 3]), floats([[[1], [0], [1]]] * 2)
    y, gradient = vjp(lambda x: ops.sequence_softmax(x, **where), x, cotangent)
    np.testing.assert_array_equal(numpy(y)[..., 0], [[np.nan, np.nan, 0], [0.5, 0.5, 0]])
    np.testing.assert_array_equal(numpy(gradient).ravel()[1:], [np.nan, 0, 0.25, -0.25, 0])


def test_fewer_rows_than_sequences():
    assert show(ops.sequence_pool([4.0], offsets=[0, 0, 1, 1])) == [0, 4, 0]
    values, offsets = ops.pack(np.ones((2, 3, 4), "float32"), [0, 0])
    assert (tuple(values.shape), show(offsets)) == ((0, 4), [0, 0, 0])
    assert show(ops.unpack(values, offsets, size=1).values) == [[[0] * 4]] * 2


def test_pooling_ignores_padding():
    assert show(ops.sequence_pool([[1.0, 3.0], [7.0, 7.0]], [2, 0])) == [2, 0]
    assert show(ops.sequence_pool([[-1.0, -2.0, 0.0]], [2], mode="max")) == [-1]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_types_accumulate_in_float32(dtype):
    assert show(ops.sequence_pool(floats(np.full((1, 4000), 20), dtype), [4000])) == [20]
    assert show(ops.sequence_pool(floats(np.full(4000, 20), dtype), offsets=[0, 4000])) == [20]


@needs_autodiff
@pytest.mark.parametrize("where", [{"lengths": [1000]}, {"offsets": [0, 1000]}])
def test_gradient_of_expand_accumulates_in_float32(where):
    ones = np.ones(1000 if "offsets" in where else (1, 1000))
    x, cotangent = floats([1], "bfloat16"), floats(ones, "bfloat16")
    assert show(vjp(lambda x: ops.sequence_expand(x, **where), x, cotangent)[1]) == [1000]


def test_integer_sums_stay_exact():
    assert show(ops.sequence_pool([2**24, 1], offsets=[0, 2], mode="sum")) == [2**24 + 1]


@needs_autodiff
@pytest.mark.parametrize("mode", ["max", "min"])
@pytest.mark.parametrize("where", [{"mask": [[0, 1, 1, 1]]}, {"offsets": [0, 4]}])
@pytest.mark.parametrize("best", [5, -np.inf, np.inf, np.nan])
def test_first_of_a_tie_gets_the_gradient(mode, where, best):
    x = floats([best] * 4 if "offsets" in where else [[best] * 4])
    y, gradient = vjp(lambda x: ops.sequence_pool(x, mode=mode, **where), x, floats([2]))
    assert_same(y, np.array([best], "float32"))
    assert show(gradient) == ([2, 0, 0, 0] if "offsets" in where else [[0, 2, 0, 0]])


@pytest.mark.parametrize("mode", ["max", "min", "mean"])
def test_nan_in_a_valid_step_reaches_only_its_own_result(mode):
    x = np.array([[1, np.nan, 3], [2, 2, 2]], "float32")
    for y in (
        ops.sequence_pool(x, mode=mode),
        ops.sequence_pool(x.ravel(), offsets=[0, 3, 6], mode=mode),
    ):
        assert_same(y, np.array([np.nan, 2], "float32"))


@needs_autodiff
@pytest.mark.parametrize("op", [ops.sequence_mask, ops.sequence_softmax])
def test_nan_cotangent_of_padding_is_dropped(op):
    _, gradient = vjp(lambda x: op(x, [2]), floats([[0, 0, 0]]), floats([[0, 0, np.nan]]))
    assert show(gradient) == [[0, 0, 0]]


def test_negative_zero_survives():
    x = np.array([[-0.0, 1, 2]], "float32")
    assert_same(ops.sequence_mask(x, [2], value=-0.0), np.array([[-0.0, 1, -0.0]], "float32"))
    assert_same(ops.unpack(x[0], [0, 1], size=2, value=-0.0).values, x[:, [0, 0]])


def test_packing_that_fills_size_adds_no_sequence():
    values, offsets = ops.pack([[1, 2], [3, 9]], [2, 1], size=3)
    assert (show(values), show(offsets)) == ([1, 2, 3], [0, 2, 3])
    assert show(ops.segment_ids(offsets, 3)) == [0, 0, 1]
