"""Finds and runs the compilers."""

import contextlib
import ctypes
import dataclasses
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from keras_seqops.kernels._cache import Unavailable


@dataclasses.dataclass(frozen=True)
class Cuda:
    nvcc: str
    version: str
    architectures: list[int]

    @property
    def flags(self) -> list[str]:
        """Machine code for each architecture, and PTX of the newest for GPUs yet to come."""
        newest = self.architectures[-1]
        return [
            *(f"-gencode=arch=compute_{number},code=sm_{number}" for number in self.architectures),
            f"-gencode=arch=compute_{newest},code=compute_{newest}",
        ]

    @property
    def library_folder(self) -> Path:
        """Where NVIDIA's PyPI packages keep the runtime; their nvcc does not look there."""
        return Path(self.nvcc).parent.parent / "lib"


def run(command: Sequence[object]) -> str:
    words = [str(word) for word in command]
    result = subprocess.run(words, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode != 0:
        output = (result.stdout + result.stderr).strip()[-2000:]
        raise Unavailable(f"`{shlex.join(words)}` ended with status {result.returncode}:\n{output}")
    return result.stdout


def find_cxx() -> list[str]:
    command = shlex.split(os.environ.get("CXX") or "g++")
    if not shutil.which(command[0]):
        raise Unavailable(f"No C++ compiler: `{command[0]}` was not found. Install g++ or set CXX.")
    return command


def find_cuda(architectures: Sequence[int]) -> Cuda:
    """Targets `architectures`, or else the GPUs present, or else the oldest that nvcc knows.

    Of the toolkit on `PATH` and the `cuda` extra, it takes the one that suits this machine better.
    """
    names = [os.environ["CUDACXX"]] if os.environ.get("CUDACXX") else ["nvcc", *_packaged_nvccs()]
    gpus, usable = [] if architectures else _gpus_present(), []
    problem = Unavailable(
        "nvcc was not found. Install the `cuda` extra or a CUDA toolkit, or set CUDACXX."
    )
    for nvcc in filter(None, map(shutil.which, names)):
        try:
            usable.append(_configure(nvcc, architectures, gpus))
        except Unavailable as unsuitable:
            problem = unsuitable
    if not usable:
        raise problem
    driver = _driver_major()

    def merit(cuda: Cuda) -> tuple[bool, ...]:
        major = int(cuda.version.partition(".")[0])
        # Before CUDA 12, nvcc lacks the launch call that we use.
        return major >= 12, driver is None or major <= driver, set(gpus) <= set(cuda.architectures)

    return max(usable, key=merit)


def _configure(nvcc: str, architectures: Sequence[int], gpus: Sequence[int]) -> Cuda:
    version = "".join(re.findall(r"release ([\d.]+)", run([nvcc, "--version"])))
    known = {int(n) for n in re.findall(r"compute_(\d+)$", run([nvcc, "--list-gpu-arch"]), re.M)}
    wanted = set(architectures) or {
        max((number for number in known if number <= gpu), default=gpu) for gpu in gpus
    }
    if not version or not known or wanted - known:
        raise Unavailable(
            f"nvcc {version} builds for architectures {sorted(known)}, not for "
            f"{sorted(wanted - known)}. Set CUDACXX to another nvcc."
        )
    return Cuda(nvcc, version, sorted(wanted or [min(known)]))


def _packaged_nvccs() -> list[str]:
    spec = importlib.util.find_spec("nvidia")
    folders = (spec and spec.submodule_search_locations) or []
    found = [path for folder in folders for path in Path(folder).glob("cu[0-9]*/bin/nvcc")]
    return sorted(map(str, found), reverse=True)


def _driver_major() -> int | None:
    """The newest major version of CUDA that the driver runs."""
    version = ctypes.c_int()
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000 or None


def _gpus_present() -> list[int]:
    try:
        listing = run(["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"])
    except (OSError, Unavailable):
        return []
    return [int(major + minor) for major, minor in re.findall(r"(\d+)\.(\d)", listing)]
