"""Decides, for each call, between a kernel and the portable path."""

import functools
import importlib
import logging
from collections.abc import Callable, Sequence
from typing import Any

from keras_seqops import _backends
from keras_seqops._layout import Tensor
from keras_seqops.kernels import _verdicts
from keras_seqops.kernels._cache import FRAMEWORKS, NeverBuilt, Unavailable
from keras_seqops.kernels._call import CpuCall
from keras_seqops.kernels._library import load
from keras_seqops.kernels._mode import current_mode

_logger = logging.getLogger("keras_seqops")
_DEVICE_NAMES = {"cpu": "CPU", "cuda": "CUDA"}
binding: Any = None
if _backends.NAME in FRAMEWORKS:
    binding = importlib.import_module(f"keras_seqops.kernels._{_backends.NAME}")


def serves(kind: type, device: str) -> bool:
    """Whether this backend has a kernel for such a call there, or might once it is built."""
    return kind in binding.LAUNCHERS and (kind is not CpuCall or device == "cpu")


def launcher(kind: type, operands: Sequence[Tensor]) -> Callable[[Any], Sequence[Tensor]] | None:
    """What carries out a call of this `kind`, if a kernel is to run."""
    if binding is None or kind not in binding.LAUNCHERS or not binding.is_safe(operands):
        return None
    mode = current_mode()
    if mode == "off" or (mode == "auto" and not binding.is_default_place()):
        return None
    library, device = load(_backends.NAME), binding.device_of(operands[0])
    if not serves(kind, device):
        return None
    problem: str | None = None
    worth_a_warning = True
    if device not in _DEVICE_NAMES:
        problem, worth_a_warning = f"They serve CPUs and NVIDIA GPUs, not {device}.", False
    elif isinstance(library, Unavailable):
        # Never building them is a fine choice on a CPU, and worth one hint with a GPU.
        problem = str(library)
        worth_a_warning = not isinstance(library, NeverBuilt) or binding.sees_gpu()
    elif device == "cuda":
        problem = library.gpu_problem or _verdicts.objection(library, insist=mode == "auto")
    if problem is None:
        _logger.debug("Using the %s kernel for %s.", _DEVICE_NAMES[device], _backends.NAME)
        return _bound(binding.LAUNCHERS[kind], library, device)
    if mode == "always":
        raise RuntimeError(f"The kernel mode is 'always', but the kernels cannot run. {problem}")
    if worth_a_warning:
        _warn_once(problem)
    return None


# Always the same object, since JAX finds a compiled program by it.
_bound = functools.cache(functools.partial)


@functools.cache
def _warn_once(problem: str) -> None:
    _logger.warning("keras_seqops is using its portable path, not its faster kernels. %s", problem)
