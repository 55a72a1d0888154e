"""Whether the kernels are wanted."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Literal, cast, get_args

Mode = Literal["auto", "always", "off"]
# The thread and the mode of each open block, oldest first.
_blocks: dict[object, tuple[int, Mode]] = {}


@contextlib.contextmanager
def use(mode: Mode) -> Iterator[None]:
    """Sets the kernel mode inside a `with` block, over `KERAS_SEQOPS_KERNELS`.

    No mode puts a custom op in an export, or under XLA except for attention and recurrent layers
    on JAX. A function keeps the mode that it was traced in. A thread without a block of its own
    follows the newest of any thread.

    Args:
        mode: `"auto"` uses the kernels, if built, in eager calls and in `fit`, `evaluate` and
            `predict`. `"always"` uses them in your own `tf.function` too, and raises if they cannot
            load. `"off"` takes the portable path.

    Returns:
        A context manager.

    Example:

    >>> import keras
    >>> from keras_seqops import kernels, ops
    >>> with kernels.use("off"):
    ...     y = ops.sequence_last([[1, 2, 3]], [2])
    >>> keras.ops.convert_to_numpy(y).tolist()
    [2]
    """
    block = object()
    _blocks[block] = threading.get_ident(), _checked("`mode`", mode)
    try:
        yield
    finally:
        del _blocks[block]


def current_mode() -> Mode:
    # tf.distribute traces each replica, and torch runs a GPU's backward pass, on another thread.
    if blocks := list(_blocks.values()):
        own = [mode for thread, mode in blocks if thread == threading.get_ident()]
        return own[-1] if own else blocks[-1][1]
    return _checked("KERAS_SEQOPS_KERNELS", os.environ.get("KERAS_SEQOPS_KERNELS") or "auto")


def _checked(name: str, mode: str) -> Mode:
    if mode not in get_args(Mode):
        raise ValueError(f"{name} must be one of {list(get_args(Mode))}; received {mode!r}.")
    return cast(Mode, mode)
