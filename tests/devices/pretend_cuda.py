"""A pytest plugin that makes torch's CPU build act as if it had a CUDA device, with real values.

All data lies on the CPU. Memory that a machine with a GPU would hold on the host is tagged, and all
other memory reports `cuda:0`. A test fails on a mix of the two, on a lookup out of range, which
ends a CUDA process even if it is caught, and on a wait of ours that `WAITS` does not list.
"""

import os
import sys
import threading
import traceback
import types

os.environ.update(KERAS_BACKEND="torch", KERAS_TORCH_DEVICE="cuda", KERAS_SEQOPS_KERNELS="off")

import pytest
import torch
import torch._dynamo  # whose import makes tensors
from torch.utils import checkpoint
from torch.utils._pytree import tree_leaves

from tests.devices.waits import WAITS

_READS = {"item", "tolist", "__int__", "__bool__", "__index__", "__float__"}
_SIZED_BY_VALUES = {"nonzero", "argwhere", "unique", "masked_select", "bincount"}
_LOOKUPS = {"embedding", "index_select", "gather", "take", "take_along_dim", "one_hot"}
_LOOKUPS |= {"__getitem__", "__setitem__", "scatter", "scatter_", "scatter_add", "index_put_"}
# These take the shape of a tensor, or a part that belongs on the host.
_MAY_MIX = {"copy_", "__getitem__", "__setitem__", "__set__", "backward", "grad", "tensor_split"}
_MAY_MIX |= {"view_as", "expand_as", "reshape_as", "_has_compatible_shallow_copy_type"}
_TAKE_BATCH_SIZES = {"lstm", "gru", "rnn_tanh"}
_ON_DEVICE = {"device": torch.device("cuda", 0), "is_cuda": True, "is_cpu": False}

faults: list[str] = []
waits: list[str | None] = []  # the place in our code of each, or None


def _memory(x):
    try:
        return x.untyped_storage()
    except (NotImplementedError, RuntimeError):  # sparse, or wrapped by a transform
        return None


def _place(x):
    return "meta" if x.is_meta else "cpu" if hasattr(_memory(x), "on_host") else "cuda"


def _on_host(results):
    for x in tree_leaves(results):
        if isinstance(x, torch.Tensor) and not x.is_meta and _memory(x) is not None:
            _memory(x).on_host = True
    return results


def _our_caller():
    """None if a layer of Keras's or a test is nearer, whose waits the stock model has too."""
    frame = sys._getframe()
    while frame := frame.f_back:
        module = frame.f_globals.get("__name__", "")
        is_helper = module in (__name__, "keras_seqops._backends.torch.tracing")
        is_helper |= frame.f_code.co_name == "__torch_function__"
        if is_helper or module.startswith(
            ("torch", "keras.src.ops", "keras.src.backend", "optree")
        ):
            if module.endswith((".random", ".trainer")):
                return None
        elif module.startswith("keras_seqops"):
            return f"{module.removeprefix('keras_seqops.')}.{frame.f_code.co_name}"
        elif not module.startswith(("keras.src.tree", "keras.src.utils")):
            return None


def _wait():
    waits.append(place := _our_caller())
    callers = (
        f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"
        for frame, _ in traceback.walk_stack(sys._getframe())
    )
    if place and not any(x.removeprefix("keras_seqops.").startswith(tuple(WAITS)) for x in callers):
        faults.append(f"{place} waits for the device")


def _fail(kind, message):
    faults.append(f"{message}, in {_our_caller()}")
    raise kind(message)


def _moved(name, args, kwargs):
    """The kind of device that a call names, and its arguments for the CPU."""
    target = None
    if kwargs.get("device") is not None:
        target = torch.device(kwargs["device"] if kwargs["device"] != 0 else "cuda").type
        kwargs = {**kwargs, "device": "cpu" if target == "cuda" else target}
    if name in ("to", "type_as") and len(args) > 1:
        if isinstance(args[1], (str, torch.device)):
            target = torch.device(args[1]).type
            args = (args[0], "cpu" if target == "cuda" else target, *args[2:])
        elif isinstance(args[1], torch.Tensor):
            target = _place(args[1])
    return target, args, kwargs


