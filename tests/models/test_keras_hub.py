"""keras-hub's backbones attach no mask, and count positions from the start of the padding.

`make test-hub` runs these, in an environment that keras-hub imports in.
"""

import importlib
import re

import keras
import numpy as np
import pytest

from keras_seqops import audit, generate, layers, predict, stream, unpad
from tests.frameworks import tensor
from tests.models.alone import assert_row, flat, pad, randomize, real_steps, run_alone, tokens
from tests.models.test_architectures import converted, whole
from tests.streaming.test_generate import generated, plain_loop, scores_of

keras_hub = pytest.importorskip("keras_hub")
families = importlib.import_module("benchmarks.families")  # not on the NumPy backend
pytestmark = pytest.mark.sample(1)

SIZES = {"num_layers": 2, "num_heads": 2, "hidden_dim": 4, "intermediate_dim": 6}
SLOWER = {name: {"padded"} for name in ("T5", "Bart", "Whisper", "DebertaV3")}
SLOWER |= {name: {"padded", "alone"} for name in ("XLNet", "FNet")}


def inputs_of(model, ids, mask):
    given = {"token_ids": ids, "segment_ids": ids % 2, "padding_mask": mask.astype("int32")}
    return {name: given[name] for name in model.input}


@pytest.mark.parametrize("name", ["BertBackbone", "GPT2Backbone", "DistilBertBackbone"])
def test_a_backbone_under_left_padding(name):
    model = randomize(getattr(keras_hub.models, name)(20, **SIZES, max_sequence_length=8))
    sequences, mask = tokens([3, 5]), real_steps([3, 5], 7, "pre")
    x = inputs_of(model, pad(sequences, mask, 11), mask)
    outputs = flat(converted(model, mask="padding_mask").predict_on_batch(x))
    for i, ids in enumerate(sequences):
        alone = flat(whole(model)(inputs_of(model, ids[None], np.ones((1, len(ids))))))
        for y, expected in zip(outputs, alone, strict=True):
            assert_row(y[i], expected[0], mask[i])


def assert_alone(ours, stock, side, run=None):
    parts, lengths = [tokens([3, 6]), tokens([4, 2], 1)], [[3, 6], [4, 2]]
    masks = [real_steps(own, 7, side) for own in lengths]
    x = families.inputs_of(stock, *map(pad, parts, masks))
    found = run(x) if run else ours(tensor(x))
    for i in 0, 1:
        alone = whole(stock)(families.inputs_of(stock, *(part[i][None] for part in parts)))
        for name in found if isinstance(found, dict) else [None]:
            y, expected = (flat(each[name] if name else each)[0] for each in (found, alone))
            assert_row(y[i], expected[0], masks["decoder" in (name or "")][i], tolerance=1e-3)


@pytest.mark.sample(4)
@pytest.mark.parametrize("family", families.FAMILIES)
def test_each_family_of_text_models(family):
    model = randomize(families.backbone(family, 8))
    ours = converted(model, **families.padding_of(model))
    ours.compile()
    for side in "post", "pre":
        assert_alone(ours, model, side, ours.predict_on_batch)
    report = audit(
        ours, families.inputs_of(model, *[pad(tokens([3, 6]), real_steps([3, 6], 6))] * 2)
    )
    assert {entry.runs for entry in report.layers} - {"packed"} <= SLOWER.get(family, set())


def test_rotary_positions_that_change_beyond_the_first_reading():
    scaling = {"rope_scaling_short_factor": [1.0, 1.1], "rope_scaling_long_factor": [2.0, 3.0]}
    options = {
        "pretraining_sequence_length": 40,
        "max_sequence_length": 80,
        "rope_scaling_type": "su",
    }
    model = randomize(families.backbone("Phi3", 8, **scaling, **options))
    ours, rows, mask = (
        converted(model, mask="padding_mask"),
        tokens([48, 9]),
        real_steps([48, 9], 48),
    )
    (found,) = flat(ours(tensor(families.inputs_of(model, pad(rows, mask), None))))
    for y, ids, real in zip(found, rows, mask, strict=True):
        assert_row(
            y, model.predict_on_batch(families.inputs_of(model, ids[None], None))[0], real, 1e-3
        )


