"""Decides, for each call, between a kernel and the `keras.ops` form."""

import functools
import importlib
import logging
from typing import Any

from keras_seqops._backends import backend
from keras_seqops._dtypes import FLOAT_MAX, INTEGER_RANGE
from keras_seqops._layout import Tensor
from keras_seqops.kernels._cache import FRAMEWORKS, NeverBuilt
from keras_seqops.kernels._library import Library, load
from keras_seqops.kernels._mode import current_mode
from keras_seqops.kernels._plan import Kernel

_logger = logging.getLogger("keras_seqops")
_binding: Any = None
if backend.name in FRAMEWORKS:
    _binding = importlib.import_module(f"keras_seqops.kernels._{backend.name}")


def kernel_for(x: Tensor) -> Kernel | None:
    if _binding is None or not _binding.is_safe(x):
        return None
    mode, dtype = current_mode(), backend.dtype(x)
    if mode == "off" or not (dtype in FLOAT_MAX or dtype in INTEGER_RANGE):
        return None
    if mode == "auto" and not _binding.is_default_place():
        return None
    library, on_gpu = load(backend.name), _binding.on_gpu(x)
    if isinstance(library, Library):
        problem = library.gpu_problem if on_gpu else None
    else:
        problem = str(library)
    if problem is None:
        _logger.debug("Using the %s kernel for %s.", "CUDA" if on_gpu else "CPU", backend.name)
        return _binding.run
    if mode == "always":
        raise RuntimeError(f"The kernel mode is 'always', but the kernels cannot run. {problem}")
    # Never building them is a fine choice on a CPU, and worth one hint with a GPU.
    if not isinstance(library, NeverBuilt) or _binding.sees_gpu():
        _warn_once(problem)
    return None


@functools.cache
def _warn_once(problem: str) -> None:
    _logger.warning("keras_seqops is using keras.ops, not its faster kernels. %s", problem)
