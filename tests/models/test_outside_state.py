"""Code may read and write Python state anywhere: a change is noticed, and reading leaves none."""

import collections
import contextvars
import dataclasses
import functools
import os
import queue
import random
import threading
import types
import weakref

import keras
import numpy as np
import pytest
from keras import ops as ko

from tests.frameworks import numpy, once_per_backend, only, reads_ops, tensor
from tests.models.alone import floats, pad, real_steps
from tests.models.test_architectures import converted
from tests.models.test_own_code import layer_of, model_of, ways

pytestmark = [reads_ops, once_per_backend]

SEQUENCES = floats([5, 9], 4)
PADDED = pad(SEQUENCES, real_steps([5, 9], 10))


def centred_if(is_on):
    return layer_of(lambda _, x: x - ko.mean(x, 1, keepdims=True) if is_on() else x * 1)


def assert_result(model, is_centred):
    for x, y in zip(SEQUENCES, numpy(model(tensor(PADDED))), strict=True):
        np.testing.assert_allclose(y[: len(x)], x - is_centred * x.mean(0), atol=1e-5)


def module_with(code):
    module = types.ModuleType("of_the_user")
    exec(code, vars(module))
    return module


@dataclasses.dataclass(slots=True)
class Slotted:
    on: bool = False


def set_on(x):
    x.on = True


def helper():
    class Helper:
        on = False

        def __init__(self):
            self.was_on = self.on

        def __call__(self):
            return self.on

    return Helper


KEPT = helper()()
# What makes the state, reads it and changes it.
STATES = {
    "deep": (
        lambda: [[[[[[False]]]]]],
        lambda x: x[0][0][0][0][0][-1],
        lambda x: x[0][0][0][0][0].append(True),
    ),
    "large dict": (
        lambda: dict.fromkeys(range(999), False),
        lambda x: x[5],
        lambda x: x.update({5: True}),
    ),
    "large array": (lambda: np.zeros(2**15), lambda x: x[5], lambda x: x.fill(1)),
    "deque": (lambda: collections.deque([0]), lambda x: x[-1], lambda x: x.append(1)),
    "dict with dots": (
        lambda: type("Config", (dict,), {"__getattr__": dict.__getitem__})(on=False),
        lambda x: x.on,
        lambda x: x.update(on=True),
    ),
    "weak reference": (
        lambda: weakref.ref(KEPT),
        lambda x: x().on,
        lambda x: set_on(x()),
    ),
    "slots": (Slotted, lambda x: x.on, set_on),
    "by a made name": (lambda: helper()(), lambda x: getattr(x, "no"[::-1]), set_on),
    "class of a helper": (lambda: helper()(), lambda x: x(), lambda x: set_on(type(x))),
    "helper that is made anew": (helper, lambda x: x().was_on, set_on),
    "global of another module": (
        lambda: module_with("on = False\ndef read(): return on"),
        lambda x: x.read(),
        set_on,
    ),
    "replaced function": (
        lambda: module_with("def read(): return False"),
        lambda x: x.read(),
        lambda x: setattr(x, "read", lambda: True),
    ),
    "environ": (lambda: os, lambda x: x.environ.get("MIX"), lambda x: x.environ.update(MIX="1")),
    "getenv": (dict, lambda _: os.getenv("MIX"), lambda _: os.environ.update(MIX="1")),
    "context": (lambda: contextvars.ContextVar("x"), lambda x: x.get(0), lambda x: x.set(1)),
    "thread": (threading.local, lambda x: getattr(x, "on", False), set_on),
    "event": (threading.Event, lambda x: x.is_set(), lambda x: x.set()),
    "callback": (
        lambda: type("Own", (keras.callbacks.Callback,), {"on": False})(),
        lambda x: x.on,
        set_on,
    ),
}


@pytest.mark.sample(5)
@pytest.mark.parametrize("name", STATES)
def test_a_change_that_turns_the_mixing_on(name, monkeypatch):
    monkeypatch.setenv("MIX", "")
    make, read, change = STATES[name]
    state = make()
    ours = converted(model_of(centred_if(lambda: read(state))), value=0)
    assert_result(ours, False)
    assert ways(ours) == {"own": "packed"}
    change(state)
    assert_result(ours, True)


def test_a_method_that_is_replaced_on_the_class():
    ours = converted(model_of(layer := centred_if(lambda: False)), value=0)
    assert_result(ours, False)
    type(layer).call = type(centred_if(lambda: True)).call
    assert_result(ours, True)