@pytest.mark.parametrize("side", ["post", "pre"])
def test_positions_that_come_with_the_batch_count_the_padded_places(side):
    task = keras_hub.models.BertMaskedLM(randomize(families.backbone("Bert", 8)))
    rows, mask = tokens([3, 5]), real_steps([3, 5], 6, side)
    x = families.inputs_of(task.backbone, pad(rows, mask), None)
    places = np.int32([np.flatnonzero(real)[[0, 2]] for real in mask])
    found = converted(task, mask="padding_mask").predict_on_batch({**x, "mask_positions": places})
    for y, ids in zip(found, rows, strict=True):
        alone = {
            **families.inputs_of(task.backbone, ids[None], None),
            "mask_positions": np.int32([[0, 2]]),
        }
        np.testing.assert_allclose(y, task.predict_on_batch(alone)[0], atol=1e-4)


def test_tied_embeddings_survive_saving_a_copy(tmp_path):
    task = keras_hub.models.GPT2CausalLM(randomize(families.backbone("GPT2", 8)))
    unpad(task, mask="padding_mask").save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert isinstance(loaded, keras_hub.models.GPT2CausalLM)
    assert len(loaded.weights) == len(task.weights)
    assert_alone(loaded, task, "pre", loaded.predict_on_batch)


@pytest.mark.parametrize("change", ["lora", "int8"])
def test_a_task_in_place_keeps_its_methods(change, tmp_path):
    task = keras_hub.models.LlamaCausalLM(randomize(families.backbone("Llama", 8)))
    prompt = families.inputs_of(task, pad(tokens([3]), real_steps([3], 6)), None)
    task.compile(sampler="greedy")
    text = task.generate(prompt, stop_token_ids=None)
    assert converted(task, mask="padding_mask", inplace=True) is task
    np.testing.assert_array_equal(
        task.generate(prompt, stop_token_ids=None)["token_ids"], text["token_ids"]
    )
    if change == "lora":
        task.backbone.enable_lora(2, ["query", "value"])
        randomize(task, 1).save_to_preset(str(tmp_path))
        assert "keras_seqops" not in (tmp_path / "task.json").read_text()
        backbone = keras_hub.models.Backbone.from_preset(str(tmp_path))
    else:
        task.quantize("int8")
        backbone = task.backbone
    assert_alone(task, keras_hub.models.LlamaCausalLM(backbone), "pre", task.predict_on_batch)


def test_a_copy_of_a_task_generates_and_leaves_the_task_as_it_is():
    task = keras_hub.models.LlamaCausalLM(randomize(families.backbone("Llama", 8)))
    prompt = families.inputs_of(task, pad(tokens([3]), real_steps([3], 6)), None)
    task.compile(sampler="greedy")
    ours = converted(task, mask="padding_mask")
    assert ours.backbone is task.backbone
    assert type(task) is keras_hub.models.LlamaCausalLM
    found, expected = (x.generate(prompt, stop_token_ids=None)["token_ids"] for x in (ours, task))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("is_converted", [False, True])
def test_strings_go_through_the_preprocessor(is_converted):
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c"]
    tokenizer = keras_hub.models.BertTokenizer(vocabulary=vocabulary)
    preprocessor = keras_hub.models.BertTextClassifierPreprocessor(tokenizer, sequence_length=8)
    backbone = keras_hub.models.BertBackbone(20, **SIZES)
    task = randomize(keras_hub.models.BertTextClassifier(backbone, 2, preprocessor))
    model, texts = converted(task, mask="padding_mask") if is_converted else task, ["a b c", "b"]
    found = predict(model, texts, verbose=0)
    for y, ids in zip(found, [[2, 5, 6, 7, 3], [2, 6, 3]], strict=True):
        ids = np.int32([ids])
        x = {"token_ids": ids, "segment_ids": 0 * ids, "padding_mask": np.ones_like(ids)}
        np.testing.assert_allclose(y, flat(task(x))[0][0], atol=1e-4)
    assert audit(model, texts).fill == 0.5


