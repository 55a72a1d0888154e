"""Gives a primitive its gradient rule."""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any

from keras_seqops._layout import Tensor

# (plan, *operands) gives the result, then any by-products that its gradient needs.
Forward = Callable[..., Sequence[Tensor]]
PullBack = Callable[[Tensor], Tensor]


class Keeps(enum.Enum):
    """What a gradient rule needs of the forward call."""

    NOTHING = enum.auto()
    OPERANDS = enum.auto()
    RESULT = enum.auto()
    BYPRODUCTS = enum.auto()
    EVERYTHING = enum.auto()


@dataclasses.dataclass(frozen=True)
class Gradient:
    # (plan, cotangent, *kept) gives a cotangent for each operand.
    rule: Callable[..., Sequence[Tensor]]
    keeps: Keeps = Keeps.NOTHING
    loops: bool = False  # such a rule cannot be transposed, which rules out forward mode
    has_forward_mode: bool = False  # unless that can go through a primitive without by-products

    def kept(self, operands: Sequence[Tensor], outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if self.keeps is Keeps.NOTHING:
            return ()
        if self.keeps is Keeps.OPERANDS:
            return operands
        if self.keeps is Keeps.EVERYTHING:
            return [*operands, *outputs]
        return outputs[:1] if self.keeps is Keeps.RESULT else outputs[1:]


class Autodiff:
    def portable(
        self, forward: Forward, gradient: Gradient, plan: Any, operands: Sequence[Tensor]
    ) -> Tensor:
        """The result of `forward`. The framework may differentiate that in place of `gradient`."""
        return forward(plan, *operands)[0]

    def opaque(
        self, forward: Forward, gradient: Gradient, plan: Any, operands: Sequence[Tensor]
    ) -> Tensor:
        """The same for a kernel, into which the framework cannot see."""
        raise NotImplementedError

    def records(self, operands: Sequence[Tensor]) -> bool:
        """Whether a kernel without a gradient rule would cut off a derivative."""
        return False

    def with_derivatives_of(self, portable: Forward, kernel: Forward) -> Forward:
        """Such a kernel, for a framework that cannot tell in advance whether it `records`."""
        return kernel

    def gradients(
        self, function: Callable[..., tuple[Tensor, Any]], arguments: Sequence[Tensor]
    ) -> tuple[Any, list[Tensor]]:
        """`function` gives a scalar and byproducts. This gives those, and any gradients."""
        return function(*arguments)[1], []

    def vjp(self, function: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, PullBack]:
        """`function(x)`, and what turns its cotangent into that of `x`."""
        raise NotImplementedError
