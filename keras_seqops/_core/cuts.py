"""Marks the sequences that a `size` has cut, where a program cannot raise.

Their floats become NaN. A cut may leave a packed sequence no row, and whole numbers have no NaN, so
packed data also keeps its true offsets. An op that finds those beyond the rows marks its result.
"""

from keras_seqops._backends import arrays, tracing
from keras_seqops._core.pairs import Packed, Padded
from keras_seqops._dtypes import FLOAT_MAX
from keras_seqops._layout import Kind, Layout, Size, Tensor


def beyond(counts: Tensor, size: Size | None) -> Tensor:
    """Which `counts` exceed `size`. None without one, or if the host has seen that none does."""
    if size is None:
        return None
    known = tracing.host_values(counts, wait=False) if isinstance(size, int) else None
    if known is not None and known.max(initial=0) <= size:
        return None
    return arrays.as_index(counts) > arrays.as_index(size)


def beyond_rows(offsets: Tensor, rows: Size | None) -> Tensor:
    """For each sequence, whether it has steps that the rows do not hold; or None."""
    ends = beyond(offsets, rows)
    return None if ends is None else ends[1:] & (offsets[1:] > offsets[:-1])


def either(*cuts: Tensor) -> Tensor:
    first, *others = [cut for cut in cuts if cut is not None] or [None]
    for cut in others:
        first = first | cut
    return first


def with_nan(x: Tensor, cut: Tensor, axis: int = 1) -> Tensor:
    """`x` has the batch first, or second if its time `axis` is 0."""
    if cut is None or arrays.dtype(x) not in FLOAT_MAX:
        return x
    return arrays.select(~(cut if axis else arrays.expand_dims(cut, 0)), x, float("nan"))


def marked(values: Tensor, offsets: Tensor, cut: Tensor) -> Packed:
    """From the first sequence that is `cut` on, the rows are NaN and the offsets beyond them."""
    if cut is not None:
        rows, offsets = arrays.shape(values)[0], arrays.as_index(offsets)
        is_after = arrays.offsets_from(arrays.as_index(cut)) > 0
        has_steps = is_after[1:] & (cut | (offsets[1:] > offsets[:-1]))
        least = arrays.offsets_from(arrays.as_index(has_steps)) + arrays.as_index(rows)
        end = arrays.extreme(arrays.select(~is_after, offsets), 0, "max")
        values = with_nan(values, (arrays.arange(rows) >= end) & is_after[-1:])
        offsets = arrays.where(is_after & (least > offsets), least, offsets)
    return Packed(values, arrays.cast(offsets, "int32"))


def paired(
    values: Tensor, layout: Layout, lengths: Tensor, size: int | None, cut: Tensor = None
) -> Padded | Packed:
    """The result of an op, whose `layout` holds of these `lengths` what `size` allows.

    `cut` are the sequences that were cut before.
    """
    if layout.kind is Kind.OFFSETS:
        offsets = layout.tensor if size is None else arrays.offsets_from(lengths)
        return marked(values, offsets, either(cut, beyond_rows(offsets, size)))
    values = with_nan(values, either(cut, beyond(lengths, size)), layout.axis)
    if size is not None:  # a compiler keeps the check of `size` only if its result is used
        lengths = arrays.where(lengths > layout.tensor, lengths, layout.tensor)
    return Padded(values, arrays.cast(lengths, "int32"))
