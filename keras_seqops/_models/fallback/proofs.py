"""Shows from its ops whether code gives each sequence of a batch what it gives it alone.

The code is traced on both, and the traces run on symbols. Equal symbols are equal expressions, so
the answer holds for all data and weights.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_seqops._backends import arrays, new_reader
from keras_seqops._layout import Tensor
from keras_seqops._models.fallback import packed_attention, side_by_side
from keras_seqops._models.fallback.alone import LossKind
from keras_seqops._models.fallback.arrangement import Arrangement, Placing, RootLengths
from keras_seqops._models.fallback.block import Block
from keras_seqops._models.fallback.inlining import replay_inlined
from keras_seqops._models.fallback.parts import Script
from keras_seqops._models.fallback.refusals import raise_unless_refusal
from keras_seqops._models.fallback.samples import Sample
from keras_seqops._models.fallback.scopes import Symbolic, keeping_attributes
from keras_seqops._models.fallback.stand_ins import StandIns
from keras_seqops._models.fallback.strategies import INLINED, WITH_ZEROS, Strategy, masked_slots
from keras_seqops._models.fallback.subgraph import Subgraph
from keras_seqops._models.graph.flag import current_flag
from keras_seqops._stock import causes
from keras_seqops._symbols import beyond, field, mixing
from keras_seqops._symbols.elementwise import apply
from keras_seqops._symbols.field import Symbols, Unreadable
from keras_seqops._symbols.trace import Trace


class Expressions(NamedTuple):
    results: list[Symbols]
    losses: list[Symbols]  # each one number
    updates: list[Symbols]


class Reading(NamedTuple):
    """One trace of the code."""

    trace: Trace
    script: Script
    arrangement: Arrangement
    timelines: list[Any]  # those of the operands, and those that stock layers made
    loss_count: int
    result_count: int
    numbers: beyond.Numbers  # filled by the first run on symbols

    def on(self, inputs: Sequence[Symbols], names: Sequence[int] = ()) -> Expressions:
        arrangement = dataclasses.replace(self.arrangement, names=names)
        noise = functools.partial(arrangement.noise, self.timelines)
        watch = None if self.numbers.nodes else functools.partial(self.numbers.note, self.trace)
        with _reading_errors():
            found = self.trace.evaluate(inputs, noise, watch)
        first, second = self.result_count, self.result_count + self.loss_count
        losses = [mixing.reduced("sum", x.ravel(), [0]) for x in found[first:second]]
        return Expressions(found[:first], losses, found[second:])


@contextlib.contextmanager
def _reading_errors() -> Iterator[None]:
    """Code fails in any way on tensors that have no values. It then runs alone."""
    try:
        yield
    except Exception as error:
        raise_unless_refusal(error)
        reasons = [x.reason for x in causes(error) if isinstance(x, Unreadable)]
        raise Unreadable([f"cannot be traced ({type(error).__name__})", *reasons][-1]) from error


def sequence_of(
    subgraph: Subgraph, sample: Sample, lengths: RootLengths, name: int
) -> list[Symbols]:
    own = {t: t.length(lengths[subgraph.roots.index(t.root)]) for t in subgraph.timelines}
    return sample.symbols(subgraph, own, name)


def batch_of(
    subgraph: Subgraph, sample: Sample, arrangement: Arrangement, strategy: Strategy = WITH_ZEROS
) -> list[Symbols]:
    """The operands, with what the strategy puts between the sequences."""
    names = arrangement.names or range(len(arrangement.sequences))
    pairs = zip(arrangement.sequences, names, strict=True)
    results = []
    for i, parts in enumerate(
        zip(*(sequence_of(subgraph, sample, *pair) for pair in pairs), strict=True)
    ):
        slot, fill = subgraph.operands[i], np.zeros(())
        if slot.is_packed and (arrangement.is_packed or arrangement.placing is Placing.AS_BATCH):
            fill = parts[0].take([0], slot.axis)
        x = (
            arrangement.joined(parts, slot.times, fill)
            if sample.operands[i].is_batched
            else parts[0]
        )
        for axis, timeline in slot.times.items() if strategy.has_stock_padding else ():
            filler = sample.filler(slot, i, axis)
            real = np.expand_dims(
                arrangement.owners(timeline)[0] >= 0, [a for a in range(1, x.ndim) if a != axis]
            )
            x = np.where(
                real, x, field.fresh("padding", ()) if filler is None else field.numbers(filler)
            )
        results.append(x)
    return results


def examples_of(sample: Sample, operands: Sequence[Symbols]) -> list[np.ndarray]:
    return [sample.example(i, x) for i, x in enumerate(operands)]


def read(
    block: Block, arrangement: Arrangement, strategy: Strategy | None, script: Script | None
) -> tuple[Reading, Callable[[], list[Symbols]]]:
    """The trace of the code as `strategy` runs it, or alone, and what gives its inputs."""
    subgraph, sample, reader = block.subgraph, block.sample, new_reader()
    assert sample is not None
    masked = masked_slots(subgraph, strategy) if strategy and not strategy.is_inlined else []
    count, attention = len(subgraph.operands), strategy and strategy.attention
    extras = [arrangement.owners(slot.timeline)[0] >= 0 for slot in masked]
    owners, steps = arrangement.owners(subgraph.timelines[0])
    if arrangement.placing is Placing.SIDE_BY_SIDE:
        extras.append(side_by_side.together(owners))
    elif attention:
        extras.append(np.maximum(steps, 0).astype("int32"))

    def changes(last: Tensor) -> contextlib.AbstractContextManager[None]:
        """What the strategy does to the code, given the last of the `extras`."""
        if arrangement.placing is Placing.SIDE_BY_SIDE:
            return side_by_side.keeping_apart(subgraph, last)
        if attention:
            ours = packed_attention.on_symbols(reader, attention, owners[:, 0])
            return packed_attention.attending(subgraph, ours, last)
        return contextlib.nullcontext()

    stand_ins = StandIns(
        block,
        reader,
        arrangement,
        script,
        not strategy or strategy.follows_rules,
        strategy is WITH_ZEROS,
    )
    scope, counts = Symbolic(reader, subgraph.layers()), list[int]()

    @functools.cache
    def inputs() -> list[Symbols]:
        return [
            *batch_of(subgraph, sample, arrangement, strategy or WITH_ZEROS),
            *map(field.numbers, extras),
        ]

    def code(tensors: list[Tensor]) -> list[Tensor]:
        operands, masks = tensors[:count], dict(zip(masked, tensors[count:], strict=False))
        with stand_ins.in_place(), changes(tensors[-1]):
            results = (
                replay_inlined(subgraph, operands)
                if strategy and strategy.is_inlined
                else subgraph(operands, masks)
            )
        counts[:] = len(scope.losses), len(results)
        return list(map(arrays.convert, [*results, *scope.losses, *scope.kept()]))

    specs = [
        (_shape(arrangement, slot, own), slot.dtype)
        for slot, own in zip(subgraph.operands, sample.operands, strict=True)
    ]
    specs += [(x.shape, x.dtype.name) for x in extras]
    current_flag(training=block.training)  # an earlier run may have left another
    places = subgraph.watch.now().places
    random_states = places.random_states()
    with _reading_errors(), keeping_attributes(subgraph.watch), scope:
        reader.read(code, specs, lambda: [*examples_of(sample, inputs()[:count]), *extras])
    if places.random_states() != random_states:  # so another call may run other ops
        raise Unreadable("draws random numbers in Python")
    if script is not None and len(script) != len(stand_ins.lines):
        raise Unreadable("calls other layers for other batches")
    made = stand_ins.lines, arrangement, stand_ins.timelines, counts[0], counts[1]
    return Reading(reader.trace, *made, beyond.Numbers()), inputs


def _shape(arrangement: Arrangement, slot: Any, operand: Any) -> tuple[int, ...]:
    sizes = arrangement.sizes(slot.times) if operand.is_batched or slot.times else {}
    return tuple(sizes.get(axis, n) for axis, n in enumerate(operand.shape))


class Prover:
    """For one value of `training`. Strategies share its traces of sequences alone."""

    def __init__(self) -> None:
        self._alone: dict[Any, Reading] = {}

    def reading_alone(
        self, block: Block, script: Script, lengths: RootLengths, keeps: bool = True
    ) -> Reading:
        opaque = tuple(
            line._replace(is_followed=False) if line.is_opaque else line.layer for line in script
        )
        key = opaque, lengths, id(block.subgraph)
        reading = (
            self._alone.get(key)
            or read(block, Arrangement(block.subgraph.roots, [lengths]), None, script)[0]
        )
        if keeps:
            self._alone[key] = reading
        return reading

    def alone(
        self, block: Block, script: Script, lengths: RootLengths, name: int = 0
    ) -> Expressions:
        assert block.sample is not None
        operands = sequence_of(block.subgraph, block.sample, lengths, name)
        return self.reading_alone(block, script, lengths).on(operands, [name])

    def prove(
        self,
        block: Block,
        strategy: Strategy,
        arrangement: Arrangement,
        script: Script | None,
        losses: Sequence[LossKind],
    ) -> Script:
        """Raises `Unreadable` unless the strategy gives these sequences what each gets alone."""
        if strategy.is_inlined:
            return self._prove_inlined(block, arrangement, script)
        reading, inputs = read(block, arrangement, strategy, script)
        if strategy.attention:
            packed_attention.require_fast(reading.trace)
        found, outcomes = reading.on(inputs()), []
        for i, lengths in enumerate(arrangement.sequences):
            outcomes.append(self.alone(block, reading.script, lengths, i))
            _require_same(_parts(block, reading, found, i), outcomes[-1].results)
        steps = arrangement.lengths(block.subgraph.timelines[0])
        if not field.are_same(_sum(found.losses), _joint_loss(outcomes, losses, steps)):
            # A function of a mean, such as its root, is that of the mean over all real steps.
            if set(losses) != {LossKind.MEAN_OF_STEPS}:
                raise Unreadable("has a loss that depends on the padding")
            _require_same(found.losses, self._end_to_end(block, reading).losses)
        if not all(_are_same(found.updates, own.updates) for own in outcomes):
            _require_same(found.updates, self._end_to_end(block, reading).updates)
        return reading.script

    def _prove_inlined(
        self, block: Block, arrangement: Arrangement, script: Script | None
    ) -> Script:
        """The rules are right for a graph. That must do what the code does, to each sequence."""
        twice = Arrangement(arrangement.roots, [max(arrangement.sequences)] * 3)
        reading, inputs = read(block, twice, WITH_ZEROS._replace(gives_masks=False), script)
        found = _parts(block, reading, reading.on(inputs()), 0)
        _require_same(found, self.alone(block, reading.script, twice.sequences[0]).results)
        for lengths in sorted(set(arrangement.sequences))[-2:]:
            inlined, inputs = read(
                block, Arrangement(arrangement.roots, [lengths]), INLINED, reading.script
            )
            ours, theirs = inlined.on(inputs()), self.alone(block, reading.script, lengths)
            _require_same(
                [*ours.results, *ours.losses, *ours.updates],
                [*theirs.results, *theirs.losses, *theirs.updates],
            )
        return reading.script

    def _end_to_end(self, block: Block, reading: Reading) -> Expressions:
        """All steps as one sequence, over which running statistics are."""
        assert block.sample is not None
        sequences, subgraph = reading.arrangement.sequences, block.subgraph
        every = [sequence_of(subgraph, block.sample, own, i) for i, own in enumerate(sequences)]
        joined = [
            np.concatenate(parts, slot.axis) if slot.is_packed else parts[0]
            for slot, *parts in zip(subgraph.operands, *every, strict=True)
        ]
        return self.reading_alone(block, reading.script, tuple(np.sum(sequences, 0).tolist())).on(
            joined
        )

    def script_of(self, block: Block, lengths: RootLengths) -> tuple[Script, bool]:
        """For a batch without padding; and whether its sequences get their results alone."""
        arrangement = Arrangement(block.subgraph.roots, [lengths] * 3)
        reading, inputs = read(block, arrangement, WITH_ZEROS._replace(gives_masks=False), None)
        found = _parts(block, reading, reading.on(inputs()), 0)
        return reading.script, _are_same(found, self.alone(block, reading.script, lengths).results)


def patterns_continue(
    block: Block, narrow: Reading, wide: Reading, steady: set[beyond.Place], is_strict: bool
) -> bool:
    """Both are of a sequence alone, and the first has run on symbols."""
    assert block.sample is not None
    inputs = (batch_of(block.subgraph, block.sample, x.arrangement) for x in (narrow, wide))
    with _reading_errors():
        return beyond.patterns_continue(
            [narrow.trace, wide.trace], inputs, narrow.numbers, steady, is_strict
        )


def _parts(block: Block, reading: Reading, outcome: Expressions, i: int) -> list[Symbols | None]:
    """The results of one sequence. One without a batch axis is made again where it is used."""
    arrangement, results = reading.arrangement, list[Symbols | None]()
    made = set(reading.timelines)
    for x, times in zip(outcome.results, block.times, strict=True):
        if times is None:
            results.append(None)
            continue
        # Only a rule starts the windows of each sequence where they belong.
        if arrangement.placing is not Placing.PADDED and not made.issuperset(times.values()):
            raise Unreadable("changes the number of steps")
        regular = {axis: own for axis, own in times.items() if own not in block.irregular.values()}
        x = arrangement.part(x, regular, i)
        length = arrangement.lengths(block.subgraph.timelines[0])[i]
        for axis in times.keys() - regular.keys():  # as the strategy cuts it
            x = x.take(range(min(x.shape[axis], length)), axis)
        results.append(x)
    return results


def _are_same(ours: Sequence[Symbols | None], theirs: Sequence[Symbols]) -> bool:
    pairs = zip(ours, theirs, strict=False)
    return len(ours) == len(theirs) and all(a is None or field.are_same(a, b) for a, b in pairs)


def _require_same(ours: Sequence[Symbols | None], theirs: Sequence[Symbols]) -> None:
    if not _are_same(ours, theirs):
        raise Unreadable("depends on the padding")


def _sum(losses: Sequence[Symbols]) -> Symbols:
    return functools.reduce(functools.partial(apply, "add"), losses, np.zeros(1))


def _joint_loss(
    alone: Sequence[Expressions], kinds: Sequence[LossKind], steps: np.ndarray
) -> Symbols:
    """A sum stays a sum, and a mean is over all real steps or sequences."""
    parts = []
    for outcome, n in zip(alone, steps, strict=True):
        shares = {
            LossKind.MEAN_OF_STEPS: (n, steps.sum()),
            LossKind.MEAN_OF_SEQUENCES: (1, len(steps)),
        }
        for i, loss in enumerate(outcome.losses):
            own, total = shares.get([*kinds, LossKind.SUM][min(i, len(kinds) - 1)], (1, 1))
            parts.append(apply("div", apply("mul", loss, own), total))
    return _sum(parts)
