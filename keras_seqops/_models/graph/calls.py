"""A Keras graph as a plain list of calls."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from keras_seqops._backends import arrays
from keras_seqops._layout import Tensor
from keras_seqops._models.graph.masks import MaskOf, WithMask
from keras_seqops._models.graph.quiet import quietly
from keras_seqops._stock import is_from_keras

Shape = tuple[int | None, ...]


@dataclasses.dataclass(eq=False)
class Value:
    """One tensor of a graph."""

    shape: Shape
    dtype: str
    mask_rank: int = 0  # of the Keras mask that it has in the stock model

    @property
    def rank(self) -> int:
        return len(self.shape)


@dataclasses.dataclass(eq=False)
class Call:
    """One call of a layer or op. Its tensors are `Value`s."""

    operation: keras.Operation
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: Any = None

    @property
    def name(self) -> str:
        return self.operation.name

    @property
    def inputs(self) -> list[Any]:
        return values_in((self.args, self.kwargs))

    @functools.cached_property
    def parameters(self) -> list[str]:
        return list(inspect.signature(self.operation.call).parameters)

    @functools.cached_property
    def named(self) -> dict[str, Any]:
        """The arguments that were given, by the names in the signature."""
        return {**dict(zip(self.parameters, self.args, strict=False)), **self.kwargs}

    @property
    def x(self) -> Any:
        """The first argument."""
        return self.named[self.parameters[0]]

    def mapped(self, function: Callable[[Any], Any]) -> "Call":
        args, kwargs = map_values(function, (self.args, self.kwargs))
        return Call(self.operation, args, kwargs, self.outputs)

    def with_first(self, x: Any, operation: Any = None) -> "Call":
        """The same operation or another on `x` alone, with the same `training`."""
        kwargs = {name: flag for name, flag in self.named.items() if name == "training"}
        return Call(operation or self.operation, (x,), kwargs, self.outputs)


class Graph(NamedTuple):
    inputs: list[Value]
    calls: list[Call]
    outputs: Any

    def pruned(self, outputs: Any) -> "Graph":
        """With only the calls and inputs that `outputs` depend on."""
        needed, calls = set(values_in(outputs)), []
        for call in reversed(self.calls):
            if needed.intersection(values_in(call.outputs)):
                needed.update(call.inputs)
                calls.append(call)
        return Graph([x for x in self.inputs if x in needed], calls[::-1], outputs)


def values_in(tree: Any) -> list[Any]:
    return list(dict.fromkeys(x for x in keras.tree.flatten(tree) if isinstance(x, Value)))


def map_values(function: Callable[[Any], Any], tree: Any) -> Any:
    return keras.tree.map_structure(lambda x: function(x) if isinstance(x, Value) else x, tree)


def has_graph(model: keras.Model) -> bool:
    """Whether its class does nothing but run its graph."""
    kind = type(model)
    is_stock = (
        issubclass(kind, keras.Model) and is_from_keras(kind.call) and "call" not in vars(model)
    )
    return is_stock and bool(getattr(model, "outputs", None))


def is_graph_model(model: keras.Model) -> bool:
    """Whether its graph is all that it does."""
    return has_graph(model) and is_from_keras(type(model).__call__)


def shows_its_graph(model: keras.Model) -> bool:
    """Whether it is a graph model, or the conversion of a model's graph."""
    return has_graph(stock_of(model)) if is_converted(model) else is_graph_model(model)


def is_converted(operation: keras.Operation) -> bool:
    return hasattr(type(operation), "_stock_class")


def stock_of(operation: keras.Operation, kind: type | None = None) -> Any:
    """A converted model as an instance of its stock class, on the same attributes."""
    if kind is None and not is_converted(operation):
        return operation
    result = object.__new__(kind or operation._stock_class)
    object.__setattr__(result, "__dict__", operation.__dict__)
    return result


def in_order_of(model: keras.Model, x: Any) -> list[Any] | None:
    """The leaves of `x` for each input of a functional model, as Keras matches them."""
    expected = getattr(model, "input", None) if not isinstance(model, keras.Sequential) else None
    keys = sorted(expected) if isinstance(expected, dict) else [own.name for own in model.inputs]
    if isinstance(x, dict) and set(keys) <= set(x):
        x = [x[key] for key in keys]
    leaves = keras.tree.flatten(x)
    return leaves if len(leaves) == len(model.inputs) else None


def inputs_of_graph(call: Call) -> list[Any] | None:
    """What each input of a nested model gets, if its graph may stand in place of the call."""
    model = stock_of(call.operation)
    given = in_order_of(model, call.x) if is_graph_model(model) else None
    # Otherwise Keras would add or drop an axis behind the graph's back.
    has_ranks = given is not None and all(
        x is None or (isinstance(x, Value) and x.rank == len(own.shape))
        for x, own in zip(given, model.inputs, strict=True)
    )
    return given if has_ranks else None


def is_tensor(x: Any) -> bool:
    return hasattr(x, "shape") and hasattr(x, "dtype") and not isinstance(x, keras.Variable)


def spec_of(x: Any) -> Any:
    return keras.KerasTensor(tuple(x.shape), arrays.dtype(x)) if is_tensor(x) else x


class _End(keras.Operation):
    """Ties all inputs and outputs of a graph together, so that Keras takes it for a model."""

    def compute_output_spec(self, inputs: Any, outputs: Any) -> Tensor:
        return keras.KerasTensor(())


def record(inputs: list[Tensor], outputs: Any) -> Graph:
    """The calls between symbolic tensors. Cloning is the public way to see them, ops included."""
    calls: list[Call] = []
    end, describe = _End(), describer()

    def note(operation: keras.Operation, *args: Any, **kwargs: Any) -> Any:
        given = describe(args), describe(kwargs)
        results = operation(*args, **kwargs)
        calls.append(Call(operation, *given, describe(results)))
        return results

    with quietly():
        model = keras.Model(inputs, end.symbolic_call(inputs, outputs))
        keras.models.clone_model(model, clone_function=lambda layer: layer, call_function=note)
    starts, ends = calls.pop().args
    return Graph(starts, calls, ends)


def describer() -> Callable[[Any], Any]:
    """A function that puts a `Value` for each symbolic tensor, the same one each time."""
    seen: dict[int, tuple[Tensor, Value]] = {}
    mask_of = MaskOf()

    def describe(x: Any) -> Any:
        if not isinstance(x, keras.KerasTensor):
            return x
        if id(x) not in seen:
            seen[id(x)] = x, Value(tuple(x.shape), x.dtype, len(mask_of(x).shape))
        return seen[id(x)][1]

    return functools.partial(keras.tree.map_structure, describe)


class StandIns(NamedTuple):
    """A call with symbolic inputs, which have Keras masks where the stock model's have."""

    call: Call
    tensors: list[Tensor]  # one for each input of the call, then one for each mask

    @classmethod
    def of(cls, call: Call, shape_of: Callable[[Any], Shape] = lambda x: x.shape) -> "StandIns":
        data = {x: keras.Input(batch_shape=shape_of(x), dtype=x.dtype) for x in call.inputs}
        masks = {
            x: keras.Input(batch_shape=shape_of(x)[: x.mask_rank], dtype="bool")
            for x in data
            if x.mask_rank
        }
        given = {x: WithMask()([data[x], masks[x]]) if x in masks else data[x] for x in data}
        return cls(call.mapped(given.get), [*data.values(), *masks.values()])

    def outputs(self) -> Any:
        with quietly():
            return describer()(self.call.operation(*self.call.args, **self.call.kwargs))
