"""The strategies to run unknown code on a whole batch at once. Each is right only for some code."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from keras_seqops._backends import arrays
from keras_seqops._layout import Layout, Tensor
from keras_seqops._models import private
from keras_seqops._models.fallback import packed_attention, side_by_side
from keras_seqops._models.fallback.arrangement import Placing
from keras_seqops._models.fallback.block import Block
from keras_seqops._models.fallback.inlining import graph_of, holds_code, inline, inside
from keras_seqops._models.fallback.parts import RulesInside, Script
from keras_seqops._models.fallback.scopes import Isolated
from keras_seqops._models.fallback.subgraph import Subgraph
from keras_seqops._models.graph.calls import values_in
from keras_seqops._models.program.packing import Packing, moved_axis, sizes_differ
from keras_seqops._models.program.run import Run
from keras_seqops._models.program.steps import Program, Slot
from keras_seqops._models.program.timelines import Timeline
from keras_seqops._models.rules.planner import Planner
from keras_seqops._models.rules.recurrent import has_batch_statistics
from keras_seqops._primitives.attention.plan import Options

# Operands and results have the form of their slots. None says that the batch does not suit it.
Function = Callable[["Strategy", Block, Run, Sequence[Tensor], Script], list[Tensor] | None]


class Strategy(NamedTuple):
    how: str
    why: str
    function: Function
    applies: Callable[[Block], bool] = lambda _: True
    placing: Placing = Placing.PADDED
    follows_rules: bool = True  # the stock layers inside do
    has_stock_padding: bool = False  # in masks; features repeat a real step. Otherwise all is 0
    gives_masks: bool = False  # Keras masks, also where the stock model would give none
    is_inlined: bool = False  # it runs the graph of the code, and not the code
    attention: Options | None = None  # which it does in place of the code's


def _suits_rules(block: Block) -> bool:
    """The backward pass of a rematerialized layer would run the code again, without us."""
    return not any(map(private.rematerializes, block.subgraph.layers()))


def _suits_rows(block: Block) -> bool:
    every = [*(x.times for x in block.subgraph.operands), *filter(None, block.times)]
    return _suits_rules(block) and not block.irregular and all(len(times) < 2 for times in every)


def _keeps_one_time_axis(block: Block) -> bool:
    subgraph = block.subgraph
    every = [*(x.times for x in subgraph.operands), *block.times]
    has_statistics = block.training and any(map(has_batch_statistics, subgraph.layers()))
    has_one_axis = all(times and list(times.values()) == subgraph.timelines[:1] for times in every)
    return has_one_axis and _suits_rules(block) and not has_statistics


def _on_rows(_: Strategy, block: Block, run: Run, tensors: Sequence[Tensor], script: Script) -> Any:
    subgraph, packing = block.subgraph, run[block.subgraph.timelines[0]]
    tensors = [
        run[slot.timeline].made_safe(x, slot.axis) if slot.times else x
        for slot, x in zip(subgraph.operands, tensors, strict=True)
    ]
    rules = RulesInside(block, script, run, is_on_rows=True)
    with rules.applied():
        results = subgraph(tensors)
    for x, times in zip(results, block.times, strict=True):
        sizes = {0: packing.batch} if times == {} else {}
        for axis, timeline in (times or {}).items():
            sizes[0], sizes[axis] = run[timeline].row_shape
        if any(sizes_differ(x.shape[axis], size) for axis, size in sizes.items()):
            return None
    return None if rules.is_off_script else list(map(arrays.alias, results))


def _padded(
    strategy: Strategy, block: Block, run: Run, tensors: Sequence[Tensor], script: Script
) -> Any:
    subgraph, first = block.subgraph, block.subgraph.timelines[0]
    inner = run.cropped(subgraph.timelines) if run[first].is_full else run.viewed()
    layouts = {timeline: inner[timeline].at_the_end() for timeline in subgraph.timelines}
    given = padded_operands(block, inner, tensors, layouts, not strategy.has_stock_padding)
    rules = RulesInside(block, script, inner, is_on_rows=False)
    with rules.applied() if strategy.follows_rules else contextlib.nullcontext():
        results = subgraph(given, keras_masks(subgraph, inner, layouts, strategy))
    if strategy.follows_rules and rules.is_off_script:
        return None
    for x, times in zip(results, block.times, strict=True):
        known = [(a, t) for a, t in (times or {}).items() if t not in block.irregular.values()]
        if any(sizes_differ(x.shape[axis], inner[timeline].width) for axis, timeline in known):
            return None
    run.invalidate(inner.invalid)
    # A cut at some number of steps is the commonest cause of such lengths.
    block.start_irregular(run, results, lambda _, width: run[first].cut_at(width))
    return block.packed(run, results)


def can_inline(block: Block) -> bool:
    subgraph, call = block.subgraph, block.subgraph.call
    is_simple = (
        subgraph.calls == [call] and subgraph.operands == call.inputs and None not in block.times
    )
    return is_simple and holds_code(call.operation)


def _has_rules_inside(block: Block) -> bool:
    with Isolated(block.subgraph.layers()):
        return can_inline(block) and plan_inlined(block) is not None


def _inlined(_: Strategy, block: Block, run: Run, tensors: Sequence[Tensor], __: Script) -> Any:
    program = plan_inlined(block)
    return None if program is None else run_inlined(block, program, run, tensors)


def plan_inlined(block: Block) -> Program | None:
    """None unless each op inside has a rule."""
    subgraph, call = block.subgraph, block.subgraph.call
    if (graph := graph_of(call)) is None:
        return None
    planner = Planner(block.training, inline)
    outputs = values_in(inside(planner, call, graph))
    outputs += [
        planner.keras_mask(dataclasses.replace(outputs[i], has_holes=False))
        for i in subgraph.masked
    ]
    return None if planner.refused else Program(call.inputs, planner.steps, outputs)


def run_inlined(block: Block, program: Program, run: Run, tensors: Sequence[Tensor]) -> Any:
    results = []
    for slot, x, times in zip(program.outputs, program(run, tensors), block.times, strict=True):
        if list(slot.times) != list(times or ()):
            return None
        for axis, timeline in (times or {}).items():
            if timeline in block.irregular.values():
                run.packings[timeline] = run[slot.times[axis]]
        results.append(
            x if slot.times == times else run.packed(run.padded(x, slot.times), times or {})
        )
    return results


ON_ROWS = Strategy("packed", "keeps its steps apart", _on_rows, _suits_rows, Placing.PACKED)
PACKED_ATTENTION = Strategy(
    "packed",
    "mixes steps only by attention, which runs on packed rows",
    lambda own, block, run, x, _: (
        own.attention and packed_attention.run(own.attention, block, run, x)
    ),
    _keeps_one_time_axis,
    Placing.AS_BATCH,
    follows_rules=False,
)
SIDE_BY_SIDE = Strategy(
    "packed",
    "is right with several sequences in a row",
    lambda _, block, run, tensors, __: side_by_side.run(block, run, tensors),
    lambda block: _keeps_one_time_axis(block) and side_by_side.has_masks(block.subgraph),
    Placing.SIDE_BY_SIDE,
    follows_rules=False,
)
WITH_ZEROS = Strategy("padded", "ignores zeros at the end", _padded, _suits_rules, gives_masks=True)
WITH_STOCK_PADDING = Strategy(
    "padded", "ignores padding at the end", _padded, _suits_rules, has_stock_padding=True
)
UNTOUCHED = WITH_STOCK_PADDING._replace(applies=lambda _: True, follows_rules=False)
INLINED = Strategy(
    "packed", "has a rule for each op inside", _inlined, _has_rules_inside, is_inlined=True
)


def from_the_fastest(attention: Sequence[Options], is_traced: bool) -> Iterator[Strategy]:
    yield ON_ROWS
    for options in attention:
        yield PACKED_ATTENTION._replace(attention=options)
    yield from (SIDE_BY_SIDE, WITH_ZEROS, WITH_STOCK_PADDING, UNTOUCHED)
    if is_traced:
        yield INLINED


def as_stock(
    block: Block, run: Run, tensors: Sequence[Tensor], inputs: Sequence[Tensor]
) -> list[Tensor]:
    """With the steps in their places and the stock model's padding, so as right as that model.

    `inputs` has, for each operand that is an input of the model, the tensor as it was given.
    """
    subgraph = block.subgraph
    layouts = {t: _places(run[t]) for t in subgraph.timelines}
    ours = padded_operands(block, run, tensors, layouts, with_zeros=block.sample is None)
    given = [x if own is None else own for x, own in zip(ours, inputs, strict=True)]
    results = subgraph(given, keras_masks(subgraph, run, layouts))
    return from_places(block, run, results, layouts)


def at_full_width(block: Block, run: Run, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Padded at the end with zeros, for code that takes one width only."""
    layouts = {timeline: run[timeline].at_the_end() for timeline in block.subgraph.timelines}
    given = padded_operands(block, run, tensors, layouts, with_zeros=True)
    results = block.subgraph(given, keras_masks(block.subgraph, run, layouts))
    return from_places(block, run, results, {})


