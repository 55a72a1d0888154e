"""Packed rows that lie in memory a feature at a time, as torch's 1D windows leave them.

Transposing such data, for the next convolution to transpose it back, takes half as long as the
convolution on a CPU. So the kernels get each column as sequences of its own, and without them each
sequence is one slice.
"""

import itertools

import numpy as np

from keras_seqops._backends import arrays, tracing
from keras_seqops._layout import INT32_MAX, Kind, Layout, Tensor, packed
from keras_seqops._primitives import dispatch, move, reduce

# Below this many values in a sequence, transposing it costs less.
_SMALL = 4096


def moved(x: Tensor, source: Layout, target: Layout, fill: float) -> Tensor:
    """`move`, between packed layouts that are in range."""
    if not _applies(x, source):
        return move.move(x, source, target, fill)
    if _takes_kernel(x, max(source.capacity, target.capacity)):
        sides = [_for_each_column(side, x.shape[1]) for side in (source, target)]
        return move.move(x.T.reshape(-1), sides[0], sides[1], fill).reshape(x.shape[1], -1).T
    (starts, lengths), (places, room) = _spans(source), _spans(target)
    lengths = np.minimum(lengths, room)
    gaps = np.append(places, target.capacity) - np.append(0, places + lengths)
    filler = x.new_full((x.shape[1], gaps.max()), fill)
    fills = [filler[:, :gap] for gap in gaps.tolist()]
    pairs = zip(_slices(x, starts, lengths), fills[1:], strict=True)
    return arrays.concatenate([fills[0], *itertools.chain(*pairs)], 1).T


def cleared(x: Tensor, layout: Layout, is_kept: Tensor) -> Tensor:
    """With zeros in the other rows. `x` may get them too."""
    if _applies(x, layout):
        columns = x.T.clone() if x.requires_grad else x.T.data
        return columns.index_fill_(1, (~is_kept).nonzero()[:, 0], 0).T
    one_row = Layout(Kind.MASK, 1, (1, layout.capacity), arrays.expand_dims(is_kept, 0))
    return arrays.flatten_steps(move.fill_padding(arrays.expand_dims(x, 0), one_row))


def mean(x: Tensor, layout: Layout) -> Tensor:
    if not _applies(x, layout):
        return reduce.total(x, layout, "mean")
    if _takes_kernel(x, layout.capacity):
        columns = _for_each_column(layout, x.shape[1])._replace(skip=None)
        return reduce.total(x.T.reshape(-1), columns, "mean").reshape(x.shape[1], -1).T[:-1]
    parts = _slices(x, *_spans(layout))
    return arrays.stack([part.mean(1) if part.shape[1] else part.sum(1) for part in parts])


def _applies(x: Tensor, layout: Layout) -> bool:
    return tracing.lies_by_column(x) and x.shape[0] * x.shape[1] >= _SMALL * layout.batch > 0


def _takes_kernel(x: Tensor, rows: int) -> bool:
    return rows * x.shape[1] <= INT32_MAX and dispatch.uses_kernel(move.MOVE, x)


def _spans(layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    offsets = np.asarray(layout.tensor)
    starts = offsets[:-1] + (0 if layout.skip is None else np.asarray(layout.skip))
    return starts, offsets[1:] - starts


def _for_each_column(layout: Layout, columns: int) -> Layout:
    """Of the columns end to end. The spare rows of each are one more sequence, skipped whole."""
    rows, offsets = layout.capacity, np.asarray(layout.tensor)
    skip = np.tile(np.append(_spans(layout)[0] - offsets[:-1], rows), columns)
    offsets = np.append(np.arange(columns)[:, None] * rows + offsets, columns * rows)
    result = packed(len(skip), columns * rows, arrays.convert(offsets, "int32"))
    return result._replace(skip=arrays.convert(skip, "int32"))


def _slices(x: Tensor, starts: np.ndarray, lengths: np.ndarray) -> list[Tensor]:
    """Each is (features, steps). One split has one gradient for all."""
    edges = [0, *np.stack([starts, starts + lengths], 1).ravel().tolist(), len(x)]
    return x.T.split([b - a for a, b in itertools.pairwise(edges)], 1)[1::2]
