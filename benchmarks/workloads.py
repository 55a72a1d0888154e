"""The shapes and ops that are timed, the bytes that each must move, and the right results."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_seqops import ops

Shape = tuple[int, int, int]
GPU_SHAPES = {
    "small": (64, 128, 256),
    "large": (256, 1024, 1024),
    "narrow": (4096, 2048, 16),
    "rows of 1": (16384, 8192, 1),
    "rows of 13": (4096, 2048, 13),
    "skewed": (256, 16384, 32),
}
CPU_SHAPES = {
    "small": (64, 128, 256),
    "large": (64, 256, 1024),
    "narrow": (256, 1024, 16),
    "rows of 1": (2048, 1024, 1),
    "rows of 13": (512, 512, 13),
    "skewed": (64, 2048, 32),
}
_RUN = 4


class Indices(NamedTuple):
    """What every form gets as tensors, so that no compiler can fold them."""

    lengths: Any
    offsets: Any
    start: Any
    count: Any
    weights: Any  # (batch, time)
    left: Any  # the mask of padding on the left
    ids: Any  # runs of `_RUN` steps, and 0 in the padding


class Sizes(NamedTuple):
    batch: int
    time: int
    rows: int  # valid steps in all
    runs: int

    @property
    def limit(self) -> int:
        return self.time // 4


OURS: dict[str, Callable[[Any, Indices, Sizes], Any]] = {
    "mask": lambda x, i, n: ops.sequence_mask(x, i.lengths),
    "last": lambda x, i, n: ops.sequence_last(x, i.lengths),
    "reverse": lambda x, i, n: ops.sequence_reverse(x, i.lengths),
    "slice": lambda x, i, n: ops.sequence_slice(x, i.lengths, start=i.start, count=i.count)[0],
    "pack": lambda x, i, n: ops.pack(x, i.lengths, size=n.rows)[0],
    "unpack": lambda x, i, n: ops.unpack(x, i.offsets, size=n.time)[0],
    "pool": lambda x, i, n: ops.sequence_pool(x, i.lengths),
    "packed pool": lambda x, i, n: ops.sequence_pool(x, offsets=i.offsets),
    "softmax": lambda x, i, n: ops.sequence_softmax(x, i.lengths),
    "log-softmax": lambda x, i, n: ops.sequence_softmax(x, i.lengths, log=True),
    "weighted pool": lambda x, i, n: ops.sequence_pool(x, i.lengths, weights=i.weights),
    "std pool": lambda x, i, n: ops.sequence_pool(x, i.lengths, mode="std"),
    "logsumexp pool": lambda x, i, n: ops.sequence_pool(x, i.lengths, mode="logsumexp"),
    "shift": lambda x, i, n: ops.sequence_shift(x, i.lengths),
    "truncate": lambda x, i, n: ops.sequence_truncate(x, i.lengths, limit=n.limit, keep="last")[0],
    "unpack to mask": lambda x, i, n: ops.unpack(x, i.offsets, mask=i.left)[0],
    "pack runs": lambda x, i, n: ops.pack_runs(x, i.ids, size=n.rows, count=n.runs),
}
# Those that move as many bytes as another.
_LIKE = {
    **dict.fromkeys(["weighted pool", "std pool", "logsumexp pool"], "pool"),
    "log-softmax": "softmax",
    "shift": "mask",
    "unpack to mask": "unpack",
    "pack runs": "pack",
}


@dataclasses.dataclass
class Workload:
    """Lengths are uniform in 1..time; if skewed, one is the whole time and the rest up to 1/32."""

    op: str
    shape: Shape
    dtype: str
    skewed: bool = False

    def __post_init__(self) -> None:
        batch, time, features = self.shape
        self.indices, self.sizes = _draw_indices(batch, time, self.skewed)
        packed, single = (self.sizes.rows, features), (batch, features)
        output = {"pack": packed, "last": single, "pool": single, "packed pool": single}
        output["truncate"] = (batch, self.sizes.limit, features)
        self.input_shape = packed if self._takes_packed else self.shape
        self.output_shape = output.get(self._kind, self.shape)

    @property
    def x(self) -> np.ndarray:
        return _random(self.input_shape, self.dtype, 1)

    @property
    def cotangent(self) -> np.ndarray:
        return _random(self.output_shape, self.dtype, 2)

    @property
    def _kind(self) -> str:
        return _LIKE.get(self.op, self.op)

    @property
    def _takes_packed(self) -> bool:
        return self._kind in ("unpack", "packed pool")

    @functools.cached_property
    def tensors(self) -> tuple[Any, Any, Indices]:
        convert = keras.ops.convert_to_tensor
        return convert(self.x), convert(self.cotangent), Indices(*map(convert, self.indices))

    def bytes_moved(self, with_gradient: bool) -> int:
        """Each row that matters read once, and each output row written once."""
        batch, time, valid, _ = self.sizes
        kept = int(self.indices.lengths.clip(max=self.sizes.limit).sum())
        whole, sliced = batch * time, int(self.indices.count.sum())
        forward, backward = {
            "mask": (valid + whole, valid + whole),
            "last": (2 * batch, batch + whole),
            "reverse": (2 * whole, 2 * whole),
            "slice": (sliced + whole, sliced + whole),
            "pack": (2 * valid, valid + whole),
            "unpack": (valid + whole, 2 * valid),
            "pool": (valid + batch, batch + whole),
            "packed pool": (valid + batch, batch + valid),
            "softmax": (valid + whole, 2 * valid + whole),
            "truncate": (kept + batch * self.sizes.limit, kept + whole),
        }[self._kind]
        return (forward + backward * with_gradient) * self.shape[2] * np.dtype(self.dtype).itemsize

    @functools.cached_property
    def expected(self) -> list[np.ndarray]:
        """The results and then the gradient, a sequence at a time."""
        x, g = self.x.astype("float32"), self.cotangent.astype("float32")
        y, dx = (x.copy(), g.copy()) if self.op == "reverse" else (0 * g, 0 * x)
        lengths, offsets, starts, counts, weights, *_ = self.indices
        for b, n in enumerate(lengths):
            steps, rows = np.s_[b, :n], np.s_[offsets[b] : offsets[b + 1]]
            kept = min(n, self.sizes.limit)
            if self.op == "weighted pool":
                shares = weights[steps][:, None] / weights[steps].sum(dtype="float64")
                y[b], dx[steps] = (x[steps] * shares).sum(0), g[b] * shares
            elif self.op == "std pool":
                y[b] = x[steps].std(0, dtype="float64")
                dx[steps] = g[b] * (x[steps] - x[steps].mean(0)) / (n * np.maximum(y[b], 1e-30))
            elif self.op == "logsumexp pool":
                y[b] = np.log(np.exp(x[steps]).sum(0, dtype="float64"))
                dx[steps] = g[b] * np.exp(x[steps] - y[b])
            elif self.op == "log-softmax":
                y[steps] = x[steps] - np.log(np.exp(x[steps]).sum(0, dtype="float64"))
                dx[steps] = g[steps] - np.exp(y[steps]) * g[steps].sum(0, dtype="float64")
            elif "pool" in self.op:
                source = rows if self._takes_packed else steps
                y[b], dx[source] = x[source].mean(0, dtype="float64"), g[b] / n
            elif self.op == "softmax":
                y[steps] = np.exp(x[steps]) / np.exp(x[steps]).sum(0, dtype="float64")
                dx[steps] = y[steps] * (g[steps] - (y[steps] * g[steps]).sum(0))
            else:
                source, target = {
                    "mask": (steps, steps),
                    "last": (np.s_[b, n - 1], b),
                    "reverse": (np.s_[b, n - 1 :: -1], steps),
                    "slice": (np.s_[b, starts[b] : starts[b] + counts[b]], np.s_[b, : counts[b]]),
                    "pack": (steps, rows),
                    "pack runs": (steps, rows),
                    "unpack": (rows, steps),
                    "unpack to mask": (rows, np.s_[b, -n:]),
                    "shift": (np.s_[b, : n - 1], np.s_[b, 1:n]),
                    "truncate": (np.s_[b, n - kept : n], np.s_[b, :kept]),
                }[self.op]
                y[target], dx[source] = x[source], g[target]
        if self.op == "pack runs":  # finding the runs is most of its job
            begins = [np.arange(start, end, _RUN) for start, end in itertools.pairwise(offsets)]
            return [y, np.concatenate([*begins, offsets[-1:]]), dx]
        return [y, dx]

    @property
    def tolerance(self) -> float:
        """Of the largest value."""
        rounds = "pool" in self.op or "softmax" in self.op
        return {"float32": 1e-4, "bfloat16": 2e-2}[self.dtype] * rounds

    def is_right(self, results: list[np.ndarray]) -> bool:
        return all(
            result.shape == expected.shape
            and np.abs(result.astype("float32") - expected).max()
            <= self.tolerance * np.abs(expected).max()
            for result, expected in zip(results, self.expected, strict=False)
        )


@functools.lru_cache(maxsize=1)
def _draw_indices(batch: int, time: int, skewed: bool) -> tuple[Indices, Sizes]:
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, (time // 32 if skewed else time) + 1, batch)
    if skewed:
        lengths[batch // 2] = time
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    arrays = lengths, offsets, lengths // 4, lengths // 2
    valid = np.arange(time) < lengths[:, None]
    indices = Indices(
        *(array.astype("int32") for array in arrays),
        weights=_random((batch, time), "float32", 3),
        left=valid[:, ::-1].copy(),
        ids=(np.arange(time, dtype="int32") // _RUN + 1) * valid,
    )
    return indices, Sizes(batch, time, int(offsets[-1]), int(indices.ids.max(1).sum()))


@functools.lru_cache(maxsize=6)
def _random(shape: tuple[int, ...], dtype: str, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).random(shape, "float32").astype(dtype)
