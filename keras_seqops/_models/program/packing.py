"""Where the sequences of each timeline lie, while one batch runs.

Packed data keeps its batch and time axes, since stock layers fix their axes when they are built.
Its rows fill a batch of 1, or of 2 under XLA. Spare rows hold anything finite, and get a
gradient of 0.
"""

import copy
from typing import Any

import keras
import numpy as np

from keras_seqops._backends import arrays, tracing
from keras_seqops._dtypes import FLOAT_MAX
from keras_seqops._layout import Kind, Layout, Size, Tensor, packed, padded
from keras_seqops._models.program.timelines import Resize
from keras_seqops._primitives import reduce
from keras_seqops._primitives.move import move
from keras_seqops._primitives.rows import PackedRows, rows_of


def moved_axis(x: Tensor, source: int, target: int) -> Tensor:
    order = [axis for axis in range(len(x.shape)) if axis != source]
    order.insert(target, source)
    return x if source == target else arrays.transpose(x, order)


def to_rows(x: Tensor, axis: int = 1) -> Tensor:
    """Packed data as the primitives take it: (rows, ...)."""
    return arrays.flatten_steps(moved_axis(x, axis, 1))


def as_one_row(rows: Tensor, axis: int = 1) -> Tensor:
    features = arrays.static_shape(rows)[1:]
    if not all(features):
        return moved_axis(arrays.expand_dims(rows, 0), 1, axis)
    # LiteRT has a convolution only if a constant shows it the channels.
    return moved_axis(arrays.reshape(rows, (1, -1, *features)), 1, axis)


