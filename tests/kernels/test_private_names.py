"""Private names of a framework stand in one module, and losing any leaves the portable path."""

import importlib
import pkgutil
import re

import pytest

from keras_seqops import kernels, ops
from tests import cases
from tests.frameworks import BACKEND, assert_same, compiled_vjp, needs_kernels, only, tensor
from tests.processes import ROOT

_FUNC_GRAPH = "tensorflow.python.framework.func_graph:FuncGraph"
# The owner, the name, and whether the kernels still run without it.
NAMES = {
    "tensorflow": [
        ("tensorflow:__internal__", "get_enclosing_xla_context", False),
        (_FUNC_GRAPH, "mark_as_unsaveable", False),
        (_FUNC_GRAPH, "outer_graph", True),
    ],
    "torch": [
        ("torch._C", "_are_functorch_transforms_active", False),
        ("torch._C", "_len_torch_dispatch_stack", False),
        ("torch.utils._python_dispatch", "is_in_torch_dispatch_mode", False),
        ("torch", "_lazy_clone", True),
    ],
}


def test_no_other_module_uses_a_private_name():
    private = re.compile(
        r"\b(tf|tensorflow|torch|jax|keras|forward_ad)(\.\w+)*\.(_[a-zA-Z]|__internal__|src\b|python\b)"
        r"|\b(tf2xla|EagerTensor|_keras_mask|_inbound_nodes|_keras_history)\b"
    )
    users = {
        path.name
        for path in (ROOT / "keras_seqops").rglob("*.py")
        if private.search(path.read_text())
    }
    assert users == {"private.py"}


class Without:
    """An object, less one attribute. The framework itself still needs the real one."""

    def __init__(self, real, owner, name):
        self._parts = real, owner, name

    def __getattr__(self, attribute):
        real, owner, name = self._parts
        if attribute == name and (real is owner or isinstance(owner, type)):
            raise AttributeError(name)
        found = getattr(real, attribute)
        if attribute == "get_default_graph":
            return lambda: Without(found(), owner, name)
        return Without(found, owner, name) if isinstance(found, type(re)) else found


@needs_kernels
@pytest.mark.parametrize("mode", ["off", "always"])
@pytest.mark.parametrize(("owner", "name", "still_run"), NAMES.get(BACKEND, []))
def test_without_a_private_name(owner, name, still_run, mode, monkeypatch, kernel_calls):
    owner = pkgutil.resolve_name(owner)
    assert hasattr(owner, name)
    private = importlib.import_module(f"keras_seqops._backends.{BACKEND}.private")
    alias = {"tensorflow": "tf"}.get(BACKEND, BACKEND)
    monkeypatch.setattr(private, alias, Without(getattr(private, alias), owner, name))
    compiler = "graph" if BACKEND == "tensorflow" else "eager"
    for op in "sequence_softmax", "sequence_pool", "unpack":
        case = cases.draw(op, "offsets", 3)
        cotangent = case.cotangent()
        with kernels.use(mode):
            result, gradient = compiled_vjp(
                lambda x, tensors, case=case: case.call(ops, x, tensors),
                compiler,
                *tensor([case.x, cotangent, case.tensors]),
            )
        assert_same(result, case.expected(), case.tolerance)
        assert_same(gradient, case.expected_gradient(cotangent), 1e-5)
    assert (kernel_calls() > 0) == (still_run and mode == "always")


@only("tensorflow")
def test_a_branch_of_a_keras_step_is_known_as_one():
    import tensorflow as tf

    from keras_seqops._backends.tensorflow import private

    seen = []

    def look(x):
        seen.append(private.in_keras_step())
        return x

    def one_step_on_data(x):
        return tf.cond(x > 0, lambda: look(x), lambda: x)

    tf.function(one_step_on_data)(tf.constant(1))
    tf.function(look)(tf.constant(1))
    assert seen == [True, False]


@only("jax")
def test_without_jax_s_private_names_an_overflow_goes_unreported():
    from keras_seqops._backends.jax import private

    assert private.runs_here_on_one_cpu(object()) is False
