"""What changes under a compiler: bad values are clamped, and shapes may have to be static."""

import re

import keras
import numpy as np
import pytest

from keras_seqops import ops
from tests import reference
from tests.cases import draw
from tests.frameworks import (
    BACKEND,
    COMPILERS,
    assert_same,
    compiled,
    first,
    has_64_bits,
    numpy,
    only,
    show,
    tensor,
    vjp,
)

pytestmark = pytest.mark.sample(8)

X = np.arange(1, 13, dtype="float32").reshape(4, 3)
ROWS = X.ravel()
compilers = pytest.mark.parametrize("compiler", COMPILERS)
static_compilers = pytest.mark.parametrize("compiler", [c for c in COMPILERS if c != "graph"])


def ints(*values):
    return np.array(values, "int32")


def agree(compiler, calls, bad, clamped):
    """Each of `calls` gives on `bad` arguments what the reference gives on `clamped` ones."""
    results = compiled(lambda *given: [call(ops, *given) for call in calls], compiler)(*tensor(bad))
    for call, result in zip(calls, results, strict=True):
        assert_same(result, call(reference, *clamped), 1e-6)


@compilers
@pytest.mark.parametrize(
    ("bad", "clamped"),
    [
        (ints(-1, 4, 2**31 - 1, -(2**31)), [0, 3, 3, 0]),
        (np.array([1.9, np.nan, np.inf, -1e20], "float32"), [1, 0, 3, 0]),
        (np.array([0.99999994, 1.9999999, 2.0000002, 0.999], "float32"), [1, 2, 2, 0]),
        (np.array([2**32 + 1, -(2**32) + 1, 1, 2], "int64"), [3, 0, 1, 2]),
        (np.array([2**32 - 1, 0, 1, 2], "uint32"), [3, 0, 1, 2]),
    ],
)
@pytest.mark.x64
def test_bad_lengths_are_clamped(compiler, bad, clamped):
    if bad.dtype == "int64" and not has_64_bits():
        pytest.skip("64-bit types are off")
    calls = [
        lambda m, x, n: m.sequence_mask(x, lengths=n),
        lambda m, x, n: m.sequence_last(x, lengths=n),
        lambda m, x, n: m.sequence_reverse(x, lengths=n),
        lambda m, x, n: m.sequence_pool(x, lengths=n),
        lambda m, x, n: m.sequence_softmax(x, lengths=n),
        lambda m, x, n: m.pack(x, lengths=n, size=12),
    ]
    agree(compiler, calls, [X, bad], [X, clamped])


@compilers
@pytest.mark.parametrize(
    ("bad", "clamped"),
    [
        (ints(-3, 5, 3, 8, 12), [0, 5, 5, 8, 12]),
        (ints(2, 4, 7, 0, 0), [2, 4, 7, 7, 7]),  # rows before the first offset are padding
    ],
)
def test_bad_offsets_are_clamped(compiler, bad, clamped):
    calls = [
        lambda m, x, o: m.sequence_first(x, offsets=o),
        lambda m, x, o: m.sequence_last(x, offsets=o),
        lambda m, x, o: m.sequence_reverse(x, offsets=o),
        lambda m, x, o: m.sequence_pool(x, offsets=o, mode="max"),
        lambda m, x, o: m.sequence_softmax(x, offsets=o),
        lambda m, x, o: m.sequence_expand(x[:4], offsets=o, size=12),
        lambda m, x, o: m.sequence_concat([x, x], offsets=[o, o], size=24),
        lambda m, x, o: m.unpack(x, o, size=5),
    ]
    agree(compiler, calls, [ROWS, bad], [ROWS, clamped])


@compilers
def test_offsets_stop_at_the_largest_int32(compiler):
    result = compiled(ops.lengths_to_offsets, compiler)(tensor(ints(1, *[2**31 - 1] * 3, 5)))
    assert show(result) == [0, 1, *[2**31 - 1] * 4]


@compilers
def test_one_high_offset_holds_up_a_long_batch(compiler):
    offsets = np.zeros(700, "int32")
    offsets[1] = 5
    assert show(compiled(ops.offsets_to_lengths, compiler)(tensor(offsets))) == [5] + [0] * 698


@compilers
@pytest.mark.parametrize("count", [2, 16, 17, 257, 5000])
def test_each_offset_is_raised_to_the_highest_before_it(compiler, count):
    offsets = (np.arange(count) + np.random.default_rng(0).integers(0, 300, count)).astype("int32")
    result = compiled(ops.offsets_to_lengths, compiler)(tensor(offsets))
    assert show(result) == np.diff(np.maximum.accumulate(offsets)).tolist()


