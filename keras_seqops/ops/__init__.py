"""Functions on batches of variable-length sequences.

Each sequence gets the result that it would get alone and unpadded. Say where the sequences are
with at most one of:

- `lengths`, shape (batch,), for data (batch, time, ...) padded at the end;
- `mask`, shaped like the first two axes of the data, for padding anywhere;
- `offsets`, shape (batch + 1,), for packed data (rows, ...).

A `Padded` or `Packed` stands for data with its lengths or offsets. With none of these, every step
is real. `axis=0` means that padded data is (time, batch, ...).
"""

from keras_seqops._core.pairs import Packed, Padded
from keras_seqops.ops._attention import sequence_attention
from keras_seqops.ops._diagonal import diag, diag_embed
from keras_seqops.ops._indices import ravel_multi_index, unravel_index
from keras_seqops.ops._lengths import (
    lengths_to_mask,
    lengths_to_offsets,
    mask_to_lengths,
    offsets_to_lengths,
    position_ids,
    segment_ids,
)
from keras_seqops.ops._packing import pack, unpack
from keras_seqops.ops._reductions import sequence_expand, sequence_pool, sequence_softmax
from keras_seqops.ops._resizing import sequence_concat, sequence_slice, sequence_truncate
from keras_seqops.ops._runs import pack_runs
from keras_seqops.ops._steps import (
    sequence_align,
    sequence_first,
    sequence_last,
    sequence_mask,
    sequence_reverse,
    sequence_shift,
)

__all__ = [
    "Packed",
    "Padded",
    "diag",
    "diag_embed",
    "lengths_to_mask",
    "lengths_to_offsets",
    "mask_to_lengths",
    "offsets_to_lengths",
    "pack",
    "pack_runs",
    "position_ids",
    "ravel_multi_index",
    "segment_ids",
    "sequence_align",
    "sequence_attention",
    "sequence_concat",
    "sequence_expand",
    "sequence_first",
    "sequence_last",
    "sequence_mask",
    "sequence_pool",
    "sequence_reverse",
    "sequence_shift",
    "sequence_slice",
    "sequence_softmax",
    "sequence_truncate",
    "unpack",
    "unravel_index",
]
