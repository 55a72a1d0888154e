import ctypes
import itertools
import subprocess

import pytest

from keras_seqops.kernels import _abi
from keras_seqops.kernels._cache import SOURCES
from keras_seqops.kernels._library import load
from tests.frameworks import BACKEND
from tests.kernels.emulation import COMPILE
from tests.kernels.guarded import guarded_copy

EMULATED = pytest.param("emulated CUDA", marks=pytest.mark.slow)


@pytest.fixture(scope="session")
def emulated_library(tmp_path_factory):
    path = tmp_path_factory.mktemp("emulator") / "cuda.so"
    subprocess.run([*COMPILE, "-shared", SOURCES / "cuda.cu", "-o", path], check=True)
    return ctypes.CDLL(str(path))


@pytest.fixture
def emulated_cuda(emulated_library, monkeypatch):
    """Puts the emulated CUDA kernels in the place of torch's CPU kernels."""
    for family in _abi.FAMILIES:
        name = _abi.entry_name(family)
        entry, scratch = (emulated_library[f"seqops_cuda_{name}{end}"] for end in ("", "_scratch"))
        scratch.restype = ctypes.c_int64
        monkeypatch.setitem(load("torch").entries, ("cpu", family), (entry, scratch))


@pytest.fixture(params=["native", EMULATED] if BACKEND == "torch" else ["native"])
def device(request, monkeypatch):
    """On torch, the kernels get fenced and dirty buffers, and can be the emulated CUDA ones."""
    if BACKEND != "torch":
        return
    import torch

    from keras_seqops.kernels._torch import _Memory

    if torch.cuda.is_available():
        if request.param != "native":
            pytest.skip("there is a real GPU")
        return
    if request.param != "native":
        request.getfixturevalue("emulated_cuda")
    allocate, address, turns = _Memory.allocate, _Memory.address, itertools.count()

    def fenced(memory, x):
        if x.numel() == 0:
            return x
        if not hasattr(memory, "at_end"):
            memory.at_end = next(turns) % 3 > 0
        data = x.detach().resolve_neg().contiguous().view(-1).view(torch.uint8).numpy()
        return torch.from_numpy(guarded_copy(data, memory.at_end)).view(x.dtype).view(x.shape)

    def dirty(memory, shape, dtype):
        x = allocate(memory, shape, dtype)
        x.view(-1).view(torch.uint8).fill_(0xA5)
        memory._alive.append(fenced(memory, x))
        return memory._alive[-1]

    def fenced_address(memory, x):
        # Two layouts that share a tensor must go on sharing it.
        copies = vars(memory).setdefault("copies", {})
        return address(memory, copies.setdefault(id(x), fenced(memory, x)))

    monkeypatch.setattr(_Memory, "allocate", dirty)
    monkeypatch.setattr(_Memory, "address", fenced_address)
