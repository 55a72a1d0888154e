"""`generate` against a plain loop that runs the stock model again on each whole text alone."""

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers as kl
from keras import ops as ko

from keras_seqops import generate, unpad
from keras_seqops._generate import decoder
from tests.frameworks import BACKEND, numpy, once_per_backend, only, tensor
from tests.models.alone import floats, randomize, tokens
from tests.streaming import blocks

pytestmark = [once_per_backend, pytest.mark.sample(3)]

VOCABULARY = 20
PROMPTS = tokens([3, 1, 6, 3, 2])


def scores_of(model, x):
    x = keras.tree.map_structure(lambda own: np.asarray(own)[None], x)
    y = numpy(
        ko.cast(model.predict_on_batch(x) if BACKEND == "jax" else model(tensor(x)), "float32")
    )
    return y[0, -1] if y.ndim == 3 else y[0]


def plain_loop(model, prompt, count, stop=(), inputs=lambda ids: ids):
    new = []
    while len(new) < count:
        token = int(scores_of(model, inputs(np.int32([*prompt, *new]))).argmax())
        if token in stop:
            break
        new.append(token)
    return new


def generated(*arguments, **options):
    return [x.tolist() for x in generate(*arguments, verbose=0, **options)]


def language_model(*steps, mask_zero=False):
    x = keras.Input((None,), dtype="int32", name="ids")
    y = kl.Embedding(VOCABULARY, 4, mask_zero=mask_zero)(x)
    for step in steps:
        y = step(y)
    return randomize(keras.Model(x, kl.Dense(VOCABULARY, name="head")(kl.LayerNormalization()(y))))


def positions(size=12):
    return blocks.Own(lambda own, x: x + own.table(blocks.steps(x)), table=kl.Embedding(size, 4))


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.embed, self.block = kl.Embedding(VOCABULARY, 4), blocks.by_matmul(blocks.MASKS["tril"])
        self.positions = positions()

    def call(self, ids):
        return self.block(self.positions(self.embed(ids))) @ ko.transpose(self.embed.embeddings)


def subclassed():
    model = Subclassed()
    model(np.ones((1, 3), "int32"))
    return randomize(model)


MODELS = {
    "gpt": lambda: language_model(positions(), blocks.stock_attention(blocks.MASKS["causal"])),
    "rotary": lambda: language_model(blocks.fused_attention(blocks.MASKS["sliding"])),
    "recurrent": lambda: language_model(kl.LSTM(4, return_sequences=True)),
    "last step only": lambda: language_model(kl.GRU(4)),
    "windows": lambda: language_model(kl.Conv1D(4, 3, padding="causal"), blocks.OTHERS["scan"]()),
    "no state": language_model,
    "subclassed": subclassed,
}


@pytest.mark.parametrize("name", MODELS)
def test_each_prompt_is_continued_as_it_would_be_alone(name):
    model = MODELS[name]()
    stop = plain_loop(model, PROMPTS[0], 2)[-1:]
    expected = [plain_loop(model, prompt, 4, stop) for prompt in PROMPTS]
    assert generated(model, PROMPTS, max_new_tokens=4, stop=stop, batch_size=2) == expected


def test_a_long_prompt_goes_through_in_chunks_and_the_head_gets_its_last_step(monkeypatch):
    model, rows = language_model(blocks.stock_attention(blocks.MASKS["causal"])), []
    prompts, head = tokens([300, 2, 40]), model.get_layer("head")
    expected = [plain_loop(model, prompt, 2) for prompt in prompts]
    stock = kl.Dense.call

    def noted(layer, x, **options):
        rows.extend([x.shape[0] * x.shape[1]] if layer is head and None not in x.shape else [])
        return stock(layer, x, **options)

    generate(model, prompts, max_new_tokens=0, verbose=0)
    monkeypatch.setattr(kl.Dense, "call", noted)
    assert generated(model, prompts, max_new_tokens=2) == expected
    assert set(rows) == {3}


