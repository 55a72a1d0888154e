"""Records the ops that some code runs."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_seqops._layout import Tensor
from keras_seqops._symbols import field
from keras_seqops._symbols.field import Unreadable
from keras_seqops._symbols.trace import Meaning, Shape, Trace

Spec = tuple[Shape, str]
Code = Callable[[list[Tensor]], Sequence[Tensor]]


class Reader:
    """For one run."""

    is_blind = True  # the backend has no trace to read

    def __init__(self) -> None:
        self.trace = Trace()

    def read(
        self, code: Code, specs: Sequence[Spec], examples: Callable[[], list[np.ndarray]]
    ) -> None:
        """Fills `trace`. A backend that must run the code for that gives it the `examples`."""
        raise Unreadable("runs on a backend whose ops cannot be read")

    def opaque(
        self, name: str, meaning: Meaning, inputs: Sequence[Tensor], specs: Sequence[Spec]
    ) -> list[Tensor]:
        """Within the code: the results of one op that stands for something else."""
        raise NotImplementedError

    def variable(self, x: keras.Variable, name: int) -> Tensor:
        """Within the code: the value of a weight."""
        meaning = Meaning(lambda: field.weights(name, x.shape))
        return self.opaque("weights", meaning, [], [(tuple(x.shape), x.dtype)])[0]

    def paused(self) -> contextlib.AbstractContextManager[Any]:
        """Within the code: a block that is not part of it."""
        return contextlib.nullcontext()
