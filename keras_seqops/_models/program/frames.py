"""Where the sequences of each timeline lie, while one batch runs.

Packed data keeps its batch and time axes, since stock layers fix their axes when they are built.
Its rows fill a batch of 1, or of 2 under XLA. Spare rows hold anything finite, and get a
gradient of 0.
"""

import copy
from typing import Any

import keras
import numpy as np

from keras_seqops import _overflow
from keras_seqops._backends import arrays, tracing
from keras_seqops._dtypes import FLOAT_MAX
from keras_seqops._layout import Kind, Layout, Size, Tensor, packed, padded
from keras_seqops._models.private import is_building
from keras_seqops._models.program.timelines import Resize, Timeline
from keras_seqops._overflow import Overflow
from keras_seqops._primitives import reduce
from keras_seqops._primitives.move import move
from keras_seqops._primitives.rows import PackedRows, clamp, lengths_of, rows_of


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


class Frame:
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
    def checkable(self) -> Any:
        """The lengths for `Run.limit`, which can raise without a wait if they are on the host."""
        return self.lengths if self.known is None else self.known

    def cut_at(self, width: Size) -> Any:
        """The lengths, but none beyond `width`. They are on the host if these are."""
        if self.known is not None:
            return np.minimum(self.known, width)
        return keras.ops.minimum(self.lengths, arrays.as_index(width))

    def with_width(self, width: Size) -> "Frame":
        result = copy.copy(self)
        result.known_width, result.places = width, None
        return result

    def resized(self, resize: Resize) -> "Frame":
        lengths = resize.of_counts(self.lengths)
        bound = (self.rows * resize.times + self.batch * max(resize.plus, 0)) // resize.over
        width = None if self.known_width is None else arrays.at_least(resize(self.known_width), 1)
        if width is not None:
            bound = arrays.smallest(bound, self.batch * width)
        known = None if self.known is None else resize.of_table(self.known)
        return Frame(lengths, self.batch, width, bound, self.is_exact, known)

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
        rows, valid = to_rows(x, axis), self.valid()
        harmless = 0.5 if arrays.dtype(x) in FLOAT_MAX else 1
        filler = arrays.select(valid[:1], arrays.stop_gradient(rows[:1]), harmless)
        return from_rows(arrays.select(valid, rows, filler), axis)

    def count(self, flags: Tensor) -> Tensor:
        """For each sequence, how many of its rows (rows,) are flagged."""
        return PackedRows(self.layout).reduce(arrays.cast(flags, "int32"), "sum")


class Run:
    """The frames of one batch, and the sequences whose results cannot be trusted."""

    def __init__(self) -> None:
        self.frames: dict[Timeline, Frame] = {}
        self.bins: dict[Timeline, Any] = {}
        self.known: dict[Any, Tensor] = {}  # by input: its lengths or mask, if the caller has them
        self.invalid: Tensor = None
        self.is_stale = False  # the batch has shown a step that its plan does not hold

    def __getitem__(self, timeline: Timeline) -> Frame:
        if timeline not in self.frames:
            assert timeline.parent is not None
            self.frames[timeline] = self[timeline.parent].resized(timeline.resize)
        return self.frames[timeline]

    def cropped(self, timelines: list[Timeline]) -> "Run":
        """The same batch, with padded forms no wider than its longest sequence."""
        result = Run()
        for timeline in {*timelines, *(timeline.root for timeline in timelines)}:
            result.frames[timeline] = self[timeline].with_width(self[timeline].longest())
        return result

    def viewed(self) -> "Run":
        """The same batch, for code whose tensors may not leave it, such as a branch of a graph."""
        result = Run()
        result.frames = dict(self.frames)
        return result

    def start(
        self,
        root: Timeline,
        places: Layout,
        size: int | None = None,
        known: np.ndarray | None = None,
    ) -> None:
        """`size` is a limit only in a trace. An eager call reads lengths that are not `known`."""
        lengths, is_padded = lengths_of(places), len(places.shape) == 2
        known = tracing.eager_counts(lengths) if known is None else known
        size = None if known is not None and size is not None and known.sum() > size else size
        bound = places.batch * places.capacity if is_padded else places.capacity
        if size is not None:
            needed = self.limit(arrays.offsets_from(lengths)[1:], size, Overflow.MODEL, lengths > 0)
            lengths = clamp(needed, size) - clamp(needed - lengths, size)
            bound = arrays.smallest(bound, size)
        width = places.capacity if is_padded else None
        frame = self.frames[root] = Frame(lengths, places.batch, width, bound, size is None, known)
        frame.places = places

    def padded(self, x: Tensor, times: dict[int, Timeline]) -> Tensor:
        """From the form that a slot with these times has, with zeros after each sequence."""
        for axis, timeline in times.items():
            frame = self[timeline]
            x = frame.unpack(x, axis) if len(times) == 1 else frame.fitted(x, axis)
        return x

    def packed(self, x: Tensor, times: dict[int, Timeline]) -> Tensor:
        """The way back, from any width."""
        for axis, timeline in times.items():
            frame = self[timeline]
            x = frame.pack(x, axis) if len(times) == 1 else frame.fitted(x, axis)
        return x

    def checked(self, x: Tensor, root: Timeline) -> Tensor:
        """An input, which must have the batch and width that the padding of `root` describes."""
        frame, shape = self[root], arrays.shape(x)
        expected = frame.batch, frame.width
        if any(map(sizes_differ, shape, expected)):
            raise ValueError(
                f"Inputs that share their padding must have one batch and width, {expected}; "
                f"received {shape}. If each has its own, say so with a dict by input."
            )
        return arrays.with_shape(x, (*expected, *shape[2:]))

    def limit(
        self, counts: Tensor, limit: int, kind: Overflow, matters: Tensor = None, where: str = ""
    ) -> Tensor:
        """`counts`, one for each sequence. Beyond `limit`, raises if it can, or else gives NaN."""
        known: Any = counts
        if not isinstance(counts, np.ndarray):
            known = tracing.host_values(counts := arrays.as_index(counts), wait=False)
        if known is not None:
            if known.max(initial=0) > limit and not is_building():
                _overflow.report(kind.name, limit, known.max(), where)
            return counts
        counts = tracing.watch(counts, limit, kind)
        self.invalidate(counts > limit if matters is None else (counts > limit) & matters)
        return counts

    def invalidate(self, sequences: Tensor) -> None:
        if sequences is not None:
            self.invalid = sequences if self.invalid is None else self.invalid | sequences

    def marked(self, x: Tensor) -> Tensor:
        """A result with the batch first, and NaN for the spoilt sequences."""
        if self.invalid is None or not x.shape or not keras.backend.is_float_dtype(x.dtype):
            return x
        return arrays.select(~self.invalid, x, float("nan"))
