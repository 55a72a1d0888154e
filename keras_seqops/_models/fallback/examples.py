"""Runs code on example data, to learn its shapes and what it does besides giving results."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_seqops._backends import arrays, tracing
from keras_seqops._layout import Tensor
from keras_seqops._models.fallback.refusals import raise_unless_refusal
from keras_seqops._models.fallback.samples import to_numpy
from keras_seqops._models.fallback.scopes import Isolated
from keras_seqops._models.fallback.subgraph import Subgraph

Pick = Callable[[list[Tensor], Isolated], Sequence[Tensor]]


def run(subgraph: Subgraph, given: Sequence[np.ndarray], pick: Pick, how: Any) -> list[Any] | None:
    """`how` runs a function in the way of `tracing.run_once`. None if the code fails."""

    def function(tensors: list[Tensor]) -> Sequence[Tensor]:
        with Isolated(subgraph.layers()) as scope:
            return pick(subgraph(tensors), scope)

    try:
        pairs = zip(given, subgraph.operands, strict=True)
        with subgraph.watch.restored():
            return how(function, [_tensor(x, slot.dtype) for x, slot in pairs])
    except Exception as error:  # code fails in any way on data that it was not written for
        raise_unless_refusal(error)
        return None


def _tensor(x: np.ndarray, dtype: str) -> Tensor:
    return arrays.convert(np.full(x.shape, "a") if dtype == "string" else x.astype(dtype))


def shapes_of(subgraph: Subgraph, given: Sequence[np.ndarray]) -> list[tuple[int, ...]] | None:
    """None if the code fails."""
    found = run(subgraph, given, lambda results, _: results, tracing.shapes_only)
    return found and [tuple(x.shape) for x in found]


def values_of(
    subgraph: Subgraph, given: Sequence[np.ndarray], pick: Pick
) -> list[np.ndarray] | None:
    found = run(subgraph, given, pick, tracing.run_once)
    return found and list(map(to_numpy, found))
