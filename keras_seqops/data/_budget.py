"""Which samples share a batch, where each batch has a budget of steps."""

import numpy as np

from keras_seqops.data._arrange import Epoch, Similar

_TRIALS = 3


class WithinBudget:
    """Each batch takes the next samples while their real steps fit."""

    def __init__(
        self, lengths: np.ndarray, counted: list[int], batch_size: int, budget: int, shuffle: bool
    ) -> None:
        """The budget holds for each of the `counted` groups."""
        self._lengths, self._counted = lengths, counted
        self._batch_size, self._budget = batch_size, budget
        rng = np.random.default_rng(0)
        orders = (
            [rng.permutation(len(lengths)) for _ in range(_TRIALS)]
            if shuffle
            else [np.arange(len(lengths))]
        )
        self._known = max(
            ((order, self._starts(order)) for order in orders), key=lambda found: len(found[1])
        )
        order, starts = self._known
        if shuffle:
            self.sizes = np.sort(lengths, axis=0)[-batch_size:].sum(0)
            self.sizes[counted] = np.minimum(self.sizes[counted], budget)
        else:
            self.sizes = np.add.reduceat(lengths[order], starts).max(0)

    def _starts(self, order: np.ndarray) -> np.ndarray:
        count = len(order)
        ends = np.minimum(np.arange(count) + self._batch_size, count)
        for group in self._counted:
            before = np.concatenate([[0], self._lengths[order, group].cumsum()])
            ends = np.minimum(
                ends, np.searchsorted(before, before[:-1] + self._budget, "right") - 1
            )
        starts, following = [0], ends.tolist()
        while following[starts[-1]] < count:
            starts.append(following[starts[-1]])
        return np.array(starts)

    def epoch(self, rng: np.random.Generator | None) -> Epoch:
        order, starts = self._known
        widths = np.tile(self._lengths.max(0), (len(starts), 1))
        if rng is None:
            return Epoch(order, widths, starts)
        for _ in range(4 * _TRIALS):
            own = self._starts(other := rng.permutation(len(order)))
            if len(own) <= len(starts):  # the batches that it lacks come of splitting others
                inner = np.setdiff1d(np.arange(len(order)), own, assume_unique=True)
                return Epoch(
                    other,
                    widths,
                    np.sort([*own, *rng.choice(inner, len(starts) - len(own), replace=False)]),
                )
        batches = np.split(order, starts[1:])
        return _joined([batches[i] for i in rng.permutation(len(batches))], widths)


class SimilarWithinBudget:
    """Classes of one width, each with as many samples in a batch as fit at that width."""

    def __init__(
        self, lengths: np.ndarray, counted: list[int], batch_size: int, budget: int, shuffle: bool
    ) -> None:
        self._classes = Similar(lengths, 1, shuffle).classes
        self._widths = np.array([np.maximum(lengths[own].max(0), 1) for own in self._classes])
        self._counts = np.clip(budget // self._widths[:, counted].max(1), 1, batch_size)
        pairs = zip(self._classes, self._counts, strict=True)
        self.sizes = np.max([np.sort(lengths[own], axis=0)[-n:].sum(0) for own, n in pairs], axis=0)

    def epoch(self, rng: np.random.Generator | None) -> Epoch:
        batches, classes = [], []
        for i, (own, count) in enumerate(zip(self._classes, self._counts, strict=True)):
            own = own if rng is None else rng.permutation(own)
            batches += (parts := np.split(own, range(count, len(own), count)))
            classes += [i] * len(parts)
        turns = np.arange(len(batches)) if rng is None else rng.permutation(len(batches))
        widths = self._widths[classes]
        # Keras takes a size for fixed if the first two batches agree on it.
        first = int(turns[0])
        second = int(turns[(widths[turns] != widths[first]).sum(1).argmax()])
        turns = np.array(list(dict.fromkeys([first, second, *turns.tolist()])))
        return _joined([batches[i] for i in turns], widths[turns])


def _joined(batches: list[np.ndarray], widths: np.ndarray) -> Epoch:
    starts = np.cumsum([0, *map(len, batches[:-1])])
    return Epoch(np.concatenate(batches), widths, starts)
