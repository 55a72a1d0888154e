"""Runs code on symbolic tensors of fixed sizes, and lists the ops and stock layers that it calls.

Fixed sizes suit any code that looks at a shape. Recordings at several show which follow the steps.
"""

import dataclasses
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_seqops._backends import arrays
from keras_seqops._layout import Tensor
from keras_seqops._models import private
from keras_seqops._models.fallback import attributes, hooks
from keras_seqops._models.fallback.patches import replaced_ops, unreplaced
from keras_seqops._models.fallback.refusals import raise_unless_refusal
from keras_seqops._models.fallback.scopes import Reads, keeping_attributes
from keras_seqops._models.fallback.subgraph import Replay, Subgraph
from keras_seqops._models.graph.calls import Call, Value, map_values, stock_of
from keras_seqops._models.graph.flag import current_flag
from keras_seqops._models.graph.masks import WithMask
from keras_seqops._models.graph.overrides import class_behind
from keras_seqops._models.graph.quiet import quietly
from keras_seqops._models.graph.settings import settings_of
from keras_seqops._models.graph.watch import Watch
from keras_seqops._models.rules.products import spelled_out
from keras_seqops._models.rules.table import base_of_call, has_rule

_SMALL = 83  # stands for many steps, where Keras may find a layer's shapes by running it


class Mode(NamedTuple):
    """What is symbolic besides the data. A raw op of the backend takes no such tensor."""

    positions: bool
    weights: bool
    constants: bool = False  # which on JAX and TensorFlow cannot stand left of a symbolic tensor


MODES = [
    Mode(True, True),
    Mode(True, True, True),
    Mode(False, True),
    Mode(True, False),
    Mode(False, False),
]
_OPS = [name for name, x in vars(keras.ops).items() if isinstance(x, types.FunctionType)]


@dataclasses.dataclass(eq=False)
class Source:
    """The operation of a call that is not one of Keras's."""

    kind: str  # "Positions", "Weight", "Constant", "Carry" or "Scan"
    content: Any = None


class Recording(NamedTuple):
    inputs: list[Value]  # the operands, and then a mask of ones for each that has a Keras mask
    calls: list[Call]
    results: list[Any]
    masks: list[Any]  # the Keras mask of each result
    holds_weights: bool  # its constants may have come of them


class _Node(keras.Operation):
    def __init__(self, operation: keras.Operation, results: Any) -> None:
        super().__init__(name="node")
        self.operation, self.results = operation, results

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        return keras.tree.map_structure(_like, self.results)


def _like(x: Any) -> Any:
    return None if x is None else keras.KerasTensor(tuple(x.shape), arrays.dtype(x))


def masked_operands(subgraph: Subgraph) -> list[int]:
    return [i for i, x in enumerate(subgraph.data) if x.mask_rank and x not in subgraph.mask_index]


def record(
    subgraph: Subgraph, shapes: Sequence[tuple[int, ...]], mode: Mode, unrolls: bool = False
) -> Recording:
    """Raises whatever the code does. If it `unrolls`, `scan` is a loop of Python's."""
    data = [keras.KerasTensor(n, x.dtype) for n, x in zip(shapes, subgraph.operands, strict=True)]
    masks = {i: keras.KerasTensor(shapes[i][:2], "bool") for i in masked_operands(subgraph)}
    inputs = [*data, *masks.values()]
    masks |= {
        i: data[subgraph.mask_index[x]]
        for i, x in enumerate(subgraph.data)
        if x in subgraph.mask_index
    }
    given = {
        x: WithMask()([data[i], masks[i]]) if i in masks else data[i]
        for i, x in enumerate(subgraph.data)
    }
    layers = [x for x in subgraph.layers() if x.built]
    steps = max(n[axis] for n, x in zip(shapes, subgraph.operands, strict=True) for axis in x.times)
    ops: dict[str, Any] = dict.fromkeys(_OPS if mode.constants else (), _with_symbolic_result)
    ops["scan"] = _unrolled_scan if unrolls else _scan
    ops |= {"arange": _arange} if mode.positions else {}
    current_flag(training=False)
    with keeping_attributes(Watch(lambda: layers)) as shadows, hooks.unhandled(), quietly():
        for layer in layers if mode.weights else ():
            for name, x in settings_of(layer).items():
                if (symbolic := _with_symbolic_weights(x, layer)) is not x:
                    attributes.provide(layer, name, symbolic)
        for layer in layers:
            is_top = layer is subgraph.call.operation
            call = functools.partial(_aliased, _called, layer, shadows, steps, is_top)
            members = {"symbolic_call": call, "add_loss": lambda _: None}
            for name, x in (members | private.without_nodes()).items():
                attributes.provide(layer, name, x)
        for shadow in shadows.values():
            shadow[_AT_FIRST] = dict(shadow)
        with Reads() as scope, replaced_ops(ops):
            results = subgraph.tensors_in(Replay(given).run(subgraph.calls))
    if scope.kept():
        raise ValueError("it assigns to a variable")
    found = _listed(inputs, [results, list(map(private.symbolic_mask, results))])
    return Recording(*found, scope.has_read)


