"""Where the real steps lie in the outputs of the last call, for losses, metrics and `predict`."""

import threading
from collections.abc import Callable
from typing import NamedTuple

from keras_seqops._layout import Tensor
from keras_seqops._models.program.packing import Packing


class Output(NamedTuple):
    tensor: Callable[[], Tensor]  # a weak reference; it gives None for an output without steps
    masks: dict[int, Tensor]  # (batch, time), for each time axis
    has_input_steps: bool
    packing: Packing | None  # if it has one time axis, and its mask leaves out no real step


_thread = threading.local()
_NONE: list[Output] = []


def record(outputs: list[Output]) -> None:
    _thread.outputs = outputs


def last() -> list[Output]:
    return getattr(_thread, "outputs", _NONE)
