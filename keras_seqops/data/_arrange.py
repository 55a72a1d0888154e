"""Which samples share a batch.

`lengths` is (samples, groups): a column for each set of sequences whose lengths differ from the
others'. An arrangement fixes its sizes and widths in advance, for every epoch that it can give.
"""

from typing import NamedTuple, Protocol

import numpy as np

_MOST_WIDTHS = 12
_SLACK = 1.015  # room for the exchanges that make each epoch's balanced batches new
_SLOTS_TRIED = 32
_ROUNDS = 200


class Epoch(NamedTuple):
    order: np.ndarray  # of the samples
    widths: np.ndarray  # (batches, groups)
    starts: np.ndarray | None = None  # of the batches in `order`, if they differ in size


class Arrangement(Protocol):
    sizes: np.ndarray  # for each group, rows that no batch exceeds

    def epoch(self, rng: np.random.Generator | None) -> Epoch:
        """Without `rng`, it is always the same."""


def _fullest(lengths: np.ndarray, batch_size: int) -> np.ndarray:
    return np.sort(lengths, axis=0)[-batch_size:].sum(0)


def _one_width(lengths: np.ndarray, batch_size: int) -> np.ndarray:
    return np.tile(lengths.max(0), (-(-len(lengths) // batch_size), 1))


class Given:
    def __init__(self, lengths: np.ndarray, batch_size: int, shuffle: bool) -> None:
        self._count, self._widths = len(lengths), _one_width(lengths, batch_size)
        totals = np.add.reduceat(lengths, np.arange(0, len(lengths), batch_size))
        self.sizes = _fullest(lengths, batch_size) if shuffle else totals.max(0)

    def epoch(self, rng: np.random.Generator | None) -> Epoch:
        order = np.arange(self._count) if rng is None else rng.permutation(self._count)
        return Epoch(order, self._widths)


class Balanced:
    """A table with a row for each batch, whose columns run from long sequences to short ones."""

    def __init__(self, lengths: np.ndarray, batch_size: int, shuffle: bool) -> None:
        count, batch_size = len(lengths), min(batch_size, len(lengths))
        self._widths, batches = _one_width(lengths, batch_size), -(-count // batch_size)
        self._hole = count  # fills the places that a short last batch lacks
        self._lengths = np.concatenate([lengths, 0 * lengths[:1]])
        mean, mean_if_full = lengths.sum(0) / batches, lengths.mean(0) * batch_size
        self._goal = np.maximum(np.minimum(_SLACK * mean_if_full, 1.045 * mean), 1)
        self._table = self._deal(batches, batch_size)
        self._even_out()
        fullest = self._lengths[self._table].sum(1).max(0)
        with_room = np.where(fullest > 1.05 * mean, _SLACK * fullest, self._goal).astype("int64")
        self.sizes = np.minimum(np.maximum(fullest, with_room), _fullest(lengths, batch_size))

    def _deal(self, batches: int, batch_size: int) -> np.ndarray:
        """From the longest on, each round gives the lightest batch the longest sequence."""
        loads = (self._lengths / self._goal).sum(1)
        waiting = np.argsort(-loads[:-1], kind="stable")
        in_last = self._hole - (batches - 1) * batch_size
        last_joins = np.isin(np.arange(batch_size), np.arange(in_last) * batch_size // in_last)
        table, totals = np.full((batches, batch_size), self._hole), np.zeros(batches)
        for column in range(batch_size):
            takers = np.argsort(totals[: batches - 1 + last_joins[column]], kind="stable")
            table[takers, column], waiting = waiting[: len(takers)], waiting[len(takers) :]
            totals += loads[table[:, column]]
        return table

    def _even_out(self) -> None:
        """Each batch above the goal makes its best exchange with a lighter one, again and again."""
        table, rng = self._table, np.random.default_rng(0)
        loads = (self._lengths / self._goal).astype("float32")
        totals = loads[table].sum(1)
        for _ in range(_ROUNDS):
            peaks = totals.max(1)
            over = min(int((peaks > 1).sum()), len(table) // 2, 2000)
            if not over:
                return
            ranked = np.argsort(-peaks)
            a, b = ranked[:over], rng.choice(ranked[len(table) // 2 :], over, replace=False)
            slots = rng.permutation(table.shape[1])[:_SLOTS_TRIED]
            mine, theirs = table[a][:, slots], table[b][:, slots]
            moved = loads[mine][:, :, None] - loads[theirs][:, None]
            after = np.maximum(totals[a, None, None] - moved, totals[b, None, None] + moved).max(3)
            after[(mine == self._hole)[:, :, None] | (theirs == self._hole)[:, None]] = np.inf
            after = after.reshape(over, -1)
            gains = after.min(1) < peaks[a]
            i, j = (slots[k[gains]] for k in np.divmod(after.argmin(1), len(slots)))
            a, b = a[gains], b[gains]
            table[a, i], table[b, j] = table[b, j], table[a, i]
            totals[a], totals[b] = loads[table[a]].sum(1), loads[table[b]].sum(1)

    def epoch(self, rng: np.random.Generator | None) -> Epoch:
        table = self._table.copy()
        if rng is not None:
            self._exchange_at_random(table, rng)
            table[:-1] = rng.permutation(table[:-1])
            table = rng.permuted(table, axis=1)
        return Epoch(table[table != self._hole], self._widths)

    def _exchange_at_random(self, table: np.ndarray, rng: np.random.Generator) -> None:
        """Within a column lengths are alike, so most exchanges leave both batches within size."""
        totals, pairs = self._lengths[table].sum(1), len(table) // 2
        for column in [*range(table.shape[1])] * (4 if table.size > 100_000 else 8):
            a, b = rng.permutation(len(table))[: 2 * pairs].reshape(2, pairs)
            mine, theirs = table[a, column], table[b, column]
            moved = self._lengths[mine] - self._lengths[theirs]
            fits = (np.maximum(totals[a] - moved, totals[b] + moved) <= self.sizes).all(1)
            made = fits & (mine != self._hole) & (theirs != self._hole) & (rng.random(pairs) < 0.8)
            a, b = a[made], b[made]
            table[a, column], table[b, column] = theirs[made], mine[made]
            totals[a] -= moved[made]
            totals[b] += moved[made]


class Similar:
    """Classes of whole batches, each with one width. An epoch shuffles within a class."""

    def __init__(self, lengths: np.ndarray, batch_size: int, shuffle: bool) -> None:
        ranked = np.argsort(-lengths.sum(1), kind="stable")
        self._batch_size, starts = batch_size, np.arange(0, len(lengths), batch_size)
        widths = np.maximum.reduceat(lengths[ranked], starts)
        widths = np.maximum(np.maximum.accumulate(widths[::-1])[::-1], 1)
        # A short last batch stays last, so it shares the class of the batch before it.
        firsts = _class_starts(widths[: max(len(lengths) // batch_size, 1)].sum(1))
        self.classes = np.split(ranked, starts[firsts[1:]])
        self._widths = widths[firsts][np.searchsorted(firsts, np.arange(len(starts)), "right") - 1]
        self.sizes = np.max([_fullest(lengths[c], batch_size) for c in self.classes], axis=0)

    def epoch(self, rng: np.random.Generator | None) -> Epoch:
        order = np.concatenate([c if rng is None else rng.permutation(c) for c in self.classes])
        full = len(order) // self._batch_size
        turns = np.arange(full) if rng is None else rng.permutation(full)
        if full > 1:
            # Keras takes a size for fixed if the first two batches agree on it.
            widest, narrowest = (
                (self._widths[turns] == self._widths[end]).all(1) for end in (0, -1)
            )
            leading = np.unique([widest.argmax(), narrowest.argmax()])
            turns = np.concatenate([turns[leading], np.delete(turns, leading)])
        batches, rest = np.split(order, [full * self._batch_size])
        order = np.concatenate([batches.reshape(full, self._batch_size)[turns].ravel(), rest])
        return Epoch(order, np.concatenate([self._widths[turns], self._widths[full:]]))


def _class_starts(widths: np.ndarray) -> np.ndarray:
    """Where to cut batches of falling `widths` into classes, for the least padding."""
    cuts = np.flatnonzero(np.diff(widths, prepend=-1))
    if len(cuts) > 600:  # the widest keep their own, since they differ the most
        cuts = np.union1d(cuts[:100], cuts[:: len(cuts) // 500 + 1])
    ends = np.append(cuts, len(widths))
    area = (widths[cuts, None] * (ends - cuts[:, None])).astype("float64")
    area[ends <= cuts[:, None]] = np.inf
    least, choices = np.append(0, np.full(len(cuts), np.inf)), []
    for _ in range(min(_MOST_WIDTHS, len(cuts))):
        options = least[:-1, None] + area
        least = options.min(0)
        choices.append(options.argmin(0))
    starts = [len(cuts)]
    for choice in reversed(choices):
        starts.append(choice[starts[-1]])
    return cuts[starts[:0:-1]]
