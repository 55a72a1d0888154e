"""Elementwise ops and merges, with broadcasting."""

from typing import Any

import keras
import numpy as np

from keras_seqops._backends import arrays
from keras_seqops._models.graph import Call, Value, map_values, values_in
from keras_seqops._models.planner import Planner
from keras_seqops._models.program import Reach, Slot, Times, Unknown
from keras_seqops._models.table import rule
from keras_seqops._models.timelines import Timeline

_PLAIN = """
    Abs Absolute Add Arctan Arcsinh Cast Ceil Celu Clip ConvertToTensor Copy Cos Cosh Elu Equal Erf
    Exp Exp2 Expm1 Floor FullLike Gelu Greater GreaterEqual HardShrink HardSigmoid HardSilu HardTanh
    Isfinite Isinf Isnan LeakyRelu Less LessEqual LogSigmoid Logaddexp LogicalAnd LogicalNot
    LogicalOr LogicalXor Maximum Minimum Mish Multiply NanToNum Negative NotEqual OnesLike ReLU Relu
    Relu6 Round Selu Sigmoid Sign Silu Sin Sinh SoftShrink Softplus Softsign Square Squareplus
    StopGradient Subtract Tan Tanh TanhShrink Threshold Trunc Where ZerosLike
"""
# These may give NaN or infinity on a spare row, which would reach the gradients of weights.
_RISKY = """
    Arccos Arccosh Arcsin Arctan2 Arctanh Divide DivideNoNan Erfinv FloorDivide Log Log10 Log1p Log2
    Mod Power Reciprocal Rsqrt Sqrt TrueDivide
"""
_KEEP_ONES = {
    "Cast",
    "ConvertToTensor",
    "Copy",
    "LogicalAnd",
    "LogicalOr",
    "Minimum",
    "Multiply",
    "StopGradient",
}


@rule("op", _PLAIN + _RISKY)
def _elementwise(plan: Planner, call: Call) -> Any:
    kind, operation, leaves = type(call.operation).__name__, call.operation, _leaves(call)
    # Clip keeps its bounds to itself, and Where with one argument lists indices.
    if any(np.ndim(getattr(operation, bound, 0)) > 1 for bound in ("x_min", "x_max")):
        raise Unknown
    if kind == "Where" and len(leaves) < 3:
        raise Unknown
    operands, times = broadcast(plan, leaves, call.outputs.rank, call.name)
    if kind in _RISKY.split():
        if len(times) > 1 and isinstance(leaves[-1], Slot) and leaves[-1].times:
            raise Unknown
        operands = map_values(plan.made_safe, operands)
    given = Call(operation, *_with_leaves(call, operands), call.outputs)
    ones = kind in _KEEP_ONES and all(getattr(x, "ones", False) for x in leaves)
    some = _tests_for_padding(kind, leaves)
    facts: dict[str, Any] = {
        "times": times,
        "ones": ones or kind == "OnesLike" or (some and call.outputs.rank == 2),
        "some": some,
    }
    if kind in ("Cast", "ConvertToTensor"):
        facts.update(never=call.x.never, source=call.x.source)
    if not any(isinstance(x, keras.Variable) for x in leaves):
        return plan.run(given, **facts)
    # Outside its layer, a weight is not cast to the dtype that the layer computes in.
    result, dtype = plan.run(given, **facts), call.outputs.dtype
    return plan.changed(result, lambda _, x: arrays.cast(x, dtype))


def _leaves(call: Call) -> list[Any]:
    """A list of numbers is one operand."""
    return [x for x in (*call.args, *call.kwargs.values()) if x is not None]


def _with_leaves(call: Call, leaves: list[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    new = iter(leaves)
    args = tuple(x if x is None else next(new) for x in call.args)
    return args, {name: x if x is None else next(new) for name, x in call.kwargs.items()}


def _tests_for_padding(kind: str, leaves: list[Any]) -> bool:
    x, other = leaves[0], leaves[-1]
    is_test = kind == "NotEqual" and isinstance(x, Slot) and isinstance(other, (int, float))
    return is_test and x.never == other


@rule("keras", "Add Subtract Multiply Average Maximum Minimum")
def _merge(plan: Planner, call: Call) -> Any:
    rank = call.outputs.rank
    operands, times = broadcast(plan, [_of_rank(plan, x, rank) for x in call.x], rank, call.name)
    return plan.run(Call(call.operation, (operands,), {}, call.outputs), times=times)


def _of_rank(plan: Planner, x: Any, rank: int) -> Any:
    """A merge layer adds the axes that an input lacks after its first."""
    while isinstance(x, Slot) and x.rank < rank:
        x = plan.emit(
            lambda _, x: arrays.expand_dims(x, 1),
            x,
            like=Value((x.shape[0], 1, *x.shape[1:]), x.dtype),
            reach=Reach.STEP,
            times={axis + 1: timeline for axis, timeline in x.times.items()},
        )
    return x


def broadcast(plan: Planner, operands: list[Any], rank: int, name: str) -> tuple[list[Any], Times]:
    """Operands in one form, which is packed if they have one time axis between them."""
    times: Times = {}
    for x in values_in(operands):
        if x.times and x.rank != rank:
            raise Unknown
        times = {**x.times, **times}
    if len(times) == 1:
        ((axis, timeline),) = times.items()
        return [_on_rows(plan, x, axis - rank, rank, timeline, name) for x in operands], times
    for x in values_in(operands):
        for axis, timeline in times.items():
            if axis in x.times and x.times[axis] is not timeline:
                raise Unknown
            if axis not in x.times and x.rank >= rank - axis and x.shape[axis - rank] != 1:
                plan.adopt(x, timeline)
    return map_values(plan.padded, operands), times


def _on_rows(plan: Planner, x: Any, axis: int, rank: int, timeline: Timeline, name: str) -> Any:
    """`axis` counts from the end, as broadcasting does."""
    if isinstance(x, Slot) and x.times:
        return plan.aligned(x, timeline, name)
    if isinstance(x, (list, tuple)):
        if values_in(x):
            raise Unknown
        x = np.asarray(x, keras.config.floatx()) if np.ndim(x) >= -axis else x
    shape = tuple(getattr(x, "shape", ()))
    has_batch = len(shape) == rank and shape[0] != 1
    has_steps = len(shape) >= -axis and shape[axis] != 1
    if not isinstance(x, Slot):
        if has_batch:
            raise Unknown
    elif has_steps:
        plan.adopt(x, timeline)
    if has_batch and has_steps:
        return plan.packed(x, {rank + axis: timeline})
    if has_batch:
        return plan.changed(
            x, lambda run, x: run[timeline].spread(x, rank + axis), times={rank + axis: timeline}
        )
    # Broadcasting would lay the batch axis of a shorter shape over another.
    if isinstance(x, Slot) and not x.is_table and 0 < len(shape) < rank and shape[0] != 1:
        raise Unknown
    return plan.by_position(x, rank, rank + axis, timeline, name) if has_steps else x
