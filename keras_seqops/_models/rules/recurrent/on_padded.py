"""The stock layer on a batch that is padded at the end, for accelerators and exports."""

from typing import Any

import keras
import numpy as np

from keras_seqops._backends import arrays, tracing
from keras_seqops._backends.base.loops import Tensors
from keras_seqops._layout import INT32_MAX, Tensor, padded
from keras_seqops._models.graph.flag import as_option
from keras_seqops._models.graph.overrides import fixed, overridden
from keras_seqops._models.program.packing import Packing, from_rows, to_rows
from keras_seqops._models.rules.recurrent.cells import cells_of, is_stock
from keras_seqops._models.rules.recurrent.on_rows import dropped

_SHUT = 1e4  # as the input of a gate
_FORWARD = {"go_backwards": False, "return_sequences": True, "return_state": True}


def with_mask(
    layer: keras.Layer, packing: Packing, rows: Tensor, start: Any, training: bool | None
) -> tuple[Tensor, Tensors]:
    """No row is empty, as TensorFlow's cuDNN requires."""
    is_unrolled = layer.unroll or not tracing.can_run_eagerly()  # as torch's tracers do
    width = arrays.at_least(packing.width, 1) if is_unrolled else packing.longest()
    mask = packing.mask(padded(packing.batch, width, 1, arrays.clip(packing.lengths, 1, INT32_MAX)))
    x = packing.unpack(from_rows(rows), target=packing.at_the_end(width))
    if not all(map(is_stock, cells_of(layer.cell))):  # it may not be finite at 0
        filler = arrays.select(packing.valid()[:1], arrays.stop_gradient(rows[:1]), 0.5)
        x = arrays.select(packing.mask(packing.at_the_end(width)), x, arrays.expand_dims(filler, 0))
    # Or Keras would repeat the first state on the padding, which need not have the output's shape.
    members = {} if is_stock(layer.cell) else {"zero_output_for_mask": fixed(True)}
    forward = _forward(layer, **members)
    output, *states = forward(x, initial_state=start, mask=mask, **as_option(training))
    return to_rows(packing.pack(output)), [
        arrays.select(packing.lengths > 0, x, arrays.cast(first, arrays.dtype(x)))
        for x, first in zip(keras.tree.flatten(states), keras.tree.flatten(start), strict=True)
    ]


def without_mask(
    layer: keras.Layer,
    packing: Packing,
    rows: Tensor,
    start: Tensors,
    training: bool | None,
    needs_states: bool,
) -> tuple[Tensor, Tensor | None]:
    """Padding after a sequence cannot reach its outputs. Also gives an LSTM's last memory, if that
    is needed: a further input shuts the gates on the padding, which keeps the memory.
    """
    cell, target = layer.cell, packing.at_the_end(packing.longest())
    x = packing.unpack(from_rows(dropped(cell, packing, rows, training)), target=target)
    members: dict[str, Any] = {}
    if keeps_memory := needs_states and len(start) > 1:
        is_padding = arrays.cast(~packing.mask(target), arrays.dtype(x))
        x = arrays.concatenate([x, arrays.expand_dims(is_padding, 2)], 2)
        kernel = arrays.convert(cell.kernel)
        shut = arrays.convert(np.repeat([[-_SHUT, _SHUT, 0, 0]], cell.units, 1), "float32")
        kernel = arrays.concatenate([kernel, arrays.cast(shut, arrays.dtype(kernel))], 0)
        cell = overridden(cell, kernel=fixed(arrays.cast(kernel, cell.compute_dtype)))
        members = {"cell": fixed(cell), "input_spec": fixed(None)}
    output, *states = _forward(layer, **members)(x, initial_state=list(start), training=False)
    return to_rows(packing.pack(output)), states[1] if keeps_memory else None


def _forward(layer: keras.Layer, **members: Any) -> Any:
    return overridden(layer, **{name: fixed(x) for name, x in _FORWARD.items()}, **members)
