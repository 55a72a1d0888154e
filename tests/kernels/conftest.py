import ctypes
import itertools
import subprocess
from pathlib import Path

import numpy as np
import pytest

from keras_seqops.kernels._cache import SOURCES
from tests.frameworks import BACKEND
from tests.kernels.guarded import guarded_copy


@pytest.fixture(scope="session")
def emulated_cuda(tmp_path_factory):
    """The CUDA source, compiled by g++. A misaligned access or an overflow aborts."""
    library = tmp_path_factory.mktemp("emulator") / "cuda.so"
    checks = ["-fsanitize=alignment,bounds,signed-integer-overflow", "-fno-sanitize-recover"]
    command = ["g++", "-std=c++17", "-Og", "-fPIC", "-shared", *checks, "-o", library]
    emulator = Path(__file__).parent / "emulator"
    subprocess.run([*command, "-I", emulator, "-x", "c++", SOURCES / "cuda.cu"], check=True)
    function = ctypes.CDLL(str(library)).seqops_run_cuda
    function.restype = ctypes.c_int64
    return function


@pytest.fixture(params=["native", "emulated CUDA"] if BACKEND == "torch" else ["native"])
def device(request, monkeypatch):
    """On torch, the kernels get fenced and dirty buffers, and can be the emulated CUDA ones."""
    if BACKEND != "torch":
        return
    import torch

    from keras_seqops.kernels import _torch

    if torch.cuda.is_available():
        if request.param != "native":
            pytest.skip("there is a real GPU")
        return
    if request.param != "native":
        function = request.getfixturevalue("emulated_cuda")
        monkeypatch.setattr(_torch, "_device", lambda x: (function, 0, 0))
    launch, calls = _torch._launch, itertools.count()

    def fenced(x, at_end):
        if x is None or x.numel() == 0:
            return x
        data = x.detach().contiguous().view(-1).view(torch.uint8).numpy()
        return torch.from_numpy(guarded_copy(data, at_end)).view(x.dtype).view(x.shape)

    def fenced_launch(plan, x, other):
        at_end = next(calls) % 3 > 0

        def dirty(shape, dtype, device):
            ones = torch.full(np.atleast_1d(shape).tolist(), 1, dtype=dtype)
            ones.view(-1).view(torch.uint8).fill_(0xA5)
            return fenced(ones, at_end)

        source = plan.source._replace(tensor=fenced(plan.source.tensor, at_end))
        same = plan.source.tensor is plan.target.tensor
        target = plan.target._replace(
            tensor=source.tensor if same else fenced(plan.target.tensor, at_end)
        )
        with monkeypatch.context() as patch:
            patch.setattr(torch, "empty", dirty)
            plan = plan._replace(source=source, target=target)
            return launch(plan, fenced(x, at_end), fenced(other, at_end))

    monkeypatch.setattr(_torch, "_launch", fenced_launch)
