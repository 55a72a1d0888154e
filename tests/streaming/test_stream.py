"""However a sequence is cut, a stream gives what the stock model gives the whole of it."""

import gc
import weakref

import keras
import numpy as np
import pytest
from keras import layers as kl
from keras import ops as ko

from keras_seqops import layers, ops, stream, unpad
from tests.frameworks import (
    BACKEND,
    STATIC_COMPILER,
    compiled,
    numpy,
    on_a_cpu,
    only,
    reads_ops,
    tensor,
)
from tests.models import misbehaving
from tests.models.alone import floats, randomize, tokens
from tests.streaming import blocks, random_models
from tests.streaming.cutting import assert_streams

pytestmark = pytest.mark.sample(3)

QUEUES = [floats([13, 7], 4), floats([7], 4, seed=1)]


def model_of(*steps, shape=(None, 4), dtype="float32"):
    x = y = keras.Input(shape, dtype=dtype)
    for step in steps:
        y = step(y)
    return randomize(keras.Model(x, y))


@pytest.mark.parametrize("seed", range(24))
def test_random_causal_models(seed):
    random_models.check_causal(seed)


@pytest.mark.parametrize("seed", range(len(random_models.NEED_THE_FUTURE)))
def test_a_model_that_needs_the_future_is_refused(seed):
    random_models.check_refused(seed)


class Gated(kl.Layer):
    def build(self, shape):
        self.gate, self.dense = self.add_weight((4,)), kl.Dense(4)
        self.dense.build(shape)

    def call(self, x):
        return ko.reshape(self.dense(x), ko.shape(x)) * ko.sigmoid(self.gate)


class Residual(kl.Layer):
    """Its branches have different delays, and it computes with a weight by itself."""

    def build(self, shape):
        self.gain, self.conv, self.inner = self.add_weight(()), kl.Conv1D(4, 3, 1, "same"), Gated()
        self.conv.build(shape)
        self.inner.build(shape)

    def call(self, x):
        return x + self.inner(self.conv(x)) * ko.tanh(self.gain)


class TokensAndPositions(kl.Layer):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = kl.Embedding(20, 4), kl.Embedding(13, 4)
        self.tokens.build()
        self.positions.build()

    def call(self, ids):
        return ko.tanh(self.tokens(ids) + self.positions(ko.arange(ko.shape(ids)[1])))

    def compute_output_shape(self, shape):
        return *shape, 4


class Waves(misbehaving.Table):
    def call(self, x):
        return ko.sin(misbehaving.positions_of(x)[:, None] * self.gate)


def unet(x):
    inner = kl.UpSampling1D()(kl.Conv1D(4, 3, padding="same")(kl.MaxPooling1D()(x)))
    return kl.Concatenate()([x, inner])


def own_attention(x):
    heads = kl.Reshape((-1, 2, 2))(x)
    return ops.sequence_attention(heads, heads, heads, causal=True, window=3)


