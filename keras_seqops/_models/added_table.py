"""A subclassed layer that only adds a table by position. Its result for zeros is that table."""

import keras

from keras_seqops._backends import arrays
from keras_seqops._layout import Tensor
from keras_seqops._models.builder import Builder
from keras_seqops._models.frames import Run, from_rows, to_rows
from keras_seqops._models.graph import Call, Graph
from keras_seqops._models.masks import WithMask, with_mask
from keras_seqops._models.program import Reach, Slot
from keras_seqops._models.table import package_of


def adds_table(call: Call, graph: Graph) -> bool:
    """`graph` holds the calls inside `call`, in which the table is a constant."""
    result, own_mask = graph.outputs
    calls, data = graph.calls, graph.inputs[0]
    if calls and isinstance(calls[0].operation, WithMask):  # which gave the stand-in its mask
        calls, data = calls[1:], calls[0].outputs
    if len(call.inputs) != 1 or len(calls) != 1 or own_mask is not None:
        return False
    (x,), (inner,) = call.inputs, calls
    kind = type(inner.operation)
    if (package_of(kind), kind.__name__) != ("op", "Add") or result is not inner.outputs:
        return False
    tables = [leaf for leaf in keras.tree.flatten((inner.args, inner.kwargs)) if leaf is not data]
    if inner.inputs != [data] or len(tables) != 1 or result.rank != x.rank:
        return False
    shape = tuple(getattr(tables[0], "shape", ()))
    has_batch = len(shape) == x.rank and shape[0] != 1
    return list(x.times) == [1] and not x.has_fine_mask and not has_batch


def add_table(plan: Builder, call: Call) -> Slot:
    (given,) = call.inputs
    timeline = given.timeline

    def add(run: Run, x: Tensor) -> Tensor:
        frame = run[timeline]
        zeros = arrays.full((1, frame.width, *arrays.shape(x)[2:]), 0, arrays.dtype(x))
        mask = arrays.full((1, frame.width), True, "bool") if given.mask_rank else None
        on_zeros = call.mapped(lambda _: with_mask(zeros, mask))
        table = to_rows(call.operation(*on_zeros.args, **on_zeros.kwargs))
        rows = arrays.take(arrays.at_least_one(table, 0), frame.positions())
        return arrays.cast(x, arrays.dtype(table)) + from_rows(rows)

    return plan.emit(add, given, like=call.outputs, reach=Reach.POSITION, times=given.times)
