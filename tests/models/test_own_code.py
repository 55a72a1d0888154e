"""Code that no rule knows stays live, and gives each sequence its own result."""

import concurrent.futures
import queue
import re
import warnings

import keras
import numpy as np
import pytest
from keras import layers as kl
from keras import ops as ko

from keras_seqops import audit, unpad
from tests.frameworks import (
    BACKEND,
    COMPILERS,
    IS_OLDEST_KERAS,
    STATIC_COMPILER,
    compiled,
    needs_autodiff,
    numpy,
    only,
    reads_ops,
    show,
    tensor,
)
from tests.models import misbehaving as own
from tests.models import random_models
from tests.models.alone import (
    assert_row,
    flat,
    floats,
    pad,
    randomize,
    real_steps,
    run_alone,
    tokens,
)
from tests.models.architectures import Block
from tests.models.test_architectures import converted, whole

pytestmark = pytest.mark.sample(3)

HAS_XLA = only("tensorflow", "jax")


def model_of(*bodies, shape=(None, 4)):
    x = y = keras.Input(shape, name="x")
    for body in bodies:
        y = body(y)
    return keras.Model(x, y)


def layer_of(function, **attributes):
    """With `function(self, x)` for its `call`."""
    members = {"call": lambda self, x: function(self, x), **attributes}
    return type("Own", (own.Own,), members)(name="own")


def assert_alone(run, stock, lengths=(5, 9), side="pre", value=0, features=(4,), **options):
    sequences, mask = floats(lengths, *features), real_steps(lengths, max(lengths) + 1, side)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "`unpad`")
        outputs = flat(run(tensor(pad(sequences, mask, value)), **options))
    for i, x in enumerate(sequences):
        alone = run_alone(stock if options else whole(stock), x, **options)
        for y, expected in zip(outputs, alone, strict=True):
            assert_row(y[i], expected, mask[i])


def without_xla(model):
    """TensorFlow then makes a graph."""
    model.compile(jit_compile=False)
    return model.predict_on_batch


def under_xla(model):
    model.compile(jit_compile=True)
    return model.predict_on_batch


def ways(model, lengths=(5, 9), features=(4,)):
    x = pad(floats(lengths, *features), real_steps(lengths, max(lengths)))
    return {entry.layer: entry.runs for entry in audit(model, x).layers}


@needs_autodiff
@pytest.mark.parametrize("seed", range(12 if BACKEND == "jax" else 48))
def test_random_models(seed):
    """These seeds give the stock model no NaN. Any other fault raises in `check`."""
    assert random_models.check(seed).startswith("right")


NO_RULE = {
    "slices": lambda x: x[:, 1::2],
    "last steps": lambda x: x[:, -3:],
    "unstack": lambda x: kl.Lambda(lambda x: ko.stack(ko.unstack(x, axis=1)[::-1], 1), lambda s: s)(
        x
    ),
    "fft2": lambda x: layer_of(lambda _, x: ko.fft2((x, x))[0])(x),
    "over the batch": lambda x: x - ko.mean(x),
    "joined with the batch": lambda x: x + ko.max(kl.Dense(4)(ko.reshape(x, (-1, 4))), 0),
    "padded with ones": lambda x: ko.pad(x, [(0, 0), (0, 2), (0, 0)], constant_values=1),
    "repeated state": lambda x: kl.GRU(2, return_sequences=True)(
        kl.Lambda(lambda a: a[0][:, None] + 0 * a[1][..., :1], (None, 3))([kl.GRU(3)(x), x])
    ),
    "static width": lambda x: layer_of(lambda _, x: x / (x.shape[1] or 1))(x),
}


@pytest.mark.parametrize("name", NO_RULE)
def test_code_without_a_rule_gives_each_sequence_its_result(name):
    model = randomize(model_of(NO_RULE[name]))
    sequences, mask = floats([5, 9], 4), real_steps([5, 9], 11)
    found = converted(model, value=0).predict_on_batch(pad(sequences, mask))
    for y, x, real in zip(found, sequences, mask, strict=True):
        assert_row(y, *run_alone(model, x), real)