OWN_CODE = "made of parts", "step by step", "positions"
MODELS = {
    "made of parts": lambda: model_of(Residual(), Residual()),
    "step by step": lambda: model_of(
        Gated(), kl.Lambda(ko.sin), ko.cbrt, kl.TimeDistributed(kl.Dense(2))
    ),
    "positions": lambda: model_of(misbehaving.AddsPositions(), lambda x: x + Waves()(x)),
    "one head": lambda: model_of(lambda x: kl.Attention()([x, x], use_causal_mask=True)),
    "own layers": lambda: model_of(
        layers.PerSequence(kl.Conv1D(4, 2)), layers.SequenceMask(), own_attention
    ),
    "channels first": lambda: model_of(
        kl.Permute((2, 1)), kl.MaxPooling1D(3, 2, data_format="channels_first"), kl.Permute((2, 1))
    ),
    "states": lambda: model_of(kl.Masking(), kl.LSTM(2, return_state=True), list),
    "steps by number": lambda: model_of(lambda x: {"third": x[:, 2], "late": x[:, -3, :2]}),
    "pads and slices": lambda: model_of(
        lambda x: ko.pad(x, [(0, 0), (2, 1), (0, 0)]),
        lambda x: x[:, 1:] - x[:, :-1],
        lambda x: ko.pad(x, [(0, 0), (0, 0), (1, 0)], constant_values=2)[..., None],
        lambda x: ko.pad(x, [(0, 0), (1, 0), (0, 1), (0, 0)]),
    ),
    "conv lstm": lambda: model_of(
        kl.Reshape((-1, 4, 1)), kl.ConvLSTM1D(2, 2, return_sequences=True, return_state=True), list
    ),
    "dilated beyond a chunk": lambda: model_of(
        kl.Conv1D(4, 3, padding="causal", dilation_rate=5, groups=2),
        kl.SeparableConv1D(4, 2, padding="same", dilation_rate=7),
        kl.DepthwiseConv1D(2, dilation_rate=6),
    ),
    "dilated transposed": lambda: model_of(
        kl.Conv1DTranspose(2, 3, dilation_rate=2, padding="same")
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[reads_ops] * (x in OWN_CODE)) for x in MODELS]
)
def test_kinds_of_layers(name):
    model = MODELS[name]()
    step = stream(model, history=13)
    assert [id(w) for w in step.weights] == [id(w) for w in model.weights]
    assert_streams(randomize(model, seed=1), QUEUES, step=step)


@reads_ops
@on_a_cpu
def test_a_table_of_positions_needs_no_history_and_fails_beyond_its_end():
    model = model_of(TokensAndPositions(), kl.Conv1D(2, 2), shape=(None,), dtype="int32")
    assert_streams(model, [tokens([13, 7]), tokens([7])], step=(step := stream(model)))
    with pytest.raises(ValueError, match="14 steps, but the table of positions has 13"):
        step([np.ones((1, 14), "int32"), [14], [False], step.initial_state(1)])


def test_a_model_of_fixed_width_with_a_table():
    table = floats([13], 4)[0]
    model = model_of(lambda x: x + table, kl.Conv1D(2, 2, padding="same"), shape=(13, 4))
    assert_streams(model, [floats([13, 13], 4)])


def test_inputs_without_steps():
    x, first, memory = keras.Input((None, 4)), keras.Input((3,)), keras.Input((2, 3))
    y = kl.GRU(3, return_sequences=True)(x, initial_state=first) + first[:, None]
    model = randomize(keras.Model([x, first, memory], kl.MultiHeadAttention(1, 2)(y, memory)))
    assert_streams(model, QUEUES, plain=[floats([2], 3)[0], floats([2], 2, 3)[0]])


@pytest.mark.parametrize("inplace", [False, True])
def test_a_converted_model_with_several_inputs(inplace):
    given = {
        "ids": keras.Input((9,), dtype="int32", name="ids"),
        "real": keras.Input((9,), dtype="bool", name="real"),
    }
    y = kl.Conv1D(2, 2, padding="same")(kl.Embedding(20, 3)(given["ids"]))
    model = randomize(keras.Model(given, kl.GlobalAveragePooling1D()(y, mask=given["real"])))
    x = {"ids": tokens([9])[0][None], "real": np.ones((1, 9), bool)}
    expected, step = numpy(model(x)), stream(unpad(model, mask="real", inplace=inplace))
    state = step.initial_state(1)
    for part in slice(0, 4), slice(4, 4), slice(4, 9):
        chunk = {name: array[:, part] for name, array in x.items()}
        y, _, state = step([chunk, [part.stop - part.start], [part.stop == 9], state])
    np.testing.assert_allclose(numpy(y), expected, atol=1e-5)


def test_a_converted_model_from_a_file(tmp_path):
    model = randomize(keras.Sequential([keras.Input((None, 4)), kl.Conv1D(2, 2)]))
    unpad(model, value=0).save(tmp_path / "model.keras")
    assert_streams(model, QUEUES, step=stream(keras.saving.load_model(tmp_path / "model.keras")))


