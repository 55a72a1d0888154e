"""Few sizes for many batches: each new one is compiled, and each spare row is computed."""

import collections
import math
from collections.abc import Hashable

# Each overflow shows that batches vary more than we thought.
_HEADROOM = 1.05, 1.12, 1.35, 2.0
_MOST_WASTE = 1.3


class Buckets:
    def __init__(self) -> None:
        self._sizes: dict[Hashable, list[int]] = collections.defaultdict(list)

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
