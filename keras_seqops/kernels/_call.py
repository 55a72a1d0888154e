"""One call of the C interface, as a primitive describes it to a framework's binding."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_seqops._dtypes import has_no_bits_set
from keras_seqops._layout import Size, Tensor


class Call(NamedTuple):
    family: str  # the name of its struct in csrc/seqops.h
    fields: Mapping[str, Any]  # that struct's layouts, input tensors and options
    batch: Size
    leading: tuple[Size, ...]  # the output's axes before those of a row
    row: tuple[Size, ...]
    outputs: Mapping[str, str]  # the field and dtype of each; all have the same shape

    @property
    def input(self) -> Tensor:
        return self.fields["input"]


class CpuCall(NamedTuple):
    """Of a family that runs on a CPU only. Its layouts are packed, and its data is float32."""

    family: str
    fields: Mapping[str, Any]  # in the order of the struct
    outputs: Mapping[str, tuple[int, ...]]  # the field and shape of each


def fill_pattern(fill: Any, dtype: str) -> int:
    """The bytes of `fill`, repeated to make one int64."""
    if has_no_bits_set(fill):
        return 0
    element = np.asarray(fill, dtype).tobytes()
    return int.from_bytes(element * (8 // len(element)), sys.byteorder, signed=True)
