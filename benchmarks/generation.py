"""`generate` against keras-hub's and transformers', and against a loop without a cache."""

import functools
import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import keras
import numpy as np
from keras import layers, ops

from benchmarks import measure, models
from keras_seqops import generate
from keras_seqops._generate.decoder import Decoder

PROMPTS, LIMIT, NEW, RUNS = 8, 128, 24, 3
HEADER = [
    "case",
    "against",
    "ours, s",
    "times as fast",
    "same tokens",
    "first result, s",
    "peak MiB",
]
Tokens = list[list[int]]


class Block(layers.Layer):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = [layers.LayerNormalization(), layers.LayerNormalization()]
        self.qkv, self.out = layers.Dense(3 * width), layers.Dense(width)
        self.up, self.down = layers.Dense(4 * width, "gelu"), layers.Dense(width)

    def call(self, x: Any) -> Any:
        batch, steps, width = ops.shape(x)
        q, k, v = (
            ops.transpose(ops.reshape(part, (batch, steps, 4, width // 4)), (0, 2, 1, 3))
            for part in ops.split(self.qkv(self.norms[0](x)), 3, -1)
        )
        scores = q @ ops.swapaxes(k, 2, 3) / (width // 4) ** 0.5
        scores = ops.where(ops.arange(steps)[:, None] >= ops.arange(steps), scores, -1e9)
        y = ops.transpose(ops.softmax(scores) @ v, (0, 2, 1, 3))
        x = x + self.out(ops.reshape(y, (batch, steps, width)))
        return x + self.down(self.up(self.norms[1](x)))


class Positions(layers.Layer):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.table = layers.Embedding(512, width)

    def call(self, x: Any) -> Any:
        return x + self.table(ops.arange(ops.shape(x)[1]))


def _line(
    case: str, against: str, ours: Callable[[], Tokens], theirs: Callable[[], Tokens]
) -> list[str]:
    def timed(call: Callable[[], Tokens]) -> tuple[float, Tokens]:
        start = time.perf_counter()
        tokens = call()
        return time.perf_counter() - start, tokens

    (first, found), (first_of_theirs, expected) = timed(ours), timed(theirs)
    runs = [(timed(ours)[0], timed(theirs)[0]) for _ in range(RUNS)]
    ratios = [b / a for a, b in runs]
    line = [
        case,
        against,
        f"{statistics.median(a for a, _ in runs):.2f}",
        models.spread(ratios),
        f"{sum(a == b for a, b in zip(found, expected, strict=True))} of {len(found)}",
        f"{first:.0f}, {first_of_theirs:.0f}",
        ", ".join(
            f"{measure.peak_bytes(lambda x=x: ops.array(x()[0])) / 2**20:.0f}"
            for x in (ours, theirs)
        ),
    ]
    print(*line, sep=" | ", flush=True)
    return line


def _ours(model: keras.Model, prompts: list[Any], count: int, **options: Any) -> Tokens:
    found = generate(model, prompts, max_new_tokens=count, verbose=0, **{"stop": [], **options})
    return [x.tolist() for x in found]


def _hand_written(count: int = 256) -> list[str]:
    """The loop pads to one width, so that it is compiled once. The model is causal."""
    first = [keras.Input((None,), dtype="int32"), layers.Embedding(1000, 256), Positions(256)]
    model = keras.Sequential([*first, *(Block(256) for _ in range(4)), layers.Dense(1000)])
    prompts, is_compiled = np.arange(1, 9).reshape(1, 8), keras.config.backend() != "torch"

    def again_for_each_token() -> Tokens:
        ids = np.pad(prompts, [(0, 0), (0, count)]).astype("int32")
        for n in range(8, 8 + count):
            width = min(-(-n // 64) * 64, 8 + count) if is_compiled else n
            ids[:, n] = model.predict_on_batch(ids[:, :width])[:, n - 1].argmax(1)
        return ids[:, 8:].tolist()

    ours = functools.partial(_ours, model, list(prompts), count)
    return _line("a GPT of 4 blocks", "a loop without a cache", ours, again_for_each_token)


def _by_keras_hub(model: Any, prompts: list[np.ndarray]) -> Tokens:
    ids = keras.utils.pad_sequences(prompts, max(map(len, prompts)) + NEW, padding="post")
    mask = np.arange(ids.shape[1]) < np.array(list(map(len, prompts)))[:, None]
    found = model.generate({"token_ids": ids, "padding_mask": mask}, stop_token_ids=None)
    return [
        row[len(x) :][:NEW].tolist() for row, x in zip(found["token_ids"], prompts, strict=True)
    ]


def _by_transformers(name: str, prompts: list[np.ndarray]) -> Callable[[], Tokens]:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    ids, mask = (
        torch.tensor(keras.utils.pad_sequences(rows), dtype=torch.int64)
        for rows in (prompts, list(map(np.ones_like, prompts)))
    )
    options = {"attention_mask": mask, "max_new_tokens": NEW, "do_sample": False, "pad_token_id": 0}
    return lambda: model.generate(ids, **options)[:, -NEW:].tolist()


def _share_of_real_work(model: keras.Model, prompts: list[np.ndarray], stop: list[int]) -> str:
    with mock.patch.object(Decoder, "step", autospec=True, side_effect=Decoder.step) as step:
        lengths = list(map(len, _ours(model, prompts, 2 * NEW, stop=stop, batch_size=PROMPTS)))
    share = np.mean([call.args[3] > 0 for call in step.call_args_list])
    return (
        f"With {len(prompts)} prompts in {PROMPTS} rows, and answers of {min(lengths)} to "
        f"{max(lengths)} tokens, {share:.0%} of the row steps do real work."
    )


def _pretrained() -> Iterator[list[str] | str]:
    import keras_hub

    from examples.fine_tune import NAME, paragraphs

    model = keras_hub.models.CausalLM.from_preset(f"hf://{NAME}", dtype="float32")
    tokenizer, model.preprocessor = model.preprocessor.tokenizer, None
    model.compile(sampler="greedy")
    every = [np.int32(ids)[:LIMIT][:-2] for ids in tokenizer(paragraphs(64))]
    mixed = every[:PROMPTS]
    even = np.concatenate(mixed)[: sum(map(len, mixed)) // PROMPTS * PROMPTS].reshape(PROMPTS, -1)
    lengths = f"{min(map(len, mixed))} to {max(map(len, mixed))}"
    for case, prompts in (
        (f"prompts of {lengths} tokens", mixed),
        (f"of {even.shape[1]} each", list(even)),
    ):
        ours = functools.partial(_ours, model, prompts, NEW)
        yield _line(case, "keras-hub", ours, functools.partial(_by_keras_hub, model, prompts))
        if (
            prompts is mixed
            and keras.config.backend() == "torch"
            and importlib.util.find_spec("transformers")
        ):
            yield _line(case, "transformers", ours, _by_transformers(NAME, prompts))
    halves = [ids[: max(len(ids) // 2, 1)] for ids in every]
    yield _share_of_real_work(model, halves, [int(ids[0]) for ids in tokenizer([".", ",", "\n"])])


def table() -> str:
    keras.utils.set_random_seed(0)
    found = [_hand_written(), *(_pretrained() if importlib.util.find_spec("keras_hub") else ())]
    notes = [x for x in found if isinstance(x, str)]
    return "\n\n".join([measure.table(HEADER, [x for x in found if isinstance(x, list)]), *notes])
