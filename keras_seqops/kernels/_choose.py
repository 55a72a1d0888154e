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
from keras_seqops.kernels._call import Call
from keras_seqops.kernels._library import load
from keras_seqops.kernels._mode import current_mode

_logger = logging.getLogger("keras_seqops")
_DEVICE_NAMES = {"cpu": "CPU", "cuda": "CUDA"}
binding: Any = None
if _backends.NAME in FRAMEWORKS:
    binding = importlib.import_module(f"keras_seqops.kernels._{_backends.NAME}")


def launcher(operands: Sequence[Tensor]) -> Callable[[Call], Sequence[Tensor]] | None:
    if binding is None or not binding.is_safe(operands):
        return None
    mode = current_mode()
    if mode == "off" or (mode == "auto" and not binding.is_default_place()):
        return None
    library, device = load(_backends.NAME), binding.device_of(operands[0])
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
        return functools.partial(binding.launch, library, device)
    if mode == "always":
        raise RuntimeError(f"The kernel mode is 'always', but the kernels cannot run. {problem}")
    if worth_a_warning:
        _warn_once(problem)
    return None


@functools.cache
def _warn_once(problem: str) -> None:
    _logger.warning("keras_seqops is using its portable path, not its faster kernels. %s", problem)
