"""`stream` on a stack of dilated causal convolutions under a GRU, with 32 streams."""

import statistics
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from benchmarks import measure, models
from keras_seqops import stream

STREAMS, CHANNELS, FIELD, WHOLE, LATE = 32, 128, 511, 1024, 10_000


def build() -> keras.Model:
    convolutions = [
        keras.layers.Conv1D(CHANNELS, 3, padding="causal", dilation_rate=2**i, activation="relu")
        for i in range(8)
    ]
    recurrent = keras.layers.GRU(CHANNELS, return_sequences=True)
    return keras.Sequential([keras.Input((None, CHANNELS)), *convolutions, recurrent])


def _compiled(model: keras.Model) -> Callable[[Any], Any]:
    """Its tensors stay on the device, which `predict_on_batch` would not allow."""
    if keras.config.backend() == "torch":
        import torch

        return torch.no_grad()(model)
    if keras.config.backend() == "jax":
        import jax

        return jax.jit(model)
    import tensorflow as tf

    return tf.function(model, jit_compile=True)


def _steps(count: int) -> Any:
    x = np.random.default_rng(0).normal(size=(STREAMS, count, CHANNELS))
    return keras.ops.convert_to_tensor(x, "float32")


def _feeder(step: keras.Model, width: int) -> Callable[[], Any]:
    call, state = _compiled(step), step.initial_state(STREAMS)
    given = [
        _steps(width),
        keras.ops.full((STREAMS,), width, "int32"),
        keras.ops.zeros((STREAMS,), "bool"),
    ]

    def feed() -> Any:
        y, _, state[:] = call([*given, list(state)])
        return y

    return feed


def _early_and_late(step: keras.Model) -> list[list[str]]:
    """Old streams and young ones take turns, so that the machine's drift touches both."""
    old, young, sizes = _feeder(step, 16), _feeder(step, 16), []
    for feed, count in (young, 10), (old, 10), (old, LATE - 10):
        for _ in range(count):
            measure.framework.wait(feed())
        sizes.append(measure.resident_bytes())
    runs = [measure.seconds({0: young, 1: old}, patience=0, turns=30) for _ in range(models.RUNS)]
    return [
        ["a chunk after the 10,000th / after the 10th", models.spread([x[1] / x[0] for x in runs])],
        ["MiB by which memory grows between them", f"{(sizes[2] - sizes[1]) / 2**20:.0f}"],
    ]


def table() -> str:
    model = build()
    step, stock = stream(model), _compiled(model)
    field, whole = _steps(FIELD + 15), _steps(WHOLE)
    calls = {
        16: _feeder(step, 16),
        128: _feeder(step, 128),
        "again": lambda: stock(field),
        "whole": lambda: stock(whole),
    }
    runs = [measure.seconds(calls, patience=0.3, turns=3) for _ in range(models.RUNS)]
    faster = [run["again"] / run[16] for run in runs]
    per_step = [run[128] / 128 / (run["whole"] / WHOLE) for run in runs]
    lines = [
        ["ms for a chunk of 16", f"{statistics.median(run[16] for run in runs) * 1e3:.1f}"],
        ["the stock model on its receptive field / a chunk of 16", models.spread(faster)],
        ["a step in chunks of 128 / in whole sequences of 1,024", models.spread(per_step)],
        *_early_and_late(step),
    ]
    return measure.table(["what", "figure"], lines)
