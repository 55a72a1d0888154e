"""Sums of products. Over time they are exact on data that is padded with zeros."""

import re
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_seqops._models.graph.calls import Call
from keras_seqops._models.program.steps import Slot
from keras_seqops._models.program.timelines import Timeline
from keras_seqops._models.rules.planner import Planner
from keras_seqops._models.rules.stepwise import as_axes, with_activation
from keras_seqops._models.rules.table import Refusal, rule

_LETTERS = "ABCDEFGH"
_UNREAD = Refusal("has an equation that we do not read")


def spelled_out(equation: str, ranks: Sequence[int]) -> tuple[list[str], str] | None:
    """The letters of each operand and of the result, without an ellipsis."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow or set(equation) & set(_LETTERS):
        return None
    terms = given.split(",")
    spans = [
        rank - len(term) + 3 if "..." in term else 0
        for term, rank in zip(terms, ranks, strict=True)
    ]
    spelled = [t.replace("...", _LETTERS[8 - span :]) for t, span in zip(terms, spans, strict=True)]
    return spelled, result.replace("...", _LETTERS[8 - max(spans) :])


def _product(plan: Planner, call: Call, operands: Sequence[Any], equation: str) -> Any:
    if (spelled := spelled_out(equation, [len(x.shape) for x in operands])) is None:
        return _UNREAD
    terms, result = spelled
    timelines: dict[str, Timeline] = {}
    for x, term in zip(operands, terms, strict=True):
        if len(set(term)) < len(term) or (isinstance(x, Slot) and term[:1] != result[:1]):
            return Refusal("takes a diagonal, or moves the batch axis")
        for axis, timeline in getattr(x, "times", {}).items():
            if timelines.setdefault(term[axis], timeline) is not timeline:
                return Refusal("joins sequences whose lengths may differ")
    for x, term in zip(operands, terms, strict=True):
        for axis, letter in enumerate(term):
            is_own = axis in getattr(x, "times", ()) or (axis == 0 and isinstance(x, Slot))
            if letter in (*timelines, result[0]) and not is_own:
                return Refusal("has a value for each position, or for each sequence of a batch")
    times = {result.index(c): timelines[c] for c in result if c in timelines}
    if len(timelines) == len(times) == 1 and all(x.is_packed for x in call.inputs):
        return plan.run(call, times=times)
    plan.remark("multiplies steps with each other")
    return plan.packed(plan.run(call.mapped(plan.padded)), times)


@rule("keras", "EinsumDense", sees_pairs=True)
@with_activation
def _einsum_dense(plan: Planner, call: Call) -> Any:
    layer = call.operation
    # Only its rank matters. The kernel itself may be quantized, or out of reach in a trace.
    kernel = np.zeros([1] * len(re.split(",|->", layer.equation)[1].strip()))
    if (spelled := spelled_out(layer.equation, [call.x.rank, kernel.ndim])) is None:
        return _UNREAD
    (given, _), result = spelled
    steps = {given[axis] for axis in call.x.times}
    if steps.intersection(layer.bias_axes or "") or not steps <= set(result):
        return Refusal("has weights along time")
    if result[-1] in steps and layer.activation not in (None, keras.activations.linear):
        return Refusal("has an activation along time")
    return _product(plan, call, [call.x, kernel], layer.equation)


@rule("op", "Einsum", sees_pairs=True)
def _einsum(plan: Planner, call: Call) -> Any:
    return _product(plan, call, call.args, call.operation.subscripts)


@rule("op", "Matmul", sees_pairs=True)
def _matmul(plan: Planner, call: Call) -> Any:
    a, b = operands = list(call.named.values())
    if len(a.shape) < 2:
        return Refusal("multiplies along the batch")
    return _product(
        plan, call, operands, "...ij,j->...i" if len(b.shape) == 1 else "...ij,...jk->...ik"
    )


@rule("keras", "Dot", sees_pairs=True)
def _dot(plan: Planner, call: Call) -> Any:
    layer, (a, b) = call.operation, call.x
    axes = as_axes(layer.axes) * 2
    ours, theirs = list("abcd"[: a.rank]), list("axyz"[: b.rank])
    ours[axes[0]] = theirs[axes[1]] = "s"
    result = "".join(c for c in (*ours, *theirs[1:]) if c != "s")
    return _product(plan, call, [a, b], f"{''.join(ours)},{''.join(theirs)}->{result}")
