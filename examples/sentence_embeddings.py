"""Sentence embeddings from a pretrained encoder, converted by one call.

Model: sentence-transformers/all-MiniLM-L6-v2, downloaded from Hugging Face. Text: paragraphs of
the Python language reference, which comes with Python. Run it with `make embeddings`.
"""

import time
from collections.abc import Callable
from pydoc_data.topics import topics

import keras
import keras_hub
import numpy as np

import keras_seqops
from keras_seqops import data

NAME, BATCH, LIMIT = "sentence-transformers/all-MiniLM-L6-v2", 32, 128
Batch = dict[str, np.ndarray]


def build_model() -> keras.Model:
    """The mean over all steps, which is right only for a sentence without padding."""
    backbone = keras_hub.models.Backbone.from_preset(f"hf://{NAME}")
    mean = keras.layers.GlobalAveragePooling1D()(backbone(backbone.input)["sequence_output"])
    return keras.Model(backbone.input, keras.layers.UnitNormalization()(mean))


def tokenized(name: str, count: int) -> list[list[int]]:
    paragraphs = sorted({p.strip() for text in topics.values() for p in text.split("\n\n")})
    prose = [p for p in paragraphs if p[:1].isupper() and p.endswith(".")]
    tokenizer = keras_hub.tokenizers.Tokenizer.from_preset(f"hf://{name}")
    chosen = np.random.default_rng(0).choice(prose, count, replace=False).tolist()
    start, end = tokenizer.start_token_id, tokenizer.end_token_id
    return [[start, *ids[: LIMIT - 2], end] for ids in tokenizer(chosen)]


def as_inputs(ids: np.ndarray) -> Batch:
    return {"token_ids": ids, "segment_ids": 0 * ids, "padding_mask": (ids != 0).astype("int32")}


def seconds(embed: Callable[[Batch], np.ndarray], batches: list[np.ndarray]) -> float:
    """The best of three passes, since the first compiles."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        for ids in batches:
            embed(as_inputs(ids))
        times.append(time.perf_counter() - start)
    return min(times)


def main(count: int = 160) -> None:
    sentences, stock = tokenized(NAME, count), build_model()
    mixed = data.Batches(sentences, batch_size=BATCH, shuffle=True, seed=0)
    # Only JAX compiles with XLA on a CPU, which needs the size.
    size = mixed.size if keras.config.backend() == "jax" else None
    model = keras_seqops.unpad(stock, mask="padding_mask", size=size)

    some = sentences[:6]
    alone = np.concatenate([stock.predict_on_batch(as_inputs(np.int32([s]))) for s in some])
    print(f"{'difference from each sentence alone':36}{'unpad':>9}{'stock':>9}")
    for name, side in ("padded at the end", "post"), ("padded in front", "pre"):
        x = as_inputs(keras.utils.pad_sequences(some, LIMIT, padding=side))
        ours, theirs = (abs(m.predict_on_batch(x) - alone).max() for m in (model, stock))
        print(f"{name:36}{ours:9.0e}{theirs:9.0e}")
        assert ours < 1e-4

    padded = [mixed[i] for i in range(len(mixed))]
    by_length = sorted(sentences, key=len)
    by_length = [data.pad(by_length[i : i + BATCH]).values for i in range(0, count, BATCH)]
    print(f"\n{count} paragraphs, {np.mean(np.concatenate(padded) != 0):.0%} full; in a second:")
    for name, which, batches in [
        ("stock, padded", stock, padded),
        ("stock, sorted by length", stock, by_length),
        ("unpad, mixed batches", model, padded),
    ]:
        print(f"{name:36}{count / seconds(which.predict_on_batch, batches):9.0f}")


if __name__ == "__main__":
    main()
