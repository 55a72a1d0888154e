"""How a TensorFlow graph lets widths follow the data: it calls back into Python."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_seqops._backends import arrays, tracing
from keras_seqops._layout import Tensor
from keras_seqops._models.fallback.alone import Results, Traits
from keras_seqops._models.fallback.block import Block
from keras_seqops._models.fallback.scopes import DeferredUpdates
from keras_seqops._models.program.run import Run

_LEAP = 1021


def alone(
    block: Block,
    traits: Traits,
    run_alone: Callable[[Sequence[Tensor], Sequence[np.ndarray]], Results],
    given: Sequence[Tensor],
    lengths: Sequence[Tensor],
) -> Results:
    """The weights go in as arguments, which is how they get their gradients."""
    every = [*traits.variables, *(w for layer in block.subgraph.layers() for w in layer.weights)]
    weights = list({id(w): w for w in every if "float" in w.dtype}.values())
    first, second = len(given), len(given) + len(lengths)

    def eagerly(*tensors: Tensor) -> list[Tensor]:
        # A gradient that is missing or sparse cannot go back into the graph.
        nothing = _total([arrays.reshape(x, (-1,))[:0] for x in filter(_is_float, tensors)])
        dense = [x * 1 if _is_float(x) else x for x in tensors]
        with DeferredUpdates(zip(weights, dense[second:], strict=True)) as scope:
            outcome = run_alone(dense[:first], [x.numpy() for x in dense[first:second]])
        scope.apply_updates()
        if outcome.surprises:
            raise ValueError(
                f"{block.subgraph.name} gave other lengths than in any batch before, which this "
                "graph cannot hold. Compile the model again; it knows them now."
            )
        results = [x for x in outcome.results if x is not None]
        return [*results, *map(arrays.convert, outcome.lengths), _total(outcome.losses) + nothing]

    specs: list[Any] = [
        (x.dtype, [None if axis in (0, *times) else n for axis, n in enumerate(x.shape)])
        for x, times in zip(block.specs, block.times, strict=True)
        if times is not None
    ]
    specs += [*[("int32", [None])] * len(block.irregular), ("float32", [])]
    arguments = [*given, *lengths, *map(arrays.convert, weights)]
    *found, loss = tracing.call_eagerly(eagerly, arguments, specs)
    results = [None if times is None else found.pop(0) for times in block.times]
    return Results(results, found, [loss] if traits.losses else [], set())


def guarded(
    block: Block,
    run: Run,
    is_proven: Callable[[list[np.ndarray], np.ndarray], bool],
    fast: Callable[[Run], Any],
    safe: Callable[[Run], Any],
) -> tuple[list[Tensor], Tensor]:
    """The results and the loss of `fast`, for batches whose `(lengths, widths)` it is proven on.

    It may update no variable but seeds.
    """
    packings = [run[root] for root in block.subgraph.roots]
    seeds: dict[int, keras.Variable] = {}

    def ask(*given: Tensor) -> list[Tensor]:
        *lengths, widths = map(keras.ops.convert_to_numpy, given)
        return [arrays.convert(is_proven(lengths, widths))]

    def branch(*strategies: Callable[[Run], Any]) -> list[Tensor]:
        with DeferredUpdates() as scope:
            results = next(filter(None, (strategy(run.viewed()) for strategy in strategies)))
        seeds.update({key: variable for key, (variable, _) in scope.updates.items()})
        return [*(x for x in results if x is not None), _total(scope.losses)]

    widths = arrays.stack([arrays.convert(packing.width, "int32") for packing in packings])
    (proven,) = tracing.call_eagerly(ask, [*(x.lengths for x in packings), widths], [("bool", ())])
    *results, loss = keras.ops.cond(proven, lambda: branch(fast, safe), lambda: branch(safe))
    for seed in seeds.values():  # the updates of a branch cannot leave it, and any new seed will do
        seed.assign(seed + _LEAP)
    return [None if times is None else results.pop(0) for times in block.times], loss


def _is_float(x: Tensor) -> bool:
    return "float" in arrays.dtype(x)


def _total(losses: Sequence[Tensor]) -> Tensor:
    start = arrays.full((), 0, "float32")
    return sum((keras.ops.sum(arrays.cast(loss, "float32")) for loss in losses), start)