@compilers
def test_bad_slices_are_clamped(compiler):
    offsets = ints(0, 3, 6, 9, 12)
    calls = [
        lambda m, x, o, s, c: m.sequence_slice(x, start=s, count=c),
        lambda m, x, o, s, c: m.sequence_slice(x, start=s, count=c, size=2),
        lambda m, x, o, s, c: m.sequence_slice(ROWS, offsets=o, start=s, count=c, size=4),
    ]
    bad = [X, offsets, ints(-1, 1, 9, 0), ints(2, 2**31 - 1, 1, -4)]
    agree(compiler, calls, bad, [X, offsets, [0, 1, 3, 0], [2, 2, 0, 0]])


@compilers
def test_bad_indices_give_minus_one(compiler):
    def both(coordinates, flat):
        return ops.ravel_multi_index(coordinates, (3, 4)), ops.unravel_index(flat, (3, 4))

    for dtype in ("int32", "float32"):
        given = np.array([[0, 2, -1], [5, 3, 0]], dtype), np.array([100, 11, -1], dtype)
        flat, coordinates = compiled(both, compiler)(*tensor(given))
        assert (show(flat), show(coordinates)) == ([-1, 11, -1], [[-1, 2, -1], [-1, 3, -1]])


@static_compilers
@pytest.mark.parametrize(
    ("op", "layout"),
    [("pack", "lengths"), ("sequence_slice", "offsets"), ("sequence_concat", "offsets")],
)
def test_packed_outputs_take_the_capacity_of_their_input(op, layout, compiler):
    case = draw(op, layout)
    function = compiled(lambda x, tensors: case.call(ops, x, tensors), compiler)
    result = function(tensor(case.x), tensor(case.tensors))
    rows = {"pack": 20, "sequence_slice": len(case.x)}.get(op)
    case.options["size"] = rows or 2 * len(case.x) + len(case.tensors["middle"])
    assert_same(result, case.expected())


NEED_SIZE = [
    lambda o: ops.unpack(ROWS, o).values,
    lambda o: ops.sequence_expand(ROWS[:2], offsets=o),
    lambda o: ops.sequence_expand(ROWS[:3], o),
    ops.lengths_to_mask,
    ops.segment_ids,
    ops.position_ids,
]


@static_compilers
@pytest.mark.parametrize("function", NEED_SIZE)
def test_other_outputs_ask_for_size(function, compiler):
    with pytest.raises(Exception, match="needs `size`"):
        compiled(function, compiler)(tensor(ints(0, 2, 5)))


