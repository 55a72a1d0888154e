"""Code without a rule streams if its ops keep the steps apart, or if it can be inlined."""

import functools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_seqops._backends import arrays
from keras_seqops._layout import Tensor
from keras_seqops._models.fallback import proofs
from keras_seqops._models.fallback.block import Block
from keras_seqops._models.fallback.coverage import Demand
from keras_seqops._models.fallback.evidence import Evidence
from keras_seqops._models.fallback.identity import Identity, Knowledge
from keras_seqops._models.fallback.parts import Script
from keras_seqops._models.fallback.samples import Role
from keras_seqops._models.fallback.scopes import reading
from keras_seqops._models.fallback.subgraph import Subgraph
from keras_seqops._models.graph.calls import Call, is_tensor
from keras_seqops._models.graph.settings import settings_of
from keras_seqops._models.program.packing import moved_axis
from keras_seqops._models.program.steps import Slot
from keras_seqops._models.rules.table import Refusal, has_rule
from keras_seqops._models.streaming import running
from keras_seqops._models.streaming.chunked import StreamPlanner, Unstreamable
from keras_seqops._models.streaming.chunks import StreamRun, chunk_of, steps_from
from keras_seqops._models.streaming.inlined import blocks
from keras_seqops._stock import Layer
from keras_seqops._symbols import field
from keras_seqops._symbols.field import Symbols, Unreadable

_CHUNKS = Demand((160,), None, 2**11, has_spare_rows=True, has_any_width=True)
_LONGEST_TABLE = 2**14


def planned(knowledge: Knowledge, plan: StreamPlanner, call: Call, refusal: Refusal) -> Any:
    kind, x = type(call.operation).__name__, call.inputs[0]
    if kind in ("Cumsum", "Cumprod") and x.is_packed and call.operation.axis is not None:
        return running.accumulated(plan, call)
    subgraph = Subgraph(plan, call)
    evidence = knowledge.about(Identity(subgraph), lambda _: Role())
    block = Block(subgraph, evidence.sample, evidence.forms, False)
    if block.times and all(times is None or len(times) > 1 for times in block.times):
        return plan.deferred(call)
    found = iter(_slots(plan, block, evidence, refusal))
    return keras.tree.map_structure(lambda x: next(found) if is_tensor(x) else x, call.outputs)


def _slots(plan: StreamPlanner, block: Block, evidence: Evidence, refusal: Refusal) -> list[Slot]:
    subgraph, clock = block.subgraph, block.subgraph.timelines[0]
    keeps_steps = not subgraph.masked and all(
        times and list(times.values()) == [clock] for times in block.times
    )
    if keeps_steps and evidence.works_step_by_step(block, _CHUNKS):
        return _step_by_step(plan, block, None)
    try:
        has_parts = len(subgraph.calls) > 1 or (
            isinstance(subgraph.call.operation, Layer) and not has_rule(subgraph.call.operation)
        )
        if has_parts and (slots := blocks.inlined(plan, subgraph, evidence)):
            return slots
        cure = ". If it only adds positions, pass `history`" * (not plan.history and has_parts)
        plan.refuse(f"{refusal.reason}, and {evidence.obstacle(block)}{cure}")
    except Unstreamable as error:
        if (
            keeps_steps
            and evidence.tried_widths
            and (limit := _last_position(block, evidence, plan.history))
        ):
            return _step_by_step(plan, block, limit)
        error.names += [call.name for call in subgraph.calls[:-1][:1]]
        raise


def _step_by_step(plan: StreamPlanner, block: Block, limit: int | None) -> list[Slot]:
    """With a `limit`, the code gets each step at its place in a row of that many."""
    subgraph, clock = block.subgraph, block.subgraph.timelines[0]
    axes = [next(iter(times or ())) for times in block.times]
    if limit:
        plan.require_positions(clock, limit, subgraph.name)

    def apply(run: StreamRun, tensors: list[Tensor]) -> list[Tensor]:
        chunk = chunk_of(run, clock)

        def placed(slot: Slot, x: Tensor) -> Tensor:
            x = chunk.by_stream(chunk.made_safe(x, slot.axis), slot.axis)
            return moved_axis(steps_from(x, -chunk.before, limit) if limit else x, 1, slot.axis)

        def taken(x: Tensor, axis: int) -> Tensor:
            x = moved_axis(arrays.alias(x), axis, 1)
            return chunk.packed(steps_from(x, chunk.before, chunk.width) if limit else x, axis)

        pairs = zip(subgraph.operands, tensors, strict=True)
        results = subgraph([placed(slot, x) if slot.times else x for slot, x in pairs])
        return list(map(taken, results, axes))

    slots = plan.each_step(apply, subgraph.operands, like=block.specs)
    for slot, axis in zip(slots, axes, strict=True):
        slot.times = {axis: clock}
    return slots


def _last_position(block: Block, evidence: Evidence, history: int | None) -> int | None:
    """The most steps, if each depends only on itself and its position. Without `history` that is
    the size of a table, which shows among the sizes that the layers hold.
    """
    subgraph, takes = block.subgraph, functools.partial(evidence.takes, block)
    if not _knows_only_positions(block, evidence.tried_widths[-1]):
        return None
    if history and takes(history):
        limit: int | None = history
    else:
        sizes = sorted({n for n in _sizes(subgraph) if 1 < n <= (history or _LONGEST_TABLE)})
        limit = next((n for n in sizes if takes(n) and not takes(n + 1)), None)
    return (
        limit if limit and _knows_only_positions(block, limit, evidence.tried_widths[-1]) else None
    )


def _knows_only_positions(block: Block, width: int, scripted_at: int = 0) -> bool:
    """Whether a step's results depend on nothing but that step and its number."""
    subgraph, sample, prover = block.subgraph, block.sample, proofs.Prover()
    assert sample is not None
    ours, others = (proofs.sequence_of(subgraph, sample, (width,), name) for name in (0, 1))
    axes, steps = [next(iter(times or ())) for times in block.times], np.arange(width)

    def results(script: Script, is_kept: np.ndarray) -> list[Symbols]:
        """Of the steps that are kept, among others that differ."""
        given = [
            np.where(is_kept, *(np.moveaxis(x, slot.axis, -1)[..., : len(is_kept)] for x in pair))
            if slot.times
            else pair[0]
            for slot, *pair in zip(subgraph.operands, ours, others, strict=True)
        ]
        given = [
            np.moveaxis(x, -1, slot.axis) if slot.times else x
            for slot, x in zip(subgraph.operands, given, strict=True)
        ]
        found = prover.reading_alone(block, script, (len(is_kept),)).on(given).results
        return [x.compress(is_kept, axis) for x, axis in zip(found, axes, strict=True)]

    # Any two steps differ in some bit of their numbers.
    bits = range(1 if scripted_at else width.bit_length())
    choices = [steps >> bit & 1 == side for bit in bits for side in (0, 1)]
    choices += [np.ones(count, bool) for count in (1, width // 2 + 1)]
    try:
        with reading(subgraph):
            script, keeps_apart = prover.script_of(block, (scripted_at or width,))
            whole = results(script, steps >= 0)
            return keeps_apart and all(
                field.are_same(x, y.compress(is_kept, axis))
                for is_kept in choices
                for x, y, axis in zip(results(script, is_kept), whole, axes, strict=True)
            )
    except Unreadable:
        return False


def _sizes(subgraph: Subgraph) -> Iterator[int]:
    for layer in subgraph.layers():
        for x in settings_of(layer).values():
            yield from [x] if type(x) is int else getattr(x, "shape", ())[:2]
