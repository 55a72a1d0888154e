"""Padded batches for `fit`, `evaluate` and `predict`."""

import inspect
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal

import keras
import numpy as np

from keras_seqops._backends import tracing
from keras_seqops._core import arguments
from keras_seqops._core.pairs import PAIRS
from keras_seqops.data import _arrange, _budget
from keras_seqops.data._labels import aligned, map_named
from keras_seqops.data._read import (
    Strings,
    is_arrow,
    is_arrow_list,
    is_ragged_tensor,
    read_ragged,
    to_array,
)
from keras_seqops.data._tables import Groups

Arrange = Literal["given", "balanced", "similar"]
_ARRANGEMENTS: dict[str, Callable[..., _arrange.Arrangement]] = {
    "given": _arrange.Given,
    "balanced": _arrange.Balanced,
    "similar": _arrange.Similar,
}


class Batches(keras.utils.PyDataset):
    """Pads sequences a batch at a time.

    Each epoch holds every sample once, in batches of `batch_size`; the last may be smaller.

    Args:
        x: Sequences as `pad` takes them, an ordinary array, or a dict or tuple of those, such as
            a tokenizer's output. pandas objects are matched by their labels.
        y: Targets, in the same forms. Those with a target for each step are padded like `x`.
        sample_weight: Weights, in the same forms. Their padding is 0.
        batch_size: Samples in a batch.
        shuffle: Whether each epoch has new batches.
        arrange: `"given"` keeps the order, or shuffles plainly; it is the default without
            `shuffle`. `"balanced"` mixes lengths so that all batches have nearly as many real
            steps; it is the default with `shuffle`, and suits packed models. Both give one width.
            `"similar"` groups by length, in at most 12 widths, and suits layers that run padded.
        value: What the padding holds. Masks (boolean, or under a key that ends in "mask") get 0,
            and so do targets if `value` is NaN.
        seed: Repeats the shuffling. By default it follows `keras.utils.set_random_seed`; in a job
            of several processes it is 0, since all must make the same batches.
        max_steps: A budget for each batch, which then holds as many samples as fit, and at most
            `batch_size`. It counts the real steps of each input, or under `"similar"` the padded
            ones. Each epoch has the same number of batches.
        limit: Keeps this many first steps of a longer sequence, with their targets and weights.
        y_value: What the padding of the targets holds, if not `value`.
        **pydataset_options: Those of a `PyDataset`. Batches are made in one thread whatever they
            say, since Keras's workers carry batches over from one epoch to the next.

    Attributes:
        size: Rows that no batch of any epoch exceeds, for `Pack` or an export. If `x` has
            sequences of different lengths, it is a dict or tuple like `x`.
        order: The sample behind each row of the current epoch, or of the last `predict`.

    Returns:
        A `keras.utils.PyDataset` of `x`, `(x, y)` or `(x, y, sample_weight)`, as NumPy arrays.

    Example:

    >>> from keras_seqops import data
    >>> batches = data.Batches([[1], [2, 3, 4], [5, 6]], [0, 1, 0], batch_size=2)
    >>> x, y = batches[0]
    >>> x.tolist(), y.tolist(), batches.size
    ([[1, 0, 0], [2, 3, 4]], [0, 1], 4)
    """

    def __init__(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        batch_size: int = 32,
        shuffle: bool = False,
        arrange: Arrange | None = None,
        value: Any = 0,
        seed: int | None = None,
        max_steps: int | None = None,
        limit: int | None = None,
        y_value: Any = None,
        **pydataset_options: Any,
    ) -> None:
        super().__init__(**{**pydataset_options, "workers": 1, "use_multiprocessing": False})
        self._batch_size = _read_count("batch_size", batch_size)
        self._shuffle = arguments.read_flag("shuffle", shuffle)
        arrange = ("balanced" if shuffle else "given") if arrange is None else arrange
        arguments.read_choice("arrange", arrange, Arrange)
        if seed is None:
            seed = 0 if tracing.has_other_processes() else np.random.randint(2**31)
        self._seed = arguments.read_int("seed", seed)
        value = arguments.read_number(value)
        if y_value is None:
            y_value = 0 if np.isnan(value) else value
        x, y, sample_weight = aligned({"x": x, "y": y, "sample_weight": sample_weight})
        self._parts = (
            read_part("x", x, value),
            read_part("y", y, arguments.read_number(y_value)),
            read_part("sample_weight", sample_weight, 0),
        )
        if limit is not None:
            _cut(self._parts, _read_count("limit", limit))
        self._lengths = _lengths_by_group(self._parts)
        self._arrangement = self._arranged(arrange, max_steps)
        self._epochs = 0
        self._predicted: np.ndarray | None = None  # the order in which a converted model gave rows
        self._next_epoch()

    def _arranged(self, arrange: str, max_steps: int | None) -> _arrange.Arrangement:
        lengths, size = self._lengths, self._batch_size
        if max_steps is None:
            return _ARRANGEMENTS[arrange](lengths, size, self._shuffle)
        budget = _read_count("max_steps", max_steps)
        counted = sorted({leaf.group for leaf in _sequences_in(self._parts[0])})
        if not counted:
            raise ValueError("`max_steps` counts the steps of sequences, and `x` holds none.")
        if (longest := lengths[:, counted].max()) > budget:
            raise ValueError(
                f"`max_steps` is {budget}, but a sequence has {longest} steps. Raise it, or cut "
                f"such sequences with `limit={budget}`."
            )
        kind = _budget.SimilarWithinBudget if arrange == "similar" else _budget.WithinBudget
        return kind(lengths, counted, size, budget, self._shuffle)

    @property
    def size(self) -> Any:
        x, sizes = self._parts[0], self._arrangement.sizes.tolist()
        groups = {leaf.group for leaf in keras.tree.flatten(x) if isinstance(leaf, Sequences)}
        if len(groups) < 2:
            return sizes[groups.pop()] if groups else None
        each = _map(lambda leaf: sizes[leaf.group] if isinstance(leaf, Sequences) else None, x)
        return {n: s for n, s in each.items() if s is not None} if isinstance(x, dict) else each

    @property
    def order(self) -> np.ndarray:
        return self._epoch.order if self._predicted is None else self._predicted

    def __len__(self) -> int:
        return len(self._epoch.widths)

    def __getitem__(self, index: int) -> Any:
        samples = self._samples(index)
        if isinstance(self._parts[0], Sequences) and _keras_loop() == "adapt":
            return self._parts[0].end_to_end(samples)  # a layer's statistics must skip the padding
        x, y, weights = self._padded(samples, self._epoch.widths[index])
        if weights is not None:
            return x, y, weights
        if y is not None:
            return x, y
        return (x,) if isinstance(x, tuple) else x  # Keras would read a tuple as (x, y)

    def on_epoch_begin(self) -> None:
        self._predicted = None
        if _keras_loop() == "predict" and (np.diff(self.order) < 0).any():
            warnings.warn(
                "These batches are not in the order of their samples, so a stock model's `predict` "
                "returns its rows in another order, that of `Batches.order`. A converted model and "
                "`keras_seqops.predict` give them in order.",
                stacklevel=2,
            )

    def on_epoch_end(self) -> None:
        if _keras_loop() != "predict":  # whose caller has yet to read `order`
            self._next_epoch()

    def _next_epoch(self) -> None:
        rng = np.random.default_rng([self._seed % 2**63, self._epochs]) if self._shuffle else None
        order, widths, starts = self._arrangement.epoch(rng)
        order.flags.writeable = False
        starts = np.arange(0, len(order), self._batch_size) if starts is None else starts
        self._epoch = _arrange.Epoch(order, widths, np.append(starts, len(order)))
        self._epochs += 1
        self._predicted = None

    def _samples(self, index: int) -> np.ndarray:
        (order, _, starts), index = self._epoch, range(len(self))[index]
        assert starts is not None
        return order[starts[index] : starts[index + 1]]

    def _padded(self, samples: np.ndarray, widths: np.ndarray) -> tuple[Any, ...]:
        def take(leaf: Any) -> np.ndarray:
            if isinstance(leaf, Sequences):
                return leaf.padded(samples, max(widths[leaf.group], 1))
            return leaf[samples]

        return tuple(_map(take, part) for part in self._parts)


