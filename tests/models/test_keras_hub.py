"""keras-hub's backbones attach no mask, and count positions from the start of the padding."""

import numpy as np
import pytest

from keras_seqops import audit
from tests.frameworks import once_per_backend
from tests.models.alone import assert_row, flat, pad, randomize, real_steps, tokens
from tests.models.test_architectures import converted, whole

keras_hub = pytest.importorskip("keras_hub")
pytestmark = once_per_backend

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
