"""`sequence_attention` on packed rows, against Keras's attention on the padded batch."""

from typing import Any

import keras
import numpy as np

from benchmarks import measure
from benchmarks.measure import framework
from benchmarks.sequences import in_mode
from keras_seqops import data, ops

BATCH, WIDTH, HEADS, FEATURES, FILL = 32, 256, 12, 32, 0.22


def _ours(x: Any, offsets: Any) -> Any:
    return ops.sequence_attention(*keras.ops.unstack(x), offsets=offsets)


def _stock(x: Any, mask: Any) -> Any:
    return keras.ops.dot_product_attention(*keras.ops.unstack(x), mask=mask)


def table() -> str:
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(0, 0.6, BATCH - 1)
    lengths = [WIDTH, *(lengths / lengths.sum() * WIDTH * (FILL * BATCH - 1)).round().astype(int)]
    sequences = [rng.normal(size=(n, 3, HEADS, FEATURES)).astype("float32") for n in lengths]
    (rows, offsets), steps = data.pack(sequences), data.pad(sequences).values
    mask = np.arange(WIDTH) < np.reshape(lengths, (BATCH, 1, 1, 1))
    forms = {
        "ours": (_ours, np.moveaxis(rows, 1, 0), offsets),
        "stock": (_stock, np.moveaxis(steps, 2, 0), np.repeat(mask, WIDTH, 2)),
    }
    lines = []
    for with_gradient in False, True:
        calls = {}
        for name, (function, *arrays) in forms.items():
            x, where = (keras.ops.convert_to_tensor(np.ascontiguousarray(a)) for a in arrays)
            cotangent = keras.ops.ones_like(x[0]) if with_gradient else None
            call = framework.prepare(function, not framework.PLAIN, x, cotangent, where)
            calls[name] = in_mode("always", call)  # `auto` gives a bare tf.function no kernels
        seconds = measure.seconds(calls, patience=2)
        lines.append(
            [
                "with gradient" if with_gradient else "forward",
                *(f"{seconds[name] * 1e3:.0f}" for name in forms),
                f"{seconds['stock'] / seconds['ours']:.1f}",
                ", ".join(f"{measure.peak_bytes(calls[name]) / 2**20:.0f}" for name in forms),
            ]
        )
    header = [
        f"{sum(lengths) / BATCH / WIDTH:.0%} full",
        "ours, ms",
        "stock, ms",
        "stock / ours",
        "peak MiB",
    ]
    return measure.table(header, lines)