@HAS_XLA
@pytest.mark.parametrize(
    "make",
    [
        own.StepByStep,
        own.RunningMean,
        own.GatedMixing,
        own.Attends,
        own.Halves,
        own.ReversesGradient,
        lambda: own.Wraps(kl.LSTM(4, return_sequences=True, go_backwards=True), reads_width=True),
        lambda: lambda x: x + own.AddsPositions()(x)[:, -1:],
    ],
)
def test_what_its_ops_show_to_be_right_runs_in_a_compiled_function(make):
    model = randomize(model_of(make()))
    ours = converted(model, value=0, size=16)
    assert_alone(compiled(ours, "jit" if BACKEND == "jax" else "xla"), model, side="post")


@HAS_XLA
def test_other_code_leaves_xla_in_the_loops_of_keras_and_raises_elsewhere():
    model = model_of(layer_of(lambda _, x: x - ko.median(x, 1, keepdims=True)))
    ours = converted(model, value=0)
    assert_alone(under_xla(ours), model)
    x = pad(floats([5, 9], 4), real_steps([5, 9], 9))
    (entry,) = audit(ours, x).layers
    assert entry.runs == "alone"
    assert re.search(
        "has the op `.*` along time, so the whole model runs without XLA", entry.reason
    )
    with pytest.raises(ValueError, match=r"own has the op .* compiled function or an export"):
        compiled(ours, "jit" if BACKEND == "jax" else "xla")(tensor(x))


SPECTROGRAMS = {
    "stft": lambda: kl.STFTSpectrogram("magnitude", 8, 3, 8),
    "same": lambda: kl.STFTSpectrogram("log", 7, 3, 8, padding="same", expand_dims=True),
    "mel": lambda: kl.MelSpectrogram(16, 3, num_mel_bins=3, top_db=20),
    "mel in power": lambda: kl.MelSpectrogram(15, 4, num_mel_bins=3, power_to_db=False),
}


@pytest.mark.parametrize("name", SPECTROGRAMS)
def test_a_spectrogram_runs_packed(name):
    features, lengths = () if "mel" in name else (2,), [40, 19, 29]
    ours = converted(model := model_of(SPECTROGRAMS[name](), shape=(None, *features)), value=0)
    sequences = [x * 100**i for i, x in enumerate(floats(lengths, *features))]
    x = pad(sequences, real_steps(lengths, 41, "pre"))
    for y, sequence in zip(ours.predict_on_batch(x), sequences, strict=True):
        (expected,) = run_alone(whole(model), sequence)
        tolerance = 1e-3 * abs(expected).max()
        np.testing.assert_allclose(y[tuple(map(slice, expected.shape))], expected, atol=tolerance)
    assert {entry.reason for entry in audit(ours, x).layers} == {"has a rule"}


@HAS_XLA
@pytest.mark.parametrize("name", ["cumsum", *["scan"] * (BACKEND == "jax")])
def test_what_runs_forward_over_time_stays_compiled(name):
    def scan(_, x):
        steps = ko.scan(lambda a, b: (ko.tanh(a + b),) * 2, x[:, 0] * 0, ko.swapaxes(x, 0, 1))[1]
        return ko.swapaxes(steps, 0, 1)

    model = model_of(layer_of(scan) if name == "scan" else lambda x: ko.cumsum(x, 1))
    assert_alone(compiled(converted(model, value=0), "jit" if BACKEND == "jax" else "xla"), model)


def test_the_filters_of_warnings_stay_as_they_were():
    before = list(warnings.filters)
    unpad(model_of(own.StepByStep()), value=0)(tensor(np.ones((1, 2, 4), "float32")))
    assert warnings.filters == before


@pytest.mark.parametrize("mode", ["reflect", "symmetric"])
def test_each_sequence_is_mirrored_at_its_own_ends(mode):
    widths, sequences, mask = (
        [(0, 0), (1, 3), (0, 0)],
        floats([5, 0, 2, 1], 4),
        real_steps([5, 0, 2, 1], 6),
    )
    ours = converted(model_of(lambda x: ko.pad(x, widths, mode)), value=0)
    expected = [np.pad(x, widths[1:], mode) if len(x) else x for x in sequences]
    found = ours.predict_on_batch(pad(sequences, mask))
    np.testing.assert_array_equal(found, pad(expected, real_steps([9, 0, 6, 5], 10)))


@HAS_XLA
def test_an_additive_mask_keeps_its_values_under_xla():
    x, real = keras.Input((None, 4), name="x"), keras.Input((None,), name="real")
    model = randomize(keras.Model([x, real], own.AttendsWithBias()(x, (real[:, None] - 1) * 1e9)))
    sequences, mask = floats([5, 9], 4), real_steps([5, 9], 9, "pre")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "`unpad`")
        found = under_xla(unpad(model, mask="real"))([pad(sequences, mask), np.float32(mask)])
    assert_row(found[0], *run_alone(model, sequences[0], np.ones(5, "float32")), mask[0])


