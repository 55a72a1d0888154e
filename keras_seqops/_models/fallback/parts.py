"""The stock layers inside unknown code, which follow their rules while the code around them runs.

When the code is read, its sizes show which axes of their arguments are time. A script keeps that.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras

from keras_seqops._backends import arrays, tracing
from keras_seqops._layout import Tensor
from keras_seqops._models.fallback import hooks
from keras_seqops._models.fallback.block import Block
from keras_seqops._models.fallback.forms import Lineage
from keras_seqops._models.fallback.subgraph import Subgraph
from keras_seqops._models.graph.calls import Call, StandIns, is_tensor
from keras_seqops._models.graph.overrides import fixed, overridden
from keras_seqops._models.graph.settings import describe
from keras_seqops._models.program.packing import Packing, sizes_differ, to_rows
from keras_seqops._models.program.run import Run
from keras_seqops._models.program.steps import Program, Slot, Times
from keras_seqops._models.rules.planner import Planner
from keras_seqops._models.rules.table import has_rule
from keras_seqops._overflow import Overflow

PRODUCTS = keras.layers.Dense, keras.layers.EinsumDense


class Argument(NamedTuple):
    shape: tuple[int | None, ...]
    times: tuple[tuple[int, Lineage], ...]
    is_padding: bool  # a Keras mask that is true on all real steps

    def slot(self, subgraph: Subgraph, x: Tensor) -> Slot:
        times = {axis: lineage.found(subgraph.roots) for axis, lineage in self.times}
        return Slot(self.shape, arrays.dtype(x), times=times, ones=self.is_padding)


class Line(NamedTuple):
    """One call of a stock layer."""

    layer: int
    arguments: tuple[tuple[str, Argument], ...]  # by their places in the call
    is_opaque: bool  # its rule says what it does, and its ops are not read
    is_followed: bool  # it runs by that rule


class Script(list[Line]):
    has_doubtful_masks = False  # made of the data, so that only a batch shows what they leave out


def stock_parts(subgraph: Subgraph) -> list[keras.Layer]:
    return [x for x in subgraph.layers() if has_rule(x) and x is not subgraph.call.operation]


def tensors_in(args: Any, kwargs: Any) -> dict[str, Tensor]:
    """By their places."""
    leaves = keras.tree.flatten_with_path((args, kwargs))
    return {
        ".".join(map(str, path[1:])): x
        for path, x in leaves
        if is_tensor(x) and arrays.is_tensor(x)
    }


def options_in(args: Any, kwargs: Any) -> Any:
    leaves = keras.tree.flatten_with_path((args, kwargs))
    return tuple(
        (path, describe(x))
        for path, x in leaves
        if x is not None and not (is_tensor(x) and arrays.is_tensor(x))
    )


def program_for(
    block: Block, layer: keras.Layer, slots: dict[int, Slot], args: Any, kwargs: Any
) -> Program | None:
    """`slots` has each tensor by its identity. None if the layer's rule refuses them."""
    inputs = list(slots.values())
    places = tuple(map(list(slots).index, map(id, tensors_in(args, kwargs).values())))
    forms = tuple((x.shape, x.dtype, x.ones, *x.times.items()) for x in inputs)
    key = id(layer), options_in(args, kwargs), tuple(kwargs), places, forms
    if key not in block.programs:
        args, kwargs = keras.tree.map_structure(lambda x: slots.get(id(x), x), (args, kwargs))
        block.programs[key] = _planned(layer, inputs, args, kwargs)
    return block.programs[key]


