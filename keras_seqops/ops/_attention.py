"""Attention within each sequence."""

import numbers
from typing import Any

from keras_seqops._backends import arrays
from keras_seqops._core import arguments, rules
from keras_seqops._core.arguments import differ, is_symbolic
from keras_seqops._core.results import spec
from keras_seqops._core.sequences import Sequences, read_sequences
from keras_seqops._core.symbolic import op
from keras_seqops._dtypes import FLOAT_MAX
from keras_seqops._layout import Kind, Layout, Tensor
from keras_seqops._primitives.attention import attend, with_heads
from keras_seqops._primitives.attention.plan import Options
from keras_seqops._primitives.rows import lengths_of


@op
def sequence_attention(
    query: Any,
    key: Any,
    value: Any,
    lengths: Any = None,
    *,
    mask: Any = None,
    offsets: Any = None,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    seed: Any = None,
    longest: int | None = None,
) -> Tensor:
    """Dot-product attention in which each sequence sees only itself, and padding costs nothing.

    Args:
        query: (batch, time, heads, features), or (rows, heads, features) if packed; or a pair.
        key: Like `query`, with its heads or a divisor of them. For cross-attention, a `Packed` or
            `Padded` with lengths of its own.
        value: Like `key`; its features may differ.
        lengths: The steps of each sequence, (batch,), for data padded at the end.
        mask: True on the real steps, (batch, time), for padding anywhere.
        offsets: Where each packed sequence starts, and the last one ends: (batch + 1,).
        causal: Whether a step sees only itself and earlier ones.
        window: If given, a step sees only those less than `window` steps away.
        scale: What the scores are multiplied by; by default 1 over the root of the features.
        dropout: The share of the weights to drop, from 0 up to 1. Pass 0 outside training.
        seed: For dropout, as in `keras.random`: an integer or a `SeedGenerator`.
        longest: A static bound on the lengths of packed data. Accelerators use it as the width
            of the padded form.

    Returns:
        A tensor like `query`, with the features of `value`. Padding gives 0, and so does a query
        that has no keys.

    Example:

    >>> import keras, numpy as np
    >>> from keras_seqops import ops
    >>> x = np.zeros((3, 1, 4), "float32")
    >>> value = np.array([2, 4, 7], "float32").reshape(3, 1, 1)
    >>> y = ops.sequence_attention(x, x, value, offsets=[0, 2, 3])
    >>> keras.ops.convert_to_numpy(y).tolist()
    [[[3.0]], [[3.0]], [[7.0]]]
    """
    queries = read_sequences(query, lengths, mask, offsets, 1, "query")
    where = {"lengths": lengths, "mask": mask, "offsets": offsets}
    is_cross = isinstance(key, dict)  # a pair
    if is_cross:
        key, where = key["values"], {name: key.get(name) for name in where}
    keys = read_sequences(key, **where, axis=1, name="key")
    if isinstance(value, dict) and not is_cross:
        raise ValueError("`value` has lengths of its own, so `key` must be such a pair too.")
    value = arguments.read_data("value", value["values"] if isinstance(value, dict) else value)
    _require_matching(queries, keys, value, is_cross)
    options = _read_options(queries.features[1], causal, window, scale, dropout)
    longest = arguments.read_size(longest, "longest")
    if is_symbolic(query):
        return spec((*query.shape[:-1], value.shape[-1]), queries.dtype)
    ours = queries.layout()
    theirs = keys.layout() if is_cross or ours.kind is Kind.FULL else ours
    for side in (ours, theirs) if longest is not None else ():
        arguments.verify(rules.lengths_in_longest, "lengths", lengths_of(side), longest)
    if is_cross and not (isinstance(ours.batch, int) and isinstance(theirs.batch, int)):
        theirs = _with_batch(theirs, ours)
    heads = queries.features[0] or 0
    sides = (
        arrays.with_shape(x, (*theirs.shape, *map(int, x.shape[-2:]))) for x in (keys.x, value)
    )
    key, value = (with_heads(x, theirs, heads) for x in sides)
    return attend(queries.x, key, value, ours, theirs, options, longest, seed)


def _require_matching(queries: Sequences, keys: Sequences, value: Tensor, is_cross: bool) -> None:
    shapes = [arrays.static_shape(x) for x in (queries.x, keys.x, value)]
    received = "received {}, {} and {}.".format(*shapes)
    for shape, side in zip(shapes, (queries, keys, keys), strict=True):
        if len(shape) != side.rank + 2 or None in shape[-2:]:
            raise ValueError(
                "`query`, `key` and `value` must have shape (batch, time, heads, features), or "
                f"(rows, heads, features) if packed, with known heads and features; {received}"
            )
    (heads, features), (key_heads, key_features) = shapes[0][-2:], shapes[1][-2:]
    if features != key_features or not key_heads or (heads or 0) % key_heads:
        raise ValueError(
            f"`key` must have the features of `query`, and a divisor of its heads; {received}"
        )
    if any(map(differ, shapes[1][:-1], shapes[2][:-1])):
        raise ValueError(f"`value` must have the steps and heads of `key`; {received}")
    described = queries.kind is not Kind.FULL
    if not is_cross and described and any(map(differ, shapes[0][:-2], shapes[1][:-2])):
        raise ValueError(
            "`key` must have the steps of `query`, or for cross-attention be a `Packed` or "
            f"`Padded`; {received}"
        )
    if differ(queries.batch, keys.batch):
        raise ValueError(
            f"`key` must have the {queries.batch} sequences of `query`; received {keys.batch}."
        )
    dtypes = [queries.dtype, keys.dtype, arrays.dtype(value)]
    if len(set(dtypes)) > 1 or dtypes[0] not in FLOAT_MAX:
        raise TypeError(f"`query`, `key` and `value` must have one float dtype; received {dtypes}.")


def _read_options(features: Any, causal: Any, window: Any, scale: Any, dropout: Any) -> Options:
    window = arguments.read_size(window, "window")
    if window == 0:
        raise ValueError("`window` must be at least 1, for a step to see itself; received 0.")
    if not isinstance(dropout, numbers.Real) or not 0 <= float(dropout) < 1:
        raise ValueError(f"`dropout` must be a number from 0 up to 1; received {dropout!r}.")
    if scale is not None and not isinstance(scale, numbers.Real):
        raise TypeError(f"`scale` must be a number, known in advance; received {scale!r}.")
    scale = max(features, 1) ** -0.5 if scale is None else float(scale)
    return Options(scale, arguments.read_flag("causal", causal), window, float(dropout))


def _with_batch(keys: Layout, queries: Layout) -> Layout:
    """Fails when it runs, if sizes that were unknown while tracing differ."""
    entries = queries.batch + (keys.kind is Kind.OFFSETS)
    return keys._replace(tensor=arrays.with_shape(keys.tensor, (entries,)))
