"""From strings to tokens and back, by the preprocessor of a keras-hub task."""

from typing import Any

import keras
import numpy as np

from keras_seqops._text import preprocessor_of

_SPECIAL = 4  # room for the tokens that a preprocessor adds


def end_tokens(model: keras.Model) -> list[int]:
    tokenizer = getattr(getattr(model, "preprocessor", None), "tokenizer", None)
    found = [getattr(tokenizer, name, None) for name in ("end_token_id", "end_token2_id")]
    return [int(x) for x in found if x is not None]


def tokenized(model: keras.Model, prompts: Any) -> dict[str, np.ndarray]:
    """The model's inputs, with their masks. No prompt is cut to the preprocessor's length."""
    preprocessor = preprocessor_of(model, "prompts")
    if isinstance(prompts, dict):
        prompts = {name: list(part) for name, part in prompts.items()}
    parts = list(prompts.values()) if isinstance(prompts, dict) else [prompts := list(prompts)]
    for i, text in (pair for part in parts for pair in enumerate(part)):
        if not isinstance(text, (str, bytes)):
            raise TypeError(f"Prompt {i} is {text!r}, among strings.")
        if not text and len(parts) == 1:
            raise ValueError(f"Prompt {i} is empty, so there is nothing to continue.")
    longest = max(len(ids) for part in parts for ids in preprocessor.tokenizer(part)) + _SPECIAL
    lengths = {"sequence_length": longest}
    if hasattr(preprocessor, "encoder_sequence_length"):
        lengths["encoder_sequence_length"] = longest
    inputs = preprocessor.generate_preprocess(prompts, **lengths)
    return {name: np.asarray(keras.ops.convert_to_numpy(x)) for name, x in inputs.items()}


def continuations(
    model: keras.Model, prompts: list[np.ndarray], new: list[np.ndarray]
) -> list[str]:
    """A token's text may depend on those before it, as a leading space does."""
    whole, before, alone = (
        _decoded(model, rows)
        for rows in ([np.concatenate(x) for x in zip(prompts, new, strict=True)], prompts, new)
    )
    return [
        a[len(b) :] if a.startswith(b) else c for a, b, c in zip(whole, before, alone, strict=True)
    ]


def _decoded(model: keras.Model, rows: list[np.ndarray]) -> list[str]:
    width = max(1, *map(len, rows))
    mask = np.arange(width) < np.array(list(map(len, rows)))[:, None]
    ids = np.zeros(mask.shape, "int32")
    ids[mask] = np.concatenate(rows)
    prefix = "decoder_" * hasattr(model.preprocessor, "encoder_sequence_length")
    given = {f"{prefix}token_ids": ids, f"{prefix}padding_mask": mask}
    found = model.preprocessor.generate_postprocess(given)
    return [x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in found]
