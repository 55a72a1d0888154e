"""Our rules in place of TensorFlow's own, which scatter into `IndexedSlices`."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from keras_seqops._backends import base
from keras_seqops._backends.base.autodiff import Forward, Gradient, Keeps, PullBack
from keras_seqops._layout import Tensor


class Autodiff(base.Autodiff):
    def portable(
        self, forward: Forward, gradient: Gradient, plan: Any, operands: Sequence[Tensor]
    ) -> Tensor:
        if not (operands[0].dtype.is_floating or operands[0].dtype.is_complex):
            return forward(plan, *operands)[0]

        @tf.custom_gradient
        def run(*operands: Tensor) -> tuple[Tensor, Callable[[Tensor], Any]]:
            outputs = forward(plan, *operands)

            def pull_back(cotangent: Tensor) -> Any:
                own_plan, kept = _in_this_graph([plan, gradient.kept(operands, outputs)])
                if gradient.keeps is Keeps.RESULT or gradient.has_forward_mode:
                    # A second derivative passes through the result, which must carry the rule.
                    (*others, result), sources = kept, _in_this_graph(operands)
                    ruled = self.portable(lambda *_: [result], gradient, own_plan, sources)
                    kept = [*others, ruled]
                with tf.device(outputs[0].device):
                    return gradient.rule(own_plan, tf.convert_to_tensor(cotangent), *kept)

            return outputs[0], pull_back

        return run(*operands)

    opaque = portable

    def with_derivatives_of(self, portable: Forward, kernel: Forward) -> Forward:
        def bridged(plan: Any, *operands: Tensor) -> Sequence[Tensor]:
            @tf.custom_gradient
            def run(*operands: Tensor) -> tuple[Sequence[Tensor], Callable[..., Any]]:
                def pull_back(*cotangents: Tensor) -> Any:
                    own_plan, sources = _in_this_graph([plan, operands])
                    return _pulled_back(portable, own_plan, sources, cotangents)

                return kernel(plan, *operands), pull_back

            return run(*operands) if operands[0].dtype.is_floating else kernel(plan, *operands)

        return bridged

    def gradients(
        self, function: Callable[..., tuple[Tensor, Any]], arguments: Sequence[Tensor]
    ) -> tuple[Any, list[Tensor]]:
        with tf.GradientTape() as tape:
            tape.watch(arguments)
            value, byproducts = function(*arguments)
        found = tape.gradient(value, list(arguments), unconnected_gradients="zero")
        return byproducts, list(map(tf.convert_to_tensor, found))

    def vjp(self, function: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, PullBack]:
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return y, lambda cotangent: tf.convert_to_tensor(tape.gradient(y, x, cotangent))


def _in_this_graph(parts: Any) -> Any:
    """The gradient of a function is a graph of its own, and the next one sees only its tensors."""
    if tf.executing_eagerly():
        return parts
    graph = tf.compat.v1.get_default_graph()
    return tf.nest.map_structure(
        lambda x: tf.identity(x) if tf.is_symbolic_tensor(x) and x.graph is not graph else x, parts
    )


def _pulled_back(
    forward: Forward, plan: Any, operands: Sequence[Tensor], cotangents: Sequence[Tensor]
) -> Sequence[Tensor]:
    operands = [tf.identity(x) for x in operands]  # one tensor may be given twice
    used = [i for i, cotangent in enumerate(cotangents) if cotangent is not None]
    cotangents = [cotangents[i] for i in used]
    if not tf.executing_eagerly():
        # A tape records nothing while forward mode works out a tangent.
        results = forward(plan, *operands)
        return tf.gradients([results[i] for i in used], operands, cotangents)
    with tf.GradientTape() as tape:
        tape.watch(operands)
        results = forward(plan, *operands)
    return tape.gradient([results[i] for i in used], operands, cotangents)
