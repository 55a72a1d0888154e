"""Attention one sequence at a time, where shapes may depend on data.

A long sequence goes a block of queries at a time, and the gradient computes the weights again, so
memory follows the rows and not their square.
"""

from typing import Any, NamedTuple

from keras_seqops._backends import arrays, loops
from keras_seqops._backends.base.autodiff import Gradient, Keeps
from keras_seqops._backends.base.loops import Tensors
from keras_seqops._layout import Size, Tensor
from keras_seqops._primitives.attention import block
from keras_seqops._primitives.attention.plan import Plan
from keras_seqops._primitives.dispatch import Primitive, apply

BLOCK = 256


class _Span(NamedTuple):
    """Some steps of one sequence."""

    origin: Size  # the row of its step 0
    start: Size
    stop: Size

    def of(self, x: Tensor) -> Tensor:
        return block.swapped(x[self.origin + self.start : self.origin + self.stop])

    def steps(self) -> Tensor:
        return arrays.arange(self.stop - self.start, "int32") + self.start

    def real(self) -> None:
        return None


def attend(plan: Plan, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    result = apply(BY_SEQUENCE, plan, query * plan.options.scale, key, value)
    return result * plan.options.gain if plan.options.dropout else result


def forward(plan: Plan, query: Tensor, key: Tensor, value: Tensor) -> Tensors:
    ours, theirs, count = _offsets(plan)

    def one(queries: _Span, keys: _Span) -> Tensors:
        return [block.forward(plan, queries, keys, [query, key, value])]

    def sequence(b: Any) -> Tensors:
        queries, keys = _whole(ours, b), _whole(theirs, b)
        return loops.either(
            queries.stop <= BLOCK,
            lambda: one(queries, keys),
            lambda: loops.join(
                lambda i: one(*_part(plan, queries, keys, i)), _blocks(queries), [value]
            ),
        )

    (rows,) = loops.join(sequence, count, [value])
    return [_in_place(rows, ours, query)]


def backward(plan: Plan, dy: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensors:
    ours, theirs, count = _offsets(plan)

    def one(queries: _Span, keys: _Span) -> Tensors:
        return block.backward(plan, queries, keys, dy, [query, key, value])

    def in_blocks(queries: _Span, keys: _Span) -> Tensors:
        lengths = queries.stop, keys.stop, keys.stop

        def add(i: Any, totals: Tensors) -> Tensors:
            rows, seen = _part(plan, queries, keys, i)
            parts = zip(totals, one(rows, seen), (rows, seen, seen), lengths, strict=True)
            return [total + arrays.pad_rows(x, s.start, n - s.stop) for total, x, s, n in parts]

        zeros = [
            arrays.pad_rows(x[:0], 0, n) for x, n in zip((query, key, value), lengths, strict=True)
        ]
        return loops.fold(add, 0, _blocks(queries), zeros)

    def sequence(b: Any) -> Tensors:
        spans = _whole(ours, b), _whole(theirs, b)
        return loops.either(spans[0].stop <= BLOCK, lambda: one(*spans), lambda: in_blocks(*spans))

    dq, dk, dv = loops.join(sequence, count, [query, key, value])
    return [_in_place(dq, ours, query), _in_place(dk, theirs, key), _in_place(dv, theirs, value)]


def _offsets(plan: Plan) -> tuple[Any, Any, Size]:
    """With an empty sequence for an empty batch, so that there is something to join."""
    ours, theirs = (
        loops.counters(arrays.concatenate([side.tensor, side.tensor[-1:]], 0))
        for side in (plan.queries, plan.keys)
    )
    return ours, theirs, arrays.at_least(plan.queries.batch, 1)


def _whole(offsets: Any, b: Any) -> _Span:
    return _Span(offsets[b], 0, offsets[b + 1] - offsets[b])


def _blocks(queries: _Span) -> Size:
    return (queries.stop + BLOCK - 1) // BLOCK


def _part(plan: Plan, queries: _Span, keys: _Span, i: Any) -> tuple[_Span, _Span]:
    """Block `i` of the queries, and the keys that it sees."""
    causal, window = plan.options.causal, plan.options.window
    queries = queries._replace(start=i * BLOCK, stop=arrays.smallest((i + 1) * BLOCK, queries.stop))
    if causal or window is not None:
        ahead = 0 if causal or window is None else arrays.smallest(window - 1, keys.stop)
        keys = keys._replace(stop=arrays.smallest(queries.stop + ahead, keys.stop))
    if window is not None:
        keys = keys._replace(start=arrays.smallest(queries.start - (window - 1), keys.stop))
    return queries, keys


def _in_place(rows: Tensor, offsets: Any, like: Tensor) -> Tensor:
    """With zeros for the rows of `like` that belong to no sequence."""
    size = arrays.shape(like)[0]
    result = arrays.pad_rows(rows, offsets[0], size - offsets[-1])
    return arrays.reshape(result, (size, *arrays.shape(rows)[1:]))


BY_SEQUENCE = Primitive(forward, Gradient(backward, Keeps.OPERANDS, loops=True), kernel=None)