@pytest.mark.parametrize("source", [random, np.random, random.Random(), np.random.RandomState()])
def test_a_rare_draw_in_python(source):
    """As for an augmentation. Both sequences have one length, so that they share the draw."""
    source.seed(1)
    ours = converted(model_of(centred_if(lambda: source.random() < 0.01)), value=0)
    x = pad([y[:5] for y in SEQUENCES], real_steps([5, 5], 7))
    ours(tensor(x))
    assert ways(ours) == {"own": "alone"}
    source.seed(next(i for i in range(10**4) if source.seed(i) or source.random() < 0.01))
    expected = x[:, :5] - x[:, :5].mean(1, keepdims=True)
    np.testing.assert_allclose(numpy(ours(tensor(x)))[:, :5], expected, atol=1e-5)


def test_a_draw_in_training_leaves_inference_packed():
    class Augments(keras.layers.Layer):
        def call(self, x, training=False):
            return ko.flip(x, 1) if training and random.random() < 0.01 else x * 2

    assert ways(converted(model_of(Augments(name="own")), value=0)) == {"own": "packed"}


def test_state_that_the_code_does_not_name_costs_no_reading():
    trainer = helper()()
    ours = converted(model_of(centred_if(lambda: trainer.on)), value=0)
    found = set()
    for trainer.progress in range(3):
        assert_result(ours, False)
        found |= {step.evidence for step in ours._runner().conversion.plan_for(None).fallbacks}
    assert len(found) == 1


def test_reading_leaves_nothing_in_what_the_code_writes_to():
    log, totals, counts, last = [], types.SimpleNamespace(calls=0), np.zeros(2), None

    def call(self, x):
        nonlocal last
        log.append(last := x)
        totals.calls += 1
        counts[0] += 1
        self.helper.keys = x
        return 2 * x

    layer = layer_of(call)
    layer.helper = helper()()
    converted(model_of(layer), value=0)
    assert (log, totals.calls, counts[0], last) == ([], 0, 0, None)
    assert not hasattr(layer.helper, "keys")


def test_an_interrupt_leaves_nothing_either():
    log = []

    def call(_, x):
        log.append(x)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        converted(model_of(layer_of(call)), value=0)
    assert not log


def test_a_global_counter_counts_each_call_once():
    module = module_with(
        "count = 0\ndef is_late():\n  global count\n  count += 1\n  return count > 2"
    )
    ours = converted(model_of(centred_if(lambda: module.is_late())), value=0)
    for _ in range(2):
        assert_result(ours, False)
    assert module.count == 2
    assert_result(ours, True)


@pytest.mark.parametrize("kind", ["dict", "functools"])
def test_a_cache_keeps_no_tensor_of_a_reading(kind):
    cache = {}

    def in_a_dict(n):
        if n not in cache:
            cache[n] = ko.cast(ko.arange(n), "float32")
        return cache[n]

    in_functools = functools.cache(lambda n: ko.cast(ko.arange(n), "float32"))
    table = in_a_dict if kind == "dict" else in_functools
    ours = converted(model_of(layer_of(lambda _, x: x + table(4))), value=0)
    assert ways(ours) == {"own": "packed"}
    np.testing.assert_allclose(numpy(ours(tensor(PADDED)))[0, :5], SEQUENCES[0] + np.arange(4))


@only("torch")
@pytest.mark.parametrize("size", [1, 2**15])
@pytest.mark.parametrize("is_frozen_weight", [False, True])
def test_a_tensor_of_a_torch_module_that_is_written_to(size, is_frozen_weight):
    import torch

    class Gated(torch.nn.Module):
        def __init__(self):
            super().__init__()
            if is_frozen_weight:
                self.gate = torch.nn.Parameter(torch.zeros(size), requires_grad=False)
            else:
                self.register_buffer("gate", torch.zeros(size))

        def forward(self, x):
            return x - self.gate[0] * x.mean(1, keepdim=True)

    wrapper = keras.layers.TorchModuleWrapper(module := Gated(), output_shape=(None, None, 4))
    ours = converted(model_of(wrapper), value=0)
    assert_result(ours, False)
    module.load_state_dict({"gate": torch.ones(size)})
    assert_result(ours, True)


def test_a_cache_that_is_filled_once_is_not_read_in_each_call():
    cache, calls = {}, queue.SimpleQueue()

    def call(_, x):
        calls.put(None)
        return x * cache.setdefault("scale", 1)

    ours = converted(model_of(layer_of(call)), value=0)
    for _ in range(2):
        assert_result(ours, False)
    before = calls.qsize()
    assert_result(ours, False)
    assert calls.qsize() == before + 1


def test_state_that_leads_on_and_on():
    chain = None
    for _ in range(5000):
        chain = [chain]
    ours = converted(model_of(centred_if(lambda: not chain)), value=0)
    assert_result(ours, False)
