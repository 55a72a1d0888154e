"""Elementwise ops and merges, with broadcasting."""

from typing import Any

import keras
import numpy as np

from keras_seqops._backends import arrays
from keras_seqops._models.graph.calls import Call, Value, map_values, values_in
from keras_seqops._models.program.steps import Slot, Times
from keras_seqops._models.program.timelines import Timeline
from keras_seqops._models.rules.planner import Planner
from keras_seqops._models.rules.table import Refusal, rule

_PLAIN = """
    Abs Absolute Add Arctan Arcsinh Cast Ceil Celu Clip ConvertToTensor Copy Cos Elu Equal Erf Floor
    FullLike Gelu Greater GreaterEqual HardShrink HardSigmoid HardSilu HardTanh Isfinite Isinf Isnan
    LeakyRelu Less LessEqual LogSigmoid Logaddexp LogicalAnd LogicalNot LogicalOr LogicalXor Maximum
    Minimum Mish Multiply NanToNum Negative NotEqual OnesLike ReLU Relu Relu6 Round Selu Sigmoid
    Sign Silu Sin SoftShrink Softplus Softsign Square Squareplus StopGradient Subtract Tanh
    TanhShrink Threshold Trunc Where ZerosLike
"""
# These may give NaN or infinity on a spare row, which would reach the gradients of weights.
_RISKY = """
    Arccos Arccosh Arcsin Arctan2 Arctanh Cosh Divide DivideNoNan Erfinv Exp Exp2 Expm1 FloorDivide
    Log Log10 Log1p Log2 Mod Power Reciprocal Rsqrt Sinh Sqrt Tan TrueDivide
"""
ELEMENTWISE = {*_PLAIN.split(), *_RISKY.split(), "Invert"}
_KEEP_ONES = {
    "Cast",
    "ConvertToTensor",
    "Copy",
    "LogicalAnd",
    "Minimum",
    "Multiply",
    "StopGradient",
}
_ACROSS = Refusal("broadcasts the batch axis of one tensor over another axis")
_UNDESCRIBED = Refusal("takes steps whose padding is not known")


@rule("op", _PLAIN + _RISKY, sees_pairs=True)
def _elementwise(plan: Planner, call: Call) -> Any:
    kind, operation, leaves = type(call.operation).__name__, call.operation, _leaves(call)
    # Clip keeps its bounds to itself, and Where with one argument lists indices.
    if any(np.ndim(getattr(operation, bound, 0)) > 1 for bound in ("x_min", "x_max")):
        return Refusal("has bounds with several axes")
    if kind == "Where" and len(leaves) < 3:
        return Refusal("lists indices")
    if isinstance(found := broadcast(plan, leaves, call.outputs.rank, call.name), Refusal):
        return found
    operands, times = found
    if kind in _RISKY.split():
        if len(times) > 1 and kind != "Exp" and getattr(leaves[-1], "times", None):
            return Refusal("may not be finite in the padding")
        operands = map_values(plan.made_safe, operands)
    given = Call(operation, *_with_leaves(call, operands), call.outputs)
    are_ones = [getattr(x, "ones", False) for x in leaves]
    ones = any(are_ones) if kind == "LogicalOr" else kind in _KEEP_ONES and all(are_ones)
    any_feature = _tests_for_padding(kind, leaves)
    facts: dict[str, Any] = {
        "times": times,
        "ones": ones or kind == "OnesLike" or (any_feature and call.outputs.rank == 2),
        "any_feature": any_feature,
    }
    if kind in ("Cast", "ConvertToTensor"):
        facts.update(never=call.x.never, source=call.x.source, is_input=call.x.is_input)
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


@rule("keras", "Add Subtract Multiply Average Maximum Minimum", sees_pairs=True)
def _merge(plan: Planner, call: Call) -> Any:
    rank = call.outputs.rank
    return merged(plan, call, [_of_rank(plan, x, rank) for x in call.x], rank)


def merged(
    plan: Planner, call: Call, parts: list[Any], rank: int, new_axis: int | None = None
) -> Any:
    """For an operation that takes a list, and joins it step by step."""
    if isinstance(found := broadcast(plan, parts, rank, call.name), Refusal):
        return found
    parts, times = found
    if new_axis is not None:
        times = {axis + (axis >= new_axis): timeline for axis, timeline in times.items()}
    # Keras joins the masks of joined features.
    any_feature = type(call.operation).__name__ == "Concatenate" and any(x.ones for x in parts)
    return plan.run(
        Call(call.operation, (parts,), {}, call.outputs), times=times, any_feature=any_feature
    )


def _of_rank(plan: Planner, x: Any, rank: int) -> Any:
    """A merge layer adds the axes that an input lacks after its first."""
    while isinstance(x, Slot) and x.rank < rank:
        x = plan.each_step(
            lambda _, x: arrays.expand_dims(x, 1),
            x,
            like=Value((x.shape[0], 1, *x.shape[1:]), x.dtype),
            times={axis + 1: timeline for axis, timeline in x.times.items()},
        )
    return x


def broadcast(
    plan: Planner, operands: list[Any], rank: int, name: str
) -> tuple[list[Any], Times] | Refusal:
    """Operands in one form, which is packed if they have one time axis between them."""
    times: Times = {}
    for x in values_in(operands):
        if x.times and x.rank != rank:
            return _ACROSS
        times = {**x.times, **times}
    if len(times) == 1:
        ((axis, timeline),) = times.items()
        rows = [_on_rows(plan, x, axis - rank, rank, timeline, name) for x in operands]
        return next((x for x in rows if isinstance(x, Refusal)), (rows, times))
    for x in operands:
        shape = tuple(getattr(x, "shape", ()))
        for axis, timeline in times.items():
            own = x.times.get(axis) if isinstance(x, Slot) else None
            has_steps = len(shape) >= rank - axis and shape[axis - rank] != 1
            if own not in (None, timeline):
                return Refusal("joins sequences whose lengths may differ")
            if (
                own is None
                and has_steps
                and isinstance(x, Slot)
                and not plan.search.adopts(x, timeline)
            ):
                return _UNDESCRIBED
    return map_values(plan.padded, operands), times


def _on_rows(plan: Planner, x: Any, axis: int, rank: int, timeline: Timeline, name: str) -> Any:
    """`axis` counts from the end, as broadcasting does."""
    if isinstance(x, Slot) and x.times:
        return plan.aligned(x, timeline, name)
    if isinstance(x, (list, tuple)):
        if values_in(x):
            return Refusal("takes a list of tensors")
        x = np.asarray(x, keras.config.floatx()) if np.ndim(x) >= -axis else x
    shape = tuple(getattr(x, "shape", ()))
    has_batch = len(shape) == rank and shape[0] != 1
    has_steps = len(shape) >= -axis and shape[axis] != 1
    if not isinstance(x, Slot):
        if has_batch:
            return Refusal("takes a constant for each sequence of a batch")
    elif has_steps and not plan.search.adopts(x, timeline):
        return _UNDESCRIBED
    if has_batch and has_steps:
        return plan.changed(
            x,
            lambda run, x: run[timeline].pack_or_spread(x, rank + axis),
            times={rank + axis: timeline},
        )
    if has_batch:
        return plan.changed(
            x, lambda run, x: run[timeline].spread(x, rank + axis), times={rank + axis: timeline}
        )
    if isinstance(x, Slot) and 0 < len(shape) < rank and shape[0] != 1:
        return _ACROSS
    return plan.by_position(x, rank, rank + axis, timeline, name) if has_steps else x
