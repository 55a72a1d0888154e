"""Attention on packed rows: our kernel on a CPU, or else the loop that suits the compiler."""

from typing import Any

from keras_seqops import _backends
from keras_seqops._backends import autodiff, loops
from keras_seqops._backends.base.autodiff import Gradient, Keeps
from keras_seqops._backends.base.loops import Shapes, Tensors
from keras_seqops._layout import INT32_MAX, Tensor
from keras_seqops._primitives.attention import by_sequence, by_size
from keras_seqops._primitives.attention.plan import Plan
from keras_seqops._primitives.dispatch import Primitive, all_results, apply
from keras_seqops.kernels._call import CpuCall

if _backends.NAME == "torch":
    from keras_seqops._primitives.attention import on_torch

    attend_by_sequence = on_torch.attend_by_sequence
else:
    attend_by_sequence = by_sequence.attend


def attend(plan: Plan, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    if _backends.NAME == "torch" and on_torch.beats_our_kernel(plan, key, value):
        return attend_by_sequence(plan, query, key, value)
    return apply(ATTENTION, plan, query, key, value)


def _forward(plan: Plan, *operands: Tensor) -> Tensors:
    form = attend_by_sequence if loops.shapes(operands[0]) is Shapes.ANY else by_size.attend
    return [form(plan, *operands)]


def _backward(plan: Plan, dy: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensors:
    """For when a kernel ran forward and cannot run backward, as under a second derivative."""
    if _backends.NAME == "jax":
        return autodiff.vjp(lambda parts: by_size.attend(plan, *parts), [query, key, value])[1](dy)
    scale, gain = plan.options.scale, plan.options.gain
    dq, dk, dv = by_sequence.backward(plan, dy * gain, query * scale, key, value)
    return [dq * scale, dk, dv]


def _inputs(plan: Plan, query: Tensor, key: Tensor, value: Tensor) -> dict[str, Any]:
    options = plan.options
    return {
        "batch": plan.queries.batch,
        "heads": query.shape[1],
        "features": query.shape[2],
        "value_features": value.shape[2],
        "queries": plan.queries,
        "keys": plan.keys,
        "scale": options.scale,
        "causal": options.causal,
        "window": min(options.window or INT32_MAX, INT32_MAX),
        "query_noise": plan.query_noise,
        "key_noise": plan.key_noise,
        "threshold": options.threshold,
        "gain": options.gain,
        "query": query,
        "key": key,
        "value": value,
    }


def _call(plan: Plan, query: Tensor, key: Tensor, value: Tensor) -> CpuCall:
    shape = (*query.shape[:2], value.shape[2])
    return CpuCall("Attention", _inputs(plan, query, key, value), {"output": shape})


def _gradient_call(plan: Plan, dy: Tensor, *operands: Tensor) -> CpuCall:
    names = "query_gradient", "key_gradient", "value_gradient"
    shapes = {name: tuple(x.shape) for name, x in zip(names, operands, strict=True)}
    return CpuCall("AttentionGradient", {**_inputs(plan, *operands), "cotangent": dy}, shapes)


def _pull_back(plan: Plan, dy: Tensor, *operands: Tensor) -> Tensors:
    return all_results(ATTENTION_GRADIENT, plan, dy, *operands)


ATTENTION = Primitive(
    _forward,
    Gradient(_pull_back, Keeps.OPERANDS, loops=True),
    _call,
    kernel_dtypes=["float32"],
    call_type=CpuCall,
    is_composite=True,
)
ATTENTION_GRADIENT = Primitive(
    _backward, None, _gradient_call, kernel_dtypes=["float32"], call_type=CpuCall
)