@pytest.mark.parametrize(
    "make", [own.ChangesWhenWide, own.ChangesAtOneWidth, own.KeepsTheFirstSteps]
)
def test_widths_that_the_first_reading_did_not_see(make):
    model = randomize(model_of(make(), lambda x: ko.mean(x, 1)))
    run = without_xla(converted(model, value=0))
    for lengths in (5, 9), (4, 6), (23, 30):
        assert_alone(run, model, lengths)


def test_attributes_weights_and_closures_stay_live():
    switch, dense = {"mixes": False}, kl.Dense(4)
    later = layer_of(lambda _, x: x - ko.mean(x, 1, keepdims=True) if switch["mixes"] else x)
    layers = [dense, own.Heated(), own.MixesLater(), own.StepByStep(), later]
    model = model_of(*layers, kl.Lambda(lambda x: x @ dense.kernel, lambda shape: shape))
    ours = converted(model, value=0)
    assert_alone(ours, model, training=False)
    randomize(model)
    switch["mixes"] = True
    for layer in layers[1:3]:
        layer.change()
    dense.activation = lambda x: ko.cumsum(ko.flip(x, 1), 1)
    assert_alone(ours, model, training=False)


def mixes_if(condition, x):
    return ko.where(condition, x - ko.mean(x, 1, keepdims=True), x)


SWITCHES = {
    "warm-up": (lambda _, x, step: mixes_if(step > 5000, x), {"int32": 6000}),
    "float counter": (lambda _, x, step: mixes_if(step > 5000, x), {"float32": 6000}),
    "first step": (lambda _, x, step: mixes_if(step < 0.1, x), {"float32": 0}),
    "on and off": (lambda _, x, a, b: mixes_if(a > b + 0.5, x), {"bool": True, "int8": 0}),
    "off and on": (lambda _, x, a, b: mixes_if(b > a + 0.5, x), {"bool": False, "int8": 1}),
}


@pytest.mark.parametrize("name", SWITCHES)
def test_a_variable_that_switches_the_mixing_on(name):
    function, values = SWITCHES[name]
    model = model_of(layer := own.Switched(function, *values))
    ours = converted(model, value=0)
    for switch, value in zip(layer.switches, values.values(), strict=True):
        switch.assign(value)
    assert_alone(ours, model, training=False)
    if BACKEND != "torch":
        assert_alone(under_xla(ours), model)


def test_a_variable_that_switches_a_loss_on():
    def penalize(self, x, step):
        self.add_loss(ko.where(step > 5000, ko.sum(ko.square(x + 1)), 0.0))
        return x - ko.min(x, 1, keepdims=True)

    layer, sequences = own.Switched(penalize, "int32"), floats([5, 9], 4)
    ours = converted(model_of(layer), value=0)
    layer.switches[0].assign(6000)
    ours(pad(sequences, real_steps([5, 9], 12)))
    expected = sum(np.square(x + 1).sum() for x in sequences)
    np.testing.assert_allclose(numpy(sum(ours.losses)), expected, rtol=1e-5)


@reads_ops
def test_a_variable_that_only_scales_keeps_its_layer_packed():
    layer = own.Switched(lambda self, x, a, b: x @ self.kernel * a / b, "float32", "int32")
    layer.switches[1].assign(2)
    assert ways(converted(model_of(layer), value=0)) == {layer.name: "packed"}


@pytest.mark.parametrize("make, count", [(tensor, 4), (np.asarray, 2**15)], ids=["tensor", "array"])
def test_a_table_that_is_replaced(make, count):
    layer = layer_of(lambda self, x: x + ko.multiply(ko.mean(x, 1)[:, None], self.table[:4]))
    layer.table = make(np.zeros(count, "float32"))
    model = model_of(layer)
    assert_alone(ours := converted(model, value=0), model, training=False)
    layer.table = make(np.ones(count, "float32"))
    assert_alone(ours, model, training=False)


