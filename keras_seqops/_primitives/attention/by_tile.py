"""Attention in tiles of rows, for long sequences under static shapes.

Each tile of queries loops over just the tiles of keys that it sees, with a running softmax. The
counts of those loops depend on the data, so a compiled program skips the padding too.
"""

from typing import Any, NamedTuple

from keras_seqops._backends import arrays, loops
from keras_seqops._backends.base.autodiff import Gradient, Keeps
from keras_seqops._backends.base.loops import Tensors
from keras_seqops._dtypes import FLOAT_MAX
from keras_seqops._layout import INT32_MAX, Tensor
from keras_seqops._primitives.attention.plan import Options, Plan
from keras_seqops._primitives.dispatch import Primitive, apply
from keras_seqops._primitives.rows import PackedRows, clamp

TILE = 64


class Tiles(NamedTuple):
    """Each tensor has the tiles on its first axis."""

    low: Tensor  # each query sees the key rows from `low` up to `high`
    high: Tensor
    first: Tensor  # each tile sees the key tiles from `first` up to `last`
    last: Tensor
    options: Options
    query_noise: Tensor
    key_noise: Tensor


def attend(plan: Plan, query: Tensor, key: Tensor, value: Tensor, chosen: Tensor) -> Tensor:
    """The sequences that are not `chosen` give 0."""
    ours, theirs, options = PackedRows(plan.queries), PackedRows(plan.keys), plan.options
    low, high = (arrays.select(ours.spread(chosen), x) for x in _seen_rows(ours, theirs, options))
    # A weight of 0 would carry NaN from one sequence into the others of its tile.
    rows, heads, features = arrays.shape(value)
    sound = arrays.equal(
        arrays.sum(arrays.reshape(arrays.stop_gradient(value) * 0, (rows, heads * features)), 1), 0
    )
    before = arrays.offsets_from(arrays.as_index(~sound))
    is_invalid = arrays.take(before, high) > arrays.take(before, low)

    lows, highs = _tiled(low), _tiled(high)
    first = -arrays.extreme(arrays.select(highs > lows, -lows, -INT32_MAX), 1, "max") // TILE
    last = (arrays.extreme(arrays.select(highs > lows, highs), 1, "max") + TILE - 1) // TILE
    noise = [None if n is None else _tiled(n) for n in (plan.query_noise, plan.key_noise)]
    result = apply(
        BY_TILE,
        Tiles(lows, highs, first, last, options, *noise),
        _tiled(arrays.select(ours.valid, query) * options.scale),
        _tiled(arrays.select(theirs.valid, key)),
        _tiled(arrays.select(theirs.valid & sound, value)),
    )
    result = arrays.flatten_steps(arrays.transpose(result, (0, 2, 1, 3)))[: plan.queries.capacity]
    result = arrays.select(ours.valid, result * options.gain)
    return arrays.select(~is_invalid, result, float("nan"))


def _seen_rows(ours: PackedRows, theirs: PackedRows, options: Options) -> tuple[Tensor, Tensor]:
    step, stop = ours.step(), ours.spread(theirs.lengths)
    start = 0 * stop
    if options.window is not None:
        start = clamp(step - (options.window - 1), stop)
        stop = clamp(step + clamp(stop, options.window), stop)
    if options.causal:
        stop = clamp(step + 1, stop)
    origin = ours.spread(theirs.starts())
    return arrays.select(ours.valid, origin + start), arrays.select(ours.valid, origin + stop)


def _tiled(x: Tensor) -> Tensor:
    """(rows, heads, ...) as (tiles, heads, TILE, ...); a vector as (tiles, TILE)."""
    rows, *others = arrays.shape(x)
    tiles = rows // TILE + 1
    x = arrays.reshape(arrays.pad_rows(x, 0, tiles * TILE - rows), (tiles, TILE, *others))
    return arrays.transpose(x, (0, 2, 1, *range(3, len(x.shape)))) if others else x


def _scores(plan: Tiles, q: Tensor, k: Tensor, i: Any, j: Any) -> tuple[Tensor, Tensor]:
    """With minus infinity for a key that is not seen, and what dropout keeps."""
    row = (arrays.arange(TILE) + arrays.as_index(j) * TILE)[None, None]
    seen = (row >= plan.low[i][None, :, None]) & (row < plan.high[i][None, :, None])
    nothing = arrays.constant(-float("inf"), arrays.dtype(q))
    kept = None
    if plan.options.dropout:
        kept = plan.options.kept(plan.query_noise[i][:, :, None], plan.key_noise[j][:, None])
    return arrays.where(seen, arrays.matmul(q, k, turn_b=True), nothing), kept


def _forward(plan: Tiles, query: Tensor, key: Tensor, value: Tensor) -> Tensors:
    tiles, heads, *_ = arrays.shape(query)
    dtype = arrays.dtype(query)

    def tile(i: Any) -> Tensors:
        q = query[i]

        def add(j: Any, state: Tensors) -> Tensors:
            peak, total, weighted = state
            scores, kept = _scores(plan, q, key[j], i, j)
            highest = arrays.extreme(scores, 2, "max")[..., None]
            new_peak = arrays.where(highest > peak, highest, peak)
            weights, shrink = arrays.exp(scores - new_peak), arrays.exp(peak - new_peak)
            added = arrays.matmul(plan.options.dropped(weights, kept), value[j])
            return (
                new_peak,
                total * shrink + arrays.sum(weights, 2)[..., None],
                weighted * shrink + added,
            )

        zeros = arrays.full((heads, TILE, 1), 0, dtype)
        start = zeros - FLOAT_MAX[dtype], zeros, arrays.full(arrays.shape(value)[1:], 0, dtype)
        peak, total, weighted = loops.fold(add, plan.first[i], plan.last[i], start)
        total = arrays.select(~arrays.equal(total, 0), total, 1)
        return [weighted / total, peak, 1 / total]

    return loops.stack(tile, tiles)


def _backward(
    plan: Tiles,
    dy: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    y: Tensor,
    peak: Tensor,
    share: Tensor,
) -> Tensors:
    dy = dy * share
    mean = arrays.sum(dy * y, 3)[..., None]

    def zeros(shape: Any) -> Tensor:
        return arrays.full(shape, 0, arrays.dtype(query))

    def tile(i: Any, totals: Tensors) -> Tensors:
        q, g = query[i], dy[i]

        def add(j: Any, state: Tensors) -> Tensors:
            dq, dk, dv = state
            scores, kept = _scores(plan, q, key[j], i, j)
            weights = arrays.exp(scores - peak[i])
            used = plan.options.dropped(weights, kept)
            scores = used * arrays.matmul(g, value[j], turn_b=True) - weights * mean[i]
            return (
                dq + arrays.matmul(scores, key[j]),
                loops.added_at(dk, j, arrays.matmul(scores, q, turn_a=True)),
                loops.added_at(dv, j, arrays.matmul(used, g, turn_a=True)),
            )

        start = zeros(arrays.shape(q)), *totals[1:]
        dq, dk, dv = loops.fold(add, plan.first[i], plan.last[i], start)
        return loops.added_at(totals[0], i, dq), dk, dv

    return loops.fold(
        tile, 0, arrays.shape(query)[0], [zeros(arrays.shape(x)) for x in (query, key, value)]
    )


BY_TILE = Primitive(_forward, Gradient(_backward, Keeps.EVERYTHING, loops=True), kernel=None)
