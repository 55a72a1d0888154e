"""Padding on a second axis that varies, as in images. Samples of one size run together, cropped."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_seqops._backends import arrays, tracing
from keras_seqops._layout import Tensor
from keras_seqops._models import private
from keras_seqops._models.fallback.scopes import DeferredUpdates
from keras_seqops._models.graph.calls import Graph, Value
from keras_seqops._models.graph.masks import holds_other_than, mask_of, with_mask
from keras_seqops._models.plan.padding import Padding
from keras_seqops._models.program.packing import moved_axis
from keras_seqops._stock import Layer

Axes = dict[Value, list[int]]  # by input
Real = dict[tuple[Value, int], Any]  # (batch, size) by input and axis: where it holds any data


def second_axes(graph: Graph, padding: dict[Value, Padding]) -> Axes:
    """The axes of size None, besides time, on which a value marks the padding."""
    found = {}
    for x in graph.inputs:
        own = padding.get(x)
        if own is None or own.value is None or x not in (own.carrier, *own.also):
            continue
        axes = [
            a for a, size in enumerate(x.shape) if size is None and a not in (0, own.axis_of(x))
        ]
        if axes and not (own.kind == "anywhere" and _masks_suffice(graph)):
            found[x] = axes
    return found


def _masks_suffice(graph: Graph) -> bool:
    """Whether each call on two varying axes gets a Keras mask over both, and knows masks."""
    return all(
        x in graph.inputs or (x.mask_rank > 2 and _knows_masks(call.operation))
        for call in graph.calls
        for x in call.inputs
        if x.shape[1:].count(None) > 1 and x.dtype != "bool"
    )


def _knows_masks(operation: keras.Operation) -> bool:
    return isinstance(operation, Layer) and all(
        x.supports_masking or private.takes_mask(x) or hasattr(x, "state_size")
        for x in private.layers_in(operation)
    )


def real_places(axes: Axes, padding: dict[Value, Padding], given: dict[Value, Tensor]) -> Real:
    return {
        (x, axis): holds_other_than(moved_axis(arrays.convert(given[x]), axis, 1), padding[x].value)
        for x, own in axes.items()
        for axis in own
        if given.get(x) is not None
    }


def is_padded(real: Real) -> Tensor:
    """For each sample, whether it has any padding on those axes."""
    each = [keras.ops.any(x, 1) & ~(x[:, 0] & x[:, -1]) for x in real.values()]
    return keras.ops.any(arrays.stack(each, 0), 0)


def is_known_to_have_any(flags: Tensor) -> bool:
    on_host = tracing.eager_counts(flags)
    return on_host is not None and bool(on_host.any())


@dataclasses.dataclass
class _Group:
    rows: np.ndarray
    crops: dict[tuple[Value, int], slice]
    results: list[Tensor]


def by_size(
    run: Callable[[Sequence[Tensor]], Any],
    given: dict[Value, Tensor],
    real: Real,
    layers: Sequence[keras.Layer],
) -> Any:
    """The results of `run`, in the shapes that the whole batch gives, with zeros in the padding."""
    bounds = np.concatenate(
        [_bounds(tracing.eager_counts(arrays.as_index(x))) for x in real.values()], 1
    )
    sizes, numbers = np.unique(bounds, axis=0, return_inverse=True)

    def taken(rows: np.ndarray, crops: dict[tuple[Value, int], slice]) -> list[Tensor]:
        return [
            None
            if x is None
            else arrays.take(x, arrays.convert(rows, "int32"))[
                tuple(crops.get((value, axis), slice(None)) for axis in range(value.rank))
            ]
            for value, x in given.items()
        ]

    with DeferredUpdates():
        whole = run(taken(np.zeros(1, "int32"), {}))
    groups, scopes = [], []
    for number, own in enumerate(sizes.reshape(len(sizes), -1, 2).tolist()):
        rows = np.flatnonzero(numbers.ravel() == number)
        crops = {key: slice(*ends) for key, ends in zip(real, own, strict=True)}
        with DeferredUpdates() as scope:
            groups.append(_Group(rows, crops, keras.tree.flatten(run(taken(rows, crops)))))
        scope.apply_updates()
        scopes.append(scope)
    # Only now, since a layer that is called again may forget its losses.
    for scope, group in zip(scopes, groups, strict=True):
        scope.commit(layers, share=len(group.rows) / len(bounds))
    widths = {(x, axis): given[x].shape[axis] for x, axis in real}
    results = [
        _joined(groups, i, tuple(x.shape), widths) for i, x in enumerate(keras.tree.flatten(whole))
    ]
    return keras.tree.pack_sequence_as(whole, results)


def _bounds(real: Any) -> np.ndarray:
    """The first real place and the end of the last. An empty sample keeps all."""
    return np.stack([real.argmax(1), real.shape[1] - real[:, ::-1].argmax(1)], 1)


def _joined(groups: list[_Group], i: int, shape: tuple[int, ...], widths: dict[Any, int]) -> Tensor:
    cut = [
        a for a in range(1, len(shape)) if any(g.results[i].shape[a] != shape[a] for g in groups)
    ]
    values, masks = [], []
    for group in groups:
        x = group.results[i]
        margins = [
            (0, 0),
            *(_margins(group, x, axis, shape, widths) for axis in range(1, len(shape))),
        ]
        values.append(keras.ops.pad(x, margins) if cut else x)
        mask = mask_of(x)
        rank = max([2 if mask is None else len(mask.shape), *(axis + 1 for axis in cut)])
        if cut or mask is not None:
            ones = arrays.full(tuple(x.shape[:rank]), True, "bool")
            masks.append(keras.ops.pad(arrays.select(mask, ones, False), margins[:rank]))
    order = arrays.convert(np.argsort(np.concatenate([group.rows for group in groups])), "int32")
    result = arrays.take(arrays.concatenate(values, 0), order)
    return with_mask(result, arrays.take(arrays.concatenate(masks, 0), order) if masks else None)


def _margins(
    group: _Group, x: Tensor, axis: int, shape: tuple[int, ...], widths: dict[Any, int]
) -> tuple[int, int]:
    """An axis as long as an input's keeps that one's places. Any other is padded at the end."""
    starts = {
        key[1]: crop.start
        for key, crop in group.crops.items()
        if (crop.stop - crop.start, widths[key]) == (x.shape[axis], shape[axis])
    }
    start = starts.get(axis, next(iter(starts.values()), 0))
    return start, shape[axis] - x.shape[axis] - start