def test_reading_leaves_nothing_in_a_cache():
    def project(self, x):
        if self.cached is None:
            self.cached = ko.tanh(self.kernel)
        return x @ self.cached

    model, x = (
        randomize(model_of(layer := layer_of(project, cached=None), own.Heated())),
        floats([5, 9], 4),
    )
    layer.cached = None
    found = numpy(converted(model, value=0)(pad(x, real_steps([5, 9], 9))))
    np.testing.assert_allclose(found[0, :5], x[0] @ np.tanh(numpy(layer.kernel)), atol=1e-5)


@only("torch")
def test_a_torch_module_whose_branch_starts_at_zero():
    import torch

    class Residual(torch.nn.Module):
        def __init__(self, width):
            super().__init__()
            self.branch = torch.nn.Conv1d(4, 4, width, padding="same")
            torch.nn.init.zeros_(self.branch.weight)
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            return x + self.branch(x.mT).mT

    layers = [kl.TorchModuleWrapper(Residual(n), f"width_{n}", (None, None, 4)) for n in (1, 3)]
    ours = converted(model := model_of(*layers), value=0)
    assert [layer.module.calls for layer in layers] == [0, 0]
    assert_alone(ours, model, training=False)
    assert_alone(ours, randomize(model), training=False)
    assert ways(ours) == {"width_1": "packed", "width_3": "padded"}


@only("tensorflow")
def test_a_variable_of_tensorflow_that_fades_the_mixing_in():
    import tensorflow as tf

    def fade_in(self, x):
        self.calls.assign_add(1)
        return x + self.share * ko.mean(x, 1, keepdims=True)

    layer = layer_of(fade_in)
    layer.share, layer.calls = tf.Variable(0.0, trainable=False), tf.Variable(0, trainable=False)
    run = without_xla(converted(model := model_of(layer), value=0))
    assert layer.calls.numpy() == 0
    assert_alone(run, model)
    layer.share.assign(1)
    assert_alone(run, model)


def test_no_warning_of_a_dropped_mask_is_passed_on():
    rest = own.Wraps(kl.Conv1D(4, 1)), kl.Bidirectional(kl.GRU(2))
    model = model_of(kl.Masking(), *rest)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", UserWarning)
        unpad(model)(x := tensor(pad(floats([2, 3], 4), real_steps([2, 3], 3))))
        assert not [warning for warning in said if "mask" in str(warning.message)]
        model(x)
    assert any("destroy the mask" in str(warning.message) for warning in said)


def test_a_default_of_training_holds():
    class Doubles(kl.Layer):
        def call(self, x, training=True):
            return x * (1 + training)

    ours = converted(
        model_of(kl.BatchNormalization(epsilon=0), Doubles(), shape=(None, 1)), value=0
    )
    x = tensor(np.float32([[[1], [0]], [[3], [3]]]))
    assert show(ours(x))[0] == [[2], [0]]
    assert show(ours(x, training=False))[0] == [[1], [0]]


def test_a_call_that_is_replaced_on_the_instance_is_the_one_that_runs():
    dense = kl.Dense(4)
    model = model_of(dense)
    dense.call = lambda x, training=None: x - ko.mean(x, 1, keepdims=True)
    assert_alone(converted(model, value=0), model)


@only("torch")
def test_no_grad_inside_call_holds():
    import torch

    def frozen(self, x):
        with torch.no_grad():
            scale = torch.exp(x)
        return x * scale

    x = tensor(np.float32([[[1] * 4, [0] * 4], [[1] * 4] * 2])).requires_grad_()
    converted(model_of(layer_of(frozen)), value=0)(x).sum().backward()
    np.testing.assert_allclose(numpy(x.grad)[0, :, 0], [np.e, 0], rtol=1e-6)


@only("torch")
def test_hooks_on_stock_layers_act():
    layers = kl.Dense(4), kl.GRU(4, return_sequences=True), own.StepByStep()
    ours = converted(model := randomize(model_of(*layers)), value=0)
    for layer in layers:
        assert_alone(ours, model, training=False)
        layer.register_forward_hook(lambda *given: given[2] - ko.mean(given[2], 1, keepdims=True))
    assert_alone(ours, model, training=False)


@only("torch", "tensorflow")
def test_a_loss_at_each_step_of_a_cell():
    class Cell(kl.SimpleRNNCell):
        def call(self, x, states, training=False):
            self.add_loss(ko.sum(ko.square(x)))
            return super().call(x, states)

    def loss(model, x):
        model(x)
        return numpy(sum(model.losses))

    model, sequences = model_of(kl.RNN(Cell(2))), floats([30, 5, 41], 4)
    found = loss(converted(model, value=0), pad(sequences, real_steps([30, 5, 41], 41)))
    np.testing.assert_allclose(found, sum(loss(model, x[None]) for x in sequences), rtol=1e-5)


