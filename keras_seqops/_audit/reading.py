"""Reads the arguments of `audit`: the model's calls, the batch, and where its padding is."""

import contextlib
import dataclasses
from typing import Any

import keras
import numpy as np

from keras_seqops._audit.batches import Sequences
from keras_seqops._backends import arrays
from keras_seqops._core import arguments
from keras_seqops._models.functional import structures_of
from keras_seqops._models.graph.calls import (
    Call,
    Graph,
    Value,
    describer,
    is_converted,
    map_values,
    record,
    shows_its_graph,
    stock_of,
)
from keras_seqops._models.plan.conversion import Conversion
from keras_seqops._models.plan.padding import NO_PADDING, Padding, Uses, declared_padding
from keras_seqops._primitives.rows import PaddedRows


def read_model(
    model: keras.Model, x: Any
) -> tuple[Graph, dict[str, Value], dict[Value, np.ndarray]]:
    """The graph, its inputs by name, and their arrays. A model without a graph is one call."""
    if shows_its_graph(model):
        graph, names = _graph_of(model), [x.name for x in model.inputs]
        parts = (
            [x[name] for name in names]
            if isinstance(x, dict) and set(names) <= set(x)
            else _parts(x, len(names))
        )
        if len(parts) != len(names):
            raise ValueError(f"`x` must hold the model's inputs, {names}; received {len(parts)}.")
        data = {v: _fitted(_array(part), v) for v, part in zip(graph.inputs, parts, strict=True)}
        return graph, dict(zip(names, graph.inputs, strict=True)), data
    is_one = not isinstance(x, dict) and not (
        isinstance(x, (list, tuple)) and hasattr(x[0], "shape")
    )
    parts = [_array(part) for part in ([x] if is_one else keras.tree.flatten(x))]
    values = [
        Value((None, None, *a.shape[2:])[: a.ndim], arrays.dtype(arguments.read_data("x", a)))
        for a in parts
    ]
    given = values[0] if is_one else keras.tree.pack_sequence_as(x, values)
    outputs = keras.tree.map_structure(
        lambda _: Value((), ""), _outputs(model, given, dict(zip(values, parts, strict=True)))
    )
    names = (
        sorted(x)
        if isinstance(x, dict) and len(x) == len(parts)
        else list(map(str, range(len(parts))))
    )
    graph = Graph(values, [Call(model, (given,), {}, outputs)], keras.tree.flatten(outputs))
    return graph, dict(zip(names, values, strict=True)), dict(zip(values, parts, strict=True))


def _graph_of(model: keras.Model) -> Graph:
    if not is_converted(model):
        return record(model.inputs, model.outputs)
    inputs, outputs = describer()(structures_of(model))
    call = Call(model, (inputs,), {}, outputs)
    return Graph(keras.tree.flatten(inputs), [call], keras.tree.flatten(outputs))


def _outputs(model: keras.Model, given: Any, data: dict[Value, np.ndarray]) -> Any:
    with keras.StatelessScope():
        return model(map_values(lambda x: arrays.convert(data[x], x.dtype), given), training=False)


def _parts(x: Any, count: int) -> list[Any]:
    is_wrapped = isinstance(x, dict) or (
        isinstance(x, (list, tuple)) and hasattr(x[0], "shape") and len(x) == 1
    )
    if count == 1 and not is_wrapped:
        return [x]
    return list(x) if isinstance(x, (list, tuple)) and len(x) == count else keras.tree.flatten(x)


def _array(x: Any) -> np.ndarray:
    array = arguments.as_array("x", x)
    return array if isinstance(array, np.ndarray) else keras.ops.convert_to_numpy(array)


def _fitted(array: np.ndarray, value: Value) -> np.ndarray:
    """Keras adds or drops a last axis of 1."""
    if array.ndim == value.rank - 1 and value.shape[-1] == 1:
        return array[..., None]
    if array.ndim == value.rank + 1 and array.shape[-1] == 1:
        return array[..., 0]
    if array.ndim != value.rank:
        raise ValueError(f"`x` must be a batch of shape {value.shape}; received {array.shape}.")
    return array


def read_padding(
    graph: Graph, inputs: dict[str, Value], data: dict[Value, np.ndarray], options: dict[str, Any]
) -> list[Sequences]:
    inputs, data, options = dict(inputs), dict(data), dict(options)
    for option in "mask", "lengths":  # as an array, it is one more input
        if not isinstance(options[option], (str, dict, type(None))):
            array = _array(options[option])
            width = next((x.shape[1] for x in data if data[x].shape[:2] == array.shape), None)
            carrier = Value(
                (None, width, *array.shape[2:])[: array.ndim]
                if option == "mask"
                else (None, *array.shape[1:]),
                array.dtype.name,
            )
            inputs[f"`{option}`"], data[carrier], options[option] = carrier, array, f"`{option}`"
    uses = Uses()
    with contextlib.suppress(ValueError):  # what `unpad` refuses can still be audited
        uses = _conversion(graph, []).uses()
    declared = declared_padding(inputs, uses, **options)
    conversion = _conversion(graph, [padding.carrier for padding in declared.values()])
    with contextlib.suppress(ValueError):
        conversion.start(declared, {}, modes=(False,))
    padding = conversion.padding
    groups: dict[Padding, list[Value]] = {}
    for x in graph.inputs:
        if x in padding and padding[x].carrier in data:
            groups.setdefault(padding[x], []).append(x)
    if not groups:
        raise ValueError(NO_PADDING.format(op="`audit`", names=list(inputs)))
    return [_sequences(padding, members, data) for padding, members in groups.items()]


def _conversion(graph: Graph, carriers: list[Value]) -> Conversion:
    calls = graph.calls
    if not any(x.dtype for x in graph.outputs):  # a subclassed model
        calls = [
            dataclasses.replace(call, operation=stock_of(call.operation), outputs=None)
            for call in calls
        ]
    return Conversion(Graph(list(dict.fromkeys([*graph.inputs, *carriers])), calls, graph.outputs))


def _sequences(padding: Padding, members: list[Value], data: dict[Value, np.ndarray]) -> Sequences:
    if any(padding.axis_of(x) != 1 for x in members):
        raise ValueError("`audit` takes only inputs of shape (batch, time, ...).")
    given = (
        arguments.read_data("x", data[x]) for x in (padding.carrier, members[0], *padding.also)
    )
    real = keras.ops.convert_to_numpy(PaddedRows(padding.places(*given)).valid)
    fills = {}
    for member in members:
        if data[member].shape[:2] != real.shape:
            raise ValueError(
                f"Inputs that share their padding must have one batch and width, {real.shape}; "
                f"received {data[member].shape}."
            )
        if member in (padding.carrier, *padding.also):
            fills[member] = padding.value or 0
        else:
            fills[member] = 0 if real.all() else data[member][~real][0]
    return Sequences(real, fills, padding.kind == "lengths")
