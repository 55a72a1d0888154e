"""Runs a block on rows that each hold several sequences, which its attention masks keep apart.

It suits a block whose positions are relative, as rotary ones are, and costs what a dense batch does
but for attention itself.
"""

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_seqops._backends import arrays, tracing
from keras_seqops._layout import Tensor
from keras_seqops._models import private
from keras_seqops._models.fallback import hooks
from keras_seqops._models.fallback.block import Block
from keras_seqops._models.fallback.subgraph import Subgraph
from keras_seqops._models.graph.overrides import class_behind
from keras_seqops._models.program.bins import Bins, bins_for
from keras_seqops._models.program.packing import sizes_differ
from keras_seqops._models.program.run import Run

_MASK = "attention_mask"  # as Keras calls it


@functools.lru_cache(1024)
def _place_of_mask(kind: type) -> int | None:
    names = list(inspect.signature(kind.call).parameters)[1:]  # type: ignore[attr-defined]
    return names.index(_MASK) if _MASK in names else None


def _attending(layers: Sequence[keras.Layer]) -> list[keras.Layer]:
    return [x for x in layers if _place_of_mask(class_behind(type(x))) is not None]


def has_masks(subgraph: Subgraph) -> bool:
    return bool(_attending(subgraph.layers()))


def together(owners: np.ndarray) -> np.ndarray:
    """Whether a query may see a key, from the sequence at each place."""
    return (owners[:, :, None] == owners[:, None]) | (owners[:, :, None] < 0)


def keeping_apart(
    subgraph: Subgraph, mask: Tensor, bins: Bins | None = None
) -> contextlib.AbstractContextManager[None]:
    """Meanwhile each attention mask inside is narrowed to `mask`."""
    attending = _attending(subgraph.layers())
    innermost = {id(vars(x)) for x in attending if len(_attending(private.layers_in(x))) == 1}

    def handle(layer: keras.Layer, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        hooks.require_one_run()
        place = _place_of_mask(class_behind(type(layer)))
        if bins and id(vars(layer)) in innermost:
            method = functools.partial(_with_nan_confined, method, bins)
        if place is not None and place < len(args):
            args = (*args[:place], _kept_apart(args[place], mask), *args[place + 1 :])
        else:
            kwargs = {**kwargs, _MASK: _kept_apart(kwargs.get(_MASK), mask)}
        return method(*args, **kwargs)

    return hooks.handled(attending, handle, "masks")


def run(block: Block, run: Run, tensors: Sequence[Tensor]) -> Any:
    subgraph, timeline = block.subgraph, block.subgraph.timelines[0]
    if (bins := run.once(bins_for, timeline)) is None:
        return None
    given = [bins.filled(x, slot.axis) for slot, x in zip(subgraph.operands, tensors, strict=True)]
    masked = [slot for slot in subgraph.data if slot.mask_rank and slot.axis == 1]
    real = bins.real if masked else None
    with keeping_apart(subgraph, bins.together, bins):
        results = subgraph(given, dict.fromkeys(masked, real))
    axes = [next(iter(times or ())) for times in block.times]
    for x, axis in zip(results, axes, strict=True):
        if any(map(sizes_differ, (x.shape[0], x.shape[axis]), bins.shape)):
            return None
    return [bins.emptied(arrays.alias(x), axis) for x, axis in zip(results, axes, strict=True)]


def _kept_apart(mask: Tensor, together: Tensor) -> Tensor:
    if mask is None:
        return together
    if len(mask.shape) < 3:  # it is by key, and the layer makes the pairs
        return mask
    together = together if len(mask.shape) == 3 else arrays.expand_dims(together, 1)
    return arrays.cast(arrays.cast(mask, "bool") & together, arrays.dtype(mask))


def _is_known_finite(x: Tensor) -> bool:
    total = tracing.host_values(keras.ops.sum(arrays.stop_gradient(x)), wait=False)
    return total is not None and bool(np.isfinite(total))


def _with_nan_confined(method: Callable[..., Any], bins: Bins, *args: Any, **kw: Any) -> Any:
    """A weight of 0 lets NaN through. So attention gets zeros for a sequence that has any, and its
    result is NaN, as it would be alone.
    """

    def has_steps(x: Any) -> bool:
        is_float = arrays.is_tensor(x) and len(x.shape) == 3 and "float" in arrays.dtype(x)
        return is_float and not any(map(sizes_differ, x.shape[:2], bins.shape))

    given = {id(x): x for x in (*args, *kw.values()) if has_steps(x)}
    if all(map(_is_known_finite, given.values())):
        return method(*args, **kw)
    finite = [keras.ops.all(keras.ops.isfinite(x), 2) for x in given.values()]
    is_bad = arrays.expand_dims(~functools.reduce(operator.and_, finite), 1)
    is_clean = ~keras.ops.any(bins.together & is_bad, 2)
    clean = {key: arrays.select(is_clean, x) for key, x in given.items()}
    results = method(
        *(clean.get(id(x), x) for x in args),
        **{name: clean.get(id(x), x) for name, x in kw.items()},
    )
    return keras.tree.map_structure(
        lambda x: arrays.select(is_clean, x, float("nan")) if has_steps(x) else x, results
    )