class Rematerializes(own.Wraps):
    def call(self, x):
        return keras.remat(super().call)(x)


@needs_autodiff
@pytest.mark.parametrize("scope, kind", [("full", own.Wraps), (None, Rematerializes)])
def test_a_rematerialized_block_has_the_stock_gradients(scope, kind):
    with keras.RematScope(scope):
        model = randomize(model_of(kind(kl.Conv1D(4, 3, padding="same"))))
    sequences, mask = floats([5, 9], 4), real_steps([5, 9], 9)
    _, found, _ = random_models.measured(converted(model, value=0), [pad(sequences, mask)], True)
    expected = [each[1][0] for each in random_models.reference(model, sequences, True)]
    random_models.assert_close(found, pad(expected, mask))


@needs_autodiff
def test_code_that_runs_alone_trains_its_weights_in_fit():
    class Own(kl.Layer):
        def __init__(self):
            super().__init__()
            self.table = kl.Embedding(20, 1, embeddings_initializer="ones")

        def call(self, x):
            return self.table(x) / own.width_of(x)

    x, layer = keras.Input((None,), dtype="int32"), Own()
    ours = converted(keras.Model(x, ko.sum(layer(x), 1)), value=0)
    ours.compile(keras.optimizers.SGD(1.0), lambda _, y: y, jit_compile=False)
    ours.fit(np.int32([[1, 0, 0, 0], [2, 3, 3, 3]]), np.zeros((2, 1)), verbose=0)
    assert show(layer.table.embeddings)[:4] == [[1], [1 - 1 / 2], [1 - 1 / 8], [1 - 3 / 8]]


@pytest.mark.parametrize("width", [None, 4])
def test_a_mask_of_the_users_that_leaves_out_real_steps(width):
    positive = kl.Lambda(lambda x: x + 0, lambda shape: shape, mask=lambda x, _: x[..., 0] > 0)
    model = model_of(
        positive,
        kl.Dense(1, use_bias=False, kernel_initializer="ones"),
        kl.GlobalAveragePooling1D(),
        shape=(width, 1),
    )
    x = np.float32([[[2], [-5], [4], [0]], [[1], [1], [1], [1]]])
    assert converted(model, value=0).predict_on_batch(x).tolist() == [[3], [1]]


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (lambda x: ko.sum(x), 12),
        (lambda x: ko.mean(x), 3),
        (lambda x: ko.mean(ko.sum(x + 1, 1)), 8),
    ],
)
@pytest.mark.parametrize("mixes", [False, True])
def test_a_loss_sees_only_the_real_steps(loss, expected, mixes):
    def call(self, x):
        self.add_loss(loss(x))
        return x - ko.max(x, 1, keepdims=True) if mixes else x

    layer = layer_of(call)
    ours = converted(model_of(layer, shape=(None, 1)), value=0)
    ours(x := tensor(np.float32([[[6], [0], [0]], [[1], [2], [3]]])))
    assert list(map(show, layer.losses)) == [pytest.approx(expected)]
    if BACKEND in ("jax", "tensorflow"):
        ours.compile(loss=lambda _, y: 0 * y[..., 0], jit_compile=True)
        assert ours.test_on_batch(x, x) == pytest.approx(expected)


def test_an_activity_regularizer_of_the_users_sees_only_the_real_steps():
    layer = kl.Activation("linear", activity_regularizer=lambda x: ko.sum(ko.exp(0 * x)))
    ours = converted(model_of(layer, shape=(None, 1)), value=0)
    ours(tensor(np.float32([[[6], [0], [0]], [[1], [2], [3]]])))
    assert sum(map(show, ours.losses)) == pytest.approx(4 if IS_OLDEST_KERAS else 4 / 2)


def test_a_counter_counts_each_batch_once():
    def call(self, x):
        self.gate.assign_add(ko.ones(4))
        self.calls += 1
        return x - ko.min(x, 1, keepdims=True) * own.positions_of(x)[:, None]

    layer = layer_of(call, calls=0)
    ours = converted(model_of(layer), value=0)
    assert layer.calls == 0
    ours(tensor(pad(floats([2, 3, 4], 4), real_steps([2, 3, 4], 4))))
    assert show(layer.gate) == [1] * 4


