"""Python's loops, on a CPU and outside tracers."""

import torch

from keras_seqops._backends import base
from keras_seqops._backends.base.loops import Shapes
from keras_seqops._backends.torch.tracing import is_exporting, runs_eagerly
from keras_seqops._layout import Tensor


class Loops(base.Loops):
    def shapes(self, x: Tensor) -> Shapes:
        hidden = torch.compiler.is_dynamo_compiling() and not is_exporting()  # in a custom op
        return Shapes.ANY if x.is_cpu and (hidden or runs_eagerly([x])) else Shapes.NO_LOOP

    _concatenate = staticmethod(torch.cat)
    _stack = staticmethod(torch.stack)
