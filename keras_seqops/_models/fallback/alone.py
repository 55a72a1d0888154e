"""The strategy that is always right: the sequences of each length run by themselves."""

import dataclasses
import enum
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_seqops._backends import arrays
from keras_seqops._layout import Tensor
from keras_seqops._models.fallback.block import Block
from keras_seqops._models.fallback.forms import Lineage
from keras_seqops._models.fallback.refusals import raise_unless_refusal
from keras_seqops._models.fallback.scopes import DeferredUpdates
from keras_seqops._models.program.timelines import Timeline
from keras_seqops._primitives.attention.plan import Options

Lengths = dict[Timeline, np.ndarray]


class LossKind(enum.Enum):
    SUM = enum.auto()
    MEAN_OF_STEPS = enum.auto()
    MEAN_OF_SEQUENCES = enum.auto()


@dataclasses.dataclass
class Traits:
    """What the code does besides giving results, in one `training` mode."""

    losses: tuple[LossKind, ...] = ()
    has_statistics: bool = False  # over the batch, or kept in variables
    has_state: bool = False  # it updates variables other than seeds
    reads_width: bool = True
    variables: Sequence[keras.Variable] = ()
    attention: Sequence[Options] = ()  # guesses at it, if the names in the code suggest any


class Group(NamedTuple):
    rows: np.ndarray
    results: list[Tensor] | None  # None if it is empty, or too short for a window
    losses: list[Tensor]


class Results(NamedTuple):
    results: list[Tensor]  # padded at the end
    lengths: list[Any]  # of each irregular timeline; on the host, if the call is eager
    losses: list[Tensor]
    surprises: set[tuple[int, int]]  # the results and axes whose sizes the block does not foresee


def run(
    block: Block,
    traits: Traits,
    mixes_sequences: Callable[[], bool],
    tensors: Sequence[Tensor],
    lengths: Sequence[np.ndarray],
    of_roots: Sequence[np.ndarray],
) -> Results:
    """`tensors` are padded at the end. `lengths` are those of the subgraph's timelines."""
    subgraph, batch, roots = block.subgraph, len(lengths[0]), np.stack(of_roots, 1).tolist()
    groups = _in_groups(
        block, mixes_sequences, tensors, dict(zip(subgraph.timelines, lengths, strict=True)), roots
    )
    done = [group for group in groups if group.results is not None]
    surprises = {found for group in done for found in _surprises(block, group, roots, done[0])}
    if surprises:
        return Results([], [], [], surprises)
    losses = joined_losses(done, traits.losses, lengths[0])
    if not done:  # only the shapes are needed
        with DeferredUpdates():
            whole = subgraph(tensors)
        nothing = [x if form is None else x[:0] for x, form in zip(whole, block.forms, strict=True)]
        done.append(Group(np.zeros(0, "int32"), nothing, []))
    results = []
    irregular = {timeline: np.zeros(batch, "int32") for timeline in block.irregular.values()}
    for i, times in enumerate(block.times):
        pieces = [(group.rows, group.results[i]) for group in done if group.results]
        results.append(None if times is None else _joined(pieces, batch))
        for (axis, timeline), (rows, x) in itertools.product((times or {}).items(), pieces):
            if timeline in irregular:
                irregular[timeline][rows] = x.shape[axis]
    return Results(results, list(irregular.values()), losses, set())


def _surprises(
    block: Block, group: Group, roots: list[list[int]], first: Group
) -> Iterator[tuple[int, int]]:
    assert group.results is not None and first.results is not None
    for i, (x, other, form) in enumerate(
        zip(group.results, first.results, block.forms, strict=True)
    ):
        if form is not None and x.shape[:1] != (len(group.rows),):
            yield i, 0
        for axis in () if form is None else range(1, len(x.shape)):
            entry = (form or {}).get(axis)
            if isinstance(entry, Lineage) and x.shape[axis] != entry.length(roots[group.rows[0]]):
                yield i, axis
            if entry is None and x.shape[axis] != other.shape[axis]:
                yield i, axis


def _should_have_steps(block: Block, roots: list[int]) -> bool:
    """A sequence that is too short for a window becomes empty."""
    entries = [x for form in block.forms for x in (form or {}).values() if isinstance(x, Lineage)]
    return any(roots) and all(entry.length(roots) for entry in entries)


