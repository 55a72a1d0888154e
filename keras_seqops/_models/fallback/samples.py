"""An example of what some code takes. It comes through the stock model, and judges nothing.

It gives the shapes of the operands, and the values that masks have in the padding.
"""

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
from keras_seqops._models.fallback.scopes import Isolated, keeping_attributes
from keras_seqops._models.fallback.subgraph import Replay, Subgraph, ancestry, holds_positions
from keras_seqops._models.graph.calls import is_tensor, spec_of
from keras_seqops._models.graph.masks import with_mask
from keras_seqops._models.graph.quiet import quietly
from keras_seqops._models.graph.watch import Watch
from keras_seqops._models.program.steps import Slot
from keras_seqops._models.program.timelines import Timeline
from keras_seqops._symbols import field
from keras_seqops._symbols.field import Symbols

# Tables of positions ask for narrow ones, patches for multiples, and long windows for wide ones.
_WIDTHS = 17, 7, 64, 4, 1024, 8192


class Role(NamedTuple):
    """What an input of the model holds."""

    fill: Any = 0  # in its padding
    is_mask: bool = False
    is_lengths: bool = False
    is_carrier: bool = False  # its steps that hold `fill` mark the padding


Roles = Callable[[Slot], Role]


class Operand(NamedTuple):
    """For a full sequence and, in the second row, for a shorter one."""

    shape: tuple[int, ...]
    values: np.ndarray | None  # None for features
    is_batched: bool
    follows_lengths: bool  # it is made of masks and lengths alone
    nonzero: slice  # the steps that are known not to be 0


@dataclasses.dataclass
class Sample:
    operands: list[Operand]
    results: Any  # their shapes, in the structure that the call gives
    seen: list[tuple[keras.Layer, np.ndarray]]  # what some layers inside were called on

    def width(self, subgraph: Subgraph, timeline: Timeline) -> int:
        return next(
            own.shape[axis]
            for slot, own in zip(subgraph.operands, self.operands, strict=True)
            for axis, other in slot.times.items()
            if other is timeline
        )

    def filler(self, slot: Slot, i: int, axis: int) -> np.ndarray | None:
        """What the stock model has in the padding of an operand, to broadcast against it."""
        if (values := self.operands[i].values) is None:
            return None
        ends = {own: slice(-1, None) if own == axis else slice(1) for own in slot.times}
        found = values[-1:][tuple(ends.get(own, slice(None)) for own in range(slot.rank))]
        return np.nan_to_num(found.astype("float32")) if _is_float(slot) else found

    def symbols(self, subgraph: Subgraph, lengths: dict[Timeline, int], name: int) -> list[Symbols]:
        """The operands of one sequence, in a batch of 1."""
        return [self._symbols(subgraph, i, lengths, name) for i in range(len(self.operands))]

    def _symbols(
        self, subgraph: Subgraph, i: int, lengths: dict[Timeline, int], name: int
    ) -> Symbols:
        slot, own = subgraph.operands[i], self.operands[i]
        if not own.is_batched:
            return field.fresh(("operand", i), own.shape)
        sizes = {0: 1} | {axis: lengths[timeline] for axis, timeline in slot.times.items()}
        shape = [sizes.get(axis, n) for axis, n in enumerate(own.shape)]
        if slot.ones:
            return np.ones(shape)
        if own.values is not None and own.follows_lengths:
            full = np.unique(own.values[0].astype("float64"))
            if slot.times and len(full) == 1:
                return np.full(shape, field.numbers(full[0]))
            for timeline in () if slot.times or len(subgraph.roots) > 1 else lengths:
                if full.tolist() == [self.width(subgraph, timeline)] != own.values[-1].ravel()[:1]:
                    return np.full(shape, float(lengths[timeline]))
        if own.values is not None and holds_positions(slot):
            return field.numbers(own.values[:1] % lengths[subgraph.timelines[0]])
        result = field.fresh(("operand", i, name), shape)
        if slot.rank == 2:
            result.view("int64")[:, own.nonzero] |= field.IS_NONZERO
        return result

    def example(self, i: int, x: Symbols) -> np.ndarray:
        """Numbers that the code can take in place of these symbols, equal where those are."""
        values = self.operands[i].values
        if values is None or values.dtype.kind not in "biu":
            return np.where(x == x, x, 0.1 + 0.8 * field.residues_of(x) / field.PRIME)
        return np.where(x == x, x, values[0].max(initial=0) if values.ndim else values)


