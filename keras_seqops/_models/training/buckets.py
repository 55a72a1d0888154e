"""Few sizes for many batches: each new one is compiled, and each spare row is computed."""

import collections
import math
from collections.abc import Hashable

import numpy as np

# Each overflow shows that batches vary more than we thought.
_HEADROOM = 1.05, 1.12, 1.35, 2.0
_MOST_WASTE = 1.3
# A long run pays for more sizes. It is told by a count and not by a clock, so that runs repeat.
_LONG_RUN, _MOST_SIZES, _LEAST_GAIN = 1024, 6, 0.005


class Buckets:
    def __init__(self) -> None:
        self._sizes: dict[Hashable, list[int]] = collections.defaultdict(list)
        self._needs: dict[Hashable, list[int]] = collections.defaultdict(list)

    def rows_for(self, needed: int, capacity: int, shape: Hashable) -> int:
        """For a batch of this `shape`, which has `capacity` places."""
        sizes = self._sizes[shape]
        best = min((size for size in sizes if size >= needed), default=None)
        if best is not None and (best <= _MOST_WASTE * needed or len(sizes) > 1):
            return best
        headroom = _HEADROOM[min(len(sizes), len(_HEADROOM) - 1)]
        size = min(max(math.ceil(needed * headroom / 2) * 2, 2), max(capacity, 1))
        if best is None or size < best:
            sizes.append(size)
        return size if best is None else min(size, best)

    def observe(self, needed: int, shape: Hashable) -> None:
        """Notes a batch. Once the run is long, adds the sizes that would have saved most."""
        needs, sizes = self._needs[shape], self._sizes[shape]
        if len(needs) < _LONG_RUN:
            needs.append(needed)
            if len(needs) == _LONG_RUN:
                kept = max(sizes) < _HEADROOM[1] * max(needs)  # one, for a later overflow
                sizes += _best_sizes(np.array(needs), sizes, _MOST_SIZES - len(sizes) - kept)


def _best_sizes(needs: np.ndarray, sizes: list[int], count: int) -> list[int]:
    """Up to `count` more. Each in turn moves to the place that is best beside the others."""
    places = np.unique(np.quantile(needs + needs % 2, np.linspace(0, 1, 50), method="higher"))

    def rows(more: list[int]) -> int:
        every = np.sort([*sizes, *more])
        return every[np.searchsorted(every, needs)].sum()

    found: list[int] = []
    for _ in range(count):
        tried = [*found, max(sizes)]
        for _ in range(3 * len(tried)):
            costs = [rows([n, *tried[:-1]]) for n in places]
            tried = [int(places[np.argmin(costs)]), *tried[:-1]]
        if rows(tried) > (1 - _LEAST_GAIN) * rows(found):
            break
        found = tried
    return [max(n, 2) for n in found]
