"""Seeded random calls of every sequence op, on every layout that it takes."""

import dataclasses
import zlib

import numpy as np

from tests import reference

PADDED = ["full", "lengths", "left", "holes"]
LAYOUTS = {
    "sequence_mask": PADDED,
    "sequence_first": [*PADDED, "offsets"],
    "sequence_last": [*PADDED, "offsets"],
    "sequence_reverse": [*PADDED, "offsets"],
    "sequence_shift": [*PADDED, "offsets"],
    "sequence_truncate": [*PADDED, "offsets"],
    "sequence_pool": [*PADDED, "offsets"],
    "sequence_softmax": [*PADDED, "offsets"],
    "sequence_slice": [*PADDED, "offsets"],
    "sequence_concat": [*PADDED, "offsets"],
    "sequence_expand": [*PADDED, "offsets"],
    "sequence_align": PADDED,
    "pack": PADDED,
    "unpack": ["offsets"],
}
EVERY = [(op, layout) for op, layouts in LAYOUTS.items() for layout in layouts]
# One layout for each way through the code, for the tests that compile.
DISTINCT = [(op, layout) for op, layout in EVERY if layout not in ("full", "left")]
SIZED = (
    "sequence_slice",
    "sequence_truncate",
    "sequence_concat",
    "sequence_expand",
    "pack",
    "unpack",
)
ARITHMETIC = ("sequence_pool", "sequence_softmax")
MOVES = [op for op in LAYOUTS if op not in ARITHMETIC]
POOL_MODES = ["sum", "mean", "sqrt", "max", "min", "logsumexp", "var", "std"]
ROUNDING = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 1e-5, "float64": 1e-12}


@dataclasses.dataclass
class Case:
    op: str
    x: np.ndarray  # with NaN and inf in its padding, if it is float
    clean: np.ndarray  # with finite padding
    tensors: dict
    options: dict

    def call(self, module, x, tensors=None):
        tensors = dict(self.tensors if tensors is None else tensors)
        if self.op == "sequence_concat":
            x = [x, tensors.pop("middle"), x]
        return getattr(module, self.op)(x, **tensors, **self.options)

    def expected(self):
        return self.call(reference, self.x)

    def values(self, x):
        result = self.call(reference, x)
        return result[0] if isinstance(result, tuple) else result

    def cotangent(self):
        return numbers(np.random.default_rng(0), self.values(self.clean).shape, self.x.dtype)

    def expected_gradient(self, cotangent):
        gradient = reference.gradient(lambda x: (self.values(x) * cotangent).sum(), self.clean)
        return gradient.astype(self.x.dtype)

    @property
    def tolerance(self):
        return ROUNDING.get(self.x.dtype.name, 0) if self.op in ARITHMETIC else 0


def numbers(rng, shape, dtype):
    """Distinct where the dtype allows, so that a misplaced element shows and max has no ties."""
    size = int(np.prod(shape))
    order = rng.permutation(size).reshape(shape)
    if np.dtype(dtype) == bool:
        return order % 3 > 0
    if "int" in np.dtype(dtype).name:
        return (np.iinfo(dtype).max - order % 100).astype(dtype)
    return ((order - size // 2) / max(8, size // 16)).astype(dtype)


def draw_sequences(rng, layout, batch, width, features, axis, dtype):
    lengths = rng.integers(0, width + 1, batch).astype("int32")
    lengths[rng.permutation(batch)[:2]] = [width, 0][:batch]
    leading = (batch, width) if axis == 1 else (width, batch)
    if layout == "offsets":
        where = {"offsets": np.concatenate([[0], np.cumsum(lengths)]).astype("int32")}
        leading = (min(int(lengths.sum()) + 2, batch * width),)
    elif layout in ("left", "holes"):
        mask = np.arange(width)[::-1] < lengths[:, None]
        mask = rng.permuted(mask, axis=1) if layout == "holes" else mask
        where = {"mask": mask if axis == 1 else mask.T}
    else:
        where = {"lengths": lengths} if layout == "lengths" else {}
    clean = numbers(rng, leading + features, dtype)
    x = clean.copy()
    if "float" in x.dtype.name:
        x[...] = rng.choice([np.nan, np.inf, -np.inf], x.shape)
        for steps in reference.places(x, axis=axis, **where):
            for step in steps:
                x[step] = clean[step]
    counts = np.array([len(s) for s in reference.places(x, axis=axis, **where)], "int32")
    return x, clean, where, counts


def draw(op, layout, seed=0, *, shape=(4, 5, 2), axis=1, dtype="float32", sized=False, **options):
    """`shape` is (batch, width, *features). `sized` gives `size` to an op that takes one."""
    rng = np.random.default_rng([seed, zlib.crc32(f"{op} {layout}".encode())])
    batch, width, features = shape[0], shape[1], tuple(shape[2:])
    x, clean, tensors, lengths = draw_sequences(rng, layout, batch, width, features, axis, dtype)
    chosen, size = {"axis": axis}, width + 1
    if op in ("sequence_mask", "unpack", "sequence_shift", "sequence_align"):
        chosen["value"] = [-2.5 if "float" in x.dtype.name else 1, 0][seed % 2]
    if op == "sequence_shift":
        chosen["steps"] = [1, -1, -2, 0, 7][seed % 5]
    elif op == "sequence_truncate":
        chosen.update(limit=[2, 3, 2, 0, 6][seed % 5], keep=["last", "first"][seed % 2])
    elif op == "sequence_softmax" and seed % 2:
        chosen["log"] = True
    elif op == "sequence_pool":
        chosen["mode"] = POOL_MODES[seed % 8]
    elif op == "sequence_align":
        chosen["padding"] = ["pre", "post"][seed % 2]
    elif op == "sequence_slice":
        start = rng.integers(0, lengths // 2 + 1).astype("int32")
        count = rng.integers((lengths - start) // 2, lengths - start + 1).astype("int32")
        tensors.update(start=start, count=count)
    elif op == "sequence_concat":
        middle, _, where, _ = draw_sequences(rng, layout, batch, 2, features, axis, dtype)
        tensors = {name: [given, where[name], given] for name, given in tensors.items()}
        tensors["middle"], size = middle, 2 * width + 3
    elif op == "sequence_expand":
        x = clean = numbers(rng, (batch, *features), dtype)
        sized, size = sized or layout == "full", width if "mask" in tensors else size
    if op == "pack" or (layout == "offsets" and op != "unpack"):
        size *= batch
    if sized and op in SIZED:
        chosen["size"] = size
    return Case(op, x, clean, tensors, {**chosen, **options})
