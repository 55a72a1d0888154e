"""The results of ops, and their shapes for a symbolic call."""

import keras

from keras_seqops._backends import arrays
from keras_seqops._core.arguments import SymbolicOffsets
from keras_seqops._core.pairs import Packed, Padded
from keras_seqops._core.sequences import Sequences
from keras_seqops._layout import Tensor, padded_shape


def as_int32(indices: Tensor) -> Tensor:
    return arrays.cast(indices, "int32")


def spec(shape: tuple[int | None, ...], dtype: str) -> Tensor:
    return keras.KerasTensor(shape, dtype)


def same_spec(given: Sequences) -> Tensor:
    return spec(given.x.shape, given.dtype)


def row_each_spec(given: Sequences) -> Tensor:
    return spec((*given.batch_axes, *given.features), given.dtype)


def offsets_spec(batch: int | None) -> Tensor:
    return SymbolicOffsets((None if batch is None else batch + 1,), "int32")


def packed_spec(given: Sequences, rows: int | None) -> Packed:
    return Packed(spec((rows, *given.features), given.dtype), offsets_spec(given.batch))


def padded_spec(given: Sequences, width: int | None, axis: int) -> Padded:
    shape = (*padded_shape(given.batch, width, axis), *given.features)
    return Padded(spec(shape, given.dtype), spec((given.batch,), "int32"))
