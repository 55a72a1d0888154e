"""Plans the recordings of a block. Rules take what they can, and the rest becomes nodes."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_seqops._backends import arrays, loops
from keras_seqops._backends.base.loops import Tensors
from keras_seqops._layout import Tensor
from keras_seqops._models.graph.calls import Call, Value, values_in
from keras_seqops._models.keras_versions import masked_query_averages
from keras_seqops._models.program.packing import moved_axis
from keras_seqops._models.program.steps import Slot
from keras_seqops._models.rules import windows
from keras_seqops._models.rules.table import Refusal
from keras_seqops._models.streaming.attention import attended
from keras_seqops._models.streaming.chunked import StreamPlanner, Unstreamable
from keras_seqops._models.streaming.chunks import StreamRun, chunk_of
from keras_seqops._models.streaming.inlined import nodes
from keras_seqops._models.streaming.inlined.bounds import Bounds
from keras_seqops._models.streaming.inlined.evaluation import Evaluation
from keras_seqops._models.streaming.inlined.expressions import Expression, as_slot, value_of
from keras_seqops._models.streaming.inlined.merging import Merger, kind_of
from keras_seqops._models.streaming.inlined.nodes import Axis, Node, Side
from keras_seqops._models.streaming.inlined.recording import Recording, Source
from keras_seqops._primitives.attention.plan import Options
from keras_seqops._stock import Layer

_CONVOLUTIONS = "Conv", "DepthwiseConv", "SeparableConv"
# Stock layers that may take a tensor without a batch axis, or with two time axes.
_ON_NODES = {"Embedding", "Dense", "Activation", "ReLU", "Dropout", "Identity", "Softmax"}
_ON_NODES |= {"LayerNormalization", "RMSNormalization", "Permute", "Reshape", "WithMask"}


class Inlining:
    def __init__(
        self, plan: StreamPlanner, merger: Merger, recordings: Sequence[Recording]
    ) -> None:
        self._plan, self._merger, self._recordings = plan, merger, recordings
        self._nodes: dict[Value, Node] = {}  # by the values of the first recording
        self._clocks: dict[Any, Any] = {}  # by the length of a node

    def planned(self, inputs: list[Slot]) -> list[Slot]:
        every = self._recordings
        for slot, *given in zip(inputs, *(own.inputs for own in every), strict=True):
            self._add(given, slot)
        kinds = [[kind_of(call.operation) for call in own.calls] for own in every]
        if any(own != kinds[0] for own in kinds):
            raise Unstreamable("runs other ops at another length")
        for calls in zip(*(own.calls for own in every), strict=True):
            results = zip(*(values_in(call.outputs) for call in calls), strict=True)
            for values, result in zip(results, self._results(calls), strict=True):
                self._add(values, result)
        for mask in values_in(every[0].masks):
            if self._nodes[mask].kind == "Packed" and mask.rank == 2:
                self._plan.require_unmasked(self._nodes[mask].content, "stream")
        slots = [x and self._slot(self._nodes[x]) for x in every[0].results]
        if self._merger.limit is not None:
            self._plan.require_positions(
                next(iter(self._clocks.values())), self._merger.limit, "stream"
            )
        return slots

    def _add(self, values: Sequence[Value], x: Slot | Node) -> None:
        if isinstance(x, Node) and x.has_data and "Carry" not in x.sources and _is_regular(x.axes):
            x = self._slot(x)
        if isinstance(x, Slot):
            like = self._merger.like(values)
            if list(x.times) != like.times:
                raise Unstreamable("takes time for another axis")
            x.mask_rank = x.mask_rank or min(values[0].mask_rank, 2)
            if x.times:
                self._clocks.setdefault(like.length, x.timeline)
            x = dataclasses.replace(like, kind="Packed" if x.times else "Plain", content=x)
        self._nodes[values[0]] = x

    def _slot(self, node: Node) -> Slot:
        axes = node.axes if node.has_lead else (1, *node.axes)
        if not _is_regular((Axis.BATCH, *(n for n in axes[1:] if n is not Axis.MEMORY))) or (
            not node.times and Axis.BATCH not in node.axes
        ):
            raise Unstreamable("hands on a tensor that is no batch of steps")
        if node.times and node.length not in self._clocks:
            raise Unstreamable("makes another number of steps than it takes")
        if not node.times and not node.has_data:
            return self._for_each_stream(node)
        return as_slot(self._plan, node, self._clocks.get(node.length))

    def _for_each_stream(self, node: Node) -> Slot:
        clock = next(iter(self._clocks.values()))
        return self._plan.each_step(
            lambda run: Evaluation(batch=chunk_of(run, clock).batch).flat(node), like=value_of(node)
        )

    def _results(self, calls: Sequence[Call]) -> Sequence[Slot | Node]:
        operation, merger = calls[0].operation, self._merger
        call, kind = calls[0].mapped(self._nodes.__getitem__), kind_of(operation)
        inputs = [self._nodes[x] for x in calls[0].inputs]
        shapes = [
            merger.axes(own) for own in zip(*(values_in(x.outputs) for x in calls), strict=True)
        ]
        if kind in ("ZerosLike", "OnesLike") and not all(map(_is_regular, shapes)):
            like = merger.like([own.outputs for own in calls])
            return [self._filled(like, int(kind == "OnesLike"))]
        has_steps = any(x.kind == "Packed" for x in inputs)
        if kind == "Scan":
            return self._scan(call, calls)
        if kind == "DotProductAttention" and has_steps:
            return [self._attention(call, shapes[0])]
        if kind in _CONVOLUTIONS and inputs[0].kind == "Packed":
            return [self._convolution(call, shapes[0])]
        is_plain = all(isinstance(x.content, Slot) or x.kind == "Constant" for x in inputs)
        is_for_rules = (
            is_plain and any(x.has_data for x in inputs) and all(map(_is_regular, shapes))
        )
        if isinstance(operation, Layer) and kind not in _ON_NODES:
            is_for_rules = True
        elif kind in ("Einsum", "Matmul"):  # whose rule would pad a product with a memory
            is_for_rules = False
        if is_for_rules and not isinstance(operation, Source) and merger.has_fixed_options(calls):
            return self._by_rule(call, calls[0], shapes)
        found = merger.merged(calls, calls[0].mapped(lambda x: self._without_ones(self._nodes[x])))
        for node in found:
            if node.kind in ("Embedding", "Take") and not node.inputs[-1].has_data and node.is_flat:
                self._require_in_table(node)
        return found

    def _without_ones(self, x: Node) -> Node:
        """A mask that only marks the padding holds no data."""
        return self._filled(x, 1) if x.kind == "Packed" and x.content.ones else x

    def _filled(self, like: Node, value: int) -> Node:
        number = self._merger.node("Constant", Node("", (), like.dtype), np.array(value, "int32"))
        return self._merger.node("Broadcast", like, None, number)

    def _by_rule(self, call: Call, recorded: Call, shapes: list[nodes.Axes]) -> list[Slot]:
        def argument(x: Any) -> Any:
            if not isinstance(x, Node):
                return x
            return (
                arrays.cast(arrays.convert(x.content), x.dtype)
                if x.kind == "Constant"
                else self._slot(x)
            )

        kwargs = dict(call.kwargs)
        mask = kwargs.pop("attention_mask") if _is_unready(kwargs.get("attention_mask")) else None
        args, kwargs = keras.tree.map_structure(argument, (call.args, kwargs))
        if mask is not None:
            kwargs["attention_mask"] = mask
        likes = iter(shapes)
        outputs = keras.tree.map_structure(
            lambda x: (
                x
                and dataclasses.replace(
                    value_of(Node("", next(likes), x.dtype)), mask_rank=x.mask_rank
                )
            ),
            recorded.outputs,
        )
        return [
            x
            for x in keras.tree.flatten(
                self._plan.call(Call(call.operation, args, kwargs, outputs))
            )
            if isinstance(x, Slot)
        ]

    def _require_in_table(self, node: Node) -> None:
        """A lookup by position ends where its index first leaves the table."""
        index, table = node.inputs[-1], node.inputs[0]
        if not index.times or not self._plan.is_new(("table", node)):
            return
        size: Any = (
            node.content.input_dim if node.kind == "Embedding" else table.axes[node.content.axis]
        )
        if not isinstance(size, int):
            return
        steps = np.arange(max(4 * size, 2**16))
        low, high = Bounds(steps, steps[:1], True).of(index, (Side.QUERY,))
        beyond = np.flatnonzero(
            np.broadcast_to((high >= size) | (low < -size * (node.kind == "Take")), (len(steps), 1))
        )
        if len(beyond):
            self._plan.require_positions(self._clocks[index.length], int(beyond[0]), "stream")

    def _attention(self, call: Call, axes: nodes.Axes) -> Slot:
        given, operation = call.named, call.operation
        sides = [self._slot(given[name]) for name in ("query", "key", "value")]
        mask, bias = (
            given.get(name) and self._without_ones(given[name]) for name in ("mask", "bias")
        )
        scale = given.get("scale")
        if isinstance(scale, Node) and scale.kind == "Constant":
            scale = scale.content
        has_three_axes = any(x and x.axes[:-2] == (Axis.BATCH,) for x in (mask, bias))
        if (
            operation.attn_logits_soft_cap
            or isinstance(scale, Node)
            or has_three_axes
            or any(list(x.times) not in ([], [1]) for x in sides)
        ):
            raise Unstreamable(
                "calls `dot_product_attention` in a way that has no form for streams"
            )
        sources = list(map(_before_repeat, sides[1:]))
        if sources[0].shape[2] == sources[1].shape[2]:
            sides[1:] = sources
        features: Any = sides[0].shape[3]
        options = Options(
            features**-0.5 if scale is None else float(scale), bool(operation.is_causal)
        )
        like = value_of(Node("", axes, sides[0].dtype))
        return attended(self._plan, sides, mask, options, like, None, masked_query_averages(), bias)

    def _convolution(self, call: Call, axes: nodes.Axes) -> Slot:
        x, *kernels = call.args
        if any(nodes.varying(own.axes) or own.has_data for own in kernels):
            raise Unstreamable("convolves with a kernel that it makes of the data")
        operation, rank = call.operation, len(x.axes) - 2
        strides, rates = (
            (n,) * rank if isinstance(n, int) else tuple(n)
            for n in (operation.strides, operation.dilation_rate)
        )
        layout = operation.data_format or keras.config.image_data_format()
        function = getattr(
            keras.ops,
            {"Conv": "conv", "DepthwiseConv": "depthwise_conv"}.get(
                kind_of(operation), "separable_conv"
            ),
        )
        layer = _Convolution(
            function, kernels, kernels[0].axes[:rank], strides, operation.padding, layout, rates
        )
        found = windows.convolved(
            self._plan, Call(layer, (x.content,), {}, value_of(Node("", axes, x.dtype)))
        )
        if isinstance(found, Refusal):
            raise Unstreamable(found.reason)
        return found

    def _scan(self, call: Call, calls: Sequence[Call]) -> list[Slot | Node]:
        first, xs, carry, step, following, ys = call.args
        plan = self._plan
        ys = [y for y in ys if y is not None]
        clock = self._clocks.get(xs[0].length)
        if call.operation.content:
            raise Unstreamable("scans backwards, so it needs the end of a sequence first")
        is_by_stream = all(
            x.axes[:1] == (Axis.BATCH,) and x.is_flat and not x.times
            for x in (*first, *step, *following, *ys)
        )
        if not is_by_stream or any(x.axes[0] is not Axis.TIME for x in xs):
            raise Unstreamable(
                "has a `scan` that does not run over time with the batch first in each turn"
            )
        roots = [*((x, (Side.QUERY,)) for x in xs), *((x, ()) for x in (*first, *following, *ys))]
        expression = Expression(plan, roots, clock)
        states = [plan.state("carry", value_of(x).shape[1:], x.dtype) for x in carry]

        def scan(run: StreamRun, tensors: list[Tensor]) -> list[Tensor]:
            outer, chunk = expression.on(run, tensors), chunk_of(run, expression.clock)

            def turn(state: Tensors, given: Tensors) -> tuple[Tensors, Tensors]:
                placed = dict(zip([*carry, *step], [*state, *given[1:]], strict=True))
                inner = Evaluation({}, outer.given | placed, batch=chunk.batch)
                pairs = zip(following, state, strict=True)
                return [arrays.select(given[0], inner.flat(x), old) for x, old in pairs], list(
                    map(inner.flat, ys)
                )

            pairs = zip(states, first, strict=True)
            start = [arrays.select(chunk.before > 0, run.state[i], outer.flat(x)) for i, x in pairs]
            given = [
                chunk.mask(),
                *(arrays.squeeze(outer.by_stream(*root), 2) for root in roots[: len(xs)]),
            ]
            last, found = loops.scan(
                turn, start, [moved_axis(x, 1, 0) for x in given], [y.dtype for y in ys]
            )
            for i, x in zip(states, last, strict=True):
                run.changed[i] = arrays.select(chunk.lengths > 0, x)
            return [*last, *(chunk.packed(moved_axis(y, 0, 1), 1) for y in found)]

        stacked = [
            Node("", (Axis.BATCH, Axis.TIME, *y.axes[1:]), y.dtype, length=xs[0].length) for y in ys
        ]
        slots = plan.each_step(scan, expression.slots, like=list(map(value_of, [*carry, *stacked])))
        results: list[Slot | Node] = slots[: len(carry)]
        for slot, like in zip(slots[len(carry) :], stacked, strict=True):
            slot.times, order = {1: expression.clock}, [1, 0, *range(2, slot.rank)]
            turned = dataclasses.replace(like, axes=tuple(like.axes[i] for i in order))
            packed = dataclasses.replace(like, kind="Packed", content=slot)
            results.append(self._merger.node("Transpose", turned, order, packed))
        plan.after_step(expression.slots, slots)
        return results


def _is_regular(axes: nodes.Axes) -> bool:
    """Whether a slot can hold it, and a rule take it."""
    return (
        nodes.varying(axes) in ([Axis.BATCH], [Axis.BATCH, Axis.TIME], [Axis.BATCH, Axis.MEMORY])
        and axes[0] is Axis.BATCH
    )


def _is_unready(mask: Any) -> bool:
    return isinstance(mask, Node) and not isinstance(mask.content, Slot)


def _before_repeat(x: Slot) -> Slot:
    """Attention takes grouped heads as they are."""
    call = x.maker[0] if x.maker else None
    operation: Any = call and call.operation
    is_repeated = kind_of(operation) == "Repeat" and operation.axis in (2, -2)
    return call.x if call and is_repeated and isinstance(operation.repeats, int) else x


@dataclasses.dataclass
class _Convolution:
    """Has what the rule for windows asks of a layer."""

    function: Any
    kernels: list[Node]
    kernel_size: tuple[Any, ...]
    strides: tuple[int, ...]
    padding: str
    data_format: str
    dilation_rate: tuple[int, ...]

    def call(self, x: Tensor) -> Tensor:
        options = self.strides, self.padding, self.data_format, self.dilation_rate
        return self.function(x, *map(Evaluation().flat, self.kernels), *options)

    __call__ = call
