"""TensorFlow's loops, in a graph; eagerly, Python's."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_seqops._backends import base
from keras_seqops._backends.base.loops import Scanned, Shapes, Tensors
from keras_seqops._backends.tensorflow import private, tracing
from keras_seqops._layout import Size, Tensor


class Loops(base.Loops):
    def shapes(self, x: Tensor) -> Shapes:
        if tracing.on_accelerator() or private.exporter_on_stack():
            return Shapes.NO_LOOP
        return Shapes.ANY if private.under_xla() is False else Shapes.STATIC

    def counters(self, indices: Tensor) -> Any:
        return indices.numpy().tolist() if tf.executing_eagerly() else tf.cast(indices, tf.int32)

    def either(self, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        if isinstance(condition, bool):
            return super().either(condition, then, otherwise)
        return tf.cond(condition, then, otherwise)

    def fold(
        self, turn: Callable[[Any, Tensors], Tensors], start: Size, stop: Size, state: Tensors
    ) -> Tensors:
        if tf.executing_eagerly():
            return super().fold(turn, start, stop, state)

        def body(i: Tensor, state: Tensors) -> tuple[Tensor, Tensors]:
            results = zip(turn(i, state), state, strict=True)
            return i + 1, [tf.ensure_shape(new, old.shape) for new, old in results]

        start, stop = tf.cast(start, tf.int32), tf.cast(stop, tf.int32)
        return tf.while_loop(lambda i, _: i < stop, body, (start, list(state)))[1]

    def join(self, turn: Callable[[Any], Tensors], count: Size, like: Tensors) -> Tensors:
        if tf.executing_eagerly():
            return super().join(turn, count, like)

        def body(i: Tensor, lists: list[Any]) -> tuple[Tensor, list[Any]]:
            return i + 1, [parts.write(i, x) for parts, x in zip(lists, turn(i), strict=True)]

        lists = [
            tf.TensorArray(x.dtype, count, infer_shape=False, element_shape=(None, *x.shape[1:]))
            for x in like
        ]
        return [
            parts.concat() for parts in tf.while_loop(lambda i, _: i < count, body, (0, lists))[1]
        ]

    def scan(
        self, turn: Scanned, state: Tensors, inputs: Tensors, dtypes: list[str]
    ) -> tuple[Tensors, Tensors]:
        if tf.executing_eagerly():
            return super().scan(turn, state, list(map(tf.unstack, inputs)), dtypes)
        count = inputs[0].shape[0] or tf.shape(inputs[0])[0]
        if private.exporter_on_stack(private.LITERT):
            return self._scan_without_lists(turn, state, inputs, count)
        given = [tf.TensorArray(x.dtype, count).unstack(x) for x in inputs]
        shapes: list[Any] = []

        def body(i: Tensor, state: Tensors, lists: list[Any]) -> tuple[Tensor, Tensors, list[Any]]:
            changed, outputs = turn(state, [parts.read(i) for parts in given])
            shapes[:] = [(inputs[0].shape[0], *x.shape) for x in outputs]
            state = [tf.ensure_shape(x, old.shape) for x, old in zip(changed, state, strict=True)]
            return i + 1, state, [each.write(i, x) for each, x in zip(lists, outputs, strict=True)]

        first = 0, list(state), [tf.TensorArray(dtype, count) for dtype in dtypes]
        _, state, lists = tf.while_loop(
            lambda i, *_: i < count, body, first, maximum_iterations=count
        )
        return state, [tf.ensure_shape(x.stack(), s) for x, s in zip(lists, shapes, strict=True)]

    def _scan_without_lists(
        self, turn: Scanned, state: Tensors, inputs: Tensors, count: Size
    ) -> tuple[Tensors, Tensors]:
        """LiteRT has no list of tensors of unknown size, so each turn copies the outputs."""
        size = len(state)

        def body(i: Tensor, both: Tensors) -> Tensors:
            state, outputs = turn(both[:size], [tf.gather(x, i) for x in inputs])
            pairs = zip(both[size:], outputs, strict=True)
            return [
                *state,
                *(tf.concat([every[1:], tf.expand_dims(x, 0)], 0) for every, x in pairs),
            ]

        state, outputs = turn(state, [x[0] for x in inputs])
        firsts = [tf.gather(tf.expand_dims(x, 0), tf.zeros([count], tf.int32)) for x in outputs]
        both = self.fold(body, 1, count, [*state, *firsts])
        return both[:size], both[size:]

    def stack(self, turn: Callable[[Any], Tensors], count: Size) -> Tensors:
        return tf.map_fn(turn, tf.range(count), fn_output_signature=[x.dtype for x in turn(0)])

    def added_at(self, x: Tensor, index: Any, row: Tensor) -> Tensor:
        return tf.tensor_scatter_nd_add(x, [[index]], row[None])

    _stack = staticmethod(tf.stack)

    @staticmethod
    def _concatenate(parts: Tensors) -> Tensor:
        return tf.concat(parts, 0)
