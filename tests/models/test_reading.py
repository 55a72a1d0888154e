"""What symbols say of an op holds for the op itself, and rare values find no way around them."""

import concurrent.futures
import queue

import keras
import numpy as np
import pytest
from keras import layers as kl
from keras import ops as ko

from keras_seqops import audit
from keras_seqops._backends import new_reader
from keras_seqops._symbols import field
from tests.frameworks import numpy, on_a_cpu, once_per_backend, only, reads_ops, tensor
from tests.models import misbehaving as own
from tests.models.alone import assert_row, floats, pad, randomize, real_steps, run_alone, tokens
from tests.models.test_architectures import converted, whole
from tests.models.test_own_code import assert_alone, layer_of, model_of, ways

pytestmark = [reads_ops, once_per_backend]

SHAPE = 2, 5, 4
KERNEL = np.random.default_rng(0).normal(size=(2, 4, 3)).astype("float32")
SEEN = np.tri(5, dtype=bool)
UNARY = """abs arctan ceil celu cos cosh elu erf exp expm1 floor gelu hard_sigmoid hard_silu isnan
leaky_relu log log1p log_sigmoid negative reciprocal relu relu6 round rsqrt selu sigmoid sign silu
sin sinh softplus softsign sqrt square stop_gradient tan tanh"""
BINARY = "add subtract multiply divide maximum minimum power mod floor_divide less equal logaddexp"
ALONG = "sum mean max min prod var std logsumexp argmax argmin cumsum cumprod softmax log_softmax"
ALONG += " flip sort any all"


def along(name, axis):
    return lambda x: getattr(ko, name)(x > 1 if name in ("any", "all") else x, axis)


OPS = {
    **{name: getattr(ko, name) for name in UNARY.split()},
    **{n: lambda x, n=n: getattr(ko, n)(x[:, 1:], x[:, :-1]) for n in BINARY.split()},
    **{f"{name} {axis}": along(name, axis) for name in ALONG.split() for axis in (1, 2)},
    "where": lambda x: ko.where(x[:, :1] > 1, x, ko.flip(x, 0)),
    "clip": lambda x: ko.clip(x, 0.7, 1.2),
    "logic": lambda x: ko.logical_or(ko.logical_not(x > 1), ko.logical_and(x[:1] > 1, x < 2)),
    "cast": lambda x: ko.cast(ko.cast(x * 9, "int32"), "float16"),
    "reshape": lambda x: ko.reshape(ko.transpose(x, (1, 0, 2)), (2, 10, 2)),
    "slices": lambda x: x[:, 1::2, None, :-1],
    "concatenate": lambda x: ko.concatenate([x[:, 3:], x], 1),
    "stack": lambda x: ko.stack(ko.unstack(x, axis=1)[::-1], 2),
    "split": lambda x: ko.split(x, [1, 3], 1)[1],
    "roll": lambda x: ko.roll(x, 2, 1),
    "tile": lambda x: ko.tile(x, (1, 2, 1)),
    "repeat": lambda x: ko.repeat(x, 2, 1),
    "pad": lambda x: ko.pad(x, [(0, 0), (2, 1), (0, 1)], constant_values=3),
    "tril": lambda x: ko.tril(x, -1),
    "take": lambda x: ko.take(x, np.int32([[3, 0], [1, 1]]), 1),
    "take by data": lambda x: ko.take(KERNEL[0], ko.cast(x * 2, "int32"), 0),
    "take along": lambda x: ko.take_along_axis(x, ko.argsort(x, 2), 2),
    "top k": lambda x: ko.top_k(x, 2)[0],
    "one hot": lambda x: ko.one_hot(ko.argmax(x, 2), 4),
    "slice update": lambda x: ko.slice_update(x * 1, (0, 1, 0), x[:, 3:] * 2),
    "matmul": lambda x: ko.matmul(x, KERNEL[0]),
    "pairs": lambda x: x @ ko.swapaxes(x, 1, 2),
    "einsum": lambda x: ko.einsum("btf,kfg->kgbt", x, KERNEL),
    "conv": lambda x: ko.conv(x, KERNEL, padding="same", dilation_rate=2),
    "strided conv": lambda x: ko.conv(x, KERNEL, 2),
    "depthwise conv": lambda x: ko.depthwise_conv(x, KERNEL),
    "layer norm": lambda x: ko.layer_normalization(x),
    "masked softmax": lambda x: ko.softmax(ko.where(SEEN[:, :4], x, -1e9), 1),
    "added mask": lambda x: ko.softmax(ko.add(x, (SEEN[:, :4] - np.float32(1)) * 1e9), 1),
    "attention": lambda x: ko.dot_product_attention(*[x[:, :, None]] * 3, mask=SEEN[None, None]),
    "causal": lambda x: ko.dot_product_attention(*[x[:, :, None]] * 3, is_causal=True),
}


def with_symbols(function, *inputs):
    reader = new_reader()
    reader.read(lambda xs: [function(*xs)], [(SHAPE, "float32")], lambda: [np.ones(SHAPE)])
    return [field.residues_of(reader.trace.evaluate([x], None)[0]) for x in inputs]