def _keras_loop() -> str | None:
    """Keras does not tell a dataset what it is used for. The nearest of its loops decides."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        name, module = frame.f_code.co_name, str(frame.f_globals.get("__name__"))
        if name in ("fit", "evaluate", "predict", "adapt") and module.startswith("keras."):
            return name
    return None


def _read_count(name: str, given: Any) -> int:
    if (count := arguments.read_int(name, given)) < 1:
        raise ValueError(f"`{name}` must be at least 1; received {given}.")
    return count


def _sequences_in(part: Any) -> list["Sequences"]:
    return [leaf for leaf in keras.tree.flatten(part) if isinstance(leaf, Sequences)]


def _cut(parts: tuple[Any, ...], limit: int) -> None:
    """Targets whose lengths are no input's, such as the labels for CTC, stay whole."""
    of_inputs = [leaf.lengths for leaf in _sequences_in(parts[0])]
    for leaf in _sequences_in(parts):
        if any(np.array_equal(leaf.lengths, lengths) for lengths in of_inputs):
            leaf.lengths = np.minimum(leaf.lengths, limit)


class Sequences:
    def __init__(self, name: str, sequences: Any, value: Any) -> None:
        ragged = read_ragged(name, sequences)
        self.rows, self.lengths, self.starts = *ragged, ragged.offsets[:-1]
        is_mask = self.rows.dtype == bool or name.endswith("mask']")
        self.value = 0 if is_mask else arguments.read_fill(value, self.rows.dtype.name)
        self.name, self.group = name, 0

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def is_padded(self) -> bool:
        return bool(np.ptp(self.lengths)) or not self.lengths.all()

    def ends_hold(self, value: Any) -> np.ndarray:
        """(2, sequences that are not empty): whether the first and the last step hold only this."""
        starts, lengths = self.starts[self.lengths > 0], self.lengths[self.lengths > 0]
        ends = self.rows[np.stack([starts, starts + lengths - 1])]
        ends = ends.astype("float32") if ends.dtype == "float64" else ends  # as the model sees them
        return (ends != ends if value != value else ends == value).all(tuple(range(2, ends.ndim)))

    def end_to_end(self, samples: np.ndarray) -> np.ndarray:
        """Their steps as a batch of one sequence."""
        lengths = self.lengths[samples]
        return self.padded(samples, lengths.max())[np.arange(lengths.max()) < lengths[:, None]][
            None
        ]

    def padded(self, samples: np.ndarray, width: int) -> np.ndarray:
        batch = np.full((len(samples), width, *self.rows.shape[1:]), self.value, self.rows.dtype)
        sample, step = np.nonzero(np.arange(width) < self.lengths[samples, None])
        batch[sample, step] = self.rows[self.starts[samples][sample] + step]
        return batch


