"""Keras's loops: `fit` without a `size`, `predict` against sorting by hand, and `Batches`."""

import functools
import itertools
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

import keras_seqops
from benchmarks import measure
from benchmarks.cases import BATCH, VOCABULARY, sentences
from keras_seqops import data
from keras_seqops._models.training.buckets import Buckets


def _model(width: int, compiled: list[int] | None = None, **options: Any) -> keras.Model:
    layers = keras.layers
    stock = keras.Sequential(
        [
            keras.Input((None,), dtype="int32"),
            layers.Embedding(VOCABULARY, 8, mask_zero=True),
            *(layers.Conv1D(width, 3, padding="same", activation="relu") for _ in range(3)),
            layers.GlobalAveragePooling1D(),
            layers.Dense(1),
        ]
    )

    def loss(y: Any, predicted: Any) -> Any:
        (compiled if compiled is not None else []).append(1)  # Python runs only in a trace
        return keras.losses.mean_squared_error(y, predicted)

    model = keras_seqops.unpad(stock, **options)
    model.compile("sgd", loss, jit_compile="auto" if compiled is None else True)
    return model


def _without_size() -> list[list[str]]:
    if keras.config.backend() == "torch":  # whose rows are exact
        return []
    x = data.pad(sentences(64 * BATCH, 128)).values
    y, traces = np.zeros((len(x), 1), "float32"), list[int]()
    best = int(np.count_nonzero(x.reshape(-1, BATCH * 128), 1).max())
    models = {"none": _model(256, traces), "best": _model(256, [], size=best)}
    models["none"].test_on_batch(x[:BATCH], y[:BATCH])  # builds the loss
    traces.clear()
    calls = {
        name: lambda model=model: np.float32(
            model.fit(x, y, BATCH, verbose=0, shuffle=False).history["loss"]
        )
        for name, model in models.items()
    }
    for call in calls.values():
        call()
    seconds = measure.seconds(calls, patience=0, turns=3)
    return [
        ["traces of the step in an epoch under XLA", str(len(traces))],
        [
            "a warm epoch without `size` / with the best one",
            f"{seconds['none'] / seconds['best']:.2f}",
        ],
    ]


def _spare_rows() -> list[list[str]]:
    """Counted, for 24 runs of 6,000 shuffled batches."""
    lengths, shares, programs = list(map(len, sentences(200_000, 128))), [], []
    for seed in range(24):
        needs = np.random.default_rng(seed).choice(lengths, (6000, BATCH)).sum(1)
        buckets, sizes = Buckets(), []
        for needed in needs.tolist():
            sizes.append(buckets.rows_for(needed, BATCH * 128, None))
            buckets.observe(needed, None)
        parts = slice(1000), slice(2000, None)
        shares.append([1 - needs[part].sum() / sum(sizes[part]) for part in parts])
        programs.append(len(set(sizes)))
    early, late = (f"{x.mean():.1%} ({x.min():.1%}-{x.max():.1%})" for x in np.transpose(shares))
    return [
        ["spare rows under XLA, in the first 1,000 batches", early],
        ["later", late],
        ["the most programs in such a run", str(max(programs))],
    ]


def _by_hand(model: keras.Model, x: list[np.ndarray]) -> np.ndarray:
    order, y = np.argsort([len(own) for own in x]), np.empty((len(x), 1), "float32")
    for rows in np.split(order, range(BATCH, len(x), BATCH)):
        y[rows] = model.predict_on_batch(
            keras.utils.pad_sequences([x[i] for i in rows], padding="post")
        )
    return y


def _against_sorting() -> list[list[str]]:
    x, models = sentences(2048, 128), [_model(256), _model(256)]
    calls = {
        "ours": lambda: keras_seqops.predict(models[0], x, verbose=0),
        "by hand": lambda: _by_hand(models[1], x),
    }
    first = {name: _seconds(call) for name, call in calls.items()}
    warm = measure.seconds(calls, patience=0, turns=5)
    return [
        [f"`predict` / sorting by hand, {when}", f"{found['ours'] / found['by hand']:.2f}"]
        for when, found in (("the first time", first), ("warm", warm))
    ]


def _memory() -> list[list[str]]:
    model, lines = _model(8), []
    for count in 10_000, 100_000:
        x = sentences(count, 128)
        keras_seqops.predict(model, x[:8192], verbose=0)
        tracemalloc.start()
        y = keras_seqops.predict(model, x, verbose=0)
        extra = tracemalloc.get_traced_memory()[1] - y.nbytes
        tracemalloc.stop()
        lines.append(
            [
                f"MiB of `predict` beyond inputs and results, {count:,} sequences",
                f"{extra / 2**20:.1f}",
            ]
        )
    return lines


def _arranging() -> list[list[str]]:
    pool = np.ones(128, "int32")
    x = [pool[:n] for n in np.random.default_rng(0).integers(1, 129, 10**6)]
    lines = []
    for arrange, budget in itertools.product(("balanced", "similar"), (None, 1500)):
        make = functools.partial(data.Batches, x, shuffle=True, arrange=arrange, max_steps=budget)
        what = f"seconds to arrange a million sequences, {arrange}, `max_steps={budget}`"
        lines.append([what, f"{_seconds(make):.1f}"])
    return lines


def _seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def table() -> str:
    lines = [*_without_size(), *_spare_rows(), *_against_sorting(), *_memory(), *_arranging()]
    return measure.table(["what", "figure"], lines)