def from_places(
    block: Block, run: Run, results: list[Tensor], layouts: dict[Timeline, Layout]
) -> list[Tensor]:
    has_steps = arrays.as_index(run[block.subgraph.timelines[0]].lengths > 0)
    block.start_irregular(run, results, lambda _, width: has_steps * arrays.as_index(width))
    packed = []
    for x, times in zip(results, block.times, strict=True):
        for axis, timeline in (times or {}).items():
            if timeline in layouts:
                x = run[timeline].moved(x, axis, layouts[timeline], run[timeline].at_the_end())
        packed.append(run.packed(arrays.alias(x), times or {}))
    return packed


def padded_operands(
    block: Block,
    run: Run,
    tensors: Sequence[Tensor],
    layouts: dict[Timeline, Layout],
    with_zeros: bool,
) -> list[Tensor]:
    results = []
    for i, (slot, x) in enumerate(zip(block.subgraph.operands, tensors, strict=True)):
        if slot.is_packed:
            x = run[slot.timeline].unpack(x, slot.axis, layouts[slot.timeline])
        for axis, timeline in () if slot.is_packed else slot.times.items():
            packing = run[timeline]
            x = packing.moved(
                packing.fitted(x, axis), axis, packing.at_the_end(), layouts[timeline]
            )
        for axis, timeline in () if with_zeros or block.sample is None else slot.times.items():
            assert block.sample is not None
            packing = run[timeline]
            x = moved_axis(x, axis, 1)
            given = block.sample.filler(slot, i, axis)
            if given is None:  # a real step keeps a root or a logarithm finite
                filler = arrays.select(packing.lengths > 0, arrays.stop_gradient(x[:, :1]), 0.5)
            else:
                filler = moved_axis(arrays.cast(arrays.convert(given), arrays.dtype(x)), axis, 1)
            x = moved_axis(arrays.select(packing.mask(layouts[timeline]), x, filler), 1, axis)
        results.append(x)
    return results


def masked_slots(subgraph: Subgraph, strategy: Strategy | None) -> list[Slot]:
    """The operands that get a Keras mask of the padding."""
    if strategy and strategy.placing in (Placing.PACKED, Placing.AS_BATCH):
        return []
    to_all = strategy is not None and strategy.gives_masks and "mask" in subgraph.call.parameters
    return [
        x
        for x in subgraph.data
        if list(x.times) == [1] and (x.mask_rank or (to_all and x.rank > 2))
    ]


def keras_masks(
    subgraph: Subgraph, run: Run, layouts: dict[Timeline, Layout], strategy: Strategy | None = None
) -> dict[Slot, Tensor]:
    return {x: run[x.timeline].mask(layouts[x.timeline]) for x in masked_slots(subgraph, strategy)}


def _places(packing: Packing) -> Layout:
    is_padded = packing.places is not None and len(packing.places.shape) == 2
    return packing.places if is_padded and packing.places else packing.at_the_end()
