"""Chooses the size of an output whose shape depends on the lengths."""

from keras_seqops._backends import arrays, tracing
from keras_seqops._core import rules
from keras_seqops._core.arguments import verify
from keras_seqops._core.sequences import require_indexable
from keras_seqops._layout import Layout, Size, Tensor, packed, padded
from keras_seqops._overflow import Overflow
from keras_seqops._primitives.rows import clamp


def exact_size(op: str, size: Tensor, name: str = "size") -> Size:
    """`size`, computed from data, as a dimension."""
    exact = tracing.exact_size(size)
    if exact is not None:
        return exact
    if tracing.infers_shapes_only(size):
        return 1  # broadcasts against whatever the model combines it with
    raise ValueError(
        f"`{op}` needs `{name}` here: its output shape depends on the lengths, and this compiler "
        "(XLA, jax.jit or torch.compile) needs static shapes."
    )


def longest(op: str, lengths: Tensor) -> Size:
    """The width that just holds `lengths`."""
    return exact_size(op, arrays.extreme(arrays.at_least_one(lengths, 0), 0, "max"))


def cut(counts: Tensor, size: Size, kind: Overflow) -> Tensor:
    """Lengths or offsets that could not be checked, clamped to the `size` that was asked for."""
    return clamp(tracing.watch(counts, size, kind) if isinstance(size, int) else counts, size)


def padded_output(name: str, lengths: Tensor, batch: Size, size: Size, axis: int) -> Layout:
    """A padded layout of width `size`. `lengths` are indices, not negative."""
    require_indexable((batch, size))
    if not verify(rules.lengths_in_size, name, lengths, size):
        lengths = cut(lengths, size, Overflow.STEPS)
    return padded(batch, size, axis, lengths)


def packed_output(
    name: str, lengths: Tensor, batch: Size, size: int | None, capacity: Size
) -> Layout:
    """A packed layout of `size` rows; without it exact, or `capacity` if shapes must be static."""
    offsets = arrays.offsets_from(lengths)
    if size is None:
        exact = tracing.exact_size(offsets[-1])
        return packed(batch, capacity if exact is None else exact, offsets)
    if not verify(rules.total_in_size, name, lengths, size):
        offsets = cut(offsets, size, Overflow.ROWS)
    return packed(batch, size, offsets)