@dataclasses.dataclass
class RulesInside:
    """One run of a subgraph. If the code leaves its script, the results cannot be trusted."""

    block: Block
    script: Script
    run: Run
    is_on_rows: bool

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        parts = stock_parts(self.block.subgraph)
        self._numbers = {id(vars(layer)): i for i, layer in enumerate(parts)}
        self._lines, self.is_off_script = iter(self.script), False
        self._masks: dict[int, tuple[Tensor, Times]] = {}  # that were taken for the padding
        with hooks.handled(parts, self._handle):
            yield
        self.is_off_script |= next(self._lines, None) is not None
        if self._masks:
            counts = sum(self._left_out(*pair) for pair in self._masks.values())
            is_doubtful, name = self.script.has_doubtful_masks, self.block.subgraph.name
            self.is_off_script |= leaves_out_steps(self.run, counts, is_doubtful, name)

    def _handle(
        self, layer: keras.Layer, method: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        line, given = next(self._lines, None), tensors_in(args, kwargs)
        expected = line and (line.layer, [(name, len(x.shape)) for name, x in line.arguments])
        found = self._numbers[id(vars(layer))], [(name, len(x.shape)) for name, x in given.items()]
        self.is_off_script |= expected != found
        if line is None or self.is_off_script or not line.is_opaque:
            return method(*args, **kwargs)
        tensors, slots = {id(x): x for x in given.values()}, self._slots(line, given)
        with hooks.unhandled():
            if not line.is_followed or self._needs_no_rule(layer, slots):
                return method(*args, **kwargs)
            program = (
                None if self.is_off_script else program_for(self.block, layer, slots, args, kwargs)
            )
            if program is None:
                self.is_off_script = True
                return method(*args, **kwargs)
            return self._follow(program, list(slots.values()), list(tensors.values()))

    def _slots(self, line: Line, given: dict[str, Tensor]) -> dict[int, Slot]:
        slots: dict[int, Slot] = {}
        for name, argument in line.arguments:
            x = given[name]
            slot = slots.setdefault(id(x), argument.slot(self.block.subgraph, x))
            widths = [(x.shape[axis], self._width(self.run[t])) for axis, t in slot.times.items()]
            self.is_off_script |= any(sizes_differ(*pair) for pair in widths)
            is_by_key = name == "attention_mask" and slot.is_packed and not self.is_off_script
            if is_by_key and self.run[slot.timeline].is_full:
                left_out = tracing.host_values(self._left_out(x, slot.times), wait=False)
                slot.ones = left_out is not None and not left_out.any()
        return slots

    def _needs_no_rule(self, layer: keras.Layer, slots: dict[int, Slot]) -> bool:
        """A batch without padding gains nothing by packing for a product."""
        packings = [self.run[t] for x in slots.values() for t in x.times.values()]
        is_dense = all(packing.is_full and not packing.is_sparse for packing in packings)
        return is_dense and isinstance(layer, PRODUCTS)

    def _width(self, packing: Packing) -> Any:
        return packing.row_shape[1] if self.is_on_rows else packing.width

    def _left_out(self, mask: Tensor, times: Times) -> Tensor:
        ((axis, timeline),) = times.items()
        rows = to_rows(mask if self.is_on_rows else self.run.packed(mask, times), axis)
        rows = arrays.reshape(arrays.cast(rows, "int32"), (arrays.shape(rows)[0], -1))
        return self.run[timeline].count(arrays.equal(arrays.extreme(rows, 1, "min"), 0))

    def _follow(self, program: Program, slots: list[Slot], tensors: list[Tensor]) -> Any:
        run, given = self.run, []
        for slot, x in zip(slots, tensors, strict=True):
            if slot.ones and slot.rank == 2:
                self._masks.setdefault(id(x), (x, slot.times))
            given.append(
                arrays.alias(x) if self.is_on_rows or not slot.times else run.packed(x, slot.times)
            )
        outputs, results = keras.tree.flatten(program.outputs), []
        for slot, x in zip(outputs, program(run, given), strict=True):
            if self.is_on_rows:
                x = run[slot.timeline].made_safe(x, slot.axis) if slot.is_packed else x
            results.append(x if self.is_on_rows else run.padded(x, slot.times))
        return keras.tree.pack_sequence_as(program.outputs, results)


def leaves_out_steps(run: Run, counts: Tensor, is_doubtful: bool, name: str) -> bool:
    """Of a mask, with these `counts` by sequence. If the host cannot tell, such a one gives NaN.

    Only a mask that reading has left in doubt is worth a wait for the device.
    """
    known = tracing.eager_counts(counts) if is_doubtful else tracing.host_values(counts, wait=False)
    if known is None:
        run.limit(counts, 0, Overflow.MASKED, where=name)
    return known is not None and bool(known.any())


def _planned(layer: keras.Layer, inputs: list[Slot], args: Any, kwargs: Any) -> Program | None:
    """The call around this one adds the loss of an activity regularizer."""
    with hooks.unhandled(), tracing.outside_traces():
        # keras-hub passes `cache=None`, which the rule for its shapes does not take.
        given = {name: x for name, x in kwargs.items() if x is not None}
        call = Call(overridden(layer, activity_regularizer=fixed(None)), tuple(args), given)
        call.outputs = StandIns.of(call).outputs()
        planner = Planner(kwargs.get("training"))
        outputs = planner.call(call)
    return None if planner.refused else Program(inputs, planner.steps, outputs)