def counts_of(step, *chunks):
    """For one stream of ones, that ends with the last chunk."""
    state, counts = step.initial_state(1), []
    for i, n in enumerate(chunks):
        _, count, state = step([np.ones((1, 8, 4)), [n], [i == len(chunks) - 1], state])
        counts.append(int(count[0]))
    return counts


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: kl.Conv1D(1, 3, padding="causal"), [1, 0, 3, 4]),
        (lambda: kl.Conv1D(1, 5, padding="same"), [0, 0, 2, 6]),
        (lambda: kl.MaxPooling1D(2), [0, 0, 2, 2]),
        (lambda: kl.Conv1DTranspose(1, 3, 2), [2, 0, 6, 9]),
        (lambda: kl.Conv1D(1, 9), [0, 0, 0, 0]),
        (lambda: unet, [0, 0, 2, 6]),
    ],
)
def test_a_step_comes_out_as_soon_as_it_is_settled(make, expected):
    assert counts_of(stream(model_of(make())), 1, 0, 3, 4) == expected


@on_a_cpu
def test_faults_of_a_stream():
    with pytest.raises(ValueError, match="lengths differ, by 1"):
        counts_of(stream(model_of(unet)), 4, 3)
    model = model_of(random_models.attention(kl.MultiHeadAttention(1, 2)))
    assert counts_of(stream(model, history=6), 3, 3) == [3, 3]
    with pytest.raises(ValueError, match="7 steps, but `history` is 6"):
        counts_of(stream(model, history=6), 3, 4)
    with pytest.raises(ValueError, match="needs `history`"):
        stream(model)


def test_nan_stays_in_its_stream():
    attention = random_models.attention(kl.MultiHeadAttention(1, 2))
    model = model_of(kl.Conv1D(4, 2, padding="same"), attention, kl.GRU(2))
    step, x = stream(model, history=8), np.stack(floats([4, 4], 4))
    spoilt = np.stack([x[0] * np.nan, x[1]])
    first, _, state = step([spoilt, [4, 4], [True, True], step.initial_state(2)])
    second, _, _ = step([x, [4, 4], [True, True], state])
    assert np.isnan(numpy(first)[0]).all()
    np.testing.assert_allclose(numpy(first)[1], numpy(model(x))[1], atol=1e-5)
    np.testing.assert_allclose(numpy(second), numpy(model(x)), atol=1e-5)


def test_a_stream_outlives_its_counter():
    model = model_of(kl.Conv1D(2, 4, 3), kl.UpSampling1D(2**10), kl.MaxPooling1D(2**10))
    step, (x,) = stream(model), floats([30], 4)
    _, _, (count, *others) = step([x[None, :9], [9], [False], step.initial_state(1)])
    state, found = [count + 3 * 2**10 * 340 - 21, *others], []
    for chunk in np.split(x[None, 9:], 3, 1):
        y, lengths, state = step([chunk, [7], [False], state])
        found.append(numpy(y)[0, : int(lengths[0])])
    assert int(state[0][0]) < 3 * 2**10 * 200
    np.testing.assert_allclose(np.concatenate(found), numpy(model(x[None]))[0, 2:], atol=1e-5)


@reads_ops
def test_refusals_name_the_layer_and_the_reason():
    inner = keras.Sequential([kl.Bidirectional(kl.GRU(1), name="both")], name="encoder")
    with pytest.raises(ValueError, match="'both' in 'encoder': it runs backwards"):
        stream(model_of(inner))
    with pytest.raises(ValueError, match=r"in 'sorts': it works along time.*has the op"):
        stream(model_of(kl.Lambda(lambda x: ko.sort(x, 1), lambda shape: shape, name="sorts")))
    with pytest.raises(TypeError, match="built functional"):
        stream(keras.Sequential([kl.Dense(1)]))
    with pytest.raises(ValueError, match="`history` must be"):
        stream(model_of(kl.Dense(1)), history=0)


