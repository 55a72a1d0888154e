"""The stock layers inside unknown code, which follow their rules while the code around them runs.

A probe has sizes that show which axes of their arguments are time. It writes that in a script.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras

from keras_seqops._backends import arrays, tracing
from keras_seqops._layout import Tensor
from keras_seqops._models.fallback import hooks
from keras_seqops._models.fallback.forms import Lineage
from keras_seqops._models.fallback.region import Region
from keras_seqops._models.graph.calls import Call, StandIns, is_tensor
from keras_seqops._models.graph.flag import current_flag
from keras_seqops._models.graph.settings import describe
from keras_seqops._models.graph.twins import fixed, twin
from keras_seqops._models.program.builder import Direct
from keras_seqops._models.program.frames import Frame, Run, sizes_differ, to_rows
from keras_seqops._models.program.steps import Program, Slot, Times
from keras_seqops._models.rules.planner import Planner
from keras_seqops._models.rules.recurrent import has_batch_statistics
from keras_seqops._models.rules.table import has_rule
from keras_seqops._overflow import Overflow

_PRODUCTS = keras.layers.Dense, keras.layers.EinsumDense
_LOOKUPS = keras.layers.Embedding, keras.layers.Masking


class _Argument(NamedTuple):
    shape: tuple[int | None, ...]
    times: tuple[tuple[int, Lineage], ...]
    is_padding: bool  # a Keras mask that was true on all real steps


class _Line(NamedTuple):
    layer: int
    arguments: tuple[_Argument, ...]


@dataclasses.dataclass
class Script:
    lines: list[_Line] = dataclasses.field(default_factory=list)
    is_written: bool = False


def stock_parts(region: Region) -> list[keras.Layer]:
    return [x for x in region.layers() if has_rule(x) and x is not region.call.operation]


def without_noise(layer: keras.Layer, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """In a probe, stock layers run as for inference: we know what they do in training."""
    if not kwargs.get("training"):
        return method(*args, **kwargs)
    results = method(*args, **{**kwargs, "training": False})
    current_flag(training=True)
    return results


@dataclasses.dataclass
class Play:
    """One run of a region. If the code leaves its script, the results cannot be trusted."""

    region: Region
    script: Script
    programs: dict[Any, Program | None]  # kept from run to run
    run: Run
    is_on_rows: bool
    is_probe: bool
    trusts_masks: bool = False  # attention whose mask differs by query has the padding in it

    @contextlib.contextmanager
    def directed(self) -> Iterator[None]:
        parts = stock_parts(self.region)
        self._numbers = {id(layer): i for i, layer in enumerate(parts)}
        self.timelines = list(self.region.timelines)
        self._position, self.is_off_script = 0, False
        with hooks.handled(parts, self._handle):
            yield
        self.is_off_script |= self._position != len(self.script.lines)
        self.script.is_written = True

    def _handle(
        self, layer: keras.Layer, method: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        leaves = keras.tree.flatten((args, kwargs))
        tensors = list({id(x): x for x in leaves if is_tensor(x) and arrays.is_tensor(x)}.values())
        masks = {
            id(x): name
            for name in kwargs
            if "mask" in name
            for x in keras.tree.flatten(kwargs[name])
        }
        if not self.script.is_written:
            arguments = tuple(self._read(x, id(x) in masks) for x in tensors)
            self.script.lines.append(_Line(self._numbers[id(layer)], arguments))
        slots = self._next_slots(layer, tensors, masks)
        program = slots and self._program(layer, slots, args, kwargs, bool(self.is_probe))
        if slots is not None and kwargs.get("training") and has_batch_statistics(layer):
            # A probe runs it for inference, and so would not see the padding in its statistics.
            x = next(iter(slots.values()))
            is_plain = not x.times and x.shape[0] is None and None not in x.shape[1:]
            self.is_off_script |= not (is_plain or self._program(layer, slots, args, kwargs, False))
        if not program:
            return (without_noise if self.is_probe else _proceed)(layer, method, args, kwargs)
        assert slots is not None
        with hooks.unhandled():
            results = self._follow(layer, program, list(slots.values()), tensors)
        if self.is_probe and kwargs.get("training"):
            current_flag(training=True)
        return results

    def _read(self, x: Tensor, is_mask: bool) -> _Argument:
        shape, times = tuple(x.shape), {}
        for axis, size in list(enumerate(shape))[1:]:
            matches = (t for t in self.timelines if self._sizes(self.run[t])[1] == size)
            if timeline := next(matches, None):
                times[axis] = timeline
        batch = self.run[self.timelines[0]].batch
        free = {*times, 0} if shape[:1] == (batch,) else set(times)
        if any(self._sizes(self.run[timeline])[0] != shape[0] for timeline in times.values()):
            times = {}
        free |= {0} if times else set()
        self.is_off_script |= self.is_on_rows and len(times) > 1
        lineages = tuple((axis, Lineage.of(t, self.region.roots)) for axis, t in times.items())
        is_padding = is_mask and len(shape) == 2 and self._is_all_true(x, times) is not False
        general = tuple(None if axis in free else size for axis, size in enumerate(shape))
        return _Argument(general, lineages, is_padding)

    def _sizes(self, frame: Frame) -> tuple[Any, Any]:
        """Of the batch and time axes."""
        return frame.row_shape if self.is_on_rows else (frame.batch, frame.width)

    def _is_all_true(self, mask: Tensor, times: Times) -> bool | None:
        """None in a trace, where `_require_all_true` checks it later."""
        if len(times) != 1:
            return False
        known = tracing.eager_counts(self._left_out(mask, times))
        return None if known is None else not known.any()

    def _left_out(self, mask: Tensor, times: Times) -> Tensor:
        ((axis, timeline),) = times.items()
        rows = to_rows(mask if self.is_on_rows else self.run.packed(mask, times), axis)
        rows = arrays.reshape(arrays.cast(rows, "int32"), (arrays.shape(rows)[0], -1))
        return self.run[timeline].count(arrays.equal(arrays.extreme(rows, 1, "min"), 0))

    def _next_slots(self, layer: Any, tensors: list[Tensor], masks: dict[int, str]) -> Any:
        """By the identity of each tensor, or None."""
        lines = self.script.lines[self._position : self._position + 1]
        self._position += 1
        expected = [(line.layer, [len(x.shape) for x in line.arguments]) for line in lines]
        found = self._numbers[id(layer)], [len(x.shape) for x in tensors]
        self.is_off_script |= expected != [found]
        if self.is_off_script:
            return None
        slots = {}
        for x, (shape, lineages, is_padding) in zip(tensors, lines[0].arguments, strict=True):
            times = {axis: lineage.found(self.region.roots) for axis, lineage in lineages}
            if any(sizes_differ(x.shape[a], self._sizes(self.run[t])[1]) for a, t in times.items()):
                self.is_off_script = True
                return None
            if masks.get(id(x)) == "attention_mask" and self.run[self.timelines[0]].is_full:
                is_padding = bool(self._is_all_true(x, times))
            slots[id(x)] = Slot(shape, arrays.dtype(x), times=times, ones=is_padding)
        return slots

    def _program(
        self, layer: Any, slots: dict[int, Slot], args: Any, kwargs: Any, calm: bool
    ) -> Program | None:
        """None where the layer may as well run as it is."""
        inputs = list(slots.values())
        if isinstance(layer, _LOOKUPS) or not any(x.times for x in inputs):
            return None
        if self.trusts_masks and any(len(x.times) > 1 for x in inputs):
            return None
        args, kwargs = keras.tree.map_structure(lambda x: slots.get(id(x), x), (args, kwargs))
        kwargs = {**kwargs, "training": False} if calm and kwargs.get("training") else kwargs
        options = describe(
            [x for x in keras.tree.flatten((args, kwargs)) if not isinstance(x, Slot)]
        )
        key = (
            id(layer),
            options,
            tuple(kwargs),
            *((x.shape, x.dtype, x.ones, *x.times.items()) for x in inputs),
        )
        if key not in self.programs:
            self.programs[key] = _planned(layer, inputs, args, kwargs)
        program = self.programs[key]
        if program is None or not all(isinstance(step.function, Direct) for step in program.steps):
            return program
        # It works step by step. Packing for it pays only around a product.
        saves = isinstance(layer, _PRODUCTS) and self.run[inputs[0].timeline].is_sparse
        is_padded = not self.is_on_rows and inputs[0].is_packed
        return program if is_padded and (saves or layer.activity_regularizer) else None

    def _follow(
        self, layer: Any, program: Program, slots: list[Slot], tensors: list[Tensor]
    ) -> Any:
        run, given = self.run, []
        for slot, x in zip(slots, tensors, strict=True):
            if slot.ones and slot.rank == 2:
                self._require_all_true(layer, x, slot.times)
            given.append(
                arrays.alias(x) if self.is_on_rows or not slot.times else run.packed(x, slot.times)
            )
        outputs, results = keras.tree.flatten(program.outputs), []
        for slot, x in zip(outputs, program(run, given), strict=True):
            self.timelines += [
                t
                for t in slot.times.values()
                if t.root in self.region.roots and t not in self.timelines
            ]
            if self.is_on_rows:
                self.is_off_script |= len(slot.times) > 1
                x = run[slot.timeline].made_safe(x, slot.axis) if slot.is_packed else x
            results.append(x if self.is_on_rows else run.padded(x, slot.times))
        return keras.tree.pack_sequence_as(program.outputs, results)

    def _require_all_true(self, layer: Any, mask: Tensor, times: Times) -> None:
        left_out = self._left_out(mask, times)
        known = tracing.eager_counts(left_out)
        if known is None:
            self.run.limit(left_out, 0, Overflow.MASKED, where=layer.name)
        else:
            self.is_off_script |= bool(known.any())


def _proceed(layer: keras.Layer, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return method(*args, **kwargs)


def _planned(layer: keras.Layer, inputs: list[Slot], args: Any, kwargs: Any) -> Program | None:
    """The call around this one adds the loss of an activity regularizer."""
    with hooks.unhandled(), tracing.outside_traces():
        # keras-hub passes `cache=None`, which the rule for its shapes does not take.
        given = {name: x for name, x in kwargs.items() if x is not None}
        call = Call(twin(layer, activity_regularizer=fixed(None)), tuple(args), given)
        call.outputs = StandIns.of(call).outputs()
        planner = Planner(kwargs.get("training"))
        outputs = planner.call(call)
    return None if planner.refused else Program(inputs, planner.steps, outputs)