def test_a_row_that_ends_takes_the_next_prompt(monkeypatch):
    counts = kl.Embedding(9, 9, weights=[np.roll(np.eye(9), 1, 1)])
    model, fed = keras.Sequential([keras.Input((None,), dtype="int32"), counts]), []
    stock = decoder.Decoder.step
    monkeypatch.setattr(decoder.Decoder, "step", lambda *x: fed.append(x[3].tolist()) or stock(*x))
    found = generated(model, [[1], [7], [6], [6]], max_new_tokens=9, stop=8, batch_size=2)
    assert found == [[2, 3, 4, 5, 6, 7], [], [7], [7]]
    assert fed == [[1, 1]] * 5 + [[1, 0]] * 2


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 1}, [0.1, 0.5, 0.15, 0.25]),
        ({"temperature": 0.5}, np.array([0.01, 0.25, 0.0225, 0.0625]) / 0.345),
        ({"temperature": 1, "top_k": 2}, [0, 2 / 3, 0, 1 / 3]),
        ({"temperature": 1, "top_p": 0.8}, np.array([0, 0.5, 0.15, 0.25]) / 0.9),
        ({"temperature": 1, "top_k": 3, "top_p": 0.8}, [0, 2 / 3, 0, 1 / 3]),
        (
            {"temperature": 0.5, "from_logits": False},
            np.array([0.01, 0.25, 0.0225, 0.0625]) / 0.345,
        ),
    ],
)
@pytest.mark.sample(6)
def test_tokens_are_drawn_with_their_probabilities(options, expected):
    table = np.tile([0.1, 0.5, 0.15, 0.25], (4, 1))
    layer = kl.Embedding(
        4, 4, weights=[np.log(table) if options.get("from_logits", True) else table]
    )
    model = keras.Sequential([keras.Input((None,), dtype="int32"), layer])
    drawn = generated(model, [[0]] * 500, max_new_tokens=8, seed=0, batch_size=500, **options)
    found = np.bincount(np.ravel(drawn), minlength=4) / 4000
    np.testing.assert_allclose(found, expected, atol=0.025)
    assert not found[np.equal(expected, 0)].any()


def test_draws_follow_the_seed_and_the_place_and_not_the_batch():
    model, options = MODELS["recurrent"](), {"max_new_tokens": 6, "temperature": 1.5}
    prompts = [PROMPTS[0]] * 3
    first, second = (generated(model, prompts, seed=3, batch_size=n, **options) for n in (1, 3))
    assert first == second != generated(model, prompts, seed=4, batch_size=3, **options)
    assert first[0] != first[1]


def test_a_token_that_the_model_masks_is_continued_too():
    model = language_model(kl.GRU(4, return_sequences=True), mask_zero=True)
    head = model.get_layer("head")
    head.bias.assign(numpy(head.bias) + 2.0 * (np.arange(VOCABULARY) == 0))
    prompts = [*PROMPTS, [4, 0, 5]]
    expected = [plain_loop(model, prompt, 3) for prompt in prompts]
    assert any(0 in new[:-1] for new in expected[:-1])
    assert generated(unpad(model), prompts, max_new_tokens=3) == expected


def translator(kind):
    source, target = (keras.Input((None,), dtype="int32", name=n) for n in ("source", "target"))
    memory = kl.Embedding(VOCABULARY, 4, mask_zero=kind == "masked")(source)
    memory, ahead, _ = kl.Bidirectional(kl.GRU(2, return_sequences=True, return_state=True))(memory)
    y = kl.Embedding(VOCABULARY, 4)(target)
    y = kl.GRU(4, return_sequences=True)(y, initial_state=kl.Dense(4)(ahead))
    if kind == "by hand":
        y = y + Attends()(y, memory)
    else:
        y = y + (
            kl.Attention()([y, memory])
            if kind == "one head"
            else kl.MultiHeadAttention(2, 2)(y, memory)
        )
    return randomize(keras.Model({"source": source, "target": target}, kl.Dense(VOCABULARY)(3 * y)))


class Attends(kl.Layer):
    def call(self, x, memory):
        return ko.softmax(x @ ko.swapaxes(memory, 1, 2)) @ memory


@pytest.mark.parametrize("kind", ["plain", "masked", "by hand", "one head"])
def test_sources_of_different_lengths(kind):
    model, sources = translator(kind), tokens([5, 2, 2, 5, 18], seed=1)
    expected = [
        plain_loop(model, prompt, 3, inputs=lambda ids, x=source: {"source": x, "target": ids})
        for source, prompt in zip(sources, PROMPTS, strict=True)
    ]
    prompts = {"source": sources, "target": PROMPTS}
    assert generated(model, prompts, max_new_tokens=3, feed="target", batch_size=3) == expected