def test_an_encoder_and_a_decoder_under_keras_masks():
    hub = keras_hub.layers
    given = [keras.Input((None,), dtype="int32") for _ in range(2)]
    source = hub.TokenAndPositionEmbedding(20, 8, 4, mask_zero=True)(given[0])
    target = keras.layers.Embedding(20, 4, mask_zero=True)(given[1])
    target = keras.layers.Add()([target, hub.SinePositionEncoding()(target)])
    y = hub.TransformerDecoder(6, 2)(target, hub.TransformerEncoder(6, 2)(source))
    model, parts = randomize(keras.Model(given, y)), [tokens([2, 4]), tokens([3, 1], 1)]
    masks = real_steps([2, 4], 5, "pre"), real_steps([3, 1], 4, "pre")
    found = converted(model).predict_on_batch(list(map(pad, parts, masks)))
    for i in 0, 1:
        assert_row(found[i], *run_alone(whole(model), parts[0][i], parts[1][i]), masks[1][i])


@pytest.mark.slow
def test_audit_blames_the_positions():
    model, mask = randomize(keras_hub.models.GPT2Backbone(20, **SIZES)), real_steps([3, 5], 7)
    report = audit(model, inputs_of(model, pad(tokens([3, 5]), mask), mask), mask="padding_mask")
    assert [finding.layer for finding in report.findings] == ["position_embedding"]


def test_a_sequence_beyond_the_table_of_positions_is_refused():
    model = keras_hub.models.GPT2Backbone(20, **SIZES, max_sequence_length=4)
    with pytest.raises(ValueError, match="5 steps, but the table of positions has 4"):
        converted(model, mask="padding_mask")(
            inputs_of(model, np.ones((1, 5), "int32"), np.ones((1, 5)))
        )


@pytest.mark.slow
def test_the_embeddings_of_minilm(capsys):
    from examples import sentence_embeddings

    sentence_embeddings.main(count=32)
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if line[:6] == "padded"]
    assert len(rows) == 2
    assert all(float(ours) < 1e-4 < float(stock) for *_, ours, stock in rows)


@pytest.mark.slow
def test_fine_tuning_smollm2(capsys):
    from examples import fine_tune

    fine_tune.main(count=16)
    text = capsys.readouterr().out
    errors = [float(line.split()[-1]) for line in text.splitlines() if "Largest error" in line]
    assert len(errors) == 3
    assert max(errors) < 1e-3
    before, after = map(float, re.findall(r"([.\d]+) (?:before|after)", text))
    assert after < before
    continuations = re.findall(r"Generated: .* \| (.*)", text)
    assert len(continuations) == fine_tune.BATCH
    assert all(len(words.split()) > 2 for words in continuations)
    assert len(re.findall(r"Generating with .* s at first", text)) == 2


@pytest.mark.slow
def test_the_last_token_of_distilgpt2_under_left_padding():
    from examples.sentence_embeddings import tokenized

    name = "distilbert/distilgpt2"
    backbone = keras_hub.models.Backbone.from_preset(f"hf://{name}")
    given = backbone.input
    model = keras.Model(given, layers.SequenceLast()([backbone(given), given["padding_mask"]]))
    sequences = [np.int32(ids) for ids in tokenized(name, 3)]
    mask = real_steps([len(ids) for ids in sequences], 131, "pre")
    x = inputs_of(model, pad(sequences, mask, 50256), mask)
    found = converted(model, mask="padding_mask").predict_on_batch(x)
    for y, ids in zip(found, sequences, strict=True):
        alone = backbone.predict_on_batch(inputs_of(model, ids[None], np.ones((1, len(ids)))))
        assert_row(y, alone[0, -1], mask[0], tolerance=1e-4)
    assert abs(model.predict_on_batch(x) - found).max() > 1


DECODERS = {
    "GPT2": {},
    "Llama": {},
    "Qwen": {},
    "Mistral": {"sliding_window": 3},
    "Gemma": {"use_sliding_window_attention": True, "sliding_window_size": 3},
    "Gemma with capped scores": {"attention_logit_soft_cap": 2.0, "final_logit_soft_cap": 3.0},
}


