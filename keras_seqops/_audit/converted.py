"""What `audit` needs to know of the converted parts of a model."""

from typing import Any

import keras

from keras_seqops._layout import Tensor
from keras_seqops._models.graph.calls import (
    Graph,
    Value,
    has_graph,
    is_converted,
    map_values,
    stock_of,
)
from keras_seqops._models.graph.overrides import fixed, overridden
from keras_seqops._models.old_files import Unpadded
from keras_seqops._models.plan import diagnostics


def unconverted(operation: Any) -> Any:
    """The same operation without its conversion, and for any width that its layers take."""
    if isinstance(operation, Unpadded):
        return overridden(
            operation, call=lambda _, x: keras.tree.flatten(unconverted(operation.model)(x))
        )
    if not (is_converted(operation) and has_graph(stock := stock_of(operation))):
        return stock_of(operation)
    conversion = operation._runner().conversion

    def call(_: Any, inputs: Any, *args: Any, **kwargs: Any) -> list[Tensor]:
        tensors = dict(zip(conversion.graph.inputs, keras.tree.flatten(inputs), strict=True))
        for each in conversion.graph.calls:
            args, kwargs = map_values(tensors.__getitem__, (each.args, each.kwargs))
            results = keras.tree.flatten(unconverted(each.operation)(*args, **kwargs))
            tensors.update(zip(keras.tree.flatten(each.outputs), results, strict=True))
        return [tensors[x] for x in conversion.graph.outputs]

    return overridden(stock, call=call, input_spec=fixed(None))


def entries_of(
    model: keras.Model, graph: Graph, tensors: dict[Value, Tensor]
) -> list[diagnostics.Entry]:
    """How the layers run in `predict`."""
    under_xla, found = diagnostics.predicts_under_xla(model), list[diagnostics.Entry]()
    for call in graph.calls:
        own = call.operation.model if isinstance(call.operation, Unpadded) else call.operation
        x = map_values(tensors.get, call.args[:1])
        if is_converted(own) and x and (inputs := own._runner().read(*x, *x)):
            found += diagnostics.entries(inputs.conversion, under_xla)
    return found
