"""Prediction on sequences, in batches of similar length and with the results in order."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_seqops._core import arguments
from keras_seqops._models import keras_versions
from keras_seqops._models.graph.calls import has_graph
from keras_seqops._models.graph.twins import fixed, twin
from keras_seqops._models.inplace import call_of
from keras_seqops._models.plan import outputs
from keras_seqops._models.plan.account import predicts_under_xla
from keras_seqops._models.training.inputs import in_order_of
from keras_seqops._models.training.overrides import check_batches
from keras_seqops._models.unpadded import UnpaddedModel, read_inputs
from keras_seqops.data import Batches
from keras_seqops.data._windows import count_of, windows

_BATCHES_AT_ONCE = 128  # are sorted together; more would save little padding
_WIDTHS_PER_DOUBLING = 3  # under XLA, which compiles for each

Lengths = dict[int, np.ndarray]  # by time axis


def predict(
    model: keras.Model, x: Any, *, batch_size: int = 32, value: Any = 0, verbose: Any = "auto"
) -> Any:
    """Runs a model on sequences, batched by length, and gives the results in the order of `x`.

    Args:
        model: Any Keras model. One that `unpad` has not converted sees the padding.
        x: As for `data.Batches`: sequences, or a dict or tuple of them and of ordinary arrays. A
            generator is read a few thousand sequences at a time.
        batch_size: Sequences in a batch.
        value: What the padding holds.
        verbose: 0 for no progress bar.

    Returns:
        The structure of the model's outputs. An output with steps is a list of arrays without
        padding, and any other is one array.

    Example:

    >>> import keras, keras_seqops
    >>> model = keras.Sequential([keras.Input((None, 1)), keras.layers.MaxPooling1D(2)])
    >>> x = [[[1.0], [2.0], [3.0], [4.0]], [[5.0], [6.0]]]
    >>> y = keras_seqops.predict(keras_seqops.unpad(model, value=0), x, verbose=0)
    >>> [steps.tolist() for steps in y]
    [[[2.0], [4.0]], [[6.0]]]
    """
    if not isinstance(model, keras.Model):
        raise TypeError(f"`predict` takes a Keras model; received {type(model).__name__}.")
    if arguments.read_int("batch_size", batch_size) < 1:
        raise ValueError(f"`batch_size` must be at least 1; received {batch_size}.")
    call = call_of(model)
    is_converted = isinstance(model, UnpaddedModel) or call is not None
    run = _converted(model) if is_converted else _Stock(model)
    bar = keras.utils.Progbar(
        count_of(x), verbose=1 if verbose == "auto" else int(verbose), unit_name="sequence"
    )
    structure, parts, done = None, list[list[Any]](), 0
    for window in windows(x, batch_size * _BATCHES_AT_ONCE):
        batches = Batches(window, batch_size=batch_size, value=value)
        if is_converted:
            check_batches(call.read if call else read_inputs, model, batches)
        found: list[Any] = []
        for samples, batch, lengths in _sorted(model, batches, batch_size):
            structure, results = run(batch, lengths)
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


def _sorted(
    model: keras.Model, batches: Batches, size: int
) -> Iterator[tuple[np.ndarray, Any, Any]]:
    """The samples of each batch, the batch, and its lengths (samples, groups)."""
    lengths, rounds = batches._lengths, predicts_under_xla(model)
    order, longest = np.argsort(-lengths.sum(1), kind="stable"), lengths.max(0)
    fixed_widths: list[int | None] = [None] * lengths.shape[1]
    groups = in_order_of(model, batches._groups()) if has_graph(model) else None
    for group, x in zip(groups or (), model.inputs if groups else (), strict=True):
        if group is not None and len(x.shape) > 1:
            fixed_widths[group] = x.shape[1]
    distribution = keras.distribution.distribution()
    devices = math.prod(distribution.device_mesh.shape) if distribution else 1
    for own in np.split(order, range(size, len(order), size)):
        samples = np.pad(own, (0, -len(own) % devices), "edge")  # each device needs as many
        widths = lengths[samples].max(0)
        if rounds:
            widths = np.minimum([_rounded(width) for width in widths], longest)
        widths = np.array(
            [given or max(width, 1) for given, width in zip(fixed_widths, widths, strict=True)]
        )
        if (lengths[samples] > widths).any():
            raise ValueError(
                f"The model takes {widths.tolist()} steps; received {lengths.max(0).tolist()}."
            )
        yield samples, batches._padded(samples, widths)[0], (lengths[samples], widths)


def _rounded(width: int) -> int:
    rung = math.ceil(math.log2(max(width, 8)) * _WIDTHS_PER_DOUBLING - 1e-9)
    return math.ceil(2 ** (rung / _WIDTHS_PER_DOUBLING) - 1e-9)


def _room(y: np.ndarray, cuts: Lengths, count: int) -> Any:
    return [None] * count if cuts else np.empty((count, *y.shape[1:]), y.dtype)


def _store(room: Any, samples: np.ndarray, y: np.ndarray, cuts: Lengths) -> None:
    if y.shape[:1] != samples.shape or (
        not cuts and y.shape[1:] != getattr(room, "shape", (0, 0))[1:]
    ):
        raise _unknown_lengths(y)
    if not cuts:
        room[samples] = y
    for i, sample in enumerate(samples) if cuts else ():
        index = (slice(cuts[axis][i] if axis in cuts else None) for axis in range(1, y.ndim))
        room[sample] = y[i][tuple(index)].copy()  # a view would keep the padding alive


def _unknown_lengths(y: np.ndarray) -> Exception:
    return ValueError(
        f"`predict` cannot tell which steps of an output of shape {y.shape} belong to each "
        "sequence. Convert the model with `keras_seqops.unpad` first."
    )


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


def _on_batch(kind: type[keras.Model], model: keras.Model, batch: Any) -> Any:
    if keras_versions.runs_one_batch(model):
        return kind.predict_on_batch(model, batch)
    return kind.predict(model, batch, batch_size=len(keras.tree.flatten(batch)[0]), verbose=0)


def _converted(model: keras.Model) -> Callable[[Any, Any], Any]:
    sized = model.make_predict_function().with_step(_with_lengths)
    runner = twin(model, predict_function=fixed(sized), make_predict_function=fixed(lambda: None))

    def run(batch: Any, sizes: Any) -> Any:
        structure, ends = _on_batch(keras.Model, runner, batch)
        leaves, (lengths, _) = keras.tree.flatten(structure), sizes
        if len(leaves) != len(ends):
            raise _unknown_lengths(leaves[0])
        # A last step that looks like padding is still a step of its sequence.
        is_one_group = lengths.shape[1] == 1
        cuts = [
            {
                int(key[:-2]): lengths[:, 0] if key[-1] == "1" and is_one_group else n
                for key, n in own.items()
            }
            for own in ends
        ]
        return structure, list(zip(leaves, cuts, strict=True))

    return run


class _Stock:
    """An output's steps are known only if it is as wide as an input, at any width."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._axes: list[dict[int, int]] | None = None

    def __call__(self, batch: Any, sizes: Any) -> Any:
        structure = _on_batch(type(self._model), self._model, batch)
        leaves, (lengths, widths) = keras.tree.flatten(structure), sizes
        if self._axes is None:
            self._axes = self._time_axes(batch, leaves, widths)
        results = []
        for y, axes in zip(leaves, self._axes, strict=True):
            if any(y.shape[axis] != widths[group] for axis, group in axes.items()):
                raise _unknown_lengths(y)
            results.append((y, {axis: lengths[:, group] for axis, group in axes.items()}))
        return structure, results

    def _time_axes(self, batch: Any, leaves: list[np.ndarray], widths: np.ndarray) -> Any:
        model = self._model
        if has_graph(model):
            is_fixed = all(None not in x.shape[1:] for x in model.inputs)
            declared = [y.shape for y in model.outputs]
        else:  # a narrower batch shows which axes follow the width
            cut = keras.tree.map_structure(
                lambda x: (
                    x[:, : max(x.shape[1] // 2, 1)] if x.ndim > 1 and x.shape[1] in widths else x
                ),
                batch,
            )
            others = keras.tree.flatten(_on_batch(type(model), model, cut))
            is_fixed = False
            declared = [
                [a if a == b else None for a, b in zip(y.shape, other.shape, strict=True)]
                for y, other in zip(leaves, others, strict=True)
            ]
        found = []
        for y, shape in zip(leaves, declared, strict=True):
            free = [axis for axis in range(1, y.ndim) if shape[axis] is None]
            if is_fixed and y.ndim > 2:
                free = [1]
            groups = [np.flatnonzero(widths == y.shape[axis]) for axis in free]
            if any(len(own) != 1 for own in groups):
                raise _unknown_lengths(y)
            found.append({axis: int(own[0]) for axis, own in zip(free, groups, strict=True)})
        return found
