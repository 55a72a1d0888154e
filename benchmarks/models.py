"""Whole models: `unpad` on mixed batches, beside the stock model on dense, sorted and padded ones.

Each figure is the mean over batches of the same sequences. A dense batch has as many real steps
as the mean mixed one, in rows of equal length.
"""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from benchmarks import measure
from examples import plaid
from keras_seqops import data, unpad

BATCH, VOCABULARY = 32, 30522
WIDTH, HEADS, HIDDEN, BLOCKS = 384, 12, 1536, 6  # as in all-MiniLM-L6-v2
FORMS = ("unpad", "dense", "sorted", "padded")


@dataclasses.dataclass
class Row:
    model: str
    step: str
    fill: float
    seconds: dict[str, float]  # for each batch
    peak_bytes: dict[str, int]
    compile_seconds: dict[str, float]  # the first pass, less a later one


class Positions(keras.layers.Layer):
    def __init__(self, limit: int) -> None:
        super().__init__()
        self.table = self.add_weight(shape=(limit, WIDTH), initializer="normal")

    def call(self, x: Any) -> Any:
        return x + self.table[: keras.ops.shape(x)[1]]

    def compute_output_shape(self, shape: Any) -> Any:
        return shape


def encoder(limit: int, blocks: int = BLOCKS) -> keras.Model:
    tokens = keras.Input((None,), dtype="int32")
    real = keras.ops.not_equal(tokens, 0)
    x = Positions(limit)(keras.layers.Embedding(VOCABULARY, WIDTH, mask_zero=True)(tokens))
    for _ in range(blocks):
        attention = keras.layers.MultiHeadAttention(HEADS, WIDTH // HEADS)
        x = keras.layers.LayerNormalization()(x + attention(x, x, attention_mask=real[:, None]))
        y = keras.layers.Dense(WIDTH)(keras.layers.Dense(HIDDEN, "gelu")(x))
        x = keras.layers.LayerNormalization()(x + y)
    pooled = keras.layers.GlobalAveragePooling1D()(x, mask=real)
    return keras.Model(tokens, keras.layers.Dense(plaid.CLASSES)(pooled))


def sentences(count: int, limit: int) -> list[np.ndarray]:
    """Lognormal lengths with a mean of 48 before the cut, the longest at the limit."""
    rng = np.random.default_rng(0)
    lengths = np.clip(rng.lognormal(np.log(48) - 0.18, 0.6, count).round(), 1, limit).astype(int)
    lengths[lengths.argmax()] = limit
    return [rng.integers(1, VOCABULARY, n, "int32") for n in lengths]


def passes(sequences: list[np.ndarray], value: float) -> dict[str, list[np.ndarray]]:
    """A sample of each form's batches."""
    mixed = data.Batches(sequences, batch_size=BATCH, shuffle=True, value=value, seed=0)
    by_length = sorted(sequences, key=len)
    starts = _quarters(len(sequences))
    steps = np.concatenate(sequences)
    dense = np.resize(steps, (2, BATCH, round(len(steps) / len(sequences)), *steps.shape[1:]))
    return {
        "unpad": [mixed[0], mixed[1]],  # all have nearly as many steps
        "dense": list(dense),
        "sorted": [data.pad(by_length[i : i + BATCH]).values for i in starts],
        "padded": [np.nan_to_num(mixed[0])],
    }


def scales(sequences: list, batches: dict[str, list[np.ndarray]], value: float) -> dict[str, float]:
    """What brings the time of each sample to that of a batch with the mean of real steps."""
    mean = BATCH * np.mean([len(x) for x in sequences])
    by_length = sorted(map(len, sequences))
    real = {
        "unpad": np.mean([((x == x) & (x != value)).sum() for x in batches["unpad"]]),
        "dense": batches["dense"][0].size,
        "sorted": np.mean([sum(by_length[i : i + BATCH]) for i in _quarters(len(sequences))]),
        "padded": mean,  # its time does not depend on them
    }
    return {form: float(mean / steps) for form, steps in real.items()}


def _quarters(count: int) -> list[int]:
    """Where the middle batch of each quarter starts. That spares sorting its widest batch."""
    return [count // BATCH * eighth // 8 * BATCH for eighth in (1, 3, 5, 7)]


def compare(
    name: str, build: Callable[[], keras.Model], sequences: list, **options: Any
) -> Iterator[Row]:
    batches = passes(sequences, options.get("value", 0))
    scale = scales(sequences, batches, options.get("value", 0))
    # Each has a model of its own, or TensorFlow would give up static shapes for all of them.
    models = {form: build() for form in FORMS}
    models["unpad"] = unpad(models["unpad"], **options)
    labels = np.arange(BATCH) % plaid.CLASSES
    for model in models.values():
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    for step in "predict", "train":

        def one(form: str, x: np.ndarray, step: str = step) -> Callable[[], Any]:
            if step == "predict":
                return lambda: models[form].predict_on_batch(x)
            return lambda: models[form].train_on_batch(x, labels)

        calls = {(form, i): one(form, x) for form in FORMS for i, x in enumerate(batches[form])}
        first = {key: _timed(call) for key, call in calls.items()}
        seconds = measure.seconds(calls, patience=0, turns=5)
        keys = {form: [key for key in calls if key[0] == form] for form in FORMS}
        yield Row(
            name,
            step,
            sum(map(len, sequences)) / len(sequences) / max(map(len, sequences)),
            {form: scale[form] * np.mean([seconds[key] for key in keys[form]]) for form in FORMS},
            {form: measure.peak_bytes(calls[keys[form][-1]]) for form in FORMS},
            {form: max(sum(first[k] - seconds[k] for k in keys[form]), 0) for form in FORMS},
        )


def _timed(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def rows(names: list[str]) -> Iterator[Row]:
    for name in names:
        if name == "fcn":
            series = plaid.load()[0]
            series = series[: len(series) // BATCH * BATCH]
            yield from compare("FCN on PLAID", plaid.build_model, series, value=np.nan)
        else:
            limit = int(name.removeprefix("encoder-"))
            blocks = BLOCKS if limit <= 128 else 2  # or a padded step would take half a minute
            build = functools.partial(encoder, limit, blocks)
            yield from compare(f"{blocks} blocks, limit {limit}", build, sentences(1024, limit))


def table(found: list[Row]) -> str:
    header = ["model", "step", "fill", "unpad, ms", *(f"unpad / {form}" for form in FORMS[1:])]
    header += ["peak MiB", "compiling, s"]
    lines = [
        [
            row.model,
            row.step,
            f"{row.fill:.0%}",
            f"{row.seconds['unpad'] * 1e3:.0f}",
            *(f"{row.seconds['unpad'] / row.seconds[form]:.2f}" for form in FORMS[1:]),
            ", ".join(f"{row.peak_bytes[form] / 2**20:.0f}" for form in FORMS),
            ", ".join(f"{row.compile_seconds[form]:.0f}" for form in FORMS),
        ]
        for row in found
    ]
    legend = f"Ratios are of times: lower is better. Lists are in the order {', '.join(FORMS)}."
    return f"{legend}\n\n{measure.table(header, lines)}"


def conversion_seconds() -> float:
    model = encoder(128, blocks=12)
    return _timed(lambda: unpad(model))
