"""A cell over packed rows. Each function gives the outputs, and the last states by sequence."""

import inspect
from typing import Any

import keras

from keras_seqops._backends import arrays
from keras_seqops._backends.base.loops import Tensors
from keras_seqops._layout import Tensor, single
from keras_seqops._models.graph.overrides import overridden
from keras_seqops._models.program.packing import Packing
from keras_seqops._models.rules.recurrent.cells import dropout_masks, has_dropout_masks, weights_of
from keras_seqops._primitives import lanes, reduce
from keras_seqops._primitives.move import move
from keras_seqops._primitives.recurrence import recur
from keras_seqops._primitives.rows import widen


def last_rows(packing: Packing, rows: Tensor) -> Tensor:
    return move(rows, packing.layout.from_end(), single(packing.batch))


def dropped(cell: keras.Layer, packing: Packing, rows: Tensor, training: bool | None) -> Tensor:
    """The inputs of a cell that `is_fusable`."""
    rows = arrays.cast(rows, cell.compute_dtype)
    if not (training and cell.dropout):
        return rows
    return rows * reduce.spread(dropout_masks(cell, packing.batch, rows, rows)[0], packing.layout)


def fused(
    cell: keras.Layer, packing: Packing, rows: Tensor, start: Tensors, training: bool | None
) -> tuple[Tensor, Tensors]:
    kernel, recurrent_kernel, *biases = map(widen, weights_of(cell))
    inputs = arrays.matmul(widen(dropped(cell, packing, rows, training)), kernel)
    first = arrays.concatenate([widen(arrays.cast(x, cell.compute_dtype)) for x in start], 1)
    states = recur(
        inputs, recurrent_kernel, arrays.stack(biases), first, packing.layout, packing.longest()
    )
    last = arrays.select(packing.lengths > 0, last_rows(packing, states), first)
    return arrays.cast(states[:, : cell.units], cell.compute_dtype), arrays.split(last, len(start))


def step_by_step(
    cell: keras.Layer, packing: Packing, rows: Tensor, start: Tensors, training: bool | None
) -> tuple[Tensor, Tensors]:
    """Calls the cell itself. The dropout masks of a sequence travel with its state."""
    dtype, count, masks = cell.compute_dtype, len(start), list[Any]()
    options = {"training": bool(training)} if _takes_training(cell) else {}
    if has_dropout_masks(cell) and (cell.dropout or cell.recurrent_dropout):
        masks = dropout_masks(cell, packing.batch, rows, start[0])
        cell = overridden(
            cell,
            get_dropout_mask=lambda *_: masks[0],
            get_recurrent_dropout_mask=lambda *_: masks[1],
        )
    drawn = [x for x in keras.tree.flatten(masks) if x is not None]

    def turn(inputs: Tensors, states: Tensors) -> tuple[Tensors, Tensors]:
        own = iter(states[count:])
        masks[:] = keras.tree.map_structure(lambda x: x if x is None else next(own), masks)
        output, changed = cell(inputs[0], list(states[:count]), **options)
        return [output], [*keras.tree.flatten(changed), *states[count:]]

    for weight in cell.weights:  # a scope that makes values when they are first read does so now
        arrays.convert(weight)
    (outputs,), states = lanes.scan(
        turn, [rows], [*start, *drawn], packing.layout, packing.longest(), [dtype]
    )
    return outputs, states[:count]


def _takes_training(cell: keras.Layer) -> bool:
    return "training" in inspect.signature(cell.call).parameters
