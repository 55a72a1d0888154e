"""Attention from some queries of one sequence to all the keys that they see, and its gradient."""

from typing import Protocol

from keras_seqops._backends import arrays
from keras_seqops._backends.base.loops import Tensors
from keras_seqops._dtypes import FLOAT_MAX
from keras_seqops._layout import Tensor
from keras_seqops._primitives.attention.plan import Plan


class Steps(Protocol):
    """Consecutive steps of one sequence."""

    def of(self, x: Tensor) -> Tensor:
        """Their rows, with the heads first."""

    def steps(self) -> Tensor: ...

    def real(self) -> Tensor:
        """Which of them the sequence has; None for all."""


def forward(plan: Plan, queries: Steps, keys: Steps, operands: Tensors) -> Tensor:
    query, key, value = operands
    weights, kept = _weights(plan, queries.of(query), keys.of(key), queries, keys)
    return swapped(arrays.matmul(plan.options.dropped(weights, kept), keys.of(value)))


def backward(plan: Plan, queries: Steps, keys: Steps, dy: Tensor, operands: Tensors) -> Tensors:
    query, key, value = operands
    q, k, g = queries.of(query), keys.of(key), queries.of(dy)
    weights, kept = _weights(plan, q, k, queries, keys)
    used = plan.options.dropped(weights, kept)
    products = used * arrays.matmul(g, keys.of(value), turn_b=True)
    scores = products - weights * arrays.expand_dims(arrays.sum(products, 2), 2)
    parts = arrays.matmul(scores, k), arrays.matmul(scores, q, True), arrays.matmul(used, g, True)
    return [swapped(part) for part in parts]


def _weights(plan: Plan, q: Tensor, k: Tensor, queries: Steps, keys: Steps) -> Tensors:
    """The softmax (heads, queries, keys), and what dropout keeps of it."""
    options, scores, kept = plan.options, arrays.matmul(q, k, turn_b=True), None
    seen = None if (real := keys.real()) is None else real[None, None]
    if not options.sees_all:
        near = options.sees(queries.steps()[None, :, None], keys.steps()[None, None])
        seen = near if seen is None else near & seen
    if seen is None:
        weights = arrays.softmax_last(scores)
    else:
        dtype = arrays.dtype(scores)
        lowest = arrays.constant(-FLOAT_MAX[dtype], dtype)
        weights = arrays.softmax_last(arrays.where(seen, scores, lowest))
        if options.window is not None:  # a query may see nothing
            weights = weights * arrays.cast(seen, dtype)
    if options.dropout:
        ours, theirs = queries.of(plan.query_noise), keys.of(plan.key_noise)
        kept = options.kept(ours[:, :, None], theirs[:, None])
    return weights, kept


def swapped(x: Tensor) -> Tensor:
    return arrays.transpose(x, (1, 0, *range(2, len(x.shape))))