def sample_of(
    subgraph: Subgraph, roles: Roles, watched: Sequence[keras.Layer] = ()
) -> Sample | None:
    """None if the stock model takes nothing that we can think of."""
    # Features of a known shape can be made up directly, which spares running all layers before.
    calls, starts = ancestry(subgraph.operands, lambda x: bool(watched) or not _can_start_at(x))
    earlier = [layer for call in calls for layer in private.layers_in(call.operation)]
    follows = [_follows_lengths(x, roles) for x in subgraph.operands]
    has_values = [
        own or bool(watched) or not _holds_features(x)
        for x, own in zip(subgraph.operands, follows, strict=True)
    ]
    specs, seen = list[Any](), list[tuple[keras.Layer, Tensor]]()

    def note(layer: keras.Layer, method: Any, args: Any, kwargs: Any) -> Any:
        seen.extend((layer, x) for x in args[:1])
        return method(*args, **kwargs)

    def through_the_model(given: list[tuple[Tensor, Tensor]]) -> Any:
        with Isolated([*subgraph.layers(), *earlier]), quietly():
            replay = Replay({slot: with_mask(*x) for slot, x in zip(starts, given, strict=True)})
            with keeping_attributes(Watch(lambda: earlier)):
                replay.run(calls)
            operands = [replay[x] for x in subgraph.operands]
            seen.clear()
            with subgraph.watch.restored(), hooks.handled(watched, note):
                results = subgraph.structured(operands)
        specs[:] = keras.tree.map_structure(spec_of, [operands, results])
        return list(itertools.compress(operands, has_values)), [x for _, x in seen]

    has_integers = any((x.rank == 2 or "int" in x.dtype) and not roles(x).is_mask for x in starts)
    is_free = any(None in x.shape[1:] for x in starts)
    batch = max((x.shape[0] or 2 for x in starts if x.times or x.origins), default=2)
    run = tracing.run_once if watched or any(has_values) else tracing.shapes_only
    for width, tokens in itertools.product(
        _WIDTHS if is_free else _WIDTHS[:1], (5, 2, 1) if has_integers else (5,)
    ):
        given = [
            _made_up(x, roles(x), seed, (batch, width), tokens) for seed, x in enumerate(starts)
        ]
        try:
            found, inner = run(through_the_model, given)
        except Exception as error:  # the user's code refuses data in any way
            raise_unless_refusal(error)
            continue
        if any(0 in x.shape for x in keras.tree.flatten(specs[1]) if is_tensor(x)):
            continue
        values = map(to_numpy, found)
        operands = [
            Operand(
                tuple(spec.shape),
                next(values) if has_own else None,
                bool(slot.times) or (slot.rank > 0 and slot.shape[0] in (None, batch)),
                follows_own,
                _nonzero(slot, roles),
            )
            for slot, spec, has_own, follows_own in zip(
                subgraph.operands, specs[0], has_values, follows, strict=True
            )
        ]
        pairs = [(layer, to_numpy(x)) for (layer, _), x in zip(seen, inner, strict=True)]
        return Sample(operands, specs[1], pairs)
    return None


def _can_start_at(slot: Slot) -> bool:
    is_static = None not in (n for axis, n in enumerate(slot.shape) if axis not in (0, *slot.times))
    keeps_width = slot.is_packed and slot.timeline.parent is slot.timeline.made_from is None
    return is_static and keeps_width and _holds_features(slot) and not slot.has_fine_mask


def _follows_lengths(slot: Slot, roles: Roles) -> bool:
    calls, starts = ancestry([slot], lambda x: not x.ones)
    is_fixed = all(not getattr(call.operation, "variables", ()) for call in calls)
    return is_fixed and all(x.ones or roles(x).is_mask or roles(x).is_lengths for x in starts)


def _holds_features(slot: Slot) -> bool:
    """Whether it is data, as against a mask, which must keep its values in the padding."""
    is_wide = slot.rank > 2 and slot.rank - 1 not in slot.times and slot.shape[-1] != 1
    return _is_float(slot) and (
        is_wide if slot.times else slot.rank != 2 or None not in slot.shape[1:]
    )


def _nonzero(slot: Slot, roles: Roles) -> slice:
    role = roles(slot)
    return slice(
        None if slot.never == 0 else int(slot.is_input and role.is_carrier and role.fill == 0)
    )


def _made_up(
    slot: Slot, role: Role, seed: int, sizes: tuple[int, int], tokens: int
) -> tuple[Tensor, Tensor]:
    """An input of the model, with at most so many different `tokens`, and its Keras mask."""
    rng, (batch, width) = np.random.default_rng(seed), sizes
    shape = [size or (width if axis else batch) for axis, size in enumerate(slot.shape)]
    array: Any = np.ones(shape)
    if slot.dtype == "string":
        return arrays.convert(np.full(shape, "a")), None
    if role.is_lengths:
        array *= width
        array[1:] = (width + 1) // 2
    elif slot.ones or role.is_mask or slot.dtype == "bool":
        pass
    elif _is_float(slot) and slot.rank != 2:
        array = rng.uniform(0.1, 0.9, shape)
    elif slot.rank > 1:  # tokens may come as floats; where 0 is padding, there is a vocabulary
        low, high = (0, 2) if tokens == 2 and slot.never != 0 else (1, 2 + 4 * (tokens > 1))
        array = rng.integers(low, high, shape)
    real = np.ones(shape[: slot.mask_rank], bool)
    for axis in slot.times:
        np.moveaxis(array, axis, 1)[1:, (shape[axis] + 1) // 2 :] = np.nan_to_num(role.fill)
    if slot.mask_rank and 1 in slot.times:
        real[1:, (shape[1] + 1) // 2 :] = False
    x = arrays.convert(np.asarray(array).astype(slot.dtype), slot.dtype)
    return x, arrays.convert(real) if slot.mask_rank else None


def _is_float(slot: Slot) -> bool:
    return "float" in slot.dtype


def to_numpy(x: Tensor) -> np.ndarray:
    return np.asarray(keras.ops.convert_to_numpy(x))
