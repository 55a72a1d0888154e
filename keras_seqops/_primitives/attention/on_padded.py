"""Attention on batches padded with zeros at the end, for accelerators and exports."""

import keras

from keras_seqops._backends import arrays, tracing
from keras_seqops._dtypes import FLOAT_MAX
from keras_seqops._layout import Tensor
from keras_seqops._primitives.attention.plan import Options
from keras_seqops._primitives.rows import widen


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_lengths: Tensor,
    options: Options,
    query_noise: Tensor,
    key_noise: Tensor,
) -> Tensor:
    key, value = arrays.at_least_one(key, 1), arrays.at_least_one(value, 1)
    (batch, ours, *_), theirs = arrays.shape(query), arrays.shape(key)[1]
    key_step = arrays.reshape(arrays.arange(theirs), (1, 1, 1, theirs))
    seen = key_step < arrays.reshape(key_lengths, (batch, 1, 1, 1))
    if not options.sees_all:
        seen = seen & options.sees(arrays.reshape(arrays.arange(ours), (1, 1, ours, 1)), key_step)
    has_keys = arrays.sum(arrays.as_index(seen), 3) > 0
    seen = seen | ~arrays.expand_dims(has_keys, 3)  # a softmax of nothing would give NaN
    if tracing.fuses_attention(query) and not options.dropout and key.shape[3] == value.shape[3]:
        seen = arrays.broadcast_to(seen, (batch, 1, ours, theirs))
        result = keras.ops.dot_product_attention(query, key, value, mask=seen, scale=options.scale)
    else:
        result = by_products(query, key, value, seen, options, query_noise, key_noise)
    return arrays.select(arrays.squeeze(has_keys, 1), arrays.cast(result, arrays.dtype(query)))


def by_products(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    seen: Tensor,
    options: Options,
    query_noise: Tensor,
    key_noise: Tensor,
) -> Tensor:
    query, key, value = (arrays.transpose(widen(x), (0, 2, 1, 3)) for x in (query, key, value))
    scores, dtype = arrays.matmul(query * options.scale, key, turn_b=True), arrays.dtype(query)
    weights = arrays.softmax_last(
        arrays.where(seen, scores, arrays.constant(-FLOAT_MAX[dtype], dtype))
    )
    if options.dropout:
        ours = arrays.expand_dims(arrays.transpose(query_noise, (0, 2, 1)), 3)
        theirs = arrays.expand_dims(
            arrays.transpose(arrays.at_least_one(key_noise, 1), (0, 2, 1)), 2
        )
        weights = options.dropped(weights, options.kept(ours, theirs)) * options.gain
    return arrays.transpose(arrays.matmul(weights, value), (0, 2, 1, 3))
