"""Sums of products. Over time they are exact on data that is padded with zeros."""

from collections.abc import Sequence
from typing import Any

from keras_seqops._models.graph import Call
from keras_seqops._models.planner import Planner
from keras_seqops._models.program import Reach, Slot, Unknown
from keras_seqops._models.rules.stepwise import as_axes, require_stepwise_activation
from keras_seqops._models.table import rule
from keras_seqops._models.timelines import Timeline

_LETTERS = "ABCDEFGH"


def _spelled_out(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, without an ellipsis."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow or set(equation) & set(_LETTERS):
        raise Unknown
    terms = given.split(",")
    spans = [
        rank - len(term) + 3 if "..." in term else 0
        for term, rank in zip(terms, ranks, strict=True)
    ]
    spelled = [t.replace("...", _LETTERS[8 - span :]) for t, span in zip(terms, spans, strict=True)]
    return spelled, result.replace("...", _LETTERS[8 - max(spans) :])


def _product(plan: Planner, call: Call, operands: Sequence[Any], equation: str) -> Any:
    terms, result = _spelled_out(equation, [len(x.shape) for x in operands])
    timelines: dict[str, Timeline] = {}
    for x, term in zip(operands, terms, strict=True):
        if len(set(term)) < len(term) or (isinstance(x, Slot) and term[:1] != result[:1]):
            raise Unknown
        for axis, timeline in getattr(x, "times", {}).items():
            if timelines.setdefault(term[axis], timeline) is not timeline:
                raise Unknown
    for x, term in zip(operands, terms, strict=True):
        for axis, letter in enumerate(term):
            is_own = axis in getattr(x, "times", ()) or (axis == 0 and isinstance(x, Slot))
            if letter in (*timelines, result[0]) and not is_own:
                raise Unknown  # it has a value for each position, or for each sequence of a batch
    times = {result.index(c): timelines[c] for c in result if c in timelines}
    if len(timelines) == len(times) == 1 and all(x.is_packed for x in call.inputs):
        return plan.run(call, times=times)
    return plan.packed(plan.run(call.mapped(plan.padded), Reach.SEQUENCE), times)


@rule("keras", "EinsumDense")
def _einsum_dense(plan: Planner, call: Call) -> Any:
    layer = call.operation
    terms, result = _spelled_out(layer.equation, [call.x.rank, len(layer.kernel.shape)])
    steps = {terms[0][axis] for axis in call.x.times}
    if steps.intersection(layer.bias_axes or "") or not steps <= set(result):
        raise Unknown
    output = _product(plan, call, [call.x, layer.kernel], layer.equation)
    require_stepwise_activation(plan, call, output.times)
    return output


@rule("op", "Einsum")
def _einsum(plan: Planner, call: Call) -> Any:
    return _product(plan, call, call.args, call.operation.subscripts)


@rule("op", "Matmul")
def _matmul(plan: Planner, call: Call) -> Any:
    a, b = operands = list(call.named.values())
    if len(a.shape) < 2:
        raise Unknown
    return _product(
        plan, call, operands, "...ij,j->...i" if len(b.shape) == 1 else "...ij,...jk->...ik"
    )


@rule("keras", "Dot")
def _dot(plan: Planner, call: Call) -> Any:
    layer, (a, b) = call.operation, call.x
    axes = as_axes(layer.axes) * 2
    ours, theirs = list("abcd"[: a.rank]), list("axyz"[: b.rank])
    ours[axes[0]] = theirs[axes[1]] = "s"
    result = "".join(c for c in (*ours, *theirs[1:]) if c != "s")
    return _product(plan, call, [a, b], f"{''.join(ours)},{''.join(theirs)}->{result}")
