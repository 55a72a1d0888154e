"""Attention within sequences, in the form that suits the device and the compiler."""

from typing import Any

from keras_seqops._backends import arrays, loops, tracing
from keras_seqops._backends.base.loops import Shapes
from keras_seqops._layout import Kind, Layout, Size, Tensor, packed, padded
from keras_seqops._primitives.attention import on_padded, on_rows, variable
from keras_seqops._primitives.attention.plan import Options, Plan
from keras_seqops._primitives.move import move
from keras_seqops._primitives.rows import lengths_of, offsets_of, rows_of, widen


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    queries: Layout,
    keys: Layout,
    options: Options,
    longest: Size | None = None,
    seed: Any = None,
) -> Tensor:
    """`longest` bounds the lengths of the packed sides. Keys have as many heads as queries."""
    dtype, shapes = arrays.dtype(query), loops.shapes(query)
    noise = _noise(query, queries, seed, options, 0), _noise(key, keys, seed, options, 1)

    def arranged(ours: Layout, theirs: Layout) -> list[Tensor]:
        sides = [(queries, ours), (keys, theirs), (keys, theirs), (queries, ours), (keys, theirs)]
        return [
            _moved(x, *side) for x, side in zip([query, key, value, *noise], sides, strict=True)
        ]

    if shapes is Shapes.NO_LOOP:
        ours, theirs = _as_padded(queries, longest), _as_padded(keys, longest)
        if ours is not None and theirs is not None:
            widths = ours.capacity, theirs.capacity
            if variable.may_attend([query, key, value], queries, keys, options, widths):
                ours, theirs = _as_packed(queries), _as_packed(keys)
                result = variable.attend(arranged(ours, theirs)[:3], ours, theirs, options, widths)
                result = _moved(result, ours, queries)
            else:
                q, k, v, *noises = arranged(ours, theirs)
                result = on_padded.attend(q, k, v, lengths_of(keys), options, *noises)
                result = move(result, ours, queries)
            return result if longest is None else _spoil_longer(result, queries, keys, longest)
    ours, theirs = _as_packed(queries), _as_packed(keys)
    *parts, query_noise, key_noise = arranged(ours, theirs)
    bound = longest if isinstance(longest, int) else None
    plan = Plan(ours, theirs, options, query_noise, key_noise, bound)
    result = _moved(arrays.cast(on_rows.attend(plan, *map(widen, parts)), dtype), ours, queries)
    if longest is None or shapes is Shapes.ANY:
        return result
    return _spoil_longer(result, queries, keys, longest)


def with_heads(x: Tensor, side: Layout, heads: int) -> Tensor:
    """Grouped keys or values, repeated for each head of the queries."""
    own, features = map(int, x.shape[-2:])
    if own == heads:
        return x
    grouped = arrays.reshape(x, (*side.shape, own, 1, features))
    grouped = arrays.broadcast_to(grouped, (*side.shape, own, heads // own, features))
    return arrays.reshape(grouped, (*side.shape, heads, features))


def _moved(x: Tensor, source: Layout, target: Layout) -> Tensor:
    stays = x is None or source.kind is target.kind is Kind.OFFSETS
    return x if stays else move(x, source, target)


def _spoil_longer(result: Tensor, queries: Layout, keys: Layout, longest: Size) -> Tensor:
    """A sequence beyond `longest` was cut, and must not pass for a result."""
    rows, limit = rows_of(queries), arrays.as_index(longest)
    cut = (rows.lengths > limit) | (lengths_of(keys) > limit)
    return arrays.select(~(rows.spread(cut) & rows.valid), result, float("nan"))


def _noise(x: Tensor, side: Layout, seed: Any, options: Options, turn: int) -> Tensor:
    """A random odd number for each step and head, from which dropout decides each weight."""
    if not options.dropout:
        return None
    seed = seed + turn if isinstance(seed, int) else seed
    shape = arrays.shape(x)[: len(side.shape) + 1]
    return arrays.random_integers(shape, 2**30, seed) * 2 + 1


def _as_padded(side: Layout, longest: Size | None) -> Layout | None:
    """None if XLA needs a static width that nobody gave, and can loop in its place."""
    width = longest if side.kind is Kind.OFFSETS else side.capacity
    if width is None:
        lengths = arrays.at_least_one(lengths_of(side), 0)
        width = tracing.exact_size(arrays.extreme(lengths, 0, "max"))
    if width is None and tracing.under_xla():
        return None
    return padded(side.batch, side.capacity if width is None else width, 1)


def _as_packed(side: Layout) -> Layout:
    if side.kind is Kind.OFFSETS:
        return packed(side.batch, side.capacity, offsets_of(side))
    offsets = arrays.offsets_from(lengths_of(side))
    rows = tracing.exact_size(offsets[-1])
    return packed(side.batch, side.batch * side.capacity if rows is None else rows, offsets)