def _in_groups(
    block: Block,
    mixes_sequences: Callable[[], bool],
    tensors: Sequence[Tensor],
    lengths: Lengths,
    roots: list[list[int]],
) -> list[Group]:
    subgraph, batched = block.subgraph, block.batched
    table = np.stack([lengths[timeline] for timeline in subgraph.timelines], 1)
    numbers = np.unique(table, axis=0, return_inverse=True)[1].ravel()
    if numbers.any() and numbers.max() + 1 < len(table) and mixes_sequences():
        numbers = np.arange(len(table))
    order = np.argsort(numbers, kind="stable")
    ends = np.cumsum(np.bincount(numbers))[:-1].tolist()

    def split(x: Tensor) -> Sequence[Tensor]:
        """A gather for each group would make a gradient as large as the batch for each."""
        return arrays.cut(arrays.take(x, arrays.convert(order, "int32")), ends) if ends else [x]

    parts = [
        split(x) if own else [x] * (len(ends) + 1) for x, own in zip(tensors, batched, strict=True)
    ]
    groups, scopes = [], []
    for rows, *operands in zip(np.split(order, ends), *parts, strict=True):
        own = {timeline: int(lengths[timeline][rows[0]]) for timeline in subgraph.timelines}
        results = None
        with DeferredUpdates() as scope:
            if any(own.values()):
                results = _run_group(block, operands, own, roots[rows[0]])
        groups.append(Group(rows, results, scope.losses))
        if results is not None:
            scope.apply_updates(seeds_only=True)
            scopes.append(scope)
    # Each group started from the same state, so a counter counts the batch once.
    for scope in scopes[-1:]:
        scope.apply_updates()
    return groups


def _run_group(
    block: Block, operands: list[Tensor], own: dict[Timeline, int], roots: list[int]
) -> list[Tensor] | None:
    subgraph = block.subgraph
    cropped = [
        x[tuple(slice(own[slot.times[a]] if a in slot.times else None) for a in range(slot.rank))]
        if slot.times
        else x
        for slot, x in zip(subgraph.operands, operands, strict=True)
    ]
    try:
        return subgraph(cropped)
    except Exception as error:
        raise_unless_refusal(error)
        if _should_have_steps(block, roots):
            raise ValueError(
                f"{subgraph.name} fails on a sequence of {' and '.join(map(str, roots))} steps, so "
                f"that has no result of its own. Leave such sequences out. The error was: {error}"
            ) from error
        return None


def _joined(pieces: Sequence[tuple[np.ndarray, Tensor]], batch: int) -> Tensor:
    """One padded batch from the results for some rows. The others get zeros."""
    shape = np.max([[1, *x.shape[1:]] for _, x in pieces], 0)[1:].tolist()
    parts = []
    for _, x in pieces:
        for axis, size in enumerate(shape, 1):
            if x.shape[axis] < size:
                rest = (*x.shape[:axis], size - x.shape[axis], *x.shape[axis + 1 :])
                x = arrays.concatenate([x, arrays.full(rest, 0, arrays.dtype(x))], axis)
        parts.append(x)
    rows = np.concatenate([rows for rows, _ in pieces])
    if len(parts) == 1 and len(rows) == batch:
        return parts[0]
    index = np.full(batch, len(rows), "int32")
    index[rows] = np.arange(len(rows))
    parts.append(arrays.full((1, *shape), 0, arrays.dtype(parts[0])))
    return arrays.take(arrays.concatenate(parts, 0), arrays.convert(index))


def joined_losses(
    groups: Sequence[Group], kinds: Sequence[LossKind], steps: np.ndarray
) -> list[Any]:
    """A sum stays a sum, and a mean is over all real steps or sequences."""
    counts = {
        LossKind.MEAN_OF_STEPS: [int(steps[group.rows].sum()) for group in groups],
        LossKind.MEAN_OF_SEQUENCES: [len(group.rows) for group in groups],
    }
    result = []
    columns = itertools.zip_longest(*(group.losses for group in groups))
    later = kinds[-1] if kinds else LossKind.MEAN_OF_SEQUENCES  # a cell adds one at each step
    every_kind = itertools.chain(kinds, itertools.repeat(later))
    for losses, kind in zip(columns, every_kind, strict=False):
        shares = np.divide(counts[kind], max(sum(counts[kind]), 1)) if kind in counts else None
        result.append(
            sum(
                keras.ops.sum(loss) * (1 if shares is None else float(shares[i]))
                for i, loss in enumerate(losses)
                if loss is not None
            )
        )
    return result
