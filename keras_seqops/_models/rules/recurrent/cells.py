"""What is known of a recurrent layer's cells."""

from typing import Any

import keras

from keras_seqops._backends import arrays
from keras_seqops._layout import Size, Tensor
from keras_seqops._models import private
from keras_seqops._models.graph.overrides import class_behind

_STOCK = keras.layers.SimpleRNNCell, keras.layers.GRUCell, keras.layers.LSTMCell
_DROPOUTS = "dropout", "recurrent_dropout"


def _is_exactly(cell: keras.Layer, *kinds: type) -> bool:
    is_changed = "call" in vars(cell) or getattr(cell, "activity_regularizer", None) is not None
    return class_behind(type(cell)) in kinds and not (is_changed or private.hooks_of(cell))


def is_stack(cell: keras.Layer) -> bool:
    return _is_exactly(cell, keras.layers.StackedRNNCells)


def is_stock(cell: keras.Layer) -> bool:
    return _is_exactly(cell, *_STOCK)


def cells_of(cell: keras.Layer) -> list[Any]:
    return [part for each in cell.cells for part in cells_of(each)] if is_stack(cell) else [cell]


def is_fusable(cell: keras.Layer, training: bool | None) -> bool:
    """Whether it is one of the three that cuDNN and our own kernel have."""
    if not is_stock(cell) or cell.activation is not keras.activations.tanh:
        return False
    has_masks_by_gate = cell.dropout and getattr(cell, "dropout_mask_count", None)
    if training and (cell.recurrent_dropout or has_masks_by_gate or cell.dropout == 1):
        return False
    gate = getattr(cell, "recurrent_activation", keras.activations.sigmoid)
    return gate is keras.activations.sigmoid and getattr(cell, "reset_after", True)


def weights_of(cell: keras.Layer) -> list[Tensor]:
    """Of a cell that `is_fusable`: the kernels of its input and its state, and a bias for each."""
    kernels = [arrays.convert(x) for x in (cell.kernel, cell.recurrent_kernel)]
    bias = None if cell.bias is None else arrays.convert(cell.bias)
    zeros = arrays.full((kernels[0].shape[1],), 0, cell.compute_dtype)
    biases = (
        [zeros] * 2
        if bias is None
        else [bias, zeros]
        if len(bias.shape) == 1
        else [bias[0], bias[1]]
    )
    return [arrays.cast(x, cell.compute_dtype) for x in (*kernels, *biases)]


def draws_numbers_inside(cell: keras.Layer) -> bool:
    """Beyond the dropout masks that Keras's cells draw once for each sequence."""
    return any(
        hasattr(part, "seed_generator") and not (part is cell and has_dropout_masks(cell))
        for part in private.layers_in(cell)
        if not is_stock(part) or part.dropout or part.recurrent_dropout
    )


def has_dropout_masks(cell: keras.Layer) -> bool:
    return all(hasattr(cell, f"get_{name}_mask") for name in _DROPOUTS)


def dropout_masks(cell: keras.Layer, batch: Size, rows: Tensor, state: Tensor) -> list[Any]:
    """For the inputs and for the state. Each is None, a tensor or a list of them, batch first."""
    masks = []
    for name, x in zip(_DROPOUTS, (rows, state), strict=True):
        like = arrays.full((batch, *arrays.shape(x)[1:]), 1, cell.compute_dtype)
        masks.append(getattr(cell, f"get_{name}_mask")(like) if getattr(cell, name) else None)
        getattr(cell, f"reset_{name}_mask")()
    # Keras makes a list that is assigned to a layer one of its own.
    return [list(x) if isinstance(x, list) else x for x in masks]
