"""What was read holds for equal code with equal settings, and for nothing that only looks equal."""

import functools
import importlib

import keras
import numpy as np
import pytest
from keras import layers as kl
from keras import ops as ko

from keras_seqops._models.fallback import identity
from tests.frameworks import BACKEND, show, tensor
from tests.models import misbehaving as own
from tests.models.alone import randomize
from tests.models.test_architectures import converted
from tests.models.test_own_code import assert_alone, model_of

pytestmark = pytest.mark.sample(3)


class Holds(own.Own):
    def __init__(self, held, use):
        super().__init__()
        self.held, self.use = held, use

    def call(self, x):
        return self.use(self.held, x)


class Sums:
    def __init__(self, axis):
        self.axis = axis

    def of(self, x):
        return centered(x, self.axis)


class WithSlots:
    __slots__ = ("axis",)

    def __init__(self, axis):
        self.axis = axis


def centered(x, axis):
    return x - ko.mean(x, axis, keepdims=True)


def calls(function, x):
    return function(x)


def closing_over(function):
    return kl.Lambda(lambda x: function(x), lambda shape: shape)


def with_a_log(axis):
    log = []
    return kl.Lambda(lambda x: log.append(1) or centered(x, axis), lambda shape: shape)


def counting(held, x):
    held["calls"] += 1
    return centered(x, held["axis"])


def convolution(axis):
    layer = kl.Conv1D(4, 1 if axis == 2 else 3, padding="same")
    layer.build((None, None, 4))
    return layer


def with_both_parts(axis):
    parts = [convolution(2), convolution(1)]
    return Holds([*parts, parts[2 - axis]], lambda held, x: held[2](x))


class ReadsItsName(own.Own):
    def call(self, x):
        return centered(x, int(self.name[-1]))


LOOK_ALIKES = {
    "partial": lambda axis: Holds(functools.partial(centered, axis=axis), calls),
    "method": lambda axis: Holds(Sums(axis).of, calls),
    "slots": lambda axis: Holds(WithSlots(axis), lambda held, x: centered(x, held.axis)),
    "deep": lambda axis: Holds([[[[axis]]]], lambda held, x: centered(x, held[0][0][0][0])),
    "long": lambda axis: Holds([axis] * 300, lambda held, x: centered(x, held[0])),
    "closed-over function": lambda axis: closing_over(
        {2: lambda x: centered(x, 2), 1: lambda x: centered(x, 1)}[axis]
    ),
    "closed-over layer": lambda axis: closing_over(convolution(axis)),
    "beside a log": with_a_log,
    "which part": with_both_parts,
    "large array": lambda axis: Holds(
        np.r_[0, axis, [0] * 2**15], lambda held, x: centered(x, held[1].item())
    ),
    "its own name": lambda axis: ReadsItsName(name=f"axis_{axis}"),
    "graph": lambda axis: Holds(model_of(lambda x: centered(x, axis)), calls),
    "beside a counter": lambda axis: Holds({"axis": axis, "calls": 0}, counting),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_the_second_of_two_mixes_steps(name):
    model = randomize(model_of(kl.Dense(4), *map(LOOK_ALIKES[name], (2, 1))))
    assert_alone(converted(model, value=0), model, training=False)


def test_equal_blocks_are_read_once(monkeypatch):
    def block():
        inner = keras.Sequential([kl.Dense(4, "gelu"), kl.Dropout(0.1), kl.LayerNormalization()])
        return Holds({"axis": 2, "calls": 0, "inner": inner}, use)

    def use(held, x):
        return held["inner"](counting(held, x))

    probed, evidence = [], identity.Evidence
    monkeypatch.setattr(identity, "Evidence", lambda *a: probed.append(a) or evidence(*a))
    blocks = [block() for _ in range(3)]
    for each in blocks:
        each.held["inner"].build((None, None, 4))
    ours = converted(model := model_of(kl.Dense(4), *blocks), value=0)
    assert_alone(ours, model, training=False)
    assert len({region.name for region, *_ in probed}) == 1
    probed.clear()
    assert_alone(ours, model, training=False)
    assert not probed


class Config:
    axis = 2


IN_A_LAMBDA = IN_A_PROPERTY = 2


class ReadsFromAfar(own.Own):
    options = {"axis": 2}  # noqa: RUF012

    @property
    def axis(self):
        return IN_A_PROPERTY

    def call(self, x):
        axes = Config.axis, self.options["axis"], self.axis, (lambda: IN_A_LAMBDA)()
        return centered(x, min(*axes, 1 if self.training else 2))


@pytest.mark.parametrize("name", ["class", "dict", "IN_A_LAMBDA", "IN_A_PROPERTY", "training"])
def test_a_setting_changes_elsewhere(name, monkeypatch):
    layer = ReadsFromAfar()
    layer.training = False
    ours = converted(model := model_of(layer), value=0)
    assert_alone(ours, model, training=False)
    if name == "class":
        monkeypatch.setattr(Config, "axis", 1)
    elif name == "training":
        layer.training = True
    elif name == "dict":
        monkeypatch.setitem(ReadsFromAfar.options, "axis", 1)
    else:
        monkeypatch.setitem(globals(), name, 1)
    assert_alone(ours, model, training=False)


def test_a_setting_whose_values_cannot_be_read():
    if BACKEND == "torch":
        held = tensor(np.eye(2)).to_sparse()
    elif BACKEND == "jax":
        held = importlib.import_module("jax").random.key(0)
    else:
        held = pytest.importorskip("tensorflow").sparse.eye(2)
    model = model_of(Holds(held, lambda _, x: centered(x, 1)))
    assert_alone(converted(model, value=0), model, training=False)


def test_what_a_model_keeps_of_each_batch_is_no_setting(monkeypatch):
    class Keeps(keras.Model):
        def call(self, x):
            return x * 2

    model, x = converted(Keeps(), value=0, inplace=True), np.float32([[[1], [0]], [[2], [3]]])
    model(x)
    monkeypatch.delattr(identity, "Evidence")
    model.last_loss = tensor(np.float32(0.5))
    assert show(model(x)) == [[[2], [0]], [[4], [6]]]