@reads_ops
def test_batch_statistics_inside_a_block_are_over_the_real_steps():
    block = own.Wraps(kl.BatchNormalization(momentum=0), reads_width=True)
    model, sequences = randomize(model_of(block)), floats([2, 5], 4)
    converted(model, value=0)(tensor(pad(sequences, real_steps([2, 5], 6))), training=True)
    moved = [x + 0.1 * np.sin(np.arange(len(x), dtype="float32"))[:, None] for x in sequences]
    steps = numpy(block.dense(np.concatenate(moved)[None]))[0]
    np.testing.assert_allclose(numpy(block.inner.moving_mean), steps.mean(0), atol=1e-5)


def test_statistics_that_no_way_keeps_whole_are_refused():
    class Cell(kl.SimpleRNNCell):
        def build(self, shape):
            super().build(shape)
            self.norm = kl.BatchNormalization()
            self.norm.build(shape)

        def call(self, x, states, training=False):
            return super().call(self.norm(x, training=training), states)

    model = model_of(kl.RNN(Cell(2), name="cells", unroll=BACKEND != "torch"), shape=(5, 4))
    ours = converted(model, value=0)
    with pytest.raises(ValueError, match="cells keeps statistics over the batch"):
        ours(tensor(pad(floats([2, 5], 4), real_steps([2, 5], 5))), training=True)


def test_noise_of_the_users_is_drawn_anew():
    def call(self, x):
        return x + keras.random.normal(ko.shape(x), seed=self.seeds)

    layer = layer_of(call)
    layer.seeds = keras.random.SeedGenerator(0)
    ours, x = converted(model_of(layer), value=0), pad(floats([2, 5], 4), real_steps([2, 5], 5))
    first, second = ours.predict_on_batch(x), ours(tensor(x))
    assert (first[0, :2] != numpy(second)[0, :2]).all()
    assert not first[0, 2:].any()


def test_a_layer_that_works_at_one_width_runs_padded_and_says_so():
    model = randomize(model_of(kl.Flatten(), kl.Dense(2, name="flat"), shape=(5, 4)))
    with pytest.warns(UserWarning, match="result of flat, which works at one width only"):
        ours = unpad(model, value=0)
    x = pad(floats([2, 5], 4), real_steps([2, 5], 5))
    np.testing.assert_allclose(ours.predict_on_batch(x), model.predict_on_batch(x), atol=1e-5)
    with pytest.raises(ValueError, match=r"exact=True.*flat"):
        unpad(model, value=0, exact=True)


def test_sequences_that_are_empty_or_too_short_for_a_window():
    def call(_, x):
        return ko.max_pool(x - ko.mean(x, 1, keepdims=True) / own.width_of(x), 3, 1)

    model = model_of(layer_of(call, compute_output_shape=lambda _, shape: (None, None, 4)))
    lengths = [0, 1 if IS_OLDEST_KERAS else 2, 5]  # TensorFlow 2.19 crashes on one step too few
    sequences, mask = floats(lengths, 4), real_steps(lengths, 5)
    found = without_xla(converted(model, value=0))(pad(sequences, mask))
    assert not found[:2].any()
    assert_row(found[2], *run_alone(model, sequences[2]), mask[2])


def test_exact_runs_all_such_code_alone():
    ours = converted(model := randomize(model_of(own.StepByStep(name="own"))), value=0, exact=True)
    assert ways(ours) == {"own": "alone"}
    assert_alone(ours.predict_on_batch, model)


@reads_ops
def test_audit_says_how_each_layer_runs():
    inner = keras.Sequential([keras.Input((None, 4)), kl.Dense(4), kl.Conv1D(4, 1)])
    named = {
        "dense": ("packed", kl.Dense(4, name="dense")),
        "block": ("packed", Block(name="block")),
        "wraps": ("packed", own.Wraps(inner, name="wraps")),
        "positions": ("padded", own.AddsPositions(name="positions")),
        "lstm": ("packed", kl.LSTM(4, return_sequences=True, name="lstm")),
        "by_width": ("alone", own.DividesByWidth(name="by_width")),
    }
    ours = converted(randomize(model_of(*(layer for _, layer in named.values()))), value=0)
    ours.compile(jit_compile=False)
    found = ways(ours)
    assert {name: found[name] for name in named} == {name: way for name, (way, _) in named.items()}


