"""Fine-tunes a pretrained language model with LoRA, on texts of mixed lengths, after one `unpad`.

Model: HuggingFaceTB/SmolLM2-135M-Instruct, downloaded from Hugging Face. Text: paragraphs of the
Python language reference, which comes with Python. Run it with `make fine-tune`.
"""

import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import keras
import keras_hub
import numpy as np

import keras_seqops

NAME, LIMIT, BATCH = "HuggingFaceTB/SmolLM2-135M-Instruct", 96, 4
NEW_TOKENS = 12


def paragraphs(count: int) -> list[str]:
    every = sorted({" ".join(p.split()) for text in topics.values() for p in text.split("\n\n")})
    prose = [p for p in every if p[:1].isupper() and p.endswith(".")]
    return np.random.default_rng(0).choice(prose, count, replace=False).tolist()


def logits_alone(model: keras.Model, texts: list[str]) -> list[tuple[np.ndarray, np.ndarray]]:
    """The tokens of each text, and the logits that they get without padding."""
    found = []
    for text in texts:
        ids = np.int32(model.preprocessor.tokenizer(text))[None, :LIMIT]
        logits = model({"token_ids": ids, "padding_mask": np.ones_like(ids)})
        found.append((ids[0], keras.ops.convert_to_numpy(logits)[0]))
    return found


def largest_error(
    model: keras.Model, alone: list[tuple[np.ndarray, np.ndarray]], side: str
) -> float:
    rows = [ids for ids, _ in alone]
    ids = keras.utils.pad_sequences(rows, padding=side)
    real = keras.utils.pad_sequences([np.ones_like(row) for row in rows], padding=side)
    logits = keras.ops.convert_to_numpy(model({"token_ids": ids, "padding_mask": real}))
    return float(abs(logits[real > 0] - np.concatenate([own for _, own in alone])).max())


def show_generation(model: keras.Model, prompts: list[str]) -> None:
    """keras-hub has one length for the whole batch, so its shorter prompts get more tokens."""
    length = max(map(len, model.preprocessor.tokenizer(prompts))) + NEW_TOKENS + 1
    runs = {
        "keras-hub": lambda: model.generate(prompts, max_length=length, stop_token_ids=None),
        "keras_seqops": lambda: keras_seqops.generate(
            model, prompts, max_new_tokens=NEW_TOKENS, stop=[], verbose=0
        ),
    }
    for name, run in runs.items():
        seconds = []
        for _ in range(2):
            start, texts = time.perf_counter(), run()
            seconds.append(time.perf_counter() - start)
        print(f"Generating with {name}: {seconds[0]:.1f} s at first, then {seconds[1]:.1f} s")
    for prompt, text in zip(prompts, texts, strict=True):
        print(f"Generated: ...{prompt[-30:]} | {text!r}")


def main(count: int = 64) -> None:
    texts = paragraphs(count + 2 * BATCH)
    train, held_out = texts[:count], texts[count:]
    model = keras_hub.models.CausalLM.from_preset(f"hf://{NAME}", dtype="float32")
    model.preprocessor.sequence_length = LIMIT
    alone = logits_alone(model, held_out[:BATCH])

    keras_seqops.unpad(model, mask="padding_mask", inplace=True)
    for side, where in ("post", "at the end"), ("pre", "in front"):
        print(f"Largest error of a logit, padded {where}: {largest_error(model, alone, side):.1e}")

    model.backbone.enable_lora(rank=4)
    model.compile(keras.optimizers.Adam(1e-3), sampler="greedy")
    before = model.evaluate(held_out, batch_size=BATCH, verbose=0, return_dict=True)["loss"]
    model.fit(train, batch_size=BATCH, shuffle=False, verbose=2)
    after = model.evaluate(held_out, batch_size=BATCH, verbose=0, return_dict=True)["loss"]
    print(f"Loss on other paragraphs: {before:.3f} before, {after:.3f} after")
    show_generation(
        model, [" ".join(text.split()[: 3 + 6 * i]) for i, text in enumerate(held_out[:BATCH])]
    )

    # Not `save`: keras-hub 0.32 leaves the tied embeddings of a Llama out of its config.
    loaded = keras_hub.models.CausalLM.from_preset(
        f"hf://{NAME}", load_weights=False, dtype="float32"
    )
    with tempfile.TemporaryDirectory() as folder:
        model.save_weights(Path(folder) / "tuned.weights.h5")
        loaded.load_weights(Path(folder) / "tuned.weights.h5")
    alone = logits_alone(loaded, held_out[:BATCH])  # it is a stock model
    error = largest_error(model, alone, "pre")
    print(f"Largest error of a logit, against the saved model: {error:.1e}")


if __name__ == "__main__":
    main()
