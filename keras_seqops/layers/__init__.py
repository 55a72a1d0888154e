"""Serializable layers, one for each op, and `PerSequence` for stock layers.

A layer that takes *sequences* is called on one of:

- `x` alone: its Keras mask is used, and without one every step is valid;
- `[x, lengths]` or `[x, mask]`, which win over a Keras mask;
- a `Padded` or `Packed`;
- `[values, offsets]`, if the layer was made with `packed=True`.

Packed and time-major outputs carry no Keras mask.
"""

from keras_seqops.layers._diagonal import Diag
from keras_seqops.layers._indices import Ravel, Unravel
from keras_seqops.layers._packing import Pack, Unpack
from keras_seqops.layers._per_sequence import PerSequence
from keras_seqops.layers._reductions import SequenceExpand, SequencePool, SequenceSoftmax
from keras_seqops.layers._resizing import SequenceConcat, SequenceSlice, SequenceTruncate
from keras_seqops.layers._steps import (
    SequenceAlign,
    SequenceFirst,
    SequenceLast,
    SequenceLengths,
    SequenceMask,
    SequenceReverse,
    SequenceShift,
)

__all__ = [
    "Diag",
    "Pack",
    "PerSequence",
    "Ravel",
    "SequenceAlign",
    "SequenceConcat",
    "SequenceExpand",
    "SequenceFirst",
    "SequenceLast",
    "SequenceLengths",
    "SequenceMask",
    "SequencePool",
    "SequenceReverse",
    "SequenceShift",
    "SequenceSlice",
    "SequenceSoftmax",
    "SequenceTruncate",
    "Unpack",
    "Unravel",
]