@only("torch")
def test_the_products_of_a_padded_block_run_on_packed_rows():
    from torch.utils.flop_counter import FlopCounterMode

    ours = converted(randomize(model_of(own.Wraps(kl.Dense(4), reads_width=True))), value=0)
    x = tensor(pad(floats([2, 9], 4), real_steps([2, 9], 12)))
    ours(x)
    with FlopCounterMode(display=False) as counter:
        ours(x)
    assert counter.get_total_flops() == 2 * 11 * (2 * 4 * 4)


@only("tensorflow", "jax", "torch")  # NumPy infers shapes from uninitialized ids
def test_token_blocks_mark_their_own_padding():
    class Embeds(kl.Layer):
        def __init__(self):
            super().__init__()
            self.table = kl.Embedding(20, 4, mask_zero=True)

        def call(self, parts):
            return self.table(parts["ids"]) * 2

    x = keras.Input((None,), dtype="int32")
    model = randomize(keras.Model(x, kl.GlobalMaxPooling1D()(Embeds()({"ids": x}))))
    sequences, mask = tokens([2, 4]), real_steps([2, 4], 4, "pre")
    found = converted(model).predict_on_batch(pad(sequences, mask))
    assert_row(found[0], *run_alone(model, sequences[0]), mask[0])


@pytest.mark.slow
def test_threads_may_run_the_stock_and_the_converted_model_at_once():
    """From the first call on, while the converted one still learns how to run the layer."""
    model = randomize(model_of(own.Wraps(kl.Conv1D(4, 3, padding="same"))))
    sequences, mask = floats([2, 9], 4), real_steps([2, 9], 9)
    x = tensor(pad(sequences, mask))
    expected = {model: numpy(model(x))}
    alone = pad([run_alone(model, sequence)[0] for sequence in sequences], mask)
    assert abs(alone - expected[model])[mask].max() > 0.01
    ours = converted(model, value=0)
    expected[ours] = alone
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        for each, y in threads.map(lambda each: (each, numpy(each(x))), [ours, model] * 40):
            np.testing.assert_allclose(y, expected[each], atol=1e-5)
    assert type(model.layers[1].inner) is kl.Conv1D


def test_reading_neither_shows_nor_undoes_an_assignment_in_another_thread():
    seen, options, asked, done = [], {"note": 0}, queue.SimpleQueue(), queue.SimpleQueue()

    def meanwhile():
        while asked.get():
            seen.append((layer.last, list(layer.widths)))
            layer.note = options["note"] = len(seen)
            done.put(True)

    def wait():
        asked.put(options["note"] >= 0)
        done.get()

    def call(self, x):
        self.last = x
        self.widths.append(x.shape[1])
        wait()
        return 2 * x

    layer = layer_of(call)
    layer.last, layer.widths = None, []
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        thread.submit(meanwhile)
        try:
            model = model_of(layer)
            layer.last, layer.widths, seen[:] = None, [], []
            converted(model, value=0)
        finally:
            asked.put(False)
    assert seen
    assert seen == [(None, [])] * len(seen)
    assert (layer.last, layer.widths) == (None, [])
    assert layer.note == options["note"] == len(seen)


def test_an_output_without_a_batch_axis_is_refused_unless_it_is_constant():
    def with_output(function):
        x = keras.Input((None, 4))
        return keras.Model(x, [2 * x, kl.Lambda(function, name="extra")(x)])

    for function in ko.mean, lambda x: ko.cast(ko.shape(x)[0], "float32") * ko.ones(3):
        with pytest.raises(ValueError, match="extra gives an output without a batch axis"):
            unpad(with_output(function), value=0)
    if BACKEND == "numpy":  # whose ops cannot be read, so nothing shows an output to be constant
        return
    ours = converted(with_output(lambda x: ko.arange(3.0)), value=0)
    _, extra = ours(tensor(pad(floats([2, 5], 4), real_steps([2, 5], 5))))
    assert numpy(extra).tolist() == [0, 1, 2]


@pytest.mark.parametrize(("patch", "width"), [(64, None), (10, 30)])
def test_code_that_takes_only_multiples_of_a_patch_is_not_taken_for_one_width(patch, width):
    def call(_, x):
        return x - ko.mean(ko.reshape(x, (ko.shape(x)[0], -1, patch, 4)), (1, 2))[:, None]

    layer, lengths = layer_of(call), [patch, 3 * patch]
    sequences, mask = floats(lengths, 4), real_steps(lengths, 3 * patch)
    ours = converted(model_of(layer, shape=(width, 4)), value=0)
    expected = pad([x - x.mean(0) for x in sequences], mask)
    np.testing.assert_allclose(numpy(ours(tensor(pad(sequences, mask)))), expected, atol=1e-5)


