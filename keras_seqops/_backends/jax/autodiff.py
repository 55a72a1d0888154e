"""Our rules in place of JAX's own, which scatter where we can gather."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from keras_seqops._backends import base
from keras_seqops._backends.base.autodiff import Forward, Gradient, PullBack
from keras_seqops._backends.jax.linear import linear
from keras_seqops._backends.jax.tracing import join, split
from keras_seqops._layout import Tensor


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _run(forward: Forward, gradient: Gradient, static: tuple, arrays: list, operands: list) -> list:
    return list(forward(join(static, arrays), *operands))


@_run.defjvp
def _jvp(forward: Forward, gradient: Gradient, static: tuple, primals: Any, tangents: Any) -> tuple:
    # custom_vjp would rule out forward mode. So the tangent is the transpose of the rule, which
    # reverse mode transposes back.
    arrays, operands = primals
    result, *byproducts = outputs = _run(forward, gradient, static, arrays, operands)
    plan, kept = join(static, arrays), gradient.kept(operands, outputs)
    if gradient.loops:
        return outputs, [_tangent(forward, gradient, static, [*primals, kept], tangents[1], result)]
    transposed = jax.linear_transpose(lambda dy: list(gradient.rule(plan, dy, *kept)), result)
    constant = [jax.custom_derivatives.zero_from_primal(part) for part in byproducts]
    return outputs, [*transposed(tangents[1]), *constant]


def _tangent(
    forward: Forward, gradient: Gradient, static: tuple, known: list, tangents: list, like: Tensor
) -> Tensor:
    """Forward mode goes through `forward`, and reverse mode takes the rule."""
    constants, tree = jax.tree.flatten(known)

    def push(constants: list, tangents: list) -> Tensor:
        arrays, operands, _ = tree.unflatten(constants)
        return jax.jvp(lambda *x: forward(join(static, arrays), *x)[0], operands, tangents)[1]

    def pull(constants: list, dy: Tensor) -> Sequence[Tensor]:
        arrays, _, kept = tree.unflatten(constants)
        return gradient.rule(join(static, arrays), dy, *kept)

    return linear(push, pull, constants, tangents, like)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _run_loops(
    forward: Forward, gradient: Gradient, static: tuple, arrays: list, operands: list
) -> Tensor:
    return forward(join(static, arrays), *operands)[0]


def _keep(forward: Forward, gradient: Gradient, static: tuple, arrays: list, operands: list) -> Any:
    outputs = forward(join(static, arrays), *operands)
    return outputs[0], (arrays, gradient.kept(operands, outputs))


def _pull_back(_: Forward, gradient: Gradient, static: tuple, kept: Any, dy: Tensor) -> Any:
    return None, list(gradient.rule(join(static, kept[0]), dy, *kept[1]))


_run_loops.defvjp(_keep, _pull_back)


class Autodiff(base.Autodiff):
    def portable(
        self, forward: Forward, gradient: Gradient, plan: Any, operands: Sequence[Tensor]
    ) -> Tensor:
        if not jnp.issubdtype(operands[0].dtype, jnp.inexact):
            return forward(plan, *operands)[0]
        if gradient.loops and not gradient.has_forward_mode:
            return _run_loops(forward, gradient, *split(plan), list(operands))
        return _run(forward, gradient, *split(plan), list(operands))[0]

    opaque = portable

    def gradients(
        self, function: Callable[..., tuple[Tensor, Any]], arguments: Sequence[Tensor]
    ) -> tuple[Any, list[Tensor]]:
        found, byproducts = jax.grad(lambda given: function(*given), has_aux=True)(list(arguments))
        return byproducts, found

    def vjp(self, function: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, PullBack]:
        y, pull_back = jax.vjp(function, x)
        return y, lambda cotangent: pull_back(cotangent)[0]
