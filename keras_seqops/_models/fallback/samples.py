"""Made-up data for probes. It comes through the stock model, so masks and indices mean something."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_seqops._backends import arrays
from keras_seqops._layout import Tensor
from keras_seqops._models.fallback.region import Region, Replay, ancestry
from keras_seqops._models.fallback.scopes import Shaken
from keras_seqops._models.graph.calls import is_tensor
from keras_seqops._models.graph.masks import with_mask
from keras_seqops._models.program.steps import Slot
from keras_seqops._models.program.timelines import Timeline

# Tables of positions ask for narrow ones, patches for multiples, and long windows for wide ones.
_WIDTHS = 17, 7, 64, 4, 1024, 8192


class Role(NamedTuple):
    """What an input of the model holds."""

    fill: Any = 0  # in its padding
    is_mask: bool = False
    is_lengths: bool = False


Roles = Callable[[Slot], Role]


@dataclasses.dataclass
class Sample:
    """Each operand for a full sequence and, in the second row, for a shorter one."""

    arrays: list[np.ndarray]
    results: Any  # their shapes, in the structure that the call gives
    batch: int

    def is_batched(self, region: Region, i: int) -> bool:
        slot = region.operands[i]
        return bool(slot.times) or (slot.rank > 0 and slot.shape[0] in (None, self.batch))

    def width(self, region: Region, timeline: Timeline) -> int:
        return next(
            array.shape[axis]
            for slot, array in zip(region.operands, self.arrays, strict=True)
            for axis, own in slot.times.items()
            if own is timeline
        )

    def filler(self, slot: Slot, i: int, axis: int) -> np.ndarray:
        """What the stock model has in the padding of an operand, to broadcast against it."""
        ends = {own: slice(-1, None) if own == axis else slice(1) for own in slot.times}
        return self.arrays[i][1:2][tuple(ends.get(own, slice(None)) for own in range(slot.rank))]

    def drawn(self, region: Region, lengths: dict[Timeline, np.ndarray]) -> list[np.ndarray]:
        """A batch with these lengths, padded at the end with zeros."""
        rng, batch = np.random.default_rng(0), len(next(iter(lengths.values())))
        steps = {
            timeline: rng.integers(self.width(region, timeline), size=(batch, max(n.max(), 1)))
            for timeline, n in lengths.items()
        }
        if any(len(slot.times) > 1 for slot in region.operands):  # which may be triangles
            steps = {timeline: np.sort(index) for timeline, index in steps.items()}
        return [self._operand(region, i, steps, lengths, rng) for i in range(len(self.arrays))]

    def _operand(
        self, region: Region, i: int, steps: Any, lengths: Any, rng: np.random.Generator
    ) -> np.ndarray:
        slot, array = region.operands[i], self.arrays[i]
        if not self.is_batched(region, i):
            return array
        for timeline, counts in () if slot.times or array[0].size != 1 else lengths.items():
            if array[1].item() != array[0].item() == self.width(region, timeline):
                return counts.astype(array.dtype).reshape(-1, *array.shape[1:])
        x = np.repeat(array[:1], len(next(iter(lengths.values()))), 0)
        for axis, timeline in slot.times.items():
            others = [own for own in range(1, x.ndim) if own != axis]
            x = np.take_along_axis(x, np.expand_dims(steps[timeline], others), axis)
        if _is_float(slot) and len(np.unique(array[0].astype("float32"))) > 2 - (not slot.times):
            x = (x * rng.uniform(0.6, 1.4, x.shape)).astype(array.dtype)
        for axis, timeline in slot.times.items():
            others = [own for own in range(1, x.ndim) if own != axis]
            real = np.arange(x.shape[axis]) < lengths[timeline][:, None]
            x = np.where(np.expand_dims(real, others), x, np.zeros((), x.dtype))
        return x


def sample_of(region: Region, roles: Roles) -> Sample | None:
    """None if the stock model takes nothing that we can think of."""
    calls, starts = ancestry(region.operands, lambda _: True)
    has_floats = any(map(_is_float, starts))
    has_integers = any((x.rank == 2 or "int" in x.dtype) and not roles(x).is_mask for x in starts)
    is_free = any(None in x.shape[1:] for x in starts)
    for width, positive, tokens in itertools.product(
        _WIDTHS[: None if is_free else 1], range(1 + has_floats), (5, 2, 1)[: 1 + 2 * has_integers]
    ):
        batch = max([2, *(x.shape[0] or 0 for x in starts if x.times or x.origins)])
        recipe = batch, width, positive, tokens
        given = {x: _made_up(x, roles(x), seed, *recipe) for seed, x in enumerate(starts)}
        try:
            with Shaken():
                replay = Replay(given)
                replay.run(calls)
                operands = [replay[x] for x in region.operands]
                results = region.structured(operands)
                found = [to_numpy(x) for x in keras.tree.flatten(results) if is_tensor(x)]
        except Exception:  # the user's code refuses data in any way
            continue
        if all(x.size and not has_nan(x[:1] if x.ndim else 0.0) for x in found):
            shapes = keras.tree.map_structure(_spec, results)
            return Sample(list(map(to_numpy, operands)), shapes, batch)
    return None


def _made_up(
    slot: Slot, role: Role, seed: int, batch: int, width: int, positive: int, tokens: int
) -> Tensor:
    rng = np.random.default_rng(seed)
    shape = [batch if slot.times else slot.shape[0] or batch] if slot.rank else []
    shape += [size or width for size in slot.shape[1:]]
    array: Any = np.ones(shape, "float32")
    if slot.dtype == "string":
        return arrays.convert(np.full(shape, "a"))
    if role.is_lengths:
        array *= width
        array[1] = (width + 1) // 2
    elif slot.ones or role.is_mask or slot.dtype == "bool":
        pass
    elif _is_float(slot) and (slot.rank != 2 or positive):
        array = rng.uniform(0.1, 0.9, shape) if positive else rng.normal(size=shape)
    elif slot.rank > 1:  # tokens may come as floats
        # Where 0 is padding, there is a vocabulary.
        low, high = (0, 2) if tokens == 2 and slot.never != 0 else (1, 2 + 4 * (tokens > 1))
        array = rng.integers(low, high, shape)
    real = np.ones(shape[:2], bool)
    for axis in slot.times:
        np.moveaxis(array, axis, 1)[1, (shape[axis] + 1) // 2 :] = role.fill
    if 1 in slot.times:
        real[1, (shape[1] + 1) // 2 :] = False
    x = arrays.cast(
        arrays.convert(array.astype("float32" if _is_float(slot) else "int32")), slot.dtype
    )
    if not slot.mask_rank:
        return x
    real = real.reshape(*real.shape, *[1] * (slot.mask_rank - 2))
    return with_mask(x, arrays.convert(np.broadcast_to(real, shape[: slot.mask_rank]).copy()))


def _spec(x: Any) -> Any:
    return keras.KerasTensor(tuple(x.shape), arrays.dtype(x)) if is_tensor(x) else x


def _is_float(slot: Slot) -> bool:
    return "float" in slot.dtype


def has_nan(x: Any) -> bool:
    return bool(np.any(x != x))


def to_numpy(x: Tensor) -> np.ndarray:
    return np.asarray(keras.ops.convert_to_numpy(x))


def to_tensors(given: Sequence[np.ndarray]) -> list[Tensor]:
    return [
        arrays.convert(np.array(array), None if array.dtype == object else array.dtype.name)
        for array in given
    ]