def task_of(name, **options):
    family = name.split()[0]
    backbone = families.backbone(family, 8, **DECODERS.get(name, {}), **options)
    return getattr(keras_hub.models, f"{family}CausalLM")(randomize(backbone))


@pytest.mark.sample(3)
@pytest.mark.parametrize("name", DECODERS)
def test_the_attention_of_a_decoder_runs_on_packed_rows(name):
    model = task_of(name).backbone
    ours = converted(model, mask="padding_mask")
    assert_alone(ours, model, "pre", ours.predict_on_batch)
    report = audit(
        ours, families.inputs_of(model, pad(tokens([3, 6]), real_steps([3, 6], 6)), None)
    )
    way = "several sequences in a row" if "capped" in name else "only by attention"
    assert sum(way in entry.reason for entry in report.layers) == 2


def with_mask(ids):
    return {"token_ids": ids, "padding_mask": np.ones_like(ids)}


@pytest.mark.sample(3)
@pytest.mark.parametrize("is_converted", [False, True])
@pytest.mark.parametrize("name", DECODERS)
def test_a_decoder_streams(name, is_converted):
    model, (ids,) = task_of(name).backbone, tokens([9])
    ours = converted(model, mask="padding_mask") if is_converted else model
    step = stream(ours, history=None if name == "Mistral" else 9)
    state, parts = step.initial_state(1), []
    for chunk in np.split(ids[None], 3, 1):
        y, _, state = step.predict_on_batch(
            [with_mask(chunk), np.int32([3]), np.zeros(1, bool), state]
        )
        parts.append(y)
    (expected,) = flat(whole(model)(with_mask(ids[None])))
    np.testing.assert_allclose(np.concatenate(parts, 1), expected, atol=1e-4)


@pytest.mark.sample(3)
@pytest.mark.parametrize("change", [*DECODERS, "lora", "int8"])
def test_a_decoder_generates_what_it_does_alone(change):
    task, prompts = task_of(change if change in DECODERS else "Llama"), tokens([4, 1, 3])
    if change == "lora":
        task.backbone.enable_lora(2, ["query", "value"])
        randomize(task, 1)
    elif change == "int8":
        task.quantize("int8")
    expected = [plain_loop(task, prompt, 3, inputs=with_mask) for prompt in prompts]
    assert generated(task, prompts, max_new_tokens=3, batch_size=2) == expected


def test_in_bfloat16_each_token_is_among_the_best_but_for_rounding():
    task, prompts = task_of("Llama", dtype="bfloat16"), tokens([4, 1])
    for prompt, new in zip(prompts, generated(task, prompts, max_new_tokens=3), strict=True):
        for i, token in enumerate(new):
            scores = scores_of(task, with_mask(np.int32([*prompt, *new[:i]])))
            assert scores[token] > scores.max() - 0.03 * np.ptp(scores)


def test_bart_generates_from_sources_of_different_lengths():
    task = keras_hub.models.BartSeq2SeqLM(randomize(families.backbone("Bart", 8)))
    sources, prompts = tokens([5, 2], 1), tokens([1, 3])
    expected = [
        plain_loop(task, prompt, 3, inputs=lambda ids, x=source: {
            name: own[0] for name, own in families.inputs_of(task, x[None], ids[None]).items()
        })
        for source, prompt in zip(sources, prompts, strict=True)
    ]  # fmt: skip
    given = {"encoder_token_ids": sources, "decoder_token_ids": prompts}
    assert generated(task, given, max_new_tokens=3) == expected


@pytest.mark.slow
def test_distilgpt2_continues_strings():
    task = keras_hub.models.CausalLM.from_preset("hf://distilbert/distilgpt2")
    texts = ["The capital of France", "One, two, three, four, five,"]
    tokenizer, start = task.preprocessor.tokenizer, int(task.preprocessor.add_start_token)
    task.preprocessor.sequence_length = 4  # which must cut no prompt
    found, task.preprocessor = generate(task, texts, max_new_tokens=3, verbose=0), None
    for text, new in zip(texts, found, strict=True):
        prompt = [tokenizer.start_token_id] * start + np.array(tokenizer(text)).tolist()
        assert new == tokenizer.detokenize(plain_loop(task, prompt, 3, inputs=with_mask))