def test_code_that_a_counter_will_turn_to_the_future_is_refused():
    layer = misbehaving.Switched(
        lambda _, x, step: ko.where(step > 5000, ko.flip(x, 1), x), "int32"
    )
    with pytest.raises(ValueError, match=layer.name):
        stream(model_of(layer))


@on_a_cpu
def test_bad_calls():
    step, x = stream(model_of(kl.Conv1D(1, 3))), np.ones((2, 5, 4), "float32")
    state = step.initial_state(2)
    for given, message in [
        ([x, [1, 1], [False] * 2, state[:1]], r"shapes \[\(\), \(2, 4\)\]"),
        ([x, [1, 1], [False] * 2, [state[0], state[1][:, :1]]], r"received \[\(\), \(1, 4\)\]"),
        ([x, [1, 1], [False] * 2, step.initial_state(3)], "2 rows, but the state has 3"),
        ([x, [1, 6], [False] * 2, state], "received 6"),
        ([x, [1, 1], state], "one list"),
    ]:
        with pytest.raises(ValueError, match=message):
            step(given)


def serving_model(is_recurrent=True, has_own_block=False):
    attention = random_models.attention(kl.GroupQueryAttention(2, 2, 1))
    windows = kl.Conv1D(4, 2, padding="causal", dilation_rate=2), kl.MaxPooling1D(3, 1, "same")
    x = keras.Input((None, 4), name="x")
    y = attention(x + windows[1](windows[0](x)))
    y = blocks.by_matmul(blocks.MASKS["sliding"])(y) if has_own_block else y
    y = kl.GRU(3, return_sequences=True)(y) if is_recurrent else y
    y = kl.Conv1DTranspose(2, 3, 2, "same")(kl.Conv1D(2, 2, 2)(y))
    return randomize(keras.Model(x, [y, kl.GlobalAveragePooling1D()(y)]))


@only("tensorflow", "jax")
def test_it_compiles_once_under_xla():
    model, traces = serving_model(), []
    step = stream(model, history=13)
    function = compiled(lambda given: traces.append(1) or step(given), *STATIC_COMPILER, unknown=0)
    assert_streams(
        model, QUEUES, step=step, call=lambda given: function([*tensor(given[:3]), given[3]])
    )
    assert len(traces) == 1


@only("torch")
def test_torch_refuses_to_export_a_loop(tmp_path):
    with pytest.raises(ValueError, match="with the TensorFlow backend"):
        stream(model_of(kl.GRU(1), shape=(5, 4))).export(tmp_path / "step.onnx", format="onnx")


def test_it_saves_and_loads(tmp_path):
    model = serving_model()
    stream(model, history=13).save(tmp_path / "step.keras")
    loaded, lines = keras.saving.load_model(tmp_path / "step.keras"), []
    assert_streams(model, QUEUES, step=loaded)
    loaded.summary(line_length=200, print_fn=lines.append)
    assert "_keys" in "".join(lines)


@pytest.mark.skipif(BACKEND == "numpy", reason="it has no half precision")
def test_mixed_precision():
    options = {"dtype": "mixed_bfloat16"}
    model = model_of(kl.Conv1D(4, 2, **options), kl.GRU(3, return_sequences=True, **options))
    step, (x,) = stream(model), floats([6], 4)
    _, _, state = step([x[None, :3], [3], [False], step.initial_state(1)])
    y, _, _ = step([x[None, 3:], [3], [True], state])
    found, expected = (numpy(ko.cast(a, "float32")) for a in (y[:, :3], model(x[None])[:, 2:]))
    np.testing.assert_allclose(found, expected, atol=5e-2)


@only("torch")
def test_an_old_state_is_freed_without_the_garbage_collector():
    step = stream(model_of(kl.Conv1D(2, 3, padding="causal")))
    given = tensor([floats([4], 4)[0][None], np.int32([4]), np.array([False])])
    state = step([*given, step.initial_state(1)])[2]
    old = list(map(weakref.ref, state))
    gc.disable()
    try:
        state = step([*given, state])[2]
        assert [x() for x in old] == [None] * len(state)
    finally:
        gc.enable()
