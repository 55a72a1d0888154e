"""Loads a built library, and says on which devices it can run."""

import ctypes
import functools
import itertools
from typing import Any, Literal, NamedTuple

from keras_seqops.kernels import _abi
from keras_seqops.kernels._cache import REBUILD, Unavailable, target_for

Device = Literal["cpu", "cuda"]
_INSUFFICIENT_DRIVER = 35  # cudaError_t


class Gpu(NamedTuple):
    name: str
    capability: int  # 90 for 9.0
    driver_cuda: tuple[int, int]  # the newest CUDA that its driver runs


class Library:
    def __init__(self, framework: str) -> None:
        target = target_for(framework)
        self.framework, self.manifest = framework, target.read()
        self.takes_cuda = target.takes_cuda
        self.path = target.folder / self.manifest.library
        try:
            if framework == "tensorflow":
                import tensorflow as tf

                try:
                    self.ops = tf.load_op_library(str(self.path))
                except tf.errors.OpError as error:
                    raise OSError(error.message) from error
            self.core = ctypes.CDLL(str(self.path))
        except OSError as error:
            raise Unavailable(
                f"The library does not load: {error}. Delete {target.folder}. {REBUILD}"
            ) from error
        devices = ("cpu", "cuda") if self.manifest.architectures else ("cpu",)
        # For each device and family: its entry, and its query for scratch.
        self.entries = {
            (device, family): (
                self._function(f"{device}_{_abi.entry_name(family)}", ctypes.c_int),
                self._function(f"{device}_{_abi.entry_name(family)}_scratch", ctypes.c_int64),
            )
            for device in devices
            for family in _abi.FAMILIES
        }
        self.on_cpu = {
            family: self._function(f"cpu_{_abi.entry_name(family)}", ctypes.c_int)
            for family in _abi.CPU_FAMILIES
        }

    def _function(self, name: str, result: Any) -> Any:
        function = self.core[f"seqops_{name}"]
        function.restype = result
        return function

    def calls(self, device: Device) -> int:
        """How many kernel calls have run in this process."""
        return self._function(f"{device}_calls", ctypes.c_int64)()

    def cuda_error(self, code: int) -> str:
        return self._function("cuda_error", ctypes.c_char_p)(code).decode()

    @functools.cached_property
    def gpus(self) -> list[Gpu]:
        """Those that the driver shows, in its order. A framework may see fewer."""
        if not self.manifest.architectures:
            return []
        described = map(self._describe, itertools.count())
        return [gpu for _, gpu in itertools.takewhile(lambda pair: pair[0] == 0, described)]

    @functools.cached_property
    def gpu_problem(self) -> str | None:
        """Why the CUDA kernels cannot start on this machine's GPUs, if they cannot."""
        built, toolkit = self.manifest.architectures, self.manifest.cuda
        if not built:
            return f"The kernels were built for the CPU only: {toolkit}"
        if not self.gpus:
            if (error := self._describe(0)[0]) != _INSUFFICIENT_DRIVER:
                return f"CUDA reports: {self.cuda_error(error)}."
            return (
                f"The NVIDIA driver is missing or too old for CUDA {toolkit}, which built the "
                "kernels. Update it, or set CUDACXX to an older nvcc and build again."
            )
        for gpu in self.gpus:
            # Machine code runs within its major version. The driver compiles the PTX for the rest.
            if any(n <= gpu.capability and n // 10 == gpu.capability // 10 for n in built):
                continue
            if gpu.capability < built[-1]:
                return (
                    f"The kernels were built for architectures {built}, not {gpu.capability}. "
                    f"{REBUILD}"
                )
            if gpu.driver_cuda < tuple(map(int, toolkit.split(".")[:2])):
                return (
                    f"The kernels hold only PTX for architecture {gpu.capability}, and the driver "
                    f"is too old to compile that of CUDA {toolkit}. {REBUILD}"
                )
        return None

    def _describe(self, device: int) -> tuple[int, Gpu]:
        """A CUDA error, or 0 and the GPU."""
        gpu = _abi.Gpu()
        error = self.core.seqops_cuda_describe(device, ctypes.byref(gpu))
        major, minor = divmod(gpu.driver // 10, 100)
        return error, Gpu(gpu.name.decode(), gpu.capability, (major, minor))


@functools.cache
def load(framework: str) -> Library | Unavailable:
    try:
        return Library(framework)
    except Unavailable as problem:
        return problem
