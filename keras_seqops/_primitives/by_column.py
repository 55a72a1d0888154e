"""Packed rows that lie in memory a feature at a time, as torch's 1D convolutions leave them.

The kernels would transpose such data, and the next convolution would transpose it back. On a CPU
that takes half as long as the convolution, so here each sequence is one slice.
"""

import itertools

import numpy as np

from keras_seqops._backends import arrays, tracing
from keras_seqops._layout import Layout, Tensor
from keras_seqops._primitives import move, reduce

# Below this many values in a sequence, the calls for its slice cost more than transposing it.
_SMALL = 4096


def _applies(x: Tensor, layout: Layout) -> bool:
    return tracing.lies_by_column(x) and x.shape[0] * x.shape[1] >= _SMALL * layout.batch > 0


def _spans(layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    offsets = np.asarray(layout.tensor)
    starts = offsets[:-1] + (0 if layout.skip is None else np.asarray(layout.skip))
    return starts, offsets[1:] - starts


def _slices(x: Tensor, starts: np.ndarray, lengths: np.ndarray) -> list[Tensor]:
    """Each is (features, steps). One split has one gradient for all."""
    edges = [0, *np.stack([starts, starts + lengths], 1).ravel().tolist(), len(x)]
    return x.T.split([b - a for a, b in itertools.pairwise(edges)], 1)[1::2]


def moved(x: Tensor, source: Layout, target: Layout, fill: float) -> Tensor:
    """`move`, between packed layouts that are in range."""
    if not _applies(x, source):
        return move.move(x, source, target, fill)
    (starts, lengths), (places, room) = _spans(source), _spans(target)
    lengths = np.minimum(lengths, room)
    gaps = np.append(places, target.capacity) - np.append(0, places + lengths)
    filler = x.new_full((x.shape[1], gaps.max()), fill)
    fills = [filler[:, :gap] for gap in gaps.tolist()]
    pairs = zip(_slices(x, starts, lengths), fills[1:], strict=True)
    return arrays.concatenate([fills[0], *itertools.chain(*pairs)], 1).T


def mean(x: Tensor, layout: Layout) -> Tensor:
    if not _applies(x, layout):
        return reduce.total(x, layout, "mean")
    parts = _slices(x, *_spans(layout))
    return arrays.stack([part.mean(1) if part.shape[1] else part.sum(1) for part in parts])
