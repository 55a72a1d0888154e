"""One huge sequence among many short ones: padding it would need 4 GB, or 400 GB at ten times."""

import numpy as np
import pytest

from keras_seqops import ops
from tests.frameworks import KERNELS_ON, STATIC_COMPILER, compiled, numpy, only, tensor


@pytest.mark.parametrize(
    ("scale", "inductor"),
    [(1, False), (10, False), pytest.param(1, True, marks=[pytest.mark.slow, only("torch")])],
)
def test_packed_ops_on_skewed_lengths(scale, inductor):
    rng = np.random.default_rng(scale)
    lengths = rng.integers(0, 10, 10_000 * scale + 1).astype("int32")
    lengths[5000] = 100_000 * scale
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype("int32")
    rows = int(offsets[-1])
    x = rng.random(rows, "float32")

    def run(x, offsets, half):
        return {
            "last": ops.sequence_last(x, offsets=offsets),
            "reverse": ops.sequence_reverse(x, offsets=offsets),
            "mean": ops.sequence_pool(x, offsets=offsets),
            "max": ops.sequence_pool(x, offsets=offsets, mode="max"),
            "softmax": ops.sequence_softmax(x, offsets=offsets),
            "expand": ops.sequence_expand(half, offsets=offsets, size=rows),
            "slice": ops.sequence_slice(x, offsets=offsets, start=half, count=half, size=rows)[0],
            "concat": ops.sequence_concat([x, -x], offsets=[offsets] * 2, size=2 * rows)[0],
            "positions": ops.position_ids(offsets, rows),
        }

    loops = {
        "last": lambda s: [s[-1] if len(s) else 0],
        "reverse": lambda s: s[::-1],
        "mean": lambda s: [s.sum() / max(len(s), 1)],
        "max": lambda s: [s.max(initial=0)],
        "softmax": lambda s: np.exp(s) / np.exp(s).sum(),
        "expand": lambda s: np.full(len(s), len(s) // 2),
        "slice": lambda s: s[len(s) // 2 :][: len(s) // 2],
        "concat": lambda s: np.concatenate([s, -s]),
        "positions": lambda s: np.arange(len(s)),
    }
    compiler = STATIC_COMPILER[0] if STATIC_COMPILER and not KERNELS_ON else "eager"
    function = compiled(run, "compile", "inductor") if inductor else compiled(run, compiler)
    results = function(*tensor([x, offsets, lengths // 2]))
    sequences = np.split(x.astype("float64"), offsets[1:-1])
    for name, loop in loops.items():
        expected = np.concatenate([loop(sequence) for sequence in sequences])
        actual = numpy(results[name])
        np.testing.assert_allclose(actual[: len(expected)], expected, rtol=2e-5, err_msg=name)
        assert not actual[len(expected) :].any()
