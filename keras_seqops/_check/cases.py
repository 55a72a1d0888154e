"""The calls that are compared, on sizes that reach every branch of the kernels' loops."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_seqops import ops
from keras_seqops._layout import Tensor, packed
from keras_seqops._primitives.move import fill_padding
from keras_seqops._primitives.recurrence import recur
from keras_seqops.kernels._call import Call, CpuCall


class Sample(NamedTuple):
    x: np.ndarray  # with NaN in its padding, if it is float
    where: dict[str, np.ndarray]
    lengths: np.ndarray
    axis: int
    label: str


class Case(NamedTuple):
    # (x, the tensors of `where`, the sample) gives the data of the result.
    call: Callable[[Tensor, dict[str, Tensor], Sample], Tensor]
    layouts: tuple[str, ...] = ("lengths", "left", "holes", "offsets")
    rounds: bool = False  # if not, the two paths give the same bits
    call_type: type = Call
    shapes: Sequence[tuple[tuple[int, ...], str]] = ()  # its own; the last is for timing


# Every unit of copying and of loading; several tiles, chunks, teams and blocks of a scan.
_QUICK_SHAPES = [
    ((5, 700, 8), "float32"),
    ((1100, 6), "float16"),
    ((4, 40, 13), "float32"),
    ((3, 70, 136), "bfloat16"),
    ((4, 9, 5), "float64"),
    ((7, 33, 3), "uint8"),
]
_MORE_SHAPES = [
    ((3, 9000), "float32"),
    ((3, 5, 2051), "float32"),
    ((3, 300, 24), "float16"),
    ((4, 37, 13), "bfloat16"),
    ((3, 600, 6), "float64"),
    ((6, 11, 3), "int64"),
]
_TIMED_SHAPE = (64, 128, 256)
# After batch and time: heads, then query, key and value, then features.
_ATTENTION_SHAPES = [
    ((4, 30, 2, 3, 19), "float32"),
    ((3, 60, 4, 3, 64), "bfloat16"),
    ((32, 128, 12, 3, 32), "float32"),
]
# After batch and time, four times the units.
_RECURRENCE_SHAPES = [
    ((15, 20, 76), "float32"),
    ((9, 90, 288), "float32"),
    ((32, 64, 512), "float32"),
]
_POOL_KERNELS = ("sum", "mean", "sqrt", "max", "min", "logsumexp")
_PADDED = ("lengths", "left", "holes")


def _plain(op: Callable[..., Any], **options: Any) -> Callable[..., Tensor]:
    return lambda x, where, sample: op(x, **where, axis=sample.axis, **options)


def _slice(x: Tensor, where: dict[str, Tensor], sample: Sample) -> Tensor:
    start, count = sample.lengths // 3, sample.lengths // 2
    return ops.sequence_slice(x, **where, start=start, count=count, axis=sample.axis).values


def _concat(x: Tensor, where: dict[str, Tensor], sample: Sample) -> Tensor:
    twice = {name: [index, index] for name, index in where.items()}
    return ops.sequence_concat([x, x], **twice, axis=sample.axis).values  # type: ignore[arg-type]


def _expand(x: Tensor, where: dict[str, Tensor], sample: Sample) -> Tensor:
    return ops.sequence_expand(
        ops.sequence_last(x, **where, axis=sample.axis), **where, axis=sample.axis
    )


def _attention(**options: Any) -> Case:
    def call(x: Tensor, where: dict[str, Any], sample: Sample) -> Tensor:
        longest = int(sample.lengths.max())  # XLA then compiles fewer loops
        query, key, value = x[:, :, 0], x[:, :, 1], x[:, :, 2]
        return ops.sequence_attention(query, key, value, **where, longest=longest, **options)

    return Case(call, ("offsets",), rounds=True, call_type=CpuCall, shapes=_ATTENTION_SHAPES)


def _recurrence(gates: int) -> Case:
    """Every operand is made of `x`, so that one gradient shows all of theirs."""

    def call(x: Tensor, where: dict[str, Any], sample: Sample) -> Tensor:
        batch, units = len(sample.lengths), x.shape[1] // 4
        layout = packed(batch, x.shape[0], where["offsets"])
        x = fill_padding(x - 2, layout)
        inputs, start = x[:, : gates * units], x[:batch, : units * (1 + (gates == 4))]
        kernel, bias = inputs[:units] / units, inputs[5:7]
        return recur(inputs, kernel, bias, start, layout, int(sample.lengths.max()))

    return Case(call, ("offsets",), rounds=True, call_type=CpuCall, shapes=_RECURRENCE_SHAPES)


def _values(call: Callable[..., Any]) -> Callable[..., Tensor]:
    return lambda *arguments: call(*arguments)[0]


_pool = functools.partial(_plain, ops.sequence_pool)
CASES = {
    "mask": Case(_plain(ops.sequence_mask, value=3), _PADDED),
    "first": Case(_plain(ops.sequence_first)),
    "last": Case(_plain(ops.sequence_last)),
    "reverse": Case(_plain(ops.sequence_reverse)),
    "align": Case(_values(_plain(ops.sequence_align, padding="pre")), _PADDED),
    "shift": Case(_plain(ops.sequence_shift, steps=2, value=3)),
    "slice": Case(_slice),
    "concat": Case(_concat),
    "pack": Case(_values(_plain(ops.pack)), _PADDED),
    "unpack": Case(_values(_plain(ops.unpack, value=3)), ("offsets",)),
    "expand": Case(_expand, rounds=True),
    **{mode: Case(_pool(mode=mode), rounds=True) for mode in _POOL_KERNELS},
    "softmax": Case(_plain(ops.sequence_softmax), rounds=True),
    "log-softmax": Case(_plain(ops.sequence_softmax, log=True), rounds=True),
    "attention": _attention(),
    "attention, near": _attention(causal=True, window=11, dropout=0.2, seed=0),
    "simple RNN": _recurrence(1),
    "GRU": _recurrence(3),
    "LSTM": _recurrence(4),
}


def timed_sample(case: Case) -> Sample:
    shape = case.shapes[-1][0] if case.shapes else _TIMED_SHAPE
    return draw(case.layouts[0], shape, "float32", axis=1)


def samples(case: Case, quick: bool) -> Iterator[Sample]:
    """If `quick`, each shape takes one layout in turn."""
    shapes: Sequence[tuple[tuple[int, ...], str]]
    shapes = _QUICK_SHAPES if quick else _QUICK_SHAPES + _MORE_SHAPES
    if case.shapes:
        shapes = case.shapes[: 1 if quick else -1]
    for i, (shape, dtype) in enumerate(shapes):
        if "float" in dtype or not case.rounds:
            # From the last, so that the long batch is packed and the long rows have holes.
            layouts = [case.layouts[(i - 2) % len(case.layouts)]] if quick else case.layouts
            for j, layout in enumerate(layouts):
                yield draw(layout, shape, dtype, axis=int((i + j) % 3 < 2))


def draw(layout: str, shape: tuple[int, ...], dtype: str, axis: int) -> Sample:
    rng = np.random.default_rng(shape)
    batch, width = shape[:2]
    lengths = rng.integers(0, width + 1, batch).astype("int32")
    lengths[:2] = width, 0
    mask = np.arange(width) < lengths[:, None]
    mask = {"left": mask[:, ::-1], "holes": rng.permuted(mask, axis=1)}.get(layout, mask)
    x = (rng.integers(1, 256, shape) / (64 if "float" in dtype else 1)).astype(dtype)
    if "float" in dtype:
        x[~mask] = np.nan
    label = f"{dtype} {shape} with {layout}"
    if layout == "offsets":
        offsets = np.concatenate([[0], lengths.cumsum()]).astype("int32")
        return Sample(np.concatenate([x[mask], x[1, :2]]), {"offsets": offsets}, lengths, 1, label)
    x, mask = (np.ascontiguousarray(a if axis else a.swapaxes(0, 1)) for a in (x, mask))
    where = {"lengths": lengths} if layout == "lengths" else {"mask": mask}
    return Sample(x, where, lengths, axis, label)
