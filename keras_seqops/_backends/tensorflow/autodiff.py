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
                known = outputs
                if gradient.keeps is Keeps.RESULT:
                    # A second derivative passes through the result, which must carry the rule.
                    known = [self.portable(lambda *_: outputs, gradient, plan, operands)]
                with tf.device(outputs[0].device):
                    cotangent = tf.convert_to_tensor(cotangent)
                    return gradient.rule(plan, cotangent, *gradient.kept(operands, known))

            return outputs[0], pull_back

        return run(*operands)

    opaque = portable

    def vjp(self, function: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, PullBack]:
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return y, lambda cotangent: tf.convert_to_tensor(tape.gradient(y, x, cotangent))
