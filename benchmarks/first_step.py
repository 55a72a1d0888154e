"""What reading the user's code costs, and a step without XLA on JAX."""

import functools
import importlib.util
import time
from collections.abc import Callable

import keras
import numpy as np

from benchmarks import measure
from benchmarks.cases import BATCH, sentences
from keras_seqops import data, unpad

VOCABULARY, WIDTH = 1000, 128


class Block(keras.layers.Layer):
    """Each keeps its number. One that also computes with it is unlike all others."""

    def __init__(self, number: int, uses_it: bool) -> None:
        super().__init__()
        self.number, self.uses_it, self.norm = number, uses_it, keras.layers.LayerNormalization()
        self.attend = keras.layers.MultiHeadAttention(4, WIDTH // 4)
        self.up, self.down = keras.layers.Dense(4 * WIDTH, "gelu"), keras.layers.Dense(WIDTH)

    def call(self, x: keras.KerasTensor) -> keras.KerasTensor:
        x = x + self.attend(y := self.norm(x), y) / (1 + self.number if self.uses_it else 2)
        return x + self.down(self.up(x))


def blocks(count: int, uses_it: bool = False) -> keras.Model:
    ids = keras.Input((None,), dtype="int32")
    x = keras.layers.Embedding(VOCABULARY, WIDTH)(ids)
    for number in range(count):
        x = Block(number, uses_it)(x)
    return keras.Model(ids, keras.layers.GlobalAveragePooling1D()(x))


def distilbert() -> keras.Model:
    import keras_hub

    ids = keras.Input((None,), dtype="int32")
    backbone = keras_hub.models.DistilBertBackbone(VOCABULARY, 6, 12, 768, 3072)
    mask = keras.ops.cast(keras.ops.not_equal(ids, 0), "int32")
    return keras.Model(ids, backbone({"token_ids": ids, "padding_mask": mask})[:, 0])


def _batches(count: int) -> list[np.ndarray]:
    rows = [ids % (VOCABULARY - 1) + 1 for ids in sentences(count * BATCH, 128)]
    return np.split(data.pad(rows).values, count)


def _first(make: Callable[[], keras.Model], x: np.ndarray) -> tuple[float, float]:
    """The seconds and MiB that it takes to get the model and to predict once."""
    start = time.perf_counter()
    peak = measure.peak_bytes(lambda: keras.ops.convert_to_tensor(make().predict_on_batch(x)))
    return time.perf_counter() - start, peak / 2**20


def _line(name: str, model: keras.Model) -> list[str]:
    (x,) = _batches(1)
    stock, ours = _first(lambda: model, x), _first(lambda: unpad(model, value=0), x)
    return [
        name,
        *(f"{n:.1f}" for n in (stock[0], ours[0])),
        *(f"{n:.0f}" for n in (stock[1], ours[1])),
    ]


def _without_xla() -> float:
    """Each batch has other lengths."""
    convolutions = [keras.layers.Conv1D(WIDTH, 3, padding="same") for _ in range(3)]
    first = [keras.Input((None,), dtype="int32"), keras.layers.Embedding(VOCABULARY, WIDTH)]
    stock = keras.Sequential([*first, *convolutions, keras.layers.GlobalAveragePooling1D()])
    batches, seconds = _batches(24), []
    for model in stock, unpad(stock, value=0):
        model.compile("sgd", "mse", jit_compile=False)
        step = functools.partial(model.train_on_batch, y=np.zeros((BATCH, WIDTH), "float32"))
        times = []
        for x in batches:
            start = time.perf_counter()
            step(x)
            times.append(time.perf_counter() - start)
        seconds.append(np.median(times[len(times) // 2 :]))
    return seconds[1] / seconds[0]


def table() -> str:
    _line("imports", blocks(1))
    lines = [_line(f"{count} blocks", blocks(count)) for count in (4, 48)]
    lines.append(_line("48 unlike blocks", blocks(48, uses_it=True)))
    if importlib.util.find_spec("keras_hub"):
        lines.append(_line("DistilBERT", distilbert()))
    found = measure.table(["model", "stock, s", "unpad, s", "stock, MiB", "unpad, MiB"], lines)
    if keras.config.backend() != "jax":
        return found
    return f"{found}\n\nWithout XLA, a warm step takes {_without_xla():.1f} times its stock time."
