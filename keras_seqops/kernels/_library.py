"""Loads a built library, and says on which devices it can run."""

import ctypes
import functools
import itertools

from keras_seqops.kernels._cache import REBUILD, Unavailable, target_for

_INSUFFICIENT_DRIVER, _NO_DEVICE = 35, 100  # cudaError_t


class Library:
    def __init__(self, framework: str) -> None:
        target = target_for(framework)
        self.manifest = target.read()
        self.path = target.folder / self.manifest.library
        try:
            if framework == "tensorflow":
                import tensorflow as tf

                try:
                    self.op = tf.load_op_library(str(self.path)).seqops_rows
                except tf.errors.OpError as error:
                    raise OSError(error.message) from error
            self.core = ctypes.CDLL(str(self.path))
        except OSError as error:
            raise Unavailable(
                f"The library does not load: {error}. Delete {target.folder}. {REBUILD}"
            ) from error
        self.core.seqops_run_cpu.restype = self.core.seqops_cpu_calls.restype = ctypes.c_int64
        if self.manifest.architectures:
            self.core.seqops_run_cuda.restype = ctypes.c_int64
            self.core.seqops_cuda_error.restype = ctypes.c_char_p

    def cuda_error(self, code: int) -> str:
        return self.core.seqops_cuda_error(code).decode()

    @functools.cached_property
    def gpu_problem(self) -> str | None:
        """Why the CUDA kernels cannot run on this machine's GPUs, if they cannot."""
        built = self.manifest.architectures
        if not built:
            return f"The kernels were built for the CPU only: {self.manifest.cuda}"
        gpus = list(itertools.takewhile(lambda n: n > 0, map(self._capability, itertools.count())))
        error = -self._capability(0)
        if error == _INSUFFICIENT_DRIVER:
            return (
                f"The NVIDIA driver is missing or too old for CUDA {self.manifest.cuda}, which "
                "built the kernels. Update it, or set CUDACXX to an older nvcc and build again."
            )
        if not gpus:
            return f"CUDA reports: {self.cuda_error(error or _NO_DEVICE)}."
        for gpu in gpus:
            # Machine code runs within its major version; the PTX runs on anything newer.
            if gpu < built[-1] and not any(n <= gpu and n // 10 == gpu // 10 for n in built):
                return f"The kernels were built for architectures {built}, not {gpu}. {REBUILD}"
        return None

    def _capability(self, device: int) -> int:
        return self.core.seqops_cuda_capability(device)


@functools.cache
def load(framework: str) -> Library | Unavailable:
    try:
        return Library(framework)
    except Unavailable as problem:
        return problem
