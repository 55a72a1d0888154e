import keras
import numpy as np
import pytest
from keras import layers as kl

from keras_seqops import audit, data, layers, unpad
from keras_seqops._models.keras_versions import graphs_hold_masks
from tests.frameworks import once_per_backend
from tests.models.alone import floats, pad, randomize, real_steps, tokens
from tests.models.architectures import ON_FLOATS, ON_TOKENS

pytestmark = [once_per_backend, pytest.mark.sample(3)]

LENGTHS = [3, 0, 5]
TOKENS = pad(tokens(LENGTHS), real_steps(LENGTHS, 5))
FLOATS = pad(floats(LENGTHS, 3), real_steps(LENGTHS, 5))


def embedded(*others, width=None, **options):
    first = [keras.Input((width,), dtype="int32"), kl.Embedding(20, 3, mask_zero=True, **options)]
    return randomize(keras.Sequential([*first, *others]))


def blamed(report):
    assert not report.ok
    return [(finding.layer, finding.reason) for finding in report.findings]


def test_only_the_layers_where_a_difference_arises_are_blamed():
    nested = keras.Sequential([kl.Conv1D(3, 3, padding="same", name="same"), kl.Dense(3)])
    model = embedded(nested, kl.Conv1D(3, 2), kl.GlobalAveragePooling1D(name="mean"), kl.Dense(1))
    report = audit(model, TOKENS)
    assert blamed(report) == [
        ("same", "reads the padding"),
        ("mean", "its mask was dropped by same"),
    ]
    assert report.fill == 8 / 15
    assert all(finding.difference > 1e-3 for finding in report.findings)
    assert "its mask was dropped by same" in str(report)
    assert str(report).endswith("model = keras_seqops.unpad(model)")
    assert audit(unpad(model), TOKENS).ok


@pytest.mark.parametrize("dtype", ["float32", "mixed_float16", "mixed_bfloat16"])
def test_a_clean_model_passes(dtype):
    others = [
        kl.Dropout(0.5, dtype=dtype),
        kl.BatchNormalization(dtype=dtype),
        kl.Dense(64, dtype=dtype),
    ]
    report = audit(embedded(*others, kl.GlobalAveragePooling1D(dtype=dtype), dtype=dtype), TOKENS)
    assert (report.ok, report.findings) == (True, [])


def test_a_batch_without_padding_is_enough():
    assert blamed(audit(embedded(kl.GlobalMaxPooling1D(name="max")), np.full((1, 2), 3))) == [
        ("max", "reads the padding")
    ]


@pytest.mark.skipif(graphs_hold_masks(), reason="this Keras keeps each mask in the graph")
def test_attention_erases_the_mask_of_its_input():
    x = keras.Input((None,), dtype="int32")
    y = kl.Embedding(20, 3, mask_zero=True)(x)
    attended = kl.MultiHeadAttention(1, 2, name="heads")(y, y)
    total = kl.GlobalAveragePooling1D(name="pool")(y) + layers.SequencePool()(attended)[:, :1]
    model = keras.Model(x, kl.Dense(1)(kl.Dense(1)(kl.Dense(1)(attended)))[:, 0] * 0 + total)
    found = dict(blamed(audit(randomize(model), TOKENS)))
    assert found["pool"] == "its mask was dropped by heads"


def test_go_backwards():
    model = embedded(kl.GRU(2, go_backwards=True, return_sequences=True, name="back"))
    ((layer, reason),) = blamed(audit(model, TOKENS))
    assert layer == "back"
    assert "go_backwards" in reason


def test_a_fixed_width():
    assert audit(embedded(kl.GlobalAveragePooling1D(), width=5), TOKENS).ok
    model = embedded(kl.Flatten(), kl.Dense(1, name="flat"), kl.Dense(1), width=5)
    assert blamed(audit(model, TOKENS))


@pytest.mark.parametrize(
    "given",
    [
        lambda: (FLOATS, {"value": 0}),
        lambda: (FLOATS, {"lengths": LENGTHS}),
        lambda: (FLOATS, {"mask": real_steps(LENGTHS, 5)}),
        lambda: (data.pad(floats(LENGTHS, 3)), {}),
    ],
)
def test_ways_to_give_the_padding(given):
    x, options = given()
    model = keras.Sequential([keras.Input((None, 3)), kl.GlobalAveragePooling1D(name="mean")])
    assert blamed(audit(model, x, **options)) == [("mean", "reads the padding")]


def test_it_changes_no_state():
    stack = [kl.Masking(), kl.Dropout(0.5), kl.BatchNormalization(), kl.GRU(2, stateful=True)]
    model = keras.Sequential([keras.Input((None, 3), 3), *stack])
    before = [keras.ops.convert_to_numpy(v).copy() for v in model.variables]
    assert audit(model, FLOATS).ok
    for variable, value in zip(model.variables, before, strict=True):
        np.testing.assert_array_equal(keras.ops.convert_to_numpy(variable), value)


@pytest.mark.parametrize("pool", [kl.GlobalAveragePooling1D, kl.GlobalMaxPooling1D])
def test_a_subclassed_model_gets_the_verdict(pool):
    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.embed, self.pool = kl.Embedding(20, 30, mask_zero=True), pool()

        def call(self, x):
            return self.pool(self.embed(x))

    model = Own()
    model(TOKENS)
    report = audit(model, TOKENS)
    assert (report.ok, report.findings) == (pool is kl.GlobalAveragePooling1D, [])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["transformer", "tagger", "speech", "autoencoder", "wavenet"])
def test_converted_models_pass(name):
    x, options = (TOKENS, {}) if name in ON_TOKENS else (FLOATS, {"value": 0})
    assert audit(unpad(randomize({**ON_TOKENS, **ON_FLOATS}[name]()), **options), x).ok


def test_bad_input():
    model = keras.Sequential([keras.Input((None, 3)), kl.Dense(1)])
    with pytest.raises(ValueError, match=r"(?s)mask=.*lengths=.*value="):
        audit(model, FLOATS)
    with pytest.raises(ValueError, match="no real step"):
        audit(model, 0 * FLOATS, value=0)
    with pytest.raises(ValueError, match="built"):
        audit(keras.Sequential([kl.Dense(1)]), FLOATS, value=0)