_AT_FIRST = " at first"  # the name of no attribute


def _with_symbolic_weights(x: Any, layer: keras.Layer) -> Any:
    if isinstance(x, keras.Variable):
        like = keras.KerasTensor(tuple(x.shape), private.dtype_within(layer, x))
        return _Node(Source("Weight", x), like).symbolic_call()
    parts = list(x.values() if isinstance(x, dict) else x) if isinstance(x, (list, dict)) else []
    if not any(isinstance(part, keras.Variable) for part in parts):
        return x
    parts = [_with_symbolic_weights(part, layer) for part in parts]
    return dict(zip(x, parts, strict=True)) if isinstance(x, dict) else parts


def _aliased(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Keras names a layer as the maker of what it returns, so that stands for the real results."""

    def alias(x: Any) -> Any:
        result = _like(x)
        if result is not None:
            result.stands_for = x
            private.copy_symbolic_mask(x, result)
        return result

    return keras.tree.map_structure(alias, function(*args, **kwargs))


def _real(x: Any) -> Any:
    return _real(x.stands_for) if hasattr(x, "stands_for") else x


def _called(
    layer: keras.Layer, shadows: Any, steps: int, is_top: bool, /, *args: Any, **kwargs: Any
) -> Any:
    """A layer with a rule is one call, unless the code has changed it. Any other is inlined."""
    shadow = shadows[id(vars(layer))]
    is_changed = any(
        shadow[_AT_FIRST].get(name, shadow) is not x
        for name, x in shadow.items()
        if name != _AT_FIRST
    )
    if has_rule(layer) and not is_changed:
        return _one_call(layer, steps, *args, **kwargs)
    try:
        if private.hooks_of(layer):
            raise ValueError("it has a hook")
        return _with_base_whole(stock_of(layer), steps).call(*args, **kwargs)
    except Exception as error:  # code that is written for real tensors fails in any way
        raise_unless_refusal(error)
        if is_top or is_changed:
            raise
    return _one_call(layer, steps, *args, **kwargs)


def _one_call(layer: keras.Layer, steps: int, /, *args: Any, **kwargs: Any) -> Any:
    kwargs = {name: x for name, x in kwargs.items() if x is not None}
    small = steps if has_rule(layer) else min(steps, _SMALL)

    def resized(old: int, new: int, x: Any) -> Any:
        if not isinstance(x, keras.KerasTensor):
            return x
        return keras.KerasTensor([new if n == old else n for n in x.shape], x.dtype)

    given = keras.tree.map_structure(functools.partial(resized, steps, small), (args, kwargs))
    with attributes.unshadowed(), unreplaced(), keras.StatelessScope():
        results = layer.compute_output_spec(*given[0], **given[1])
    if isinstance(layer, keras.layers.EinsumDense):
        results = _with_sizes_of_input(layer.equation, _symbolic_in(given)[0], results)
    results = keras.tree.map_structure(functools.partial(resized, small, steps), results)
    return _Node(layer, results).symbolic_call(*args, **kwargs)


def _with_sizes_of_input(equation: str, x: Tensor, y: Tensor) -> Tensor:
    """`EinsumDense` may declare those that it was built with."""
    kernel = equation.partition(",")[2].partition("->")[0].strip()
    if (spelled := spelled_out(equation, [len(x.shape), len(kernel)])) is None:
        return y
    sizes = dict(zip(spelled[0][0], x.shape, strict=True))
    return keras.KerasTensor(list(map(sizes.get, spelled[1], y.shape)), y.dtype)


def _with_symbolic_result(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _symbolic(stock(*args, **kwargs))


def _symbolic(x: Any) -> Any:
    is_constant = arrays.is_tensor(x) and not isinstance(x, keras.KerasTensor)
    return _Node(Source("Constant", x), x).symbolic_call() if is_constant else x


def _with_base_whole(layer: keras.Layer, steps: int) -> Any:
    """In a subclass of a stock layer, `super().call` is a call of that layer."""
    if (base := base_of_call(class_behind(type(layer)))) is None:
        return layer

    def call(_: Any, *args: Any, **kwargs: Any) -> Any:
        return _one_call(private.as_its_base(layer, base), steps, *args, **kwargs)

    between = types.new_class(base.__name__, (base,), {}, lambda body: body.update(call=call))
    return stock_of(layer, types.new_class(base.__name__, (type(layer), between)))


def _arange(stock: Any, start: Any, stop: Any = None, step: Any = None, dtype: Any = None) -> Any:
    first, end = (0, start) if stop is None else (start, stop)
    if step not in (None, 1) or not all(isinstance(n, (int, np.integer)) for n in (first, end)):
        return stock(start, stop, 1 if step is None else step, dtype)
    like = keras.KerasTensor((max(end - first, 0),), dtype or "int32")
    return _Node(Source("Positions", int(first)), like).symbolic_call()


def _scan(
    _: Any,
    f: Any,
    init: Any,
    xs: Any = None,
    length: Any = None,
    reverse: bool = False,
    unroll: Any = 1,
) -> Any:
    """The calls of one turn stand among the others, and start at placeholders."""

    def placeholder(shape: Any, x: Any) -> Tensor:
        return _Node(Source("Carry"), keras.KerasTensor(shape, arrays.dtype(x))).symbolic_call()

    carry = keras.tree.map_structure(lambda x: placeholder(tuple(x.shape), x), init)
    step = keras.tree.map_structure(lambda x: placeholder(tuple(x.shape[1:]), x), xs)
    following, y = f(carry, step)
    count = keras.tree.flatten(xs)[0].shape[0]
    ys = keras.tree.map_structure(
        lambda x: x if x is None else keras.KerasTensor((count, *x.shape), x.dtype), y
    )
    parts = map(keras.tree.flatten, (init, xs, carry, step, following, y))
    return _Node(Source("Scan", reverse), (carry, ys)).symbolic_call(*parts)


def _unrolled_scan(
    _: Any,
    f: Any,
    init: Any,
    xs: Any = None,
    length: Any = None,
    reverse: bool = False,
    unroll: Any = 1,
) -> Any:
    steps, ys = range(length or keras.tree.flatten(xs)[0].shape[0]), {}
    init = keras.tree.map_structure(_symbolic, init)
    for t in steps[:: -1 if reverse else 1]:
        init, ys[t] = f(init, keras.tree.map_structure(lambda x, t=t: x if x is None else x[t], xs))
    return init, keras.tree.map_structure(
        lambda *y: None if y[0] is None else keras.ops.stack(y), *map(ys.get, steps)
    )


def _listed(inputs: list[Tensor], outputs: Any) -> tuple[list[Value], list[Call], Any, Any]:
    """The calls that `outputs` come of, in the order in which the code made them."""
    nodes, todo = {}, _symbolic_in(outputs)
    while todo:
        if (node := private.maker_of(_real(todo.pop()))) is not None and id(node) not in nodes:
            nodes[id(node)] = node
            todo += _symbolic_in((node.arguments.args, node.arguments.kwargs))
    values: dict[int, Value] = {}
    calls: list[Call] = []

    def value(x: Any) -> Any:
        rank, x = _mask_rank(x), _real(x)
        if isinstance(x, keras.KerasTensor):
            found = values.setdefault(id(x), Value(tuple(x.shape), x.dtype))
            found.mask_rank = max(found.mask_rank, rank)
            return found
        if not (isinstance(x, (np.ndarray, keras.Variable)) or arrays.is_tensor(x)):
            return x
        like = Value(tuple(x.shape), keras.backend.standardize_dtype(x.dtype))
        calls.append(
            Call(Source("Weight" if isinstance(x, keras.Variable) else "Constant", x), (), {}, like)
        )
        return like

    starts = list(map(value, inputs))
    for node in sorted(
        nodes.values(), key=lambda node: private.number_of(_symbolic_in(node.outputs)[0])
    ):
        operation = (
            node.operation.operation if isinstance(node.operation, _Node) else node.operation
        )
        args, kwargs = keras.tree.map_structure(value, (node.arguments.args, node.arguments.kwargs))
        results = list(map(value, _symbolic_in(node.outputs)))
        calls.append(Call(operation, tuple(args), dict(kwargs), _structured(node, results)))
    results, masks = keras.tree.map_structure(value, outputs)
    return starts, calls, results, masks


def _structured(node: Any, results: list[Value]) -> Any:
    if not isinstance(node.operation, _Node):
        return results[0] if len(results) == 1 else results
    found = iter(results)
    return keras.tree.map_structure(
        lambda x: x if x is None else next(found), node.operation.results
    )


def _symbolic_in(tree: Any) -> list[Tensor]:
    return [x for x in keras.tree.flatten(tree) if isinstance(x, keras.KerasTensor)]


def _mask_rank(x: Tensor) -> int:
    return len(getattr(private.symbolic_mask(x), "shape", ()))


def replayed(subgraph: Subgraph, tensors: Sequence[Tensor], mode: Mode) -> list[Tensor]:
    """Runs the recording in place of the code, on sequences without padding."""
    recording = record(subgraph, [tuple(x.shape) for x in tensors], mode, unrolls=True)
    ones = [arrays.full(x.shape, True, "bool") for x in recording.inputs[len(tensors) :]]
    known = dict(zip(recording.inputs, [*tensors, *ones], strict=True))
    for call in recording.calls:
        results = keras.tree.flatten(_result_of(call.mapped(known.get)))
        known.update(zip(keras.tree.flatten(call.outputs), results, strict=False))
    return map_values(known.get, recording.results)


def _result_of(call: Call) -> Any:
    operation = call.operation
    if not isinstance(operation, Source):
        return operation(*call.args, **call.kwargs)
    if operation.kind == "Positions":
        first = operation.content
        return keras.ops.arange(first, first + call.outputs.shape[0], dtype=call.outputs.dtype)
    is_weight = operation.kind == "Weight"
    return (
        arrays.cast(arrays.convert(operation.content), call.outputs.dtype)
        if is_weight
        else operation.content
    )


def constants_of(recording: Recording) -> Iterator[Any]:
    sources = (call.operation for call in recording.calls if isinstance(call.operation, Source))
    return (source.content for source in sources if source.kind == "Constant")
