"""The record of a primitive, and the one place that decides how a call of it runs."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

from keras_seqops._backends import arrays, autodiff, tracing
from keras_seqops._backends.base.autodiff import Forward, Gradient
from keras_seqops._dtypes import FLOAT_MAX
from keras_seqops._layout import Tensor
from keras_seqops.kernels import _choose
from keras_seqops.kernels._call import Call


@dataclasses.dataclass(frozen=True, eq=False)
class Primitive:
    """Each part takes a plan, a named tuple of all that has no gradient, and then the operands."""

    portable: Forward  # gives the result, then any by-products
    gradient: Gradient | None  # without one, derivatives are those of the portable form
    kernel: Callable[..., Any] | None  # describes the call of the C interface
    kernel_dtypes: Collection[str] = tuple(FLOAT_MAX)
    call_type: type = Call  # what `kernel` gives
    is_composite: bool = False  # `portable` is made of parts that have gradients of their own


def apply(primitive: Primitive, plan: Any, *operands: Tensor) -> Tensor:
    """Gradient rules call this too, so a backward pass chooses for itself."""
    if primitive.gradient is None:
        return all_results(primitive, plan, *operands)[0]
    if kernel := _kernel(primitive, operands):
        return tracing.fused(autodiff.opaque, kernel, primitive.gradient, plan, operands)
    if primitive.is_composite:
        return primitive.portable(plan, *operands)[0]
    return tracing.fused(autodiff.portable, primitive.portable, primitive.gradient, plan, operands)


def all_results(primitive: Primitive, plan: Any, *operands: Tensor) -> Sequence[Tensor]:
    """Of a primitive without a gradient rule."""
    kernel = None if autodiff.records(operands) else _kernel(primitive, operands)
    kernel = kernel and autodiff.with_derivatives_of(primitive.portable, kernel)
    return tracing.fused(kernel or primitive.portable, plan, *operands)


def uses_kernel(primitive: Primitive, *operands: Tensor) -> bool:
    return _kernel(primitive, operands) is not None


@dataclasses.dataclass(frozen=True)
class _Kernel:
    describe: Callable[..., Any]
    launch: Callable[[Any], Sequence[Tensor]]
    portable: Forward

    def __call__(self, plan: Any, *operands: Tensor) -> Sequence[Tensor]:
        return tracing.if_run_here(self._launched, self.portable, plan, *operands)

    def _launched(self, plan: Any, *operands: Tensor) -> Sequence[Tensor]:
        return self.launch(self.describe(plan, *operands))


def _kernel(primitive: Primitive, operands: Sequence[Tensor]) -> Forward | None:
    if primitive.kernel is None or arrays.dtype(operands[0]) not in primitive.kernel_dtypes:
        return None
    launch = _choose.launcher(primitive.call_type, operands)
    return launch and _Kernel(primitive.kernel, launch, primitive.portable)