def test_code_that_makes_frames_before_a_masking_is_refused():
    frames = kl.Lambda(lambda x: x[:, ::2] - ko.mean(x, 1, keepdims=True), (None, 4), name="own")
    with pytest.raises(ValueError, match="own may mix steps before the layer that marks"):
        unpad(model_of(frames, kl.Masking(), kl.GRU(2), shape=(8, 4)))


def test_an_error_on_one_sequence_is_raised():
    def call(_, x):
        if x.shape[1] == 6:
            raise MemoryError if fails_for_memory else IndexError("no such step")
        return x / own.width_of(x)

    ours = converted(model_of(layer_of(call)), value=0)
    x = tensor(pad(floats([6, 9], 4), real_steps([6, 9], 9)))
    for fails_for_memory, kind in (True, MemoryError), (False, ValueError):
        with pytest.raises(
            kind, match=None if fails_for_memory else "own fails on a sequence of 6"
        ):
            ours(x)


@keras.saving.register_keras_serializable(package="tests")
class NoRecurrence(kl.Layer):
    """Has what `Bidirectional` asks for, but no cell."""

    def __init__(self, go_backwards=False, **kwargs):
        super().__init__(**kwargs)
        self.go_backwards, self.window = go_backwards, kl.Conv1D(2, 2, padding="causal")
        self.return_sequences, self.return_state, self.stateful = True, False, False

    def build(self, shape):
        self.window.build(shape)

    def compute_output_shape(self, shape):
        return (*shape[:2], 2)

    def call(self, x, training=None, **_):
        return self.window(ko.flip(x, 1) if self.go_backwards else x)


def test_bidirectional_around_a_layer_without_a_cell():
    layer = kl.Bidirectional(NoRecurrence(), backward_layer=NoRecurrence(True))
    model = randomize(model_of(layer))
    assert_alone(converted(model, value=0), model, training=False)


def test_functions_without_a_module():
    space = {"ko": ko}
    exec("def call(self, x): return x - ko.max(x, 1, keepdims=True)", space)
    exec("def compute_mask(self, x, mask): return mask", space)
    assert space["call"].__module__ is None
    model = model_of(layer_of(None, call=space["call"], compute_mask=space["compute_mask"]))
    assert_alone(converted(model, value=0), model, training=False)


def test_a_package_may_rebind_the_base_class_of_layers(monkeypatch):
    monkeypatch.setattr(keras, "Layer", type("Layer", (kl.Layer,), {}))
    window = type("Window", (kl.Conv1D,), {})(4, 3, padding="same", name="window")
    ours = converted(model_of(window), value=0)
    report = audit(ours, pad(floats([2, 5], 4), real_steps([2, 5], 5)))
    assert [(entry.runs, entry.reason) for entry in report.layers] == [("packed", "has a rule")]


@pytest.mark.slow
@pytest.mark.skipif("compile" not in COMPILERS, reason="for torch.compile")
def test_own_code_stays_in_one_graph_and_reads_the_weights_of_the_moment():
    class Centred(kl.Layer):
        def build(self, shape):
            self.gain = self.add_weight(shape=(4,))

        def call(self, x):
            return (x - ko.mean(x, 1, keepdims=True)) * self.gain

    model, sequences, mask = model_of(Centred()), floats([5, 2], 4), real_steps([5, 2], 6)
    ours = converted(model, value=0)
    function = compiled(lambda x: ours(x), "compile")
    for gain in 1, 3:
        model.set_weights([np.full(4, gain)])
        y = numpy(function(tensor(pad(sequences, mask))))
        expected = np.concatenate([gain * (x - x.mean(0)) for x in sequences])
        np.testing.assert_allclose(y[mask], expected, atol=1e-5)


@only("torch")
@pytest.mark.skipif(not STATIC_COMPILER, reason="the graph breaks before that layer")
def test_code_that_cannot_be_part_of_one_graph_is_named():
    ours = converted(model_of(layer_of(lambda _, x: ko.sort(x, 1))), value=0)
    with pytest.raises(Exception, match="own has code without a rule"):
        compiled(ours, "compile")(tensor(pad(floats([2, 3], 4), real_steps([2, 3], 3))))
