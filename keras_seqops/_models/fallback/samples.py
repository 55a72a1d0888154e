"""Made-up data for probes. It comes through the stock model, so its masks mean something."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_seqops._backends import arrays, tracing
from keras_seqops._layout import Tensor
from keras_seqops._models import private
from keras_seqops._models.fallback import hooks
from keras_seqops._models.fallback.refusals import raise_unless_refusal
from keras_seqops._models.fallback.region import Region, Replay, ancestry, holds_positions
from keras_seqops._models.fallback.scopes import Shaken, unit_gains
from keras_seqops._models.graph.calls import is_tensor
from keras_seqops._models.graph.masks import with_mask
from keras_seqops._models.graph.quiet import quietly
from keras_seqops._models.graph.settings import keeping_attributes
from keras_seqops._models.program.steps import Slot
from keras_seqops._models.program.timelines import Timeline

# Tables of positions ask for narrow ones, patches for multiples, and long windows for wide ones.
_WIDTHS = 17, 7, 64, 4, 1024, 8192


class Role(NamedTuple):
    """What an input of the model holds."""

    fill: Any = 0  # in its padding
    is_mask: bool = False
    is_lengths: bool = False


class _Recipe(NamedTuple):
    batch: int
    width: int
    is_positive: bool
    tokens: int  # how many differ


Roles = Callable[[Slot], Role]


@dataclasses.dataclass
class Sample:
    """Each operand for a full sequence and, in the second row, for a shorter one."""

    arrays: list[np.ndarray]
    results: Any  # their shapes, in the structure that the call gives
    batch: int
    seen: list[tuple[keras.Layer, np.ndarray]]  # what some layers inside were called on
    takes_negatives: bool = False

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
        return self.arrays[i][-1:][tuple(ends.get(own, slice(None)) for own in range(slot.rank))]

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
            if array[-1].item() != array[0].item() == self.width(region, timeline):
                return counts.astype(array.dtype).reshape(-1, *array.shape[1:])
        x = np.repeat(array[:1], len(next(iter(lengths.values()))), 0)
        if holds_positions(slot):
            x = x % np.maximum(lengths[region.timelines[0]], 1).astype(x.dtype)[:, None]
        for axis, timeline in slot.times.items():
            others = [own for own in range(1, x.ndim) if own != axis]
            x = np.take_along_axis(x, np.expand_dims(steps[timeline], others), axis)
        if slot.dtype == "bool" and slot.is_packed:  # a mask that leaves nothing may give NaN
            np.moveaxis(x, slot.axis, 1)[:, 0] = array[0].any()
        if holds_features(array[0]):
            factors = rng.uniform(0.6, 1.4, x.shape)
            if self.takes_negatives:  # zeros in the padding must lose and win a maximum
                factors[:2] *= np.where(x[:2] > 0, 1, -1)
                factors[0] *= -1
            x = (x * factors).astype(array.dtype)
        for axis, timeline in slot.times.items():
            others = [own for own in range(1, x.ndim) if own != axis]
            real = np.arange(x.shape[axis]) < lengths[timeline][:, None]
            x = np.where(np.expand_dims(real, others), x, np.zeros((), x.dtype))
        return x


def sample_of(region: Region, roles: Roles, watched: Sequence[keras.Layer] = ()) -> Sample | None:
    """None if the stock model takes nothing that we can think of."""
    calls, starts = ancestry(region.operands, lambda _: True)
    earlier = [layer for call in calls for layer in private.layers_in(call.operation)]
    structures, seen = [], list[tuple[keras.Layer, Tensor]]()

    def note(layer: keras.Layer, method: Any, args: Any, kwargs: Any) -> Any:
        seen.extend((layer, x) for x in args[:1])
        return method(*args, **kwargs)

    def through_the_model(gains: Tensor, given: list[tuple[Tensor, Tensor]]) -> Any:
        with Shaken(gains, [*region.layers(), *earlier]), quietly():
            replay = Replay({slot: with_mask(*x) for slot, x in zip(starts, given, strict=True)})
            with keeping_attributes(earlier):
                replay.run(calls)
            operands = [replay[x] for x in region.operands]
            seen.clear()
            with hooks.handled(watched, note):
                results = region.structured(operands)
        structures.append(keras.tree.map_structure(_spec, results))
        return operands, list(filter(is_tensor, keras.tree.flatten(results))), [x for _, x in seen]

    has_floats = any(map(_is_float, starts))
    has_integers = any((x.rank == 2 or "int" in x.dtype) and not roles(x).is_mask for x in starts)
    is_free = any(None in x.shape[1:] for x in starts)
    batch = max((x.shape[0] or 2 for x in starts if x.times or x.origins), default=2)
    for width, positive, tokens, without_nan in itertools.product(
        _WIDTHS if is_free else _WIDTHS[:1],
        range(1 + has_floats),
        (5, 2, 1) if has_integers else (5,),
        range(1 + any(has_nan(roles(x).fill) for x in starts)),  # which may spread to all rows
    ):
        recipe = _Recipe(batch, width, bool(positive), tokens)
        given = [
            _made_up(x, roles(x)._replace(fill=0) if without_nan else roles(x), seed, recipe)
            for seed, x in enumerate(starts)
        ]
        try:
            operands, results, inner = tracing.run_once(through_the_model, unit_gains(), given)
            found = list(map(to_numpy, results))
        except Exception as error:  # the user's code refuses data in any way
            raise_unless_refusal(error)
            continue
        if all(x.size and not has_nan(x[:1] if x.ndim else 0.0) for x in found):
            pairs = [(layer, to_numpy(x)) for (layer, _), x in zip(seen, inner, strict=True)]
            return Sample(list(map(to_numpy, operands)), structures[-1], batch, pairs)
    return None


def _made_up(slot: Slot, role: Role, seed: int, recipe: _Recipe) -> tuple[Tensor, Tensor]:
    """And its Keras mask."""
    rng, (batch, width, is_positive, tokens) = np.random.default_rng(seed), recipe
    shape = [size or (width if axis else batch) for axis, size in enumerate(slot.shape)]
    array: Any = np.ones(shape)
    if slot.dtype == "string":
        return arrays.convert(np.full(shape, "a")), None
    if role.is_lengths:
        array *= width
        array[1:] = (width + 1) // 2
    elif slot.ones or role.is_mask or slot.dtype == "bool":
        pass
    elif _is_float(slot) and (slot.rank != 2 or is_positive):
        array = rng.uniform(0.1, 0.9, shape) if is_positive else rng.normal(size=shape)
    elif slot.rank > 1:  # tokens may come as floats; where 0 is padding, there is a vocabulary
        low, high = (0, 2) if tokens == 2 and slot.never != 0 else (1, 2 + 4 * (tokens > 1))
        array = rng.integers(low, high, shape)
    real = np.ones(shape[: slot.mask_rank], bool)
    for axis in slot.times:
        np.moveaxis(array, axis, 1)[1:, (shape[axis] + 1) // 2 :] = role.fill
    if slot.mask_rank and 1 in slot.times:
        real[1:, (shape[1] + 1) // 2 :] = False
    x = arrays.convert(np.asarray(array).astype(slot.dtype), slot.dtype)
    return x, arrays.convert(real) if slot.mask_rank else None


def _spec(x: Any) -> Any:
    return keras.KerasTensor(tuple(x.shape), arrays.dtype(x)) if is_tensor(x) else x


def _is_float(slot: Slot) -> bool:
    return "float" in slot.dtype


def holds_features(x: np.ndarray) -> bool:
    """And so no mask, which must keep its values."""
    return "float" in x.dtype.name and not np.isin(x.astype("float32"), (0, 1)).all()


def has_nan(x: Any) -> bool:
    return bool(np.any(x != x))


def to_numpy(x: Tensor) -> np.ndarray:
    return np.asarray(keras.ops.convert_to_numpy(x))


def to_tensors(given: Sequence[np.ndarray]) -> list[Tensor]:
    return [
        arrays.convert(np.array(array), None if array.dtype == object else array.dtype.name)
        for array in given
    ]
