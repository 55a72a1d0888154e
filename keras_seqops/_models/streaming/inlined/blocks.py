"""Chooses how, and at which sizes, a block is recorded."""

import functools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_seqops._backends import arrays, tracing
from keras_seqops._layout import Tensor
from keras_seqops._models.fallback.evidence import Evidence
from keras_seqops._models.fallback.refusals import raise_unless_refusal
from keras_seqops._models.fallback.samples import to_numpy
from keras_seqops._models.fallback.scopes import DeferredUpdates, reading
from keras_seqops._models.fallback.subgraph import Subgraph
from keras_seqops._models.graph.flag import current_flag
from keras_seqops._models.program.steps import Slot
from keras_seqops._models.streaming.chunked import NeedsHistory, StreamPlanner, Unstreamable
from keras_seqops._models.streaming.inlined import recording
from keras_seqops._models.streaming.inlined.inlining import Inlining
from keras_seqops._models.streaming.inlined.merging import BATCHES, MEMORIES, Merger
from keras_seqops._models.streaming.inlined.recording import MODES, Mode, Recording

_ENDLESS = 2**20  # steps, which cost nothing while all is symbolic
_WITH_CONSTANTS = 263, 2053, 8219  # steps, at which a mask that is a constant must show its window


def inlined(plan: StreamPlanner, subgraph: Subgraph, evidence: Evidence) -> list[Slot] | None:
    """In the first mode that streams. None if the code takes none, or then does something else."""
    problems: list[Unstreamable] = []
    for mode in MODES if len(evidence.tried_widths) > 1 else ():
        if mode.constants and problems:  # that is only for code that takes no other
            continue
        if (evidence, mode) not in plan.modes:  # equal blocks share their evidence
            with reading(subgraph):
                is_taken = _recorded(subgraph, 0, evidence.tried_widths[-1], mode) is not None
                plan.modes[evidence, mode] = is_taken and _is_faithful(subgraph, evidence, mode)
        if plan.modes[evidence, mode]:
            try:
                return _planned(plan, subgraph, evidence.tried_widths[-2:], mode)
            except Unstreamable as error:
                plan.modes[evidence, mode] = False
                problems.append(error)
                if isinstance(error, NeedsHistory):
                    raise
    if problems:
        raise problems[0]
    return None


def _is_faithful(subgraph: Subgraph, evidence: Evidence, mode: Mode) -> bool:
    """Code may treat symbolic tensors otherwise than real ones. No gate is shut in this check."""
    weights = list(
        {id(x): x for own in subgraph.layers() for x in own.weights if "float" in x.dtype}.values()
    )
    example = evidence.example(subgraph, evidence.first_lengths(subgraph)[-1])
    given = [
        arrays.cast(arrays.convert(x), slot.dtype)
        for x, slot in zip(example, subgraph.operands, strict=True)
    ]

    def both(tensors: list[Tensor], values: list[Tensor]) -> list[list[Tensor]]:
        opened = [keras.ops.where(keras.ops.equal(x, 0), 0.1, x) for x in values]
        results = []
        for run in subgraph, functools.partial(recording.replayed, subgraph, mode=mode):
            with DeferredUpdates(zip(weights, opened, strict=True)), tracing.checked_lookups():
                current_flag(training=False)
                results.append([arrays.cast(x, "float32") for x in run(tensors) if x is not None])
        return results

    try:
        theirs, ours = tracing.run_once(both, given, list(map(arrays.convert, weights)))
    except Exception as error:
        raise_unless_refusal(error)
        return False
    is_half = any(layer.compute_dtype.endswith("16") for layer in subgraph.layers())
    return all(
        a.shape == b.shape
        and np.allclose(a, b, 0, (3e-2 if is_half else 1e-3) * np.nanmax(abs(b), initial=0), True)
        for a, b in zip(map(to_numpy, ours), map(to_numpy, theirs), strict=False)
    )


def _recorded(subgraph: Subgraph, number: int, steps: int, mode: Mode) -> Recording | None:
    shapes = [
        tuple(
            steps if axis in x.times else BATCHES[number] if not axis else n or MEMORIES[number]
            for axis, n in enumerate(x.shape)
        )
        for x in subgraph.operands
    ]
    try:
        return recording.record(subgraph, shapes, mode)
    except Exception as error:  # code that is written for real tensors fails in any way
        raise_unless_refusal(error)
        return None


def _widest(subgraph: Subgraph, low: int, high: int, mode: Mode) -> tuple[int, Recording]:
    """Up to `high` steps. The code takes `low`, and may have a table that ends between them."""
    best = None
    steps = high
    while best is None or low < high:
        if found := _recorded(subgraph, 2, steps, mode):
            low, best = steps, found
        elif steps <= low:
            raise Unstreamable("takes only some numbers of steps")
        else:
            high = steps - 1
        steps = (low + high + 1) // 2
    return low, best


def _widths(history: int | None, has_tables: bool) -> Iterator[int]:
    if not has_tables:
        yield _ENDLESS
    if history:
        yield max(history, _WITH_CONSTANTS[0]) if has_tables else history
    elif has_tables:
        yield from _WITH_CONSTANTS


def _planned(plan: StreamPlanner, subgraph: Subgraph, steps: list[int], mode: Mode) -> list[Slot]:
    """Raises `Unstreamable` with the plan as it was."""
    with reading(subgraph):
        first: Any = [_recorded(subgraph, i, n, mode) for i, n in enumerate(steps)]
        if None in first:
            raise Unstreamable("takes only some sizes of a batch")
    shapes = [[x.shape for x in recording.constants_of(own)] for own in first]
    is_sized = [n in shape for n, own in zip(steps, shapes, strict=True) for shape in own]
    has_tables = shapes[0] != shapes[1] and any(is_sized)
    inputs = [*subgraph.operands]
    inputs += [plan.keras_mask(subgraph.data[i]) for i in recording.masked_operands(subgraph)]

    def fresh() -> list[Any]:
        shapes = [x.shape for x in first[0].inputs[: len(subgraph.operands)]]
        return list(recording.constants_of(recording.record(subgraph, shapes, mode)))

    for wanted in _widths(plan.history, has_tables):
        with reading(subgraph):
            width, last = _widest(subgraph, steps[1], max(wanted, steps[1]), mode)
        merger = Merger([*steps, width], plan.cached, fresh if last.holds_weights else None)
        if width < wanted or (not has_tables and wanted < _ENDLESS):
            merger.limit = width
        try:
            with plan.attempt(width):
                results = Inlining(plan, merger, [*first, last]).planned(inputs)
                if merger.limit == wanted and not plan.history:
                    raise NeedsHistory("makes a table of positions, and so needs `history`")
                return results
        except Unstreamable as error:
            problem = error
            if has_tables and (
                width < wanted or not isinstance(error, NeedsHistory) or merger.limit
            ):
                break
    raise problem