@only("tensorflow")
@pytest.mark.parametrize("function", [*NEED_SIZE, lambda n: ops.pack(X[:3], n // 2).values])
def test_outputs_are_exact_in_a_plain_graph(function):
    given = tensor(ints(0, 2, 5))
    assert_same(compiled(function, "graph")(given), numpy(function(given)))


@only("tensorflow")
@pytest.mark.parametrize("where", [{"lengths": ints(1)}, {"mask": np.ones((1, 3), bool)}])
def test_a_mismatch_that_was_unknown_while_tracing_does_not_broadcast(where):
    import tensorflow as tf

    function = compiled(lambda x, where: ops.sequence_mask(x, **where), "graph")
    with pytest.raises(tf.errors.InvalidArgumentError):
        function(tensor(X), tensor(where))


@only("tensorflow")
def test_equal_totals_do_not_hide_a_mismatch():
    import tensorflow as tf

    with pytest.raises(tf.errors.InvalidArgumentError):
        compiled(lambda x, m: ops.sequence_mask(x, mask=m), "graph")(*tensor([X, X.T > 0]))
    with pytest.raises(tf.errors.InvalidArgumentError):
        compiled(lambda c: ops.ravel_multi_index(c, (3, 4)), "graph")(tensor(ints([1], [1], [1])))


@static_compilers
def test_with_size_new_lengths_do_not_recompile(compiler):
    traces = []

    def model(x, lengths):
        values, offsets = ops.pack(x, lengths, size=12)
        values, offsets = ops.sequence_slice(
            values, offsets=offsets, start=0, count=lengths, size=12
        )
        return ops.unpack(ops.sequence_softmax(values, offsets=offsets), offsets, size=3)

    def counting(graph, _):
        traces.append(graph)
        return graph

    def traced(x, lengths):
        traces.append(x)
        return model(x, lengths)

    function = (
        compiled(model, compiler, counting) if BACKEND == "torch" else compiled(traced, compiler)
    )
    for lengths in ints(1, 2, 3, 0), ints(3, 3, 3, 3), ints(0, 0, 0, 0):
        result = first(function(*tensor([X, lengths])))
        assert_same(result, reference.sequence_softmax(X, lengths=lengths), 1e-6)
    assert len(traces) == 1


@compilers
def test_host_constants_inside_a_compiled_function(compiler):
    lengths = np.array([1, 2, 3, 0])

    def function(x):
        return (
            ops.sequence_last(x, [1, 2, 3, 0]),
            ops.sequence_last(x, lengths),
            ops.sequence_slice(x, start=1, count=1, size=1).values[:, 0],
            ops.sequence_first(x, mask=[[0, 1, 1]] * 4),
        )

    assert [show(y) for y in compiled(function, compiler)(tensor(X))] == [
        *[[1, 5, 9, 0]] * 2,
        *[[2, 5, 8, 11]] * 2,
    ]


@pytest.mark.parametrize("compiler", [c for c in COMPILERS if c != "xla"])
def test_the_check_switch_raises_in_compiled_code(compiler, monkeypatch):
    monkeypatch.setenv("KERAS_SEQOPS_CHECK", "1")
    function = compiled(lambda x, lengths: ops.sequence_last(x, lengths), compiler)
    assert show(function(*tensor([X, ints(1, 1, 1, 3)]))) == [1, 4, 7, 12]
    with pytest.raises(Exception, match="received 4 in row 2"):
        numpy(function(*tensor([X, ints(1, 1, 4, 3)])))


@only("torch")
@static_compilers
def test_inductor_on_rows_that_do_not_fill_their_last_block(compiler):
    def function(x, offsets):
        rows, _ = ops.unravel_index(keras.ops.arange(4207, dtype="int32"), (70, 64))
        return ops.sequence_pool(x, offsets=offsets, mode="sum"), x + rows

    x = np.ones(4207, "float32")
    sums, rows = compiled(function, compiler, "inductor")(*tensor([x, ints(0, 7, 4207)]))
    assert (show(sums), show(rows)) == ([7, 4200], [1 + i // 64 for i in range(4207)])


@only("torch")
def test_torch_func_transforms():
    import torch

    lengths = ints(1, 2, 3, 0)
    expected = reference.sequence_reverse(X, lengths=lengths)
    x = tensor(X)
    stacked = torch.stack([x, x]), tensor(np.stack([lengths, lengths]))
    assert_same(torch.func.vmap(ops.sequence_reverse)(*stacked)[1], expected)
    assert_same(torch.func.jvp(lambda x: ops.sequence_reverse(x, lengths), (x,), (x,))[1], expected)
    with torch.autograd.forward_ad.dual_level():
        y = ops.sequence_reverse(torch.autograd.forward_ad.make_dual(x, x), lengths)
        assert_same(torch.autograd.forward_ad.unpack_dual(y).tangent, expected)


@only("torch")
def test_an_empty_softmax_makes_no_nan_on_the_way():
    import torch

    with torch.autograd.set_detect_anomaly(True):
        _, gradient = vjp(lambda x: ops.sequence_softmax(x, [0] * 4), *tensor([X, X]))
    assert not numpy(gradient).any()


@only("jax")
@pytest.mark.parametrize("op", ["sequence_reverse", "sequence_slice", "sequence_last", "unpack"])
def test_gradients_scatter_no_data(op):
    import jax

    case = draw(op, "offsets" if op == "unpack" else "lengths", sized=True)
    function = jax.jit(lambda x, g, tensors: vjp(lambda x: case.call(ops, x, tensors), x, g))
    program = str(function.trace(case.x, case.cotangent(), case.tensors).jaxpr)
    assert "gather" in program
    assert not re.search(r":f32\S* = scatter", program)


@only("jax")
@pytest.mark.parametrize("where", [{"lengths": [1000]}, {"offsets": [0, 1000]}])
def test_tangent_of_a_pool_accumulates_in_float32(where):
    import jax

    ones = tensor(np.ones(1000 if "offsets" in where else (1, 1000), "bfloat16"))
    _, tangent = jax.jvp(lambda x: ops.sequence_pool(x, mode="sum", **where), [ones], [ones])
    assert show(tangent) == [1000]
