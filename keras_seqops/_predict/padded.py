"""Runs a converted model on padded batches of similar length."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_seqops._models import keras_versions
from keras_seqops._models.graph.calls import has_graph, in_order_of, stock_of
from keras_seqops._models.graph.overrides import fixed, overridden
from keras_seqops._models.plan import outputs
from keras_seqops._models.plan.diagnostics import predicts_under_xla
from keras_seqops._models.training import feed, lengths
from keras_seqops.data import Batches
from keras_seqops.data._batches import Sequences

_WIDTHS_PER_DOUBLING = 3  # under XLA, which compiles for each

Cuts = dict[int, np.ndarray]  # the lengths of an output, by time axis
Results = tuple[np.ndarray, Any, list[Cuts]]  # the samples of a batch, its outputs and their cuts


def run(model: Any, batches: Batches, size: int) -> Iterator[Results]:
    sent = feed.Feed(model, batches, is_predicting=True).sent
    sized = model.make_predict_function().with_step(_with_lengths)
    runner = overridden(
        model, predict_function=fixed(sized), make_predict_function=fixed(lambda: None)
    )
    for samples, widths in _sorted(model, batches, size):
        x = lengths.joined(batches._padded(samples, widths)[0], feed.lengths_of(sent, samples))
        results, ends = on_batch(runner, x)
        if len(keras.tree.flatten(results)) != len(ends):
            raise ValueError(
                "`predict` cannot tell which steps belong to each sequence, because the model's "
                "`predict_step` gives other outputs than its `call`."
            )
        # A last step that the model masks is still a step of its sequence.
        own = batches._lengths[samples]
        is_one_group = own.shape[1] == 1 and bool(feed.sequences_in(batches._parts[0], "x"))
        cuts = [
            {
                int(key[:-2]): own[:, 0] if key[-1] == "1" and is_one_group else n
                for key, n in x.items()
            }
            for x in ends
        ]
        yield samples, results, cuts


def on_batch(model: keras.Model, batch: Any) -> Any:
    """By Keras's own methods, since those of a keras-hub task would preprocess it."""
    if keras_versions.runs_one_batch(model):
        return keras.Model.predict_on_batch(model, batch)
    return keras.Model.predict(
        model, batch, batch_size=len(keras.tree.flatten(batch)[0]), verbose=0
    )


def for_each_device(samples: np.ndarray) -> np.ndarray:
    """Repeats the last, until each device gets as many."""
    distribution = keras.distribution.distribution()
    devices = math.prod(distribution.device_mesh.shape) if distribution else 1
    return np.pad(samples, (0, -len(samples) % devices), "edge")


def sequences_by_input(model: keras.Model, batches: Batches) -> dict[Any, Sequences]:
    """By the symbolic inputs of a model that has a graph."""
    leaves = in_order_of(model, batches._parts[0]) if has_graph(stock_of(model)) else None
    pairs = zip(model.inputs, leaves, strict=True) if leaves else ()
    return {x: own for x, own in pairs if isinstance(own, Sequences) and len(x.shape) > 1}


def _sorted(model: keras.Model, batches: Batches, size: int) -> Iterator[tuple[np.ndarray, ...]]:
    """The samples of each batch, and its width for each group of sequences."""
    counts, rounds = batches._lengths, predicts_under_xla(model)
    order, longest = np.argsort(-counts.sum(1), kind="stable"), counts.max(0)
    fixed_widths = {own.group: x.shape[1] for x, own in sequences_by_input(model, batches).items()}

    def shape_of(samples: np.ndarray) -> tuple[int, ...]:
        widths = counts[samples].max(0)
        widths = np.minimum(list(map(_rounded, widths)), longest) if rounds else widths
        return len(samples), *(fixed_widths.get(i) or max(n, 1) for i, n in enumerate(widths))

    parts = np.split(order, range(size, len(order), size))
    for (_, *widths), alike in itertools.groupby(parts, shape_of):
        every = np.concatenate(list(alike))
        if (counts[every] > widths).any():
            raise ValueError(
                f"The model takes {list(map(int, widths))} steps; received {longest.tolist()}."
            )
        # Batches of one shape share a program and its rows, so they get about as many steps each.
        dealt = every.reshape(min(size, len(every)), -1)
        dealt[1::2] = dealt[1::2, ::-1].copy()
        for samples in dealt.T:
            yield for_each_device(samples), np.array(widths)


def _rounded(width: int) -> int:
    power = math.ceil(math.log2(max(width, 8)) * _WIDTHS_PER_DOUBLING - 1e-9)
    return math.ceil(2 ** (power / _WIDTHS_PER_DOUBLING) - 1e-9)


def _with_lengths(step: Callable[..., Any]) -> Callable[..., Any]:
    """A predict step that also gives, for each output and time axis, where its last step ends."""

    def both(*arguments: Any) -> Any:
        results = step(*arguments)
        ends = [
            {
                f"{axis} {int(output.has_input_steps)}": _end_of(mask)
                for axis, mask in output.masks.items()
            }
            for output in outputs.last()
        ]
        return ((results[0], ends), results[1]) if len(arguments) == 2 else (results, ends)

    return both


def _end_of(mask: Any) -> Any:
    places = keras.ops.cumsum(keras.ops.ones_like(mask, dtype="int32"), 1)
    return keras.ops.max(places * keras.ops.cast(mask, "int32"), 1)