def test_features_for_each_prompt_and_prompts_from_a_table():
    ids, style = keras.Input((None,), dtype="int32"), keras.Input((4,))
    y = kl.GRU(4, return_sequences=True)(kl.Embedding(VOCABULARY, 4)(ids) + 3 * style[:, None])
    model, styles = randomize(keras.Model([ids, style], kl.Dense(VOCABULARY)(y))), floats([5], 4)[0]
    pairs = zip(PROMPTS, styles, strict=True)
    expected = [plain_loop(model, x, 2, inputs=lambda ids, own=own: [ids, own]) for x, own in pairs]
    assert generated(model, (pd.Series(PROMPTS), styles), max_new_tokens=2, feed=0) == expected


def test_the_model_stays_live_between_calls():
    model = MODELS["gpt"]()
    first = generated(model, PROMPTS[:2], max_new_tokens=3)
    model.get_layer("head").enable_lora(2)
    expected = [plain_loop(randomize(model, 1), prompt, 3) for prompt in PROMPTS[:2]]
    assert generated(model, PROMPTS[:2], max_new_tokens=3) == expected != first
    expected = [plain_loop(randomize(model, 2), prompt, 3) for prompt in PROMPTS[:2]]
    assert generated(model, iter(PROMPTS[:2]), max_new_tokens=3) == expected


def test_bad_input_is_refused_before_any_work(monkeypatch):
    monkeypatch.delattr(decoder.Decoder, "step")
    model = language_model(positions())
    for prompts, options, message in [
        ([[1], []], {}, "Prompt 1 is empty"),
        ([[1, 20]], {}, "id 20, but the model knows 20"),
        ([[1, -1]], {}, "must be a sequence of token ids"),
        ([1, 2], {}, "must be a sequence of token ids"),
        ([[1.5]], {}, "must be a sequence of token ids"),
        ([[1] * 10], {"max_new_tokens": 4}, "13 positions, but the table of 'own.*' has 12"),
        (["text"], {}, "no `preprocessor`"),
        ([[1]], {"max_new_tokens": -1}, "at least 0"),
        ([[1]], {"batch_size": 0}, "at least 1"),
        ([[1]], {"temperature": -1}, "`temperature`"),
        ([[1]], {"top_k": 0}, "`top_k`"),
        ([[1]], {"top_p": 1.5}, "`top_p`"),
        ([[1]], {"stop": "."}, "`stop`"),
        ([[1]], {"stop": 20}, "`stop` has the id 20"),
        ([[1]], {"feed": "other"}, "`feed` must name"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            generate(model, prompts, **{"max_new_tokens": 2, **options})
    for layer, message in [
        (kl.Bidirectional(kl.GRU(2, return_sequences=True)), "`generate` cannot run.*backwards"),
        (kl.Conv1D(4, 3, padding="same"), "waits for later tokens"),
    ]:
        with pytest.raises(ValueError, match=message):
            generate(language_model(layer), [[1]], max_new_tokens=2)


@only("torch")
@pytest.mark.parametrize("name", ["plain", "reads", "writes to a constant", "by a mask", "random"])
@pytest.mark.sample(5)
def test_a_step_that_is_replayed_gives_what_its_function_does(name):
    import torch

    from keras_seqops._backends.torch.replay import replayed

    weight, calls = tensor(np.float32([1, 2])), []
    function = {
        "plain": lambda x: torch.cat(x.split(1)[::-1]) * weight.flip(0) + ko.arange(2),
        "reads": lambda x: x * float(x.sum()),
        "writes to a constant": lambda x: ko.ones(2).add_(x),
        "by a mask": lambda x: x / len(x[x > 1]),
        "random": lambda x: x + torch.rand(2, device=x.device),
    }[name]
    fast = replayed(lambda x: calls.append(1) or function(x))
    for i in range(4):
        x, found = tensor(np.float32([i, 2])), []
        weight += 1
        for run in fast, function:
            torch.manual_seed(i)
            found.append(numpy(run(x)))
        np.testing.assert_array_equal(*found)
    assert len(calls) == (2 if name == "plain" else 4)
