"""Our rules for eager calls. Compilers and transforms differentiate the portable form."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from keras_seqops._backends import base
from keras_seqops._backends.base.autodiff import Forward, Gradient, Keeps, PullBack
from keras_seqops._backends.torch import private
from keras_seqops._backends.torch.tracing import runs_eagerly
from keras_seqops._layout import Tensor


class Autodiff(base.Autodiff):
    def portable(
        self, forward: Forward, gradient: Gradient, plan: Any, operands: Sequence[Tensor]
    ) -> Tensor:
        if not _needs_gradient(operands) or torch.compiler.is_compiling():
            return forward(plan, *operands)[0]
        # For a linear map, autograd gives the same as the rule and reuses the forward indices.
        if gradient.keeps is Keeps.NOTHING or not runs_eagerly(operands):
            return forward(_snapshot(plan), *operands)[0]
        return self.opaque(forward, gradient, plan, operands)

    def opaque(
        self, forward: Forward, gradient: Gradient, plan: Any, operands: Sequence[Tensor]
    ) -> Tensor:
        if not _needs_gradient(operands):
            return forward(plan, *operands)[0]
        result = _WithRule.apply(forward, gradient, _snapshot(plan), *operands)
        # The caller may change its result in place.
        return (
            private.lazy_copy(result)
            if gradient.keeps in (Keeps.RESULT, Keeps.EVERYTHING)
            else result
        )

    def records(self, operands: Sequence[Tensor]) -> bool:
        return _needs_gradient(operands)

    def gradients(
        self, function: Callable[..., tuple[Tensor, Any]], arguments: Sequence[Tensor]
    ) -> tuple[Any, list[Tensor]]:
        given = [x.detach().requires_grad_() for x in arguments]
        with torch.enable_grad():
            value, byproducts = function(*given)
            if not value.requires_grad:
                return byproducts, list(map(torch.zeros_like, given))
            return byproducts, list(torch.autograd.grad(value, given, materialize_grads=True))

    def vjp(self, function: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, PullBack]:
        y = function(x := x.detach().requires_grad_())
        return y, lambda cotangent: torch.autograd.grad(y, x, cotangent)[0]


class _WithRule(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, forward: Forward, gradient: Gradient, plan: Any, *operands: Tensor
    ) -> Tensor:
        result, *byproducts = forward(plan, *operands)
        result = result.detach()  # torch forbids writing to a view that a Function returns
        context.gradient, context.plan = gradient, plan
        context.save_for_backward(*gradient.kept(operands, [result, *byproducts]))
        return result

    @staticmethod
    def backward(context: Any, cotangent: Tensor) -> tuple[Tensor, ...]:
        cotangents = context.gradient.rule(context.plan, cotangent, *context.saved_tensors)
        return None, None, None, *cotangents


def _needs_gradient(operands: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in operands)


def _snapshot(plan: Any, copies: dict[int, Tensor] | None = None) -> Any:
    """`plan` with copies of its indices, whose buffers the caller may reuse before `backward`."""
    copies = {} if copies is None else copies
    if isinstance(plan, torch.Tensor):
        if id(plan) not in copies:
            copies[id(plan)] = plan.clone()
        return copies[id(plan)]
    if hasattr(plan, "_make"):
        return plan._make([_snapshot(field, copies) for field in plan])
    return plan