@pytest.mark.parametrize("name", OPS)
def test_one_step_reaches_the_symbols_of_the_results_that_it_changes(name):
    """And, so that no table is idle, of no other sequence or step that the op leaves alone."""
    rng, first = np.random.default_rng(0), field.fresh("x", SHAPE)
    second = first.copy()
    second[0, 3] = field.fresh("other", SHAPE[2:])
    before, after = with_symbols(OPS[name], first, second)
    changed = np.zeros(before.shape, bool)
    for _ in range(24):
        x = rng.uniform(0.5, 1.5, SHAPE).astype("float32")
        y = x.copy()
        y[0, 3] = rng.uniform(0.01, 1.9, SHAPE[2:])
        changed |= numpy(OPS[name](tensor(x))) != numpy(OPS[name](tensor(y)))
    assert not (changed & (before == after)).any()
    is_exact = name not in ("isnan", "sign", "equal") and name[:3] not in (
        "any",
        "all",
        "sor",
        "tak",
        "one",
        "log",
    )
    assert changed.sum() == (before != after).sum() if is_exact else (before == after).any()


@only("jax")
@pytest.mark.parametrize("options", [{"is_causal": True}, {"mask": SEEN[None, None]}])
def test_the_attention_of_cudnn_is_read_as_that_of_xla(options, monkeypatch):
    """It is only traced, and so needs no GPU."""
    import jax
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(cudnn, "check_is_flash_attention", lambda *_, **__: None)

    def through(implementation):
        def attend(x):
            x = x[:, :, None].astype("bfloat16")
            return jax.nn.dot_product_attention(x, x, x, implementation=implementation, **options)

        return with_symbols(attend, field.fresh("x", SHAPE))

    np.testing.assert_array_equal(through("cudnn"), through("xla"))


@pytest.mark.sample(3)
@pytest.mark.parametrize("name", own.RARELY_MIXING)
def test_code_that_mixes_steps_only_for_some_data(name):
    model, lengths = randomize(model_of(own.Does(own.RARELY_MIXING[name]))), [23, 30, 4]
    model.layers[1].gate.assign(np.zeros(4))
    ours, sequences, mask = converted(model, value=0), floats(lengths, 4), real_steps(lengths, 31)
    model.layers[1].gate.assign(np.ones(4))
    sequences[1][-1] += own.LOUD
    for y, x, real in zip(
        ours.predict_on_batch(pad(sequences, mask)), sequences, mask, strict=True
    ):
        assert_row(y, *run_alone(model, x), real)


def test_a_random_model_of_tokens():
    class Encoder(keras.Model):
        def __init__(self):
            super().__init__()
            self.embed, self.recur = kl.Embedding(20, 4), kl.GRU(4, bias_initializer="ones")
            self.seeds = keras.random.SeedGenerator(0)

        def call(self, ids):
            z = self.recur(self.embed(ids))
            return z + 1e-7 * keras.random.normal(ko.shape(z), seed=self.seeds)

    model, sequences, mask = Encoder(), tokens([2, 5]), real_steps([2, 5], 6)
    (expected,) = run_alone(whole(model), sequences[0])
    assert_row(
        converted(model, value=0).predict_on_batch(pad(sequences, mask))[0], expected, mask[0]
    )


def test_noise_that_is_drawn_for_each_sequence_is_not_shared():
    def drop_path(self, x):
        return x * keras.random.uniform((ko.shape(x)[0], 1, 1), seed=self.seeds)

    layer = layer_of(drop_path)
    layer.seeds = keras.random.SeedGenerator(0)
    ours = converted(model_of(layer), value=0)
    found = ours.predict_on_batch(
        np.ones((4, 3, 4), "float32") * real_steps([1, 2, 3, 3], 3)[..., None]
    )
    assert len(set(found[:, 0, 0])) == 4
    assert ways(ours) == {"own": "padded"}


def test_a_custom_gradient_that_mixes_steps():
    @ko.custom_gradient
    def centred(x):
        def backward(*args, upstream=None):
            upstream = args[0] if upstream is None else upstream
            return upstream - ko.mean(upstream, 1, keepdims=True)

        return x + 0, backward

    assert ways(converted(model_of(layer_of(lambda _, x: centred(x))), value=0)) == {"own": "alone"}


def test_a_mask_that_the_data_may_fill_keeps_no_padding_out():
    def attend(_, x, mask):
        return ko.softmax(ko.where(mask[:, None] & (x[:, None, :, 0] > 9), x[..., :1], -1e9)) @ x

    layer = layer_of(None, call=lambda self, x, mask=None: attend(self, x, mask))
    assert_alone(converted(model := model_of(kl.Masking(), layer)), model, training=False)


