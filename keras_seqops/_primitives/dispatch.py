"""The record of a primitive, and the one place that decides how a call of it runs."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

from keras_seqops._backends import arrays, autodiff, tracing
from keras_seqops._backends.base.autodiff import Gradient
from keras_seqops._dtypes import FLOAT_MAX
from keras_seqops._layout import Tensor
from keras_seqops.kernels import _choose
from keras_seqops.kernels._call import Call


@dataclasses.dataclass(frozen=True, eq=False)
class Primitive:
    """Each part takes a plan, a named tuple of all that has no gradient, and then the operands."""

    portable: Callable[..., Sequence[Tensor]]  # gives the result, then any by-products
    gradient: Gradient | None  # None for integers
    kernel: Callable[..., Call] | None  # describes the call of the C interface
    kernel_dtypes: Collection[str] = tuple(FLOAT_MAX)


def apply(primitive: Primitive, plan: Any, *operands: Tensor) -> Tensor:
    """Gradient rules call this too, so a backward pass chooses for itself."""
    describe = primitive.kernel
    has_kernel = arrays.dtype(operands[0]) in primitive.kernel_dtypes
    if describe is None or not has_kernel or not (launch := _choose.launcher(operands)):
        return tracing.fused(_portable, primitive, plan, operands)

    def forward(plan: Any, *operands: Tensor) -> Sequence[Tensor]:
        return launch(describe(plan, *operands))

    if primitive.gradient is None:
        return forward(plan, *operands)[0]
    return autodiff.opaque(forward, primitive.gradient, plan, operands)


def _portable(primitive: Primitive, plan: Any, operands: Sequence[Tensor]) -> Tensor:
    if primitive.gradient is None:
        return primitive.portable(plan, *operands)[0]
    return autodiff.portable(primitive.portable, primitive.gradient, plan, operands)
