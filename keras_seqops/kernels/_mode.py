"""Whether the kernels are wanted."""

import contextlib
import os
from collections.abc import Iterator

_MODES = ("auto", "always", "off")
# For the whole process, because tf.distribute traces each replica on a thread of its own.
_chosen: list[str] = []


@contextlib.contextmanager
def use(mode: str) -> Iterator[None]:
    """Sets the kernel mode of the process inside a `with` block, over `KERAS_SEQOPS_KERNELS`.

    - `"auto"`: kernels, if built, in eager calls and in `fit`, `evaluate` and `predict`;
    - `"always"`: also in your own `tf.function`, and an error if they cannot load;
    - `"off"`: `keras.ops` only.

    No mode emits a custom op under XLA or for an export. A function keeps the mode that it was
    traced in.

    >>> with use("off"):
    ...     show(ops.sequence_last([[1, 2, 3]], [2]))
    [2]
    """
    _chosen.append(_checked("`mode`", mode))
    try:
        yield
    finally:
        _chosen.pop()


def current_mode() -> str:
    if _chosen:
        return _chosen[-1]
    return _checked("KERAS_SEQOPS_KERNELS", os.environ.get("KERAS_SEQOPS_KERNELS") or "auto")


def _checked(name: str, mode: str) -> str:
    if mode not in _MODES:
        raise ValueError(f"{name} must be one of {list(_MODES)}; received {mode!r}.")
    return mode
