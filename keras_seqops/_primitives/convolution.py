"""A convolution along one long row, for a CPU.

There a framework shares the work of its gradients among threads by the entries of the batch, and
has only one. So they are made of another convolution, and of one product for each tap.
"""

from typing import NamedTuple

import keras

from keras_seqops._backends import arrays
from keras_seqops._backends.base.autodiff import Gradient, Keeps
from keras_seqops._layout import Tensor
from keras_seqops._primitives.dispatch import Primitive, apply


class Taps(NamedTuple):
    """The row is padded with zeros so that it keeps its length, which must exceed the padding."""

    before: int
    after: int
    dilation: int


def convolve(x: Tensor, kernel: Tensor, bias: Tensor, taps: Taps) -> Tensor:
    """`x` is (rows, channels), and `kernel` is (taps, channels, filters). `bias` may be None."""
    return apply(CONVOLVE, taps, x, kernel, *([] if bias is None else [bias]))


def _forward(taps: Taps, x: Tensor, kernel: Tensor, bias: Tensor = None) -> list[Tensor]:
    return [arrays.convolve_row(x, kernel, bias, *taps)]


def _backward(taps: Taps, dy: Tensor, x: Tensor, kernel: Tensor, *bias: Tensor) -> list[Tensor]:
    def of_tap(shift: int) -> Tensor:
        ours, theirs = (slice(max(n, 0), n if n < 0 else None) for n in (shift, -shift))
        return arrays.matmul(x[ours], dy[theirs], turn_a=True)

    turned = arrays.transpose(keras.ops.flip(kernel, 0), (0, 2, 1))
    dx = convolve(dy, turned, None, Taps(taps.after, taps.before, taps.dilation))
    by_tap = map(of_tap, range(-taps.before, taps.after + 1, taps.dilation))
    return [dx, arrays.stack(list(by_tap)), *(arrays.sum(dy, 0) for _ in bias)]


CONVOLVE = Primitive(portable=_forward, gradient=Gradient(_backward, Keeps.OPERANDS), kernel=None)
