"""What `audit` needs to know of the converted parts of a model."""

from typing import Any

import keras

from keras_seqops._layout import Tensor
from keras_seqops._models.graph.calls import Graph, Value, map_values
from keras_seqops._models.graph.twins import twin
from keras_seqops._models.inplace import SubclassedCall, call_of
from keras_seqops._models.plan import account
from keras_seqops._models.unpadded import Unpadded


def stock_of(operation: Any) -> Any:
    """The same operation without its conversion."""
    if isinstance(operation, Unpadded):
        return twin(operation, call=lambda _, inputs, **__: operation._conversion.as_stock(inputs))
    call = call_of(operation)
    return operation if call is None else call.stock


def entries_of(
    model: keras.Model, graph: Graph, tensors: dict[Value, Tensor]
) -> list[account.Entry]:
    """How the layers run in `predict`."""
    under_xla, found = account.predicts_under_xla(model), list[Any]()
    for call in graph.calls:
        own = call_of(call.operation)
        if isinstance(call.operation, Unpadded):
            found.append(call.operation._conversion)
        elif isinstance(own, SubclassedCall):
            found.append(own.subclassed.conversion_for(map_values(tensors.get, call.args), {}))
    return [
        entry
        for conversion in found
        if conversion
        for entry in account.entries(conversion, under_xla)
    ]
