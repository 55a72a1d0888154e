"""Attention in each of its forms, against a loop over sequences, queries and heads."""

import keras
import numpy as np
import pytest

from keras_seqops import ops
from keras_seqops._backends import loops, tracing
from keras_seqops._backends.base.loops import Shapes
from keras_seqops._primitives.attention import by_sequence, by_size, by_tile
from tests import cases, processes, reference
from tests.frameworks import (
    BACKEND,
    COMPILERS,
    assert_same,
    compiled,
    compiled_vjp,
    needs_autodiff,
    numpy,
    on_a_cpu,
    once_per_backend,
    show,
    tensor,
    vjp,
)

pytestmark = pytest.mark.sample(8)

OPTIONS = {
    "plain": {},
    "causal": {"causal": True, "scale": 0.3},
    "window": {"window": 3},
    "causal window": {"causal": True, "window": 2},
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that sequences of a few steps span several."""
    monkeypatch.setattr(by_sequence, "BLOCK", 4)
    monkeypatch.setattr(by_tile, "TILE", 4)
    monkeypatch.setattr(by_size, "SIZES", (2, 4))


@pytest.fixture(params=["looped", "padded", "padded and fused"])
def form(request, monkeypatch):
    if request.param != "looped":
        monkeypatch.setattr(loops, "shapes", lambda x: Shapes.NO_LOOP)
        monkeypatch.setattr(tracing, "fuses_attention", lambda x: "fused" in request.param)


def draw(layout, seed=0, width=10, heads=2, dtype="float32"):
    """Queries, keys and values on axis -2, with NaN in the padding, and where they are."""
    rng = np.random.default_rng(seed)
    x, clean, where, _ = cases.draw_sequences(rng, layout, 4, width, (heads, 3, 2), 1, dtype)
    return x / 8, clean / 8, where


def parts(x):
    return x[..., 0, :], x[..., 1, :], x[..., 2, :]


def check_with_gradient(ours, theirs, x, clean, tensors, compiler):
    """The gradient is compared along one random direction."""
    rng, expected = np.random.default_rng(0), theirs(x)
    cotangent, direction = (
        rng.normal(size=expected.shape).astype("float32"),
        rng.normal(size=x.shape),
    )
    result, gradient = compiled_vjp(ours, compiler, *tensor([x, cotangent, tensors]), unknown=1)
    assert_same(result, expected, 1e-5)
    slope = (theirs(clean + 1e-5 * direction) - theirs(clean - 1e-5 * direction)) / 2e-5
    np.testing.assert_allclose(
        (numpy(gradient) * direction).sum(), (slope * cotangent).sum(), 1e-3, 1e-4
    )
    assert not numpy(gradient)[~np.isfinite(x)].any()


def check_self_attention(layout, options, compiler):
    x, clean, where = draw(layout)
    check_with_gradient(
        lambda x, where: ops.sequence_attention(*parts(x), **where, **options),
        lambda x: reference.sequence_attention(*parts(x), where, where, **options),
        x,
        clean,
        where,
        compiler,
    )


@needs_autodiff
@pytest.mark.parametrize(
    ("layout", "options"),
    list(zip(["full", "lengths", "holes", "offsets", "offsets"], [*OPTIONS, "plain"], strict=True)),
)
def test_self_attention(layout, options, form):
    check_self_attention(layout, OPTIONS[options], "jit" if BACKEND == "jax" else "eager")


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize(("layout", "options"), [("left", "causal"), ("offsets", "window")])
def test_compiled(layout, options, compiler):
    check_self_attention(layout, OPTIONS[options], compiler)


@needs_autodiff
@pytest.mark.parametrize("compiler", ["eager", *COMPILERS])
@pytest.mark.parametrize(
    ("layout", "options"), [("offsets", "plain"), ("lengths", "causal window")]
)
def test_cross_attention_with_grouped_heads(layout, options, compiler):
    query, _, ours = draw("holes", 1, heads=4)
    query, (x, clean, theirs) = parts(query)[0], draw(layout, 2, width=6)
    pair = ops.Packed if layout == "offsets" else ops.Padded

    def attend(x, tensors):
        query, mask, index = tensors
        key, value = x[..., 0, :], x[..., 1, :1]
        return ops.sequence_attention(query, pair(key, index), value, mask=mask, **OPTIONS[options])

    def expected(x):
        wide = query.astype(x.dtype)
        return reference.sequence_attention(
            wide, x[..., 0, :], x[..., 1, :1], ours, theirs, **OPTIONS[options]
        )

    check_with_gradient(attend, expected, x, clean, [query, ours["mask"], theirs[layout]], compiler)


def test_a_query_without_keys_gives_zero(form):
    x = np.ones((2, 3, 1, 2), "float32")
    result = ops.sequence_attention(x, ops.Padded(x, [0, 1]), x, window=2)
    assert show(result[..., 0, 0]) == [[0, 0, 0], [1, 1, 0]]


@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
def test_empty_axes(shape):
    x = np.ones((*shape, 2, 2), "float32")
    assert_same(ops.sequence_attention(x, x, x, causal=True), x)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_types(dtype):
    x, _, where = draw("offsets", dtype=dtype)
    x = x.astype(dtype)
    expected = reference.sequence_attention(*parts(x), where, where)
    assert_same(ops.sequence_attention(*parts(x), **where), expected, cases.ROUNDING[dtype])


@pytest.mark.parametrize("compiler", ["eager", *COMPILERS])
def test_nan_stays_in_its_own_sequence(compiler):
    x = tensor(np.array([1, np.nan, 3], "float32").reshape(3, 1, 1))
    result = compiled(
        lambda x: ops.sequence_attention(x, x, x, offsets=[0, 1, 2, 3]), compiler, unknown=1
    )(x)
    assert_same(result, x)


@needs_autodiff
def test_dropout(form):
    """With equal scores and a one-hot value for each key, the result shows the weights."""
    steps, rate = 48, 0.25
    zeros = np.zeros((steps, 4, 1), "float32")
    value = np.repeat(np.eye(steps, dtype="float32")[:, None], 4, 1)

    def attend(value, seed=1):
        return ops.sequence_attention(
            zeros, zeros, value, offsets=[0, steps], dropout=rate, seed=seed
        )

    result, gradient = numpy(vjp(attend, tensor(value), tensor(value)))
    kept = result > 0
    np.testing.assert_allclose(result[kept], 1 / steps / (1 - rate), 1e-5)
    assert abs(kept.mean() - (1 - rate)) < 0.02
    for axis in range(3):  # no query, head or key fares like its neighbour
        assert abs((kept & np.roll(kept, 1, axis)).mean() - (1 - rate) ** 2) < 0.03
    assert abs((kept & kept.T).mean() - (1 - rate) ** 2) < 0.03
    np.testing.assert_allclose(gradient, result.T, 1e-5)
    assert_same(attend(value), result, 1e-6)
    generator = keras.random.SeedGenerator(0)
    assert show(attend(value, generator)) != show(attend(value, generator))


@needs_autodiff
@pytest.mark.parametrize("compiler", ["eager", *[c for c in COMPILERS if c != "compile"]])
def test_gradient_of_the_scores_under_dropout(compiler):
    x, _, where = draw("offsets")
    x, direction = (
        np.nan_to_num(x, posinf=0, neginf=0),
        np.random.default_rng(0).normal(size=x.shape).astype("float32"),
    )

    def attend(x, where):
        return ops.sequence_attention(*parts(x), **where, dropout=0.4, seed=3)

    cotangent = parts(direction)[1].copy()
    results = [
        numpy(
            compiled_vjp(
                attend, compiler, *tensor([x + step * direction, cotangent, where]), unknown=1
            )
        )
        for step in (0, 0.01, -0.01)
    ]
    slope = ((results[1][0] - results[2][0]) * cotangent).sum() / 0.02
    np.testing.assert_allclose((results[0][1] * direction).sum(), slope, 1e-2)


@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_sequence_beyond_longest_gives_nan(compiler, monkeypatch):
    monkeypatch.setattr(loops, "shapes", lambda x: Shapes.NO_LOOP)
    x = np.ones((4, 1, 1), "float32")
    function = compiled(
        lambda offsets: ops.sequence_attention(x, x, x, offsets=offsets, longest=2), compiler
    )
    result = numpy(function(tensor(np.array([0, 1, 4], "int32")))).ravel()
    np.testing.assert_array_equal(result, [1, np.nan, np.nan, np.nan])


X = np.ones((2, 3, 4, 2), "float32")


@once_per_backend
@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((X[0], X[0], X[0]), {}, r"\(batch, time, heads, features\)"),
        ((X, X[:, :, :3], X[:, :, :3]), {}, "a divisor of its heads"),
        ((X, X, X[:, :2]), {}, "steps and heads of `key`"),
        ((X, X[:, :2], X[:, :2], [1, 1]), {}, "for cross-attention"),
        ((X, ops.Padded(X[:1], [1]), X[:1]), {}, "the 2 sequences"),
        ((X, X, ops.Padded(X, [1, 1])), {}, "`key` must be such a pair"),
        ((X, X, X.astype("float16")), {}, "one float dtype"),
        ((X, X, X), {"window": 0}, "`window` must be at least 1"),
        ((X, X, X), {"dropout": 1}, "`dropout`"),
        pytest.param((X, X, X), {"longest": 2}, "`longest`, 2; received 3", marks=on_a_cpu),
    ],
)
def test_bad_input(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.sequence_attention(*arguments, **options)


SKEWED = """
import resource, sys
import numpy as np
from keras_seqops import ops
from tests.frameworks import compiled_vjp, numpy, tensor

lengths = [16] * 500 + [8192] + [16] * 500
x = tensor(np.random.default_rng(0).normal(size=(sum(lengths), 4, 32)).astype("float32"))
offsets = ops.lengths_to_offsets(lengths)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
rate = float(sys.argv[2])
attend = lambda x, offsets: ops.sequence_attention(x, x, x, offsets=offsets, dropout=rate, seed=0)
assert np.isfinite(numpy(compiled_vjp(attend, sys.argv[1], x, x, offsets, unknown=1)[1])).all()
print("MiB", (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024)
"""


@pytest.mark.slow
@once_per_backend
@pytest.mark.parametrize(
    ("compiler", "dropout", "mode"),
    {
        "tensorflow": [("graph", 0.1, "auto"), ("xla", 0, "auto")],
        "jax": [("jit", 0.1, "off"), ("jit", 0.1, "always")],
        "torch": [("eager", 0, "off"), ("eager", 0.1, "off"), ("eager", 0.1, "always")],
    }.get(BACKEND, []),
)
@pytest.mark.sample(1)
def test_one_long_sequence_among_many_short_ones_trains_in_little_memory(compiler, dropout, mode):
    output = processes.run("-c", SKEWED, compiler, dropout, KERAS_SEQOPS_KERNELS=mode)
    assert int(output.split("MiB")[-1].split()[0]) < 1000