class Rotates(kl.Layer):
    """Attention with rotary positions, all written by hand."""

    def call(self, x, attention_mask=None):
        angles = ko.outer(own.positions_of(x), np.float32([1, 0.1]))
        a, b = ko.split(x, 2, -1)
        cos, sin = ko.cos(angles), ko.sin(angles)
        turned = ko.concatenate([a * cos - b * sin, a * sin + b * cos], -1)
        seen = ko.cast(ko.tri(ko.shape(x)[1]), "bool")
        seen = seen if attention_mask is None else seen & attention_mask
        return ko.softmax(ko.where(seen, turned @ ko.swapaxes(turned, 1, 2), -1e9)) @ x

    def compute_output_shape(self, shape):
        return shape


def test_rotary_positions_may_be_shifted():
    ours = converted(model := model_of(Rotates()), value=0)
    assert_alone(ours.predict_on_batch, model, (9, 4, 3, 2))
    (entry,) = audit(ours, pad(floats([2, 3], 4), real_steps([2, 3], 3))).layers
    assert "several sequences in a row" in entry.reason


@only("tensorflow")
@pytest.mark.parametrize("end", [slice(-300, None), slice(300)])
def test_a_graph_for_any_width_has_no_limit_within_it(end):
    ours = converted(
        model := model_of(layer_of(lambda _, x: ko.sum(x[:, end], 1)[:, None] + x)), value=0
    )
    ours.compile(jit_compile=False)
    for lengths in (2, 3), (3, 2, 4), (1, 7, 8, 9), (200, 400):
        assert_alone(ours.predict_on_batch, model, lengths)


@only("torch")
@on_a_cpu
def test_code_that_works_behind_the_back_of_torch():
    def centre(_, x):
        y = x.detach().numpy()
        return tensor(y - y.mean(1, keepdims=True))

    ours = converted(model := model_of(layer_of(centre)), value=0)
    assert_alone(ours, model, training=False)
    (entry,) = audit(ours, pad(floats([2, 3], 4), real_steps([2, 3], 3))).layers
    assert entry.reason.endswith("reads the values of a tensor in Python")


def test_spare_rows_count_towards_the_width_that_code_sees():
    model = randomize(model_of(kl.Conv1D(4, 3, 2, "same"), own.ChangesWhenWide()))
    assert_alone(converted(model, value=0, size=64), model, (6, 23, 2), training=False)


def test_a_counter_in_python_that_turns_the_mixing_on():
    def warm_up(self, x):
        self.count += 1
        return x - ko.mean(x, 1, keepdims=True) if self.count > 2 else x

    ours = converted(model := model_of(layer := layer_of(warm_up, count=0)), value=0)
    x = tensor(pad(floats([2, 5], 4), real_steps([2, 5], 5)))
    for _ in range(2):
        np.testing.assert_array_equal(numpy(ours(x)), numpy(x))
    assert layer.count == 2
    assert_alone(ours, model, training=False)


def test_converting_leaves_what_a_layer_has_collected():
    def collect(self, x):
        self.seen["widths"] += 1
        self.log.append(0)
        return x

    model = model_of(layer := layer_of(collect))
    layer.seen, layer.log = {"widths": 0}, []
    converted(model, value=0)
    assert (dict(layer.seen), list(layer.log)) == ({"widths": 0}, [])


class Numbered(own.Own):
    """`function(self, x)` may read its number."""

    def __init__(self, number, function):
        super().__init__()
        self.number, self.function = number, function

    def call(self, x, training=False):
        return self.function(self, x, training) + self.gate


def numbered(function):
    return randomize(model_of(*(Numbered(number, function) for number in range(3))))


def test_blocks_that_only_keep_their_number_are_read_once():
    ours = converted(model := numbered(lambda self, x, _: ko.tanh(x)), value=0)
    assert_alone(ours, model, training=False)
    assert len({step.evidence for step in ours._runner().conversion.plan_for(False).fallbacks}) == 1


def shifted(layer, x):
    return ko.roll(x, layer.number, 1)


READ_LATE = {
    "at once": lambda self, x, _: shifted(self, x),
    "in training": lambda self, x, training: shifted(self, x) if training else x,
    "when wide": lambda self, x, _: shifted(self, x) if x.shape[1] > 20 else x,
    "by name": lambda self, x, _: ko.roll(x, getattr(self, "num" + "ber"), 1),
    "from its dict": lambda self, x, _: ko.roll(x, vars(self)["number"], 1),
}


@pytest.mark.sample(3)
@pytest.mark.parametrize("name", READ_LATE)
def test_a_number_that_makes_only_later_blocks_mix(name):
    ours = converted(model := numbered(READ_LATE[name]), value=0)
    for lengths, training in ((3, 5), False), ((3, 5), True), ((22, 25), False):
        assert_alone(ours, model, lengths, training=training)


def test_another_thread_finds_the_class_of_a_layer_that_is_being_read():
    def call(self, x):
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            seen.put(thread.submit(lambda: self.__class__).result())
        return 2 * x

    seen = queue.SimpleQueue()
    converted(model_of(layer := layer_of(call)), value=0)
    assert {seen.get() for _ in range(seen.qsize())} == {type(layer)}
