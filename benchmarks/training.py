"""Whole training steps of the two examples, as Keras runs them by default."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from benchmarks import measure
from benchmarks.measure import framework
from benchmarks.sequences import in_mode
from examples import japanese_vowels, packed_encoder

MODES = ("auto", "off") if framework.PLAIN else ("off",)


def _step(model: keras.Model, inputs: Any, labels: np.ndarray, mode: str) -> Callable[[], Any]:
    if not model.compiled:
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return in_mode(mode, lambda: model.train_on_batch(inputs, labels))


def table() -> str:
    rng = np.random.default_rng(0)
    vowels = japanese_vowels.pad([rng.random((n, 12)) for n in rng.integers(7, 27, 27)], 29)
    # The rows that the example needs for all its batches, not just for this one.
    inputs, labels, rows = packed_encoder.make_data(batches=16)
    batch = [x[: packed_encoder.BATCH] for x in inputs], labels[: packed_encoder.BATCH]
    calls = {"padded encoder": _step(packed_encoder.Encoder().padded_model(), *batch, MODES[0])}
    for mode in MODES:
        model = packed_encoder.Encoder().packed_model(rows)
        calls[f"packed encoder, {mode}"] = _step(model, *batch, mode)
        model = japanese_vowels.build_model()
        calls[f"vowels, {mode}"] = _step(model, vowels, np.arange(27) % 9, mode)
    seconds = measure.seconds(calls, patience=3)
    pairs = [("padded encoder", f"packed encoder, {MODES[0]}")]
    if framework.PLAIN:
        pairs += [(f"{name}, off", f"{name}, auto") for name in ("packed encoder", "vowels")]
    lines = [
        [
            a,
            b,
            f"{seconds[a] * 1e3:.1f}",
            f"{seconds[b] * 1e3:.1f}",
            f"{seconds[a] / seconds[b]:.2f}",
        ]
        for a, b in pairs
    ]
    return measure.table(["step A", "step B", "A, ms", "B, ms", "A / B"], lines)
