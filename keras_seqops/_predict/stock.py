"""Runs a stock model through a converted copy, or else on batches without padding."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_seqops._models import private
from keras_seqops._models.converted import convert
from keras_seqops._models.copies import on_same_layers
from keras_seqops._models.graph.calls import has_graph
from keras_seqops._models.graph.quiet import quietly
from keras_seqops._models.plan import diagnostics
from keras_seqops._models.plan.options import Options
from keras_seqops._predict import padded
from keras_seqops.data import Batches
from keras_seqops.data._batches import Sequences

# Converting and compiling take seconds, so a model's copy is kept for as long as it is the same.
_copies: weakref.WeakKeyDictionary[keras.Model, tuple[Any, Any]] = weakref.WeakKeyDictionary()


def run(model: keras.Model, batches: Batches, size: int) -> Iterator[padded.Results]:
    sequences = padded.sequences_by_input(model, batches)
    copy = _converted(model, sequences) if sequences else None
    return _unpadded(model, batches, size) if copy is None else padded.run(copy, batches, size)


def _converted(model: keras.Model, sequences: dict[Any, Sequences]) -> keras.Model | None:
    """None if it would run some layer on padding or alone, which the stock model need not."""
    masks = {
        own.group: x.name
        for x, own in sequences.items()
        if x.name.endswith("mask") and own.rows.ndim == 1 and own.rows.all()
    }
    data = {x.name: own for x, own in sequences.items() if x.name not in masks.values()}
    options = Options(
        mask={name: masks[own.group] for name, own in data.items() if own.group in masks},
        value={name: own.value for name, own in data.items() if own.group not in masks},
        is_checked=False,
    )
    parts = model.outputs[-1], private.compile_arguments(model), *model.variables
    key = repr(options.config()), model.run_eagerly, [id(x) for x in parts], model.jit_compile
    if _copies.get(model, [None])[0] != key:
        is_fixed = any(x.shape[1] is not None for x in sequences)
        with contextlib.nullcontext() if is_fixed else quietly():
            copy = convert(on_same_layers(model, with_state=False), options)
        entries = diagnostics.entries(
            copy._runner().conversion, diagnostics.predicts_under_xla(copy)
        )
        saves = not any(x._caveat or x.runs == "alone" for x in entries)
        _copies[model] = key, copy if is_fixed or saves else None
    return _copies[model][1]


def _unpadded(model: keras.Model, batches: Batches, size: int) -> Iterator[padded.Results]:
    """Each batch holds sequences of one length."""
    leaves = keras.tree.flatten(batches._parts[0])
    if any(getattr(x, "dtype", None) == np.dtype(object) for x in leaves):
        size = 1  # the model pads strings itself
    widths, numbers = np.unique(batches._lengths, axis=0, return_inverse=True)
    axes = None
    for number, own in enumerate(widths):
        rows = np.flatnonzero(numbers.ravel() == number)
        for samples in map(padded.for_each_device, np.split(rows, range(size, len(rows), size))):
            results = padded.on_batch(model, _batch(batches, samples, own))
            ys = keras.tree.flatten(results)
            axes = axes or _time_axes(model, batches, samples, own, ys)
            cuts = [
                {axis: np.full(len(samples), y.shape[axis]) for axis in free}
                for y, free in zip(ys, axes, strict=True)
            ]
            yield samples, results, cuts


def _batch(batches: Batches, samples: np.ndarray, widths: np.ndarray) -> Any:
    def take(x: Any) -> np.ndarray:
        return x.padded(samples, widths[x.group]) if isinstance(x, Sequences) else x[samples]

    return keras.tree.map_structure(take, batches._parts[0])


def _time_axes(
    model: keras.Model, batches: Batches, samples: np.ndarray, widths: np.ndarray, ys: list[Any]
) -> list[list[int]]:
    """Of each output. Without a graph, a batch of other lengths shows them."""
    if has_graph(model) and len(model.outputs) == len(ys):
        return [[a for a, size in enumerate(y.shape) if a and size is None] for y in model.outputs]
    longest = batches._lengths.max(0)
    others = np.where(longest > widths, longest, widths - (widths > 1))
    if len(set(others)) > len(set(widths)):  # inputs of one length may need that
        others = np.full_like(others, others.max())
    found = keras.tree.flatten(padded.on_batch(model, _batch(batches, samples, others)))
    return [
        [axis for axis in range(1, y.ndim) if y.shape[axis] != other.shape[axis]]
        for y, other in zip(ys, found, strict=True)
    ]
