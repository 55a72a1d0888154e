"""Runs a block with each step as a sequence of its own, and does its attention for it.

The block's masks and scores then have one entry for each step, and cost nothing. Its queries, keys
and values go to our attention over the real sequences, and each layer that takes `positions` gets
the real ones. All of this is a guess at what the block does, which `proofs.py` must confirm.
"""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_seqops._backends import arrays
from keras_seqops._backends.base import Reader
from keras_seqops._layout import Size, Tensor
from keras_seqops._models import private
from keras_seqops._models.fallback import hooks
from keras_seqops._models.fallback.block import Block
from keras_seqops._models.fallback.patches import replaced_ops, unreplaced
from keras_seqops._models.fallback.subgraph import Subgraph
from keras_seqops._models.graph.overrides import class_behind
from keras_seqops._models.graph.settings import settings_of
from keras_seqops._models.program.packing import Packing, from_rows, sizes_differ, to_rows
from keras_seqops._models.program.run import Run
from keras_seqops._models.rules.products import spelled_out
from keras_seqops._primitives.attention import attend, with_heads
from keras_seqops._primitives.attention.plan import Options
from keras_seqops._symbols import field, mixing
from keras_seqops._symbols.field import Symbols, Unreadable
from keras_seqops._symbols.trace import Meaning, Trace

OPS = "softmax", "dot_product_attention"  # code that calls neither has no attention
_SMALL = 2**10  # elements of a weight


class Ours(NamedTuple):
    """What the block gets from us."""

    attend: Callable[[Tensor, Tensor, Tensor, float], Tensor]  # on (rows, heads, features), scaled
    ones: Callable[[Sequence[Size], str], Tensor]  # of a shape and dtype


def guesses(subgraph: Subgraph) -> list[Options]:
    """Which keys a query may see, from the likeliest."""
    settings = (item for layer in subgraph.layers() for item in settings_of(layer).items())
    windows = {x for name, x in settings if "window" in name and type(x) is int and x > 0}
    return [Options(1, causal, n) for causal in (True, False) for n in (None, *sorted(windows))]


