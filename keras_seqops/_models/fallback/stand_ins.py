"""While code is read, a stock layer with a rule is one op: a function of each sequence."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import keras
import numpy as np

from keras_seqops._backends import tracing
from keras_seqops._backends.base import Reader
from keras_seqops._layout import Tensor
from keras_seqops._models.fallback import hooks
from keras_seqops._models.fallback.arrangement import Arrangement, Placing
from keras_seqops._models.fallback.block import Block
from keras_seqops._models.fallback.forms import Lineage
from keras_seqops._models.fallback.parts import (
    PRODUCTS,
    Argument,
    Line,
    Script,
    options_in,
    program_for,
    stock_parts,
    tensors_in,
)
from keras_seqops._models.program.builder import Direct
from keras_seqops._models.program.steps import Program, Slot
from keras_seqops._models.rules.recurrent import has_batch_statistics
from keras_seqops._symbols import field, mixing
from keras_seqops._symbols.elementwise import apply
from keras_seqops._symbols.field import Symbols, Unreadable
from keras_seqops._symbols.trace import Meaning

_LOOKUPS = keras.layers.Embedding, keras.layers.Masking


@dataclasses.dataclass
class StandIns:
    """It writes the script if that is None, and otherwise goes by it."""

    block: Block
    reader: Reader
    arrangement: Arrangement
    script: Script | None
    follows_rules: bool = True
    trusts_masks: bool = False  # attention whose mask differs by query has the padding in it

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        parts = stock_parts(self.block.subgraph)
        self._numbers = {id(vars(layer)): i for i, layer in enumerate(parts)}
        self.timelines, self.lines = list(self.block.subgraph.timelines), Script()
        with hooks.handled(parts, self._handle):
            yield

    def _handle(
        self, layer: keras.Layer, method: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        given, number = tensors_in(args, kwargs), self._numbers[id(vars(layer))]
        with self.reader.paused():
            if self.script is None:
                line = self._written(number, layer, args, kwargs)
            else:
                line = next(iter(self.script[len(self.lines) :]), Line(-1, (), False, False))
            self.lines.append(line)
            if line.layer != number or not given.keys() <= dict(line.arguments).keys():
                raise Unreadable("calls other layers for other batches")
            if line.is_opaque:
                return self._stand_in(line, layer, args, kwargs)
        return method(*args, **kwargs)

    def _written(self, number: int, layer: keras.Layer, args: Any, kwargs: Any) -> Line:
        given = tensors_in(args, kwargs)
        arguments = tuple((name, self._argument(name, x)) for name, x in given.items())
        line = Line(number, arguments, is_opaque=False, is_followed=False)
        slots = self._slots(line, given)
        inputs, is_packed = list(slots.values()), self.arrangement.is_packed
        has_pairs = any(len(x.times) > 1 for x in inputs)
        if is_packed and has_pairs:
            raise Unreadable("relates each step to each other")
        if not any(x.times for x in inputs):
            # Statistics over whole sequences are the stock model's.
            is_plain = all(x.shape[:1] == (None,) for x in inputs)
            return line._replace(
                is_opaque=is_plain and isinstance(layer, keras.layers.BatchNormalization)
            )
        may_follow = self.follows_rules and not (self.trusts_masks and has_pairs)
        if isinstance(layer, _LOOKUPS) or not (may_follow or isinstance(layer, PRODUCTS)):
            return line
        program = program_for(self.block, layer, slots, args, kwargs)
        if program is None:
            return line
        if not _is_stepwise(program):
            if may_follow:
                hooks.require_one_run()
            return line._replace(is_opaque=may_follow, is_followed=may_follow)
        # Packing pays only around a product.
        matters = inputs[0].is_packed and bool(
            isinstance(layer, PRODUCTS) or layer.activity_regularizer
        )
        is_followed = matters and may_follow and not is_packed and not tracing.may_run_again()
        return line._replace(is_opaque=matters and len(inputs) == 1, is_followed=is_followed)

    def _argument(self, name: str, x: Tensor) -> Argument:
        shape, times = tuple(x.shape), {}
        # Where time has a size of 1, other axes may have that too.
        is_first = self.arrangement.placing is Placing.AS_BATCH
        for axis in range(1, len(shape))[: 1 if is_first else None]:
            for timeline in self.timelines[::-1]:
                if self.arrangement.shape(timeline) == (shape[0], shape[axis]):
                    times[axis] = Lineage.of(timeline, self.block.subgraph.roots)
        is_batched = times or shape[:1] == (len(self.arrangement.sequences),)
        free = {0, *times} if is_batched else ()
        general = tuple(None if axis in free else size for axis, size in enumerate(shape))
        return Argument(
            general, tuple(times.items()), "mask" in name and len(shape) == 2 and bool(times)
        )

    def _slots(self, line: Line, given: dict[str, Tensor]) -> dict[int, Slot]:
        arguments = dict(line.arguments)
        return {id(x): arguments[name].slot(self.block.subgraph, x) for name, x in given.items()}

    def _stand_in(self, line: Line, layer: keras.Layer, args: Any, kwargs: Any) -> Any:
        given = tensors_in(args, kwargs)
        by_identity = self._slots(line, given)
        slots = {name: by_identity[id(x)] for name, x in given.items()}
        if any(x.times for x in slots.values()):
            program = program_for(self.block, layer, by_identity, args, kwargs)
            if program is None:
                raise Unreadable("calls a layer in a strategy that its rule does not cover")
            structure, is_stepwise = program.outputs, _is_stepwise(program)
        else:
            structure, is_stepwise = next(iter(slots.values())), False
        outputs = keras.tree.flatten(structure)
        for x in outputs:
            self.timelines += [t for t in x.times.values() if t not in self.timelines]
            if self.arrangement.is_packed and len(x.times) > 1:
                raise Unreadable("relates each step to each other")
        name = line.layer, options_in(args, {**kwargs, "training": bool(kwargs.get("training"))})
        is_stepwise &= not (kwargs.get("training") and has_batch_statistics(layer))
        has_zeros = line.is_followed and not self.arrangement.is_packed
        meaning = functools.partial(self._results, name, slots, outputs, is_stepwise, has_zeros)
        specs = [(self._shape(x), x.dtype) for x in outputs]
        results = self.reader.opaque(
            type(layer).__name__, Meaning(meaning), list(given.values()), specs
        )
        return keras.tree.pack_sequence_as(structure, results)

    def _shape(self, slot: Slot) -> tuple[int, ...]:
        sizes = self.arrangement.sizes(slot.times)
        shape = tuple(sizes.get(axis, n or 0) for axis, n in enumerate(slot.shape))
        if 0 in shape:
            raise Unreadable("calls a layer whose result has no known size")
        return shape

    def _results(
        self,
        name: Hashable,
        slots: dict[str, Slot],
        outputs: list[Slot],
        is_stepwise: bool,
        has_zeros: bool,
        *given: Symbols,
    ) -> list[Symbols]:
        arrangement, parts = self.arrangement, []
        for i in range(len(arrangement.sequences)):
            total: Any = field.fresh(name, ())
            for (place, slot), whole in zip(slots.items(), given, strict=True):
                x = arrangement.part(whole, slot.times, i) if slot.shape[:1] == (None,) else whole
                if "mask" in place and self._only_marks_padding(slot, x):
                    continue
                kept = slot.times if is_stepwise else ()
                x = mixing.folded(x, [axis for axis in range(x.ndim) if axis not in kept])
                total = apply(place, total, x.ravel())
            parts.append([self._result((name, k), y, i, total) for k, y in enumerate(outputs)])
        return [
            arrangement.joined(own, y.times, 0 if has_zeros else field.fresh("padding", ()))
            for y, *own in zip(outputs, *parts, strict=True)
        ]

    def _only_marks_padding(self, slot: Slot, mask: Symbols) -> bool:
        """Where a layer inside made it of the data, each batch checks that."""
        if (mask == 1).all():
            return True
        if slot.ones and not self.block.subgraph.masks_itself:
            raise Unreadable("hands a layer a mask that may leave out real steps")
        (self.lines if self.script is None else self.script).has_doubtful_masks |= slot.ones
        return slot.ones

    def _result(self, name: Hashable, slot: Slot, i: int, total: Symbols) -> Symbols:
        """`total` has one symbol for the sequence, or one for each step."""
        sizes = {0: 1} | {a: self.arrangement.lengths(t)[i] for a, t in slot.times.items()}
        shape = [sizes.get(axis, n or 0) for axis, n in enumerate(slot.shape)]
        if total.size == 1:
            return apply("part", total.reshape(()), field.weights(name, shape))
        features = field.weights(name, [1 if a in slot.times else n for a, n in enumerate(shape)])
        return apply(
            "part", np.expand_dims(total, [a for a in range(slot.rank) if a != slot.axis]), features
        )


def _is_stepwise(program: Program) -> bool:
    return all(isinstance(step.function, Direct) for step in program.steps)
