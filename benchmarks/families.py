"""keras-hub's text backbones with random weights: how they run, whether rightly, and the saving."""

import collections
import functools
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from benchmarks import measure
from benchmarks.cases import BATCH, sentences
from keras_seqops import audit, data, unpad

_GROUPED = {"num_query_heads": 2, "num_key_value_heads": 1}
_HEADS = {"num_heads": 2}
FAMILIES: dict[str, dict[str, Any]] = {
    "Bert": _HEADS,
    "GPT2": _HEADS,
    "Llama": _GROUPED,
    "Gemma": {**_GROUPED, "head_dim": None},
    "Qwen": _GROUPED,
    "Mistral": _GROUPED,
    "Phi3": _GROUPED,
    "Mixtral": {**_GROUPED, "num_experts": 4},
    "T5": _HEADS,
    "Bart": _HEADS,
    "Whisper": {**_HEADS, "num_mels": 3},
    "DebertaV3": _HEADS,
    "XLNet": _HEADS,
    "FNet": {},
}
VOCABULARY = 500


def backbone(family: str, width: int, **options: Any) -> keras.Model:
    import keras_hub

    sizes = {name: size or width // 2 for name, size in FAMILIES[family].items()}
    sizes |= {"num_layers": 2, "hidden_dim": width, "intermediate_dim": 4 * width}
    return getattr(keras_hub.models, f"{family}Backbone")(VOCABULARY, **sizes, **options)


def padding_of(model: keras.Model) -> dict[str, Any]:
    """The options of `unpad`."""
    names = set(model.input)
    if "padding_mask" in names:
        return {"mask": "padding_mask"}
    if "token_ids" in names:
        return {"value": 0}
    masks = {name.replace("padding_mask", "token_ids"): name for name in names if "mask" in name}
    return {"mask": masks, **({"value": {"encoder_features": 0}} if len(masks) == 1 else {})}


def inputs_of(model: keras.Model, source: np.ndarray, target: np.ndarray) -> dict[str, np.ndarray]:
    """From tokens that are 0 in the padding. Only models with a decoder take `target`."""
    makers: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        "token_ids": lambda ids: ids,
        "segment_ids": lambda ids: ids % 2,
        "padding_mask": lambda ids: (ids != 0).astype("int32"),
        "features": lambda ids: np.sin(ids[..., None] * np.float32([1, 2, 3]), dtype="float32"),
    }
    return {
        name: makers[name.removeprefix("encoder_").removeprefix("decoder_")](
            target if name.startswith("decoder") else source
        )
        for name in model.input
    }


def _line(family: str) -> list[str]:
    model = backbone(family, 256)
    rows = [ids % (VOCABULARY - 1) + 1 for ids in sentences(BATCH, 128)]
    x = inputs_of(model, data.pad(rows).values, data.pad(rows[::-1]).values)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        ours = unpad(model, **padding_of(model))
        calls = {
            "unpad": lambda: ours.predict_on_batch(x),
            "padded": lambda: model.predict_on_batch(x),
        }
        seconds = measure.seconds(calls, patience=1, turns=5)
    report = audit(ours, {name: array[1:4] for name, array in x.items()})
    ways = collections.Counter(
        entry.runs for entry in report.layers if entry.reason != "has a rule"
    )
    is_warned = any("`unpad`" in str(warning.message) for warning in said)
    return [
        family,
        ", ".join(f"{count} {way}" for way, count in ways.items()),
        "warned" if is_warned else "right" if report.ok else "WRONG",
        f"{seconds['unpad'] / seconds['padded']:.2f}",
    ]


def _generating() -> float:
    """The time of `generate` after converting in place, over the stock task's."""
    import keras_hub

    shared, calls = backbone("Llama", 256), {}
    ids = data.pad([row[:16] % (VOCABULARY - 1) + 1 for row in sentences(8, 128)]).values
    prompts = inputs_of(shared, *[np.pad(ids, [(0, 0), (0, 32)])] * 2)
    for form in "unpad", "stock":
        task = keras_hub.models.LlamaCausalLM(backbone=shared)
        task.compile(sampler="greedy")
        if form == "unpad":
            unpad(task, mask="padding_mask", inplace=True)
        calls[form] = functools.partial(task.generate, prompts, stop_token_ids=None)
    seconds = measure.seconds(calls, patience=1)
    return seconds["unpad"] / seconds["stock"]


def table() -> str:
    lines = []
    for family in FAMILIES:
        lines.append(_line(family))
        print(*lines[-1], sep=" | ", flush=True)
    found = measure.table(["family", "calls without a rule", "result", "unpad / padded"], lines)
    return f"{found}\n\nLlama's `generate` takes {_generating():.2f} times its stock time."
