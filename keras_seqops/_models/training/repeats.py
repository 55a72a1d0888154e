"""Tests a loss or metric of the user's that takes the steps together, before any weight applies."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_seqops._backends import arrays, tracing
from keras_seqops._layout import Tensor
from keras_seqops._models.fallback.refusals import raise_unless_refusal
from keras_seqops._models.graph.quiet import quietly
from keras_seqops._models.training.steps import Steps

_STEPS, _WITH_REPEATS = [0, 1, 2], [0, 1, 2, 0, 0]


def counts_repeats(
    owner: Any, function: Callable[..., Tensor], steps: Steps, *given: Tensor
) -> bool:
    """Whether `function(target, output)` changes when steps are repeated, as a mean does.

    `owner` remembers the answer.
    """
    if "_counts_repeats" not in vars(owner) and tracing.can_probe():
        vars(owner)["_counts_repeats"] = _changes(function, steps, *given)
    return vars(owner).get("_counts_repeats", False)


def _changes(function: Callable[..., Tensor], steps: Steps, target: Tensor, output: Tensor) -> bool:
    def made_up(x: Tensor, axis: int | None, order: list[int]) -> Tensor:
        shape = [3 if a == axis else n or 2 for a, n in enumerate(arrays.static_shape(x))]
        array = np.random.default_rng(len(shape)).uniform(0.1, 0.9, [2, *shape[1:]])
        array = array if x is output else np.ones_like(array)
        return arrays.convert(np.float32(array if axis is None else array.take(order, axis)))

    try:
        with tracing.outside_traces(), quietly():
            first, second = (
                keras.ops.convert_to_numpy(
                    function(
                        made_up(target, steps.axis_in(target), order),
                        made_up(output, steps.axis, order),
                    )
                )
                for order in (_STEPS, _WITH_REPEATS)
            )
    except Exception as error:  # it does not take such data, so nothing can be said
        raise_unless_refusal(error)
        return False
    return first.shape == second.shape and not np.allclose(first, second, 1e-4, equal_nan=True)
