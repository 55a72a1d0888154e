"""Records ops from the graph of a concrete function."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_seqops._backends import base
from keras_seqops._backends.base.reading import Code, Spec
from keras_seqops._backends.tensorflow import meanings
from keras_seqops._layout import Tensor
from keras_seqops._symbols import mixing
from keras_seqops._symbols.trace import Meaning, Node, Ref


class Reader(base.Reader):
    is_blind = False

    def __init__(self) -> None:
        super().__init__()
        self._refs: dict[str, Ref] = {}  # by the name of a tensor
        self._opaque: dict[Any, tuple[str, Meaning, list[Tensor], list[Tensor]]] = {}
        self._reads_gradients = True

    def read(
        self, code: Code, specs: Sequence[Spec], examples: Callable[[], list[np.ndarray]]
    ) -> None:
        function = tf.function(lambda *xs: list(code(list(xs))), autograph=False)
        graph = self._graph = function.get_concrete_function(
            *(tf.TensorSpec(*x) for x in specs)
        ).graph
        self.trace.inputs = list(map(self._new, graph.inputs[: len(specs)]))
        for outer, inner in graph.captures:
            if outer.dtype == tf.resource or tf.is_symbolic_tensor(outer):
                shape = [] if outer.dtype == tf.resource else outer.shape
                self._refs[inner.name] = self.trace.weights(id(outer), shape)
            else:
                self._refs[inner.name] = self.trace.constant(meanings.values_of(outer.numpy()))
        self._add(graph.get_operations())
        self.trace.outputs = [self._refs[x.name] for x in graph.outputs]

    def opaque(
        self, name: str, meaning: Meaning, inputs: Sequence[Tensor], specs: Sequence[Spec]
    ) -> list[Tensor]:
        results = [tf.raw_ops.Placeholder(dtype=dtype, shape=shape) for shape, dtype in specs]
        self._opaque[results[0].op] = name, meaning, list(inputs), results
        return results

    def _new(self, x: Tensor) -> Ref:
        self._refs[x.name] = Ref(object(), tuple(x.shape) if x.shape.is_fully_defined() else None)
        return self._refs[x.name]

    def _add(self, operations: Sequence[Any]) -> None:
        for op in operations:
            if op.outputs and op.outputs[0].name in self._refs:
                continue
            name, inputs, outputs = op.type, list(op.inputs), op.outputs
            if op in self._opaque:
                name, meaning, inputs, outputs = self._opaque[op]
            elif name == "IdentityN":
                self._with_gradients(op)
                continue
            given = [self._refs[x.name] for x in inputs]
            refs = list(map(self._new, outputs))
            if name == op.type:
                meaning = meanings.of(op, refs)
            self.trace.nodes.append(Node(name, meaning, given, refs))
            if name.startswith(("Assign", "ResourceScatter")):
                self.trace.updates += given[1:]

    def _with_gradients(self, op: Any) -> None:
        """A custom gradient passes the results of its function through this op, then its inputs."""
        for x, y in zip(op.inputs, op.outputs, strict=True):
            self._refs[y.name] = self._refs[x.name]
        ys = [y for y in op.outputs if y.consumers() and y.dtype.is_floating]
        xs = [x for x in op.inputs[ys[-1].value_index + 1 :] if x.dtype.is_floating] if ys else []
        if not xs or not self._reads_gradients:
            return
        count, self._reads_gradients = len(self._graph.get_operations()), False
        with self._graph.as_default():
            gradients = tf.gradients(ys, xs, ys, stop_gradients=xs, unconnected_gradients="zero")
            gradients = list(map(tf.convert_to_tensor, gradients))
        self._add(self._graph.get_operations()[count:])
        self._reads_gradients = True

        pairs = [self._refs[x.name] for pair in zip(xs, gradients, strict=True) for x in pair]
        for y in ys:
            own = self._refs[y.name]
            self._refs[y.name] = self.trace.add(
                "custom gradient", Meaning(mixing.with_gradients), [own, *pairs], own.shape
            )
