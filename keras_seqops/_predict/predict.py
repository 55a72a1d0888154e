"""The entry point."""

from typing import Any

import keras
import numpy as np

from keras_seqops._core import arguments
from keras_seqops._models.graph.calls import has_graph, is_converted, stock_of
from keras_seqops._models.training.feed import sequences_in
from keras_seqops._predict import padded, stock
from keras_seqops._text import is_text, preprocessed
from keras_seqops.data import Batches, to_list
from keras_seqops.data._labels import aligned, map_named
from keras_seqops.data._read import Strings
from keras_seqops.data._windows import count_of, windows

_BATCHES_AT_ONCE = 128  # are sorted together; more would save little padding


def predict(
    model: keras.Model, x: Any, *, batch_size: int = 32, value: Any = 0, verbose: Any = "auto"
) -> Any:
    """Runs a model on sequences, batched by length, and gives each its own result, in order.

    Args:
        model: Any Keras model, converted or not.
        x: As for `data.Batches`: sequences, or a dict or tuple of them and of ordinary arrays. A
            generator is read a few thousand sequences at a time. With a preprocessor or a string
            input, it may be strings.
        batch_size: Sequences in a batch.
        value: What the padding holds. It matters only to a model that masks a value itself.
        verbose: 0 for no progress bar.

    Returns:
        The structure of the model's outputs. An output with steps is a list of arrays without
        padding, and any other is one array.

    Example:

    >>> import keras, keras_seqops
    >>> model = keras.Sequential([keras.Input((None, 1)), keras.layers.MaxPooling1D(2)])
    >>> x = [[[1.0], [2.0], [3.0], [4.0]], [[5.0], [6.0]]]
    >>> y = keras_seqops.predict(model, x, verbose=0)
    >>> [steps.tolist() for steps in y]
    [[[2.0], [4.0]], [[6.0]]]
    """
    if not isinstance(model, keras.Model):
        raise TypeError(f"`predict` takes a Keras model; received {type(model).__name__}.")
    if arguments.read_int("batch_size", batch_size) < 1:
        raise ValueError(f"`batch_size` must be at least 1; received {batch_size}.")
    run, (x,) = padded.run if is_converted(model) else stock.run, aligned({"x": x})
    bar = keras.utils.Progbar(
        count_of(x), verbose=1 if verbose == "auto" else int(verbose), unit_name="sequence"
    )
    structure, parts, done, steps = None, list[list[Any]](), 0, dict[str, np.ndarray]()
    for window in windows(x, batch_size * _BATCHES_AT_ONCE):
        batches = Batches(_without_text(model, window), batch_size=batch_size, value=value)
        _give_empty_inputs_their_steps(model, batches, steps)
        found: list[Any] = []
        for samples, structure, every_cut in run(model, batches, batch_size):
            results = list(zip(keras.tree.flatten(structure), every_cut, strict=True))
            found = found or [_room(y, cuts, len(batches.order)) for y, cuts in results]
            for room, (y, cuts) in zip(found, results, strict=True):
                _store(room, samples, y, cuts)
            bar.update(done := done + len(set(samples)), finalize=False)
        parts.append(found)
    if not parts:
        raise ValueError("`x` must hold at least one sequence.")
    bar.update(done, finalize=True)
    joined = [
        [y for part in column for y in part]
        if isinstance(column[0], list)
        else np.concatenate(column)
        for column in zip(*parts, strict=True)
    ]
    numbers = keras.tree.pack_sequence_as(structure, list(range(len(joined))))
    return keras.tree.map_structure(joined.__getitem__, numbers)


def _without_text(model: keras.Model, x: Any) -> Any:
    """Strings become sequences of tokens, unless the model takes them as they are."""
    if has_graph(stock_of(model)) and any(own.dtype == "string" for own in model.inputs):
        return map_named(lambda _, part: Strings(part) if is_text(part) else part, "x", x)
    if not is_text(x):
        return x
    inputs, masks = preprocessed(model, x)
    masks |= {name: name for name in masks.values()}
    cut = {name: to_list(inputs[name], mask=inputs[mask]) for name, mask in masks.items()}
    return {**inputs, **cut} if cut else inputs


def _give_empty_inputs_their_steps(
    model: keras.Model, batches: Batches, earlier: dict[str, np.ndarray]
) -> None:
    """`[]` shows no features or dtype. Those of `earlier` windows, or of the model, stand in."""
    declared = {id(own): x for x, own in padded.sequences_by_input(model, batches).items()}
    for name, own in sequences_in(batches._parts[0], "x").items():
        x = declared.get(id(own))
        if len(own.rows):
            earlier[name] = own.rows[:0].copy()
        elif name in earlier:
            own.rows = earlier[name]
        elif x is not None and None not in x.shape[2:]:
            own.rows = np.zeros((0, *x.shape[2:]), x.dtype)


def _room(y: np.ndarray, cuts: padded.Cuts, count: int) -> Any:
    return [None] * count if cuts else np.empty((count, *y.shape[1:]), y.dtype)


def _store(room: Any, samples: np.ndarray, y: np.ndarray, cuts: padded.Cuts) -> None:
    if y.shape[:1] != samples.shape or (
        not cuts and y.shape[1:] != getattr(room, "shape", (0, 0))[1:]
    ):
        raise ValueError(
            f"`predict` cannot tell which part of an output of shape {y.shape} belongs to each "
            f"of {len(samples)} sequences."
        )
    if not cuts:
        room[samples] = y
    for i, sample in enumerate(samples) if cuts else ():
        index = (slice(cuts[axis][i] if axis in cuts else None) for axis in range(1, y.ndim))
        room[sample] = y[i][tuple(index)].copy()  # a view would keep the padding alive
