"""The models that `benchmarks.models` times, and their data."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from examples import plaid

BATCH, VOCABULARY = 32, 30522
WIDTH, HEADS, HIDDEN, BLOCKS = 384, 12, 1536, 6  # as in all-MiniLM-L6-v2
SMALL_VOCABULARY = 2000  # or the optimizer's pass over the table would hide a small model's time


def _classes(x: np.ndarray) -> tuple[Any, ...]:
    return x, np.arange(len(x)) % plaid.CLASSES


@dataclasses.dataclass
class Case:
    name: str
    build: Callable[[bool], keras.Model]  # with its masks, or without
    sequences: list[np.ndarray]
    options: dict[str, Any] = dataclasses.field(default_factory=dict)  # of `unpad`
    batch: int = BATCH
    arguments: Callable[[np.ndarray], tuple[Any, ...]] = _classes  # of `train_on_batch`


def sentences(
    count: int, limit: int, vocabulary: int = VOCABULARY, mean: int = 48
) -> list[np.ndarray]:
    """Lognormal lengths with this mean before the cut, the longest at the limit."""
    rng = np.random.default_rng(0)
    lengths = np.clip(rng.lognormal(np.log(mean) - 0.18, 0.6, count).round(), 1, limit).astype(int)
    lengths[lengths.argmax()] = limit
    return [rng.integers(1, vocabulary, n, "int32") for n in lengths]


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


def _encoder_case(limit: int) -> Case:
    blocks = BLOCKS if limit <= 128 else 2  # or a padded step would take half a minute
    name = f"encoder of {blocks} blocks, limit {limit}"
    return Case(name, lambda _: encoder(limit, blocks), sentences(1024, limit))


def _fcn_case() -> Case:
    series = plaid.load()[0]
    series = series[: len(series) // BATCH * BATCH]
    return Case("FCN on PLAID", lambda _: plaid.build_model(), series, {"value": np.nan})


def _recurrent_case(kind: str, units: int, limit: int = 128) -> Case:
    is_big, recurrent = units > 64, getattr(keras.layers, kind)

    def build(masked: bool) -> keras.Model:
        layers = [recurrent(units, return_sequences=True)] * is_big + [recurrent(units)]
        return keras.Sequential(
            [
                keras.Input((None,), dtype="int32"),
                keras.layers.Embedding(SMALL_VOCABULARY, units, mask_zero=masked),
                *(map(keras.layers.Bidirectional, layers) if is_big else layers),
                keras.layers.Dense(plaid.CLASSES),
            ]
        )

    name = f"2 x Bi{kind}({units}), limit {limit}" if is_big else f"{kind}({units})"
    return Case(name, build, sentences(1024, limit, SMALL_VOCABULARY))


def _next_tokens(ids: np.ndarray) -> tuple[Any, ...]:
    return {"token_ids": ids, "padding_mask": ids != 0}, np.roll(ids, -1, 1), ids != 0


_DECODER = {"mask": "padding_mask", "inplace": True}


def _decoder_case(family: str, limit: int = 128) -> Case:
    import keras_hub

    sizes = {"num_layers": 4, "hidden_dim": 512, "num_query_heads": 8, "num_key_value_heads": 4}
    sizes |= (
        {"intermediate_dim": 4096, "head_dim": 64}
        if family == "Gemma"
        else {"intermediate_dim": 2048}
    )
    backbone = getattr(keras_hub.models, f"{family}Backbone")(SMALL_VOCABULARY, **sizes)
    task = getattr(keras_hub.models, f"{family}CausalLM")
    longer = limit // 128  # and fewer, so that a batch has as many steps
    rows = sentences(1024, limit, SMALL_VOCABULARY, 48 * longer)
    name, batch = f"{family} of 4 blocks" + f", limit {limit}" * (longer > 1), BATCH // longer
    return Case(name, lambda _: task(backbone=backbone), rows, _DECODER, batch, _next_tokens)


def _smollm_case() -> Case:
    import keras_hub

    from examples import fine_tune

    model = keras_hub.models.CausalLM.from_preset(f"hf://{fine_tune.NAME}", dtype="float32")
    model.backbone.enable_lora(rank=4)
    tokenizer = model.preprocessor.tokenizer
    rows = [np.int32(ids)[:128] for ids in tokenizer(fine_tune.paragraphs(512))]
    task = functools.partial(type(model), backbone=model.backbone)
    return Case("SmolLM2-135M", lambda _: task(), rows, _DECODER, 8, _next_tokens)


CASES: dict[str, Callable[[], Case]] = {
    "encoder-128": lambda: _encoder_case(128),
    "encoder-512": lambda: _encoder_case(512),
    "fcn": _fcn_case,
    "bilstm": lambda: _recurrent_case("LSTM", 256),
    "bilstm-1024": lambda: _recurrent_case("LSTM", 256, 1024),
    "bigru": lambda: _recurrent_case("GRU", 256),
    "lstm-64": lambda: _recurrent_case("LSTM", 64),
}
WITH_HUB: dict[str, Callable[[], Case]] = {
    "llama": lambda: _decoder_case("Llama"),
    "llama-1024": lambda: _decoder_case("Llama", 1024),
    "gemma": lambda: _decoder_case("Gemma"),
    "smollm2": _smollm_case,
}
