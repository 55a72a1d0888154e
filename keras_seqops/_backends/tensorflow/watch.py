"""An identity that reports an overflow when TensorFlow itself runs it on a CPU.

A callback in the graph would break every export of that trace. So the graph calls a plain
identity, and TensorFlow's optimizer swaps in a reporting one that only this process knows.
"""

import functools
from collections.abc import Callable

import tensorflow as tf

from keras_seqops import _overflow
from keras_seqops._layout import Tensor


def watched(counts: Tensor, limit: int, kind: str) -> Tensor:
    _overflow.note_traced(kind)
    with tf.init_scope():
        quiet, _ = _twins(counts.dtype, limit, kind)
    result = quiet(counts)
    result.set_shape(counts.shape)
    return result


@functools.cache
def _twins(dtype: tf.DType, limit: int, kind: str) -> list[Callable[[Tensor], Tensor]]:
    def loud(counts: Tensor) -> Tensor:
        needed = tf.reduce_max(counts)

        def report() -> Tensor:
            tell = functools.partial(_overflow.report, kind, limit)
            with tf.control_dependencies([tf.numpy_function(tell, [needed], [])]):
                return tf.identity(counts)

        return tf.cond(needed > limit, report, lambda: counts)

    def quiet(counts: Tensor) -> Tensor:
        return tf.identity(counts)

    api, twins = f"seqops_watch_{kind}_{limit}_{dtype.name}", []
    for function, device in (quiet, "GPU"), (loud, "CPU"):
        attributes = {"api_implements": api, "api_preferred_device": device}
        traced = tf.function(function, autograph=False, experimental_attributes=attributes)
        twins.append(traced.get_concrete_function(tf.TensorSpec([None], dtype)))
    twins[1].add_to_graph()
    return twins