def from_rows(rows: Tensor, axis: int = 1) -> Tensor:
    """On a CPU, XLA takes thirty times as long for the gradient of a scale if the batch is 1."""
    count, *features = arrays.shape(rows)
    if not _is_halved(count):
        return as_one_row(rows, axis)
    return moved_axis(arrays.reshape(rows, (2, count // 2, *features)), 1, axis)


def sizes_differ(a: Size, b: Size) -> bool:
    """As far as can be told while tracing."""
    return isinstance(a, int) and isinstance(b, int) and a != b


def _is_halved(rows: Size) -> bool:
    return tracing.under_xla() and isinstance(rows, int) and rows % 2 == 0


class Packing:
    """The sequences of one timeline, end to end from row 0."""

    def __init__(
        self,
        lengths: Tensor,
        batch: Size,
        width: Size | None,
        bound: Size,
        may_be_exact: bool,
        known: np.ndarray | None = None,
    ) -> None:
        """No length exceeds `width`, and their total does not exceed `bound`.

        In an eager call the lengths are `known` on the host. All sizes follow from those, so that
        a batch waits for its device once.
        """
        offsets, exact = arrays.offsets_from(lengths), None
        self.known = tracing.host_values(lengths, wait=False) if known is None else known
        if self.known is None and may_be_exact:
            self.known = tracing.eager_counts(lengths)
        if may_be_exact:
            exact = tracing.exact_size(offsets[-1]) if self.known is None else int(self.known.sum())
        self.lengths, self.batch, self.known_width = lengths, batch, width
        self.is_exact = exact is not None  # then only a batch without steps has a spare row
        self.is_full = isinstance(exact, int) and exact > 0
        self._has_steps = None if exact is None or isinstance(exact, int) else exact > 0
        self.rows = arrays.at_least(bound if exact is None else exact, 1)
        if isinstance(self.rows, int) and not self.is_exact:
            self.rows += self.rows % 2  # for `from_rows`
        self.layout = packed(batch, self.rows, offsets)
        self.places: Layout | None = None  # where the steps came from
        self.fits_bins = False  # the host has found that it does

    @property
    def width(self) -> Size:
        """Of the padded form."""
        return self.longest() if self.known_width is None else self.known_width

    @property
    def row_shape(self) -> tuple[Size, Size]:
        """The batch and time axes of the packed form."""
        return (2, self.rows // 2) if _is_halved(self.rows) else (1, self.rows)

    @property
    def is_sparse(self) -> bool:
        """Whether the packed form may be the smaller one."""
        sizes = self.rows, self.batch, self.width
        return not all(isinstance(n, int) for n in sizes) or sizes[0] < sizes[1] * sizes[2]

    def longest(self) -> Size:
        """The least width that can be had here, and at least 1."""
        if self.known is not None and (self.is_exact or not tracing.under_xla()):
            return int(self.known.max(initial=1))
        if self.is_exact or tracing.runs_on_cpu(self.lengths):
            exact = tracing.exact_size(
                arrays.extreme(arrays.at_least_one(self.lengths, 0), 0, "max")
            )
            if exact is not None:
                return arrays.at_least(exact, 1)
        return self.rows if self.known_width is None else arrays.at_least(self.known_width, 1)

    @property
    def bound(self) -> int | None:
        """A static bound on the lengths, where that costs no wait for the device."""
        if not self.is_exact:
            return self.known_width if isinstance(self.known_width, int) else None
        return None if self.known is None or tracing.compiles_each_op() else int(self.longest())

    @property
    def checkable(self) -> Any:
        """The lengths for `Run.limit`, which can raise without a wait if they are on the host."""
        return self.lengths if self.known is None else self.known

    def cut_at(self, width: Size) -> Any:
        """The lengths, but none beyond `width`. They are on the host if these are."""
        if self.known is not None:
            return np.minimum(self.known, width)
        return keras.ops.minimum(self.lengths, arrays.as_index(width))

    def with_width(self, width: Size) -> "Packing":
        result = copy.copy(self)
        result.known_width, result.places = width, None
        return result

    def resized(self, resize: Resize) -> "Packing":
        lengths = resize.of_counts(self.lengths)
        bound = (self.rows * resize.times + self.batch * max(resize.plus, 0)) // resize.over
        width = None if self.known_width is None else arrays.at_least(resize(self.known_width), 1)
        if width is not None:
            bound = arrays.smallest(bound, self.batch * width)
        known = None if self.known is None else resize.of_table(self.known)
        return Packing(lengths, self.batch, width, bound, self.is_exact, known)

    def valid(self) -> Tensor:
        return PackedRows(self.layout).valid

    def positions(self) -> Tensor:
        rows = PackedRows(self.layout)
        return arrays.cast(arrays.select(rows.valid, rows.step()), "int32")

    def at_the_end(self, width: Size | None = None) -> Layout:
        return padded(self.batch, self.width if width is None else width, 1, self.lengths)

    def mask(self, layout: Layout | None = None) -> Tensor:
        return rows_of(layout or self.at_the_end()).valid

    def pack(self, x: Tensor, axis: int = 1, source: Layout | None = None) -> Tensor:
        """From `source`, by default padded at the end."""
        x = moved_axis(x, axis, 1)
        source = source or padded(self.batch, arrays.shape(x)[1], 1)
        return from_rows(move(x, source, self.layout), axis)

    def unpack(self, x: Tensor, axis: int = 1, target: Layout | None = None) -> Tensor:
        result = move(to_rows(x, axis), self.layout, target or self.at_the_end())
        return moved_axis(result, 1, axis)

    def spread(self, x: Tensor, axis: int = 1) -> Tensor:
        """From a time axis of 1."""
        return from_rows(reduce.spread(arrays.squeeze(x, axis), self.layout), axis)

    def pack_or_spread(self, x: Tensor, axis: int) -> Tensor:
        """From a time axis that may turn out to be 1, as that of `x[:, -1:]` does."""
        size = arrays.shape(x)[axis]
        if isinstance(size, int):
            return self.spread(x, axis) if size == 1 else self.pack(x, axis)
        steps = arrays.clip(arrays.arange(self.width), 0, arrays.as_index(size) - 1)
        return self.pack(arrays.take(x, steps, axis), axis)

    def fitted(self, x: Tensor, axis: int) -> Tensor:
        """Padded `x`, cut or widened to this width on `axis`, with zeros beyond the lengths."""
        x = moved_axis(x, axis, 1)
        source = padded(self.batch, arrays.shape(x)[1], 1)
        return moved_axis(move(x, source, self.at_the_end()), 1, axis)

    def moved(self, x: Tensor, axis: int, source: Layout, target: Layout) -> Tensor:
        """Between two padded layouts of these sequences."""
        if source.kind is not Kind.MASK and target.kind is not Kind.MASK:
            return x
        return moved_axis(move(moved_axis(x, axis, 1), source, target), 1, axis)

    def made_safe(self, x: Tensor, axis: int) -> Tensor:
        """Spare rows repeat a real one, so that a logarithm or root is finite there too."""
        if self.is_full:
            return x
        harmless = 0.5 if arrays.dtype(x) in FLOAT_MAX else 1
        if self._has_steps is not None:
            return arrays.where(self._has_steps, x, arrays.constant(harmless, arrays.dtype(x)))
        rows, valid = to_rows(x, axis), self.valid()
        filler = arrays.select(valid[:1], arrays.stop_gradient(rows[:1]), harmless)
        return from_rows(arrays.select(valid, rows, filler), axis)

    def count(self, flags: Tensor) -> Tensor:
        """For each sequence, how many of its rows (rows,) are flagged."""
        return PackedRows(self.layout).reduce(arrays.cast(flags, "int32"), "sum")
