"""keras-hub's backbones attach no mask, and count positions from the start of the padding.

`make test-hub` runs these, in an environment that keras-hub imports in.
"""

import keras
import numpy as np
import pytest

from keras_seqops import audit, layers
from tests.models.alone import assert_row, flat, pad, randomize, real_steps, run_alone, tokens
from tests.models.test_architectures import converted, whole

keras_hub = pytest.importorskip("keras_hub")

SIZES = {"num_layers": 2, "num_heads": 2, "hidden_dim": 4, "intermediate_dim": 6}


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
