"""What has been shown of a piece of code. Equal blocks of a model share it."""

import collections
import contextlib
import dataclasses

from keras_seqops._backends import tracing
from keras_seqops._models.fallback import examples, strategies
from keras_seqops._models.fallback.alone import Traits
from keras_seqops._models.fallback.arrangement import Arrangement, Placing, RootLengths
from keras_seqops._models.fallback.block import Block
from keras_seqops._models.fallback.coverage import Coverage, Demand
from keras_seqops._models.fallback.parts import Script
from keras_seqops._models.fallback.proofs import Prover, read
from keras_seqops._models.fallback.samples import Roles
from keras_seqops._models.fallback.scopes import reading
from keras_seqops._models.fallback.shapes import Shapes
from keras_seqops._models.fallback.strategies import ON_ROWS, Strategy
from keras_seqops._models.fallback.subgraph import Subgraph
from keras_seqops._models.fallback.traits import traits_of
from keras_seqops._stock import causes
from keras_seqops._symbols import widths
from keras_seqops._symbols.field import Unreadable, are_same

_WIDE = 160, 80, 40, 20  # for a trace that takes any width


class Evidence(Shapes):
    def __init__(self, subgraph: Subgraph, roles: Roles) -> None:
        super().__init__(subgraph, roles)
        self._wide: int | None = None
        self._doubts: bool | None = None
        # Each is by the value of `training`.
        self._traits: dict[bool | None, Traits] = {}
        self._provers: dict[bool | None, Prover] = collections.defaultdict(Prover)
        self._mixes: dict[bool | None, bool] = {}
        self._coverages: dict[tuple[bool | None, Strategy, Placing], Coverage | None] = {}

    def contradict(self, result: int, axis: int) -> None:
        super().contradict(result, axis)
        self._coverages.clear()

    def _alone(self, block: Block) -> tuple[Prover, Script, RootLengths]:
        """The code on the widest sequence of the first reading."""
        prover, lengths = self._provers[block.training], self.first_lengths(block.subgraph)[-1]
        return prover, prover.script_of(block, lengths)[0], lengths

    def takes(self, block: Block, width: int) -> bool:
        """A table of positions may be too short. That raises, gives NaN, or shows on symbols."""
        lengths = (width,) * len(block.subgraph.roots)
        given = self.example(block.subgraph, lengths)
        with reading(block.subgraph):
            found = examples.values_of(block.subgraph, given, lambda results, _: results)
            if found is None or any((x != x).any() for x in found):
                return False
            if not (tracing.hides_bad_lookups() and self.tried_widths):
                return True
            try:
                prover, script, _ = self._alone(block)
                prover.alone(block, script, lengths)
            except Unreadable as error:
                return not any(isinstance(cause, IndexError) for cause in causes(error))
        return True

    def wide(self, block: Block) -> int:
        """A width that stands for all, in a trace that takes any."""
        if self._wide is None:
            can_ask = self.sample is not None and tracing.can_run_eagerly()
            self._wide = next((n for n in _WIDE if not can_ask or self.takes(block, n)), 1)
        return self._wide

    def works_step_by_step(self, block: Block, demand: Demand) -> bool:
        script = self.script(block, strategies.ON_ROWS, demand)
        return script is not None and not any(line.is_followed for line in script)

    def traits(self, block: Block) -> Traits:
        if block.training not in self._traits:
            found = Traits()
            if self.tried_widths:
                with reading(block.subgraph):
                    found = traits_of(
                        block, self._provers[block.training], self.first_lengths(block.subgraph)[-1]
                    )
            self._traits[block.training] = found
        return self._traits[block.training]

    def mixes_sequences(self, block: Block) -> bool:
        """Whether a sequence's result may depend on others of its own length."""
        if block.training not in self._mixes:
            self._mixes[block.training] = True
            with reading(block.subgraph), contextlib.suppress(Unreadable):
                if self.tried_widths:
                    _, keeps_apart = self._provers[block.training].script_of(
                        block, self.first_lengths(block.subgraph)[-1]
                    )
                    self._mixes[block.training] = not keeps_apart
        return self._mixes[block.training]

    def has_doubtful_masks(self, block: Block) -> bool:
        """Whether the Keras masks of its results may depend on the data."""
        block = dataclasses.replace(block, training=False)
        if self._doubts is None:
            self._doubts = True
            with reading(block.subgraph), contextlib.suppress(Unreadable):
                if self.tried_widths:
                    prover, script, own = self._alone(block)
                    masks = prover.alone(block, script, own).results[-len(block.subgraph.masked) :]
                    self._doubts = not all((x == 1).all() for x in masks)
        return self._doubts

    def is_constant(self, block: Block) -> bool:
        """Whether its results depend on no sequence, and on no size of the batch."""
        with reading(block.subgraph), contextlib.suppress(Unreadable):
            if self.tried_widths:
                prover, script, widest = self._alone(block)
                lengths = self.first_lengths(block.subgraph)[:1] * 2
                batch = Arrangement(block.subgraph.roots, lengths, names=[1, 2])
                trace, inputs = read(block, batch, None, script)
                alone = prover.alone(block, script, widest)
                return all(map(are_same, trace.on(inputs()).results, alone.results))
        return False

    def obstacle(self, block: Block) -> str:
        """Why no strategy is right, as the end of a sentence about the layer."""
        if not self.tried_widths:
            return "takes no example that we can make"
        lengths = self.first_lengths(block.subgraph)[-2:]
        try:
            with reading(block.subgraph):
                prover, script, _ = self._alone(block)
                traces = [prover.reading_alone(block, script, own).trace for own in lengths]
        except Unreadable as error:
            return error.reason
        op = widths.first_op_along_time(*traces)
        return f"has the op `{op}` along time" if op else "depends on the width or the padding"

    def script(self, block: Block, strategy: Strategy, demand: Demand) -> Script | None:
        """None unless the strategy is shown to be right for this batch."""
        if not self.tried_widths:
            return None
        placing = strategy.placing
        if strategy is ON_ROWS and (demand.has_spare_rows or tracing.compiles_each_op()):
            placing = Placing.WITH_SPARE_ROWS
        key, prover = (block.training, strategy, placing), self._provers[block.training]
        forms = self.forms
        try:
            if key not in self._coverages:
                self._coverages[key] = Coverage(
                    block, strategy, placing, self, prover, self.traits(block)
                )
            if (coverage := self._coverages[key]) and tracing.can_run_eagerly():
                coverage.extend(block, demand)
        except Unreadable:
            coverage = None
            if self.forms is forms:  # or the strategy may suit the corrected ones
                self._coverages[key] = None
        return coverage.script if coverage else None

    def is_outdated(self, block: Block) -> bool:
        """For code that changes its own attributes: whether it now runs other ops."""
        found = [x for key, x in self._coverages.items() if x and key[0] == block.training]
        return any(coverage.is_outdated(block) for coverage in found[:1])
