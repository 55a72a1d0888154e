"""`Diag`, `Ravel` and `Unravel` beside the backend's own op."""

import functools
from typing import Any

import keras
import numpy as np

from benchmarks import measure
from benchmarks.measure import framework
from keras_seqops import ops

GRID = (100, 200, 300)


def table() -> str:
    rng, scale = np.random.default_rng(0), 16 if framework.GPU else 1
    vectors = rng.random((256 * scale, 128), "float32")
    matrices = rng.random((4096 * scale, 64, 64), "float32")
    flat = rng.integers(0, np.prod(GRID), 2**20 * scale).astype("int32")
    coordinates = np.stack(np.unravel_index(flat, GRID), -1).astype("int32")
    cases: dict[str, tuple[Any, ...]] = {
        "Diag, building": (ops.diag_embed, vectors, vectors[..., None] * np.eye(128, dtype="f4")),
        "Diag, extracting": (lambda x: ops.diag(x, 0, 1, 2), matrices, matrices.diagonal(0, 1, 2)),
        "Ravel": (lambda x: ops.ravel_multi_index(x, GRID, axis=-1), coordinates, flat),
        "Unravel": (lambda x: ops.unravel_index(x, GRID, axis=-1), flat, coordinates),
    }
    rows = []
    for name, (ours, x, expected) in cases.items():
        own = framework.OWN[name]
        own = functools.partial(own, shape=GRID) if "avel" in name else own
        x = keras.ops.convert_to_tensor(x)
        forms = {"ours": ours, "own": own}
        calls = {k: framework.prepare(f, not framework.PLAIN, x, None) for k, f in forms.items()}
        for call in calls.values():
            np.testing.assert_array_equal(keras.ops.convert_to_numpy(call()[0]), expected)
        seconds = measure.seconds(calls)
        times = [f"{seconds[form] * 1e6:.0f}" for form in forms]
        sizes = [f"{n / 2**20:.0f}" for n in (measure.peak_bytes(calls["ours"]), expected.nbytes)]
        rows.append([name, *times, f"{seconds['ours'] / seconds['own']:.2f}", *sizes])
    header = ["op", "ours, µs", "own, µs", "ours / own", "our peak MiB", "output MiB"]
    return measure.table(header, rows)