def run(options: Options, block: Block, run: Run, tensors: Sequence[Tensor]) -> Any:
    subgraph, packing = block.subgraph, run[block.subgraph.timelines[0]]
    layout = packing.layout

    def attend_rows(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        k, v = (with_heads(x, layout, int(q.shape[1])) for x in (k, v))
        y = attend(q, k, v, layout, layout, options._replace(scale=scale), packing.bound)
        return to_rows(packing.made_safe(from_rows(y), 1))

    given = [
        arrays.expand_dims(to_rows(packing.made_safe(x, slot.axis), slot.axis), slot.axis)
        for slot, x in zip(subgraph.operands, tensors, strict=True)
    ]
    ours = Ours(attend_rows, lambda shape, dtype: arrays.full(shape, 1, dtype))
    with attending(subgraph, ours, run.once(_positions, subgraph.timelines[0])):
        results = subgraph(given)
    axes = [next(iter(times or ())) for times in block.times]
    for x, axis in zip(results, axes, strict=True):
        if sizes_differ(x.shape[0], packing.rows) or sizes_differ(x.shape[axis], 1):
            return None
    pairs = zip(results, axes, strict=True)
    return [from_rows(to_rows(arrays.alias(x), axis), axis) for x, axis in pairs]


def _positions(_: Run, packing: Packing) -> Tensor:
    return arrays.expand_dims(packing.positions(), 1)


def on_symbols(reader: Reader, options: Options, owners: np.ndarray) -> Ours:
    """Our attention as one op of a trace. `owners` has the sequence of each row, or -1."""

    def attend_symbols(scale: float, q: Symbols, k: Symbols, v: Symbols) -> Symbols:
        result = np.ones((*q.shape[:2], v.shape[2]))
        for own in (owners == i for i in range(owners.max() + 1)):
            steps = np.arange(own.sum())
            seen = options.sees_all or options.sees(steps[:, None], steps)
            ours, theirs, values = (x[own].swapaxes(0, 1) for x in (q, k, v))
            found = mixing.attention(ours, theirs, values, scale, np.where(seen, 0, -np.inf), False)
            result[own] = found.swapaxes(0, 1)
        return result

    def attend_rows(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        meaning = Meaning(functools.partial(attend_symbols, float(np.float32(scale))))
        spec = (*q.shape[:2], v.shape[2]), arrays.dtype(v)
        return reader.opaque("attention", meaning, [q, k, v], [spec])[0]

    def ones(shape: Sequence[Size], dtype: str) -> Tensor:
        """As symbols, since arithmetic on known numbers would be rounded."""
        meaning = Meaning(lambda: field.symbols(np.ones(shape, "int64")))
        return reader.opaque("ones", meaning, [], [(tuple(shape), dtype)])[0]

    return Ours(attend_rows, ones)


@contextlib.contextmanager
def attending(subgraph: Subgraph, ours: Ours, positions: Tensor) -> Iterator[None]:
    """Meanwhile attention inside is ours. Raises `Unreadable` if there was none."""
    attention = _Attention(ours)

    def handle(layer: keras.Layer, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        hooks.require_one_run()
        is_given = len(args) > _parameters(class_behind(type(layer))).index("positions")
        if not is_given and kwargs.get("positions") is None:
            kwargs = {**kwargs, "positions": positions}
        return method(*args, **kwargs)

    layers = [x for x in subgraph.layers() if "positions" in _parameters(class_behind(type(x)))]
    ops = {name: getattr(attention, name) for name in (*OPS, "einsum", "matmul")}
    with hooks.handled(layers, handle, "masks"), replaced_ops(ops, private.modules_of_ops()):
        yield
    if not attention.count:
        raise Unreadable("has no attention that we find")


def require_fast(trace: Trace) -> None:
    """TensorFlow's own `@` would read the weights again for each step."""
    for node in trace.nodes:
        if node.name.startswith("BatchMatMul"):
            x, weights = (ref.shape or () for ref in node.inputs)
            if len(weights) == 2 and x[-2:-1] == (1,) and math.prod(weights) > _SMALL:
                raise Unreadable("multiplies by weights in a way that is slow for single steps")


@functools.lru_cache(1024)
def _parameters(kind: Any) -> list[str]:
    return list(inspect.signature(kind.call).parameters)[1:]


class _Scores(NamedTuple):
    """A product of queries and keys, for which the code got ones."""

    query: Tensor
    key: Tensor
    heads: list[int]  # the axes of the product that count the heads of the queries
    gain: Tensor = None  # what the code has made of those ones on the way to its softmax


class _Attention:
    """The ops that attention is made of. Each takes Keras's own, and then the arguments."""

    def __init__(self, ours: Ours) -> None:
        self._ours, self.count = ours, 0
        self._scores: _Scores | None = None

    def dot_product_attention(
        self,
        stock: Callable[..., Tensor],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor = None,
        mask: Tensor = None,
        scale: Any = None,
        *options: Any,
        **named: Any,
    ) -> Tensor:
        sides = query, key, value
        if not all(arrays.is_tensor(x) and tuple(x.shape[1:-2]) == (1,) for x in sides):
            return stock(*sides, bias, mask, scale, *options, **named)
        q, k, v = (arrays.squeeze(x, 1) for x in sides)
        if arrays.is_tensor(scale):
            q, scale = q * arrays.cast(scale, arrays.dtype(q)), 1
        scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
        return arrays.expand_dims(self._attended(q, k, v, float(scale)), 1)

    def softmax(self, stock: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self._scores is None or self._scores.gain is not None:
            return stock(x, *args, **kwargs)
        self._scores = self._scores._replace(gain=_by_head(x, self._scores.heads, []))
        return arrays.full(arrays.shape(x), 1, arrays.dtype(x))

    def matmul(self, stock: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        return self._product(functools.partial(stock, **kwargs), "...ij,...jk->...ik", args)

    def einsum(self, stock: Callable[..., Tensor], equation: str, *args: Any, **kw: Any) -> Tensor:
        return self._product(functools.partial(stock, equation, **kw), equation, args)

    def _product(self, stock: Callable[..., Tensor], equation: str, operands: Any) -> Tensor:
        ranks = [len(getattr(x, "shape", ())) for x in operands]
        if len(ranks) != 2 or ranks[0] < 3 or not arrays.is_tensor(x := operands[0]):
            return stock(*operands)
        if (spelled := spelled_out(equation, ranks)) is None:
            return stock(*operands)
        (left, right), result = spelled
        if left[:2] == result[:2] and set(left[:2]).isdisjoint(right) and x.shape[1] == 1:
            # With weights. TensorFlow would read them again for each entry of the batch.
            y = stock(arrays.expand_dims(arrays.squeeze(x, 1), 0), operands[1])
            return arrays.expand_dims(arrays.squeeze(y, 0), 1)
        is_own = ranks[1] > 2 and arrays.is_tensor(operands[1])
        found = self._in_attention(left, right, result, operands) if is_own else None
        return stock(*operands) if found is None else found

    def _in_attention(self, left: str, right: str, result: str, operands: Any) -> Tensor:
        """None unless the product may be that of the scores, or that of the values."""
        scores = self._scores if self._scores and self._scores.gain is not None else None
        if scores is None and result[-1:] not in right:  # scores have the keys on their last axis
            left, right, operands = right, left, operands[::-1]
        shapes = *operands[1].shape[1:], *operands[0].shape[1:]
        sizes = dict(zip(right[1:] + left[1:], shapes, strict=False))
        summed = [c for c in left if c not in result]
        if not left[0] == right[0] == result[:1] or len(summed) != 1 or None in sizes.values():
            return None
        shared = [c for c in result[1:] if c in left and c in right]
        heads = shared + [c for c in result[1:] if c not in right]
        others = [c for c in result[1:] if c not in left]

        def side(number: int, heads: list[str], features: list[str]) -> Tensor:
            axis_of = (left, right)[number].index
            return _by_head(operands[number], [*map(axis_of, heads)], [*map(axis_of, features)])

        def shape(letters: Sequence[str]) -> list[Any]:
            return [arrays.shape(operands[0])[0], *(sizes[c] for c in letters)]

        if scores and sizes[summed[0]] == 1:
            self._scores, query = None, scores.query
            query = query * arrays.cast(scores.gain, arrays.dtype(query))
            y = self._attended(query, scores.key, side(1, shared, others), 1)
            letters = [result[0], *heads, *others]
            y = arrays.reshape(y, shape(letters[1:]))
            return arrays.transpose(y, [letters.index(c) for c in result])
        if not others or any(sizes[c] != 1 for c in others) or summed[0] not in right:
            return None
        query, key = side(0, heads, summed), side(1, shared, summed)
        self._scores = _Scores(query, key, [*map(result.index, heads)])
        return self._ours.ones(shape(result[1:]), arrays.dtype(query))

    def _attended(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        hooks.require_one_run()
        self.count += 1
        with unreplaced():
            dtype = arrays.dtype(v)
            return self._ours.attend(arrays.cast(q, dtype), arrays.cast(k, dtype), v, scale)


def _by_head(x: Tensor, heads: list[int], features: list[int]) -> Tensor:
    """As (rows, heads, features). Any other axis must be 1."""
    rest = [axis for axis in range(1, len(x.shape)) if axis not in (*heads, *features)]
    sizes = [math.prod(x.shape[axis] for axis in axes) for axes in (heads, features)]
    x = arrays.transpose(x, [0, *heads, *features, *rest])
    return arrays.reshape(x, (arrays.shape(x)[0], *sizes))