def read_part(name: str, given: Any, value: Any) -> Any:
    """The same structure, with `Sequences` and ordinary arrays as its leaves."""

    def read(name: str, given: Any) -> Any:
        given = list(given) if isinstance(given, Iterator) else given
        return Sequences(name, given, value) if _holds_sequences(given) else to_array(name, given)

    return map_named(read, name, given)


def _holds_sequences(given: Any) -> bool:
    if isinstance(given, (*PAIRS, Groups)) or is_ragged_tensor(given):
        return True
    if isinstance(given, Strings):
        return False
    if is_arrow(given):
        return is_arrow_list(given)
    if len(getattr(given, "shape", ())) > 1:
        return False
    first = next(iter(given), None)
    return hasattr(first, "__len__") and getattr(first, "shape", None) != ()


def _map(function: Callable[[Any], Any], part: Any) -> Any:
    return map_named(lambda _, leaf: function(leaf), "", part)


def _lengths_by_group(parts: tuple[Any, ...]) -> np.ndarray:
    """Gives sequences with the same lengths one group, which then share their widths."""
    leaves = [leaf for leaf in keras.tree.flatten(parts) if leaf is not None]
    counts = sorted({len(leaf) for leaf in leaves})
    if len(counts) != 1 or counts == [0]:
        raise ValueError(
            f"All of `x`, `y` and `sample_weight` must have as many samples, and at least one; "
            f"received {counts}. Several inputs go in a tuple or a dict, not in a list."
        )
    columns: list[np.ndarray] = []
    for leaf in leaves:
        if isinstance(leaf, Sequences):
            same = [np.array_equal(column, leaf.lengths) for column in columns]
            leaf.group = [*same, True].index(True)
            columns[leaf.group : leaf.group + 1] = [leaf.lengths]
    return np.stack(columns or [np.zeros(counts, "int64")], 1)
