"""How time and memory grow with ten times the batch, the time, or a skewed packed input."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from benchmarks import measure, sequences
from benchmarks.measure import framework
from benchmarks.workloads import OURS, Workload
from keras_seqops import ops

PACKED: dict[str, Callable[..., Any]] = {
    "last": lambda x, o, half: ops.sequence_last(x, offsets=o),
    "reverse": lambda x, o, half: ops.sequence_reverse(x, offsets=o),
    "slice": lambda x, o, n: ops.sequence_slice(x, offsets=o, start=n, count=n, size=x.shape[0])[0],
    "concat": lambda x, o, half: ops.sequence_concat([x, x], offsets=[o, o], size=2 * x.shape[0])[
        0
    ],
    "pool": lambda x, o, half: ops.sequence_pool(x, offsets=o),
    "softmax": lambda x, o, half: ops.sequence_softmax(x, offsets=o),
}
# The kernel where there is one. The smaller input is too large for a CPU's cache already.
COMPILED, MODE = not framework.PLAIN, "always"
BATCH, TIME, FEATURES = (128, 512, 1024) if framework.GPU else (64, 256, 512)


def _growth(calls: dict[str, Callable[[], Any]]) -> list[str]:
    calls = {name: sequences.in_mode(MODE, call) for name, call in calls.items()}
    (seconds, *later) = measure.seconds(calls, patience=1).values()
    peaks = map(measure.peak_bytes, calls.values())
    peak = next(peaks)
    return [
        f"{time / seconds:.1f}, {size / peak:.1f}" for time, size in zip(later, peaks, strict=True)
    ]


def _padded_call(op: str, batch: int, time: int) -> Callable[[], Any]:
    workload = Workload(op, (batch, time, FEATURES), "float32")
    return sequences.prepared(workload, OURS[op], COMPILED, with_gradient=True)


def _packed_call(op: str, scale: int) -> Callable[[], Any]:
    lengths = np.random.default_rng(0).integers(1, 10, 10_000 * scale + 1).astype("int32")
    lengths[5000] = 100_000 * scale
    offsets = ops.lengths_to_offsets(lengths)
    x, half = keras.ops.ones((int(lengths.sum()), 64)), keras.ops.convert_to_tensor(lengths // 2)
    function = PACKED[op]
    cotangent = keras.ops.ones_like(function(x, offsets, half))
    return framework.prepare(function, COMPILED, x, cotangent, offsets, half)


def table() -> str:
    rows = []
    for op in dict.fromkeys([*OURS, *PACKED]):
        sizes = {"base": (BATCH, TIME), "batch": (10 * BATCH, TIME), "time": (BATCH, 10 * TIME)}
        padded, packed = ["", ""], [""]
        if op in OURS:
            padded = _growth({name: _padded_call(op, *size) for name, size in sizes.items()})
        if op in PACKED:
            packed = _growth({str(scale): _packed_call(op, scale) for scale in (1, 10)})
        rows.append([op, *padded, *packed])
    header = ["growth of time, memory", "10x batch", "10x time", "10x skewed packed"]
    return measure.table(header, rows)