class Device(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, kinds, args=(), kwargs=None):
        if not all(issubclass(kind, torch.Tensor) for kind in kinds):
            return NotImplemented  # a Keras variable unwraps itself, and calls again
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__get__":
            attribute = getattr(function.__self__, "__name__", "")
            is_ours = attribute in _ON_DEVICE and _place(args[0]) == "cuda"
            return _ON_DEVICE[attribute] if is_ours else function(*args)
        if name == "device":
            return function(*args, **kwargs)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        places = [_place(x) for x in tensors]
        source = places[0] if places else "cpu"
        if name in ("numpy", "__array__") and source == "cuda":
            if not kwargs.get("force"):
                _fail(TypeError, "can't convert cuda:0 device type tensor to numpy")
            _wait()
            return function(*args, **kwargs).copy()
        is_by_mask = name == "__getitem__" and any(x.dtype is torch.bool for x in tensors[1:])
        if source == "cuda" and (name in _READS | _SIZED_BY_VALUES or is_by_mask):
            _wait()
        if name in ("cpu", "cuda"):
            target, function, args, kwargs = name, lambda x: x, args[:1], {}
        else:
            target, args, kwargs = _moved(name, args, kwargs)
        if target is None:
            self._require_one_device(name, tensors, places)
        results = self._run(name, function, args, kwargs, tensors)
        if target in ("cpu", "cuda") and isinstance(results, torch.Tensor):
            if source == "cuda" != target:
                _wait()
            results = results if source == target else results.clone()
            return _on_host(results) if target == "cpu" else results
        is_on_host = set(places) <= {"cpu"} and name not in ("backward", "grad")
        return _on_host(results) if is_on_host else results

    def _require_one_device(self, name, tensors, places):
        if name in _TAKE_BATCH_SIZES and tensors[1].dtype is torch.int64:
            if places[1] != "cpu":
                _fail(RuntimeError, "batch_sizes tensor should be on CPU")
            tensors, places = [tensors[0], *tensors[2:]], [places[0], *places[2:]]
        found = {
            place for x, place in zip(tensors, places, strict=True) if x.ndim or place != "cpu"
        }
        may_mix = name in _MAY_MIX and (name, places[0]) != ("__getitem__", "cpu")
        if {"cpu", "cuda"} <= found and not may_mix:
            _fail(RuntimeError, f"Expected all tensors to be on the same device ({name})")

    def _run(self, name, function, args, kwargs, tensors):
        try:
            return function(*args, **kwargs)
        except (IndexError, RuntimeError) as error:
            indices = [x for x in tensors if x.ndim and not x.is_floating_point()]
            is_beyond = any(text in str(error) for text in ("out of", "Class values"))
            if name in _LOOKUPS and is_beyond and "cuda" in map(_place, indices):
                faults.append(f"{name} looks up out of range, in {_our_caller()}")
            raise


def _on_device(function):
    """A mode holds for one thread, and is off within a call that it handles."""

    def wrapper(*args, **kwargs):
        with Device():
            return function(*args, **kwargs)

    return wrapper


def _install():
    from_numpy = torch.from_numpy

    def tagged(array):
        with torch._C.DisableTorchFunction():
            return _on_host(from_numpy(array))

    torch.from_numpy = tagged
    torch.autograd._engine_run_backward = _on_device(torch.autograd._engine_run_backward)
    # It would compare the devices that it sees within the mode and outside it.
    checkpoint._allowed_determinism_checks_to_fns["default"] = lambda _: None
    threading.Thread.run = _on_device(threading.Thread.run)

    from keras.src.backend.torch import random, rnn

    rnn._is_cuda_cudnn_available = lambda: True
    random.torch = types.SimpleNamespace(**vars(torch))
    random.torch.Generator = lambda device=None: torch.Generator()
    Device().__enter__()


_install()


@pytest.fixture(autouse=True)
def no_fault_of_the_device():
    faults.clear()
    waits.clear()
    yield
    if faults:
        pytest.fail("\n".join(sorted(set(faults))), pytrace=False)
