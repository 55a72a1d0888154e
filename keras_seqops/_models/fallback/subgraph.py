"""A piece of unknown code as a function of tensors."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras

from keras_seqops._backends import arrays
from keras_seqops._layout import Tensor
from keras_seqops._models import private
from keras_seqops._models.graph.calls import Call, Value, is_tensor, map_values, values_in
from keras_seqops._models.graph.masks import mask_or_ones, with_mask
from keras_seqops._models.graph.quiet import DROPPED_MASK, quietly
from keras_seqops._models.graph.watch import Watch
from keras_seqops._models.program.builder import Builder
from keras_seqops._models.program.steps import Slot
from keras_seqops._models.program.timelines import Timeline
from keras_seqops._models.rules.table import has_rule, package_of
from keras_seqops._stock import is_from_keras


def ancestry(
    slots: Iterable[Slot], follows: Callable[[Slot], bool]
) -> tuple[list[Call], list[Slot]]:
    """The calls of the stock model that make `slots`, in order, and the slots they start at."""
    calls: dict[Call, None] = {}
    starts: dict[Slot, None] = {}
    stack = [(slot, False) for slot in slots][::-1]
    while stack:
        slot, is_ready = stack.pop()
        if slot.maker is None or not follows(slot):
            starts[slot] = None
        elif is_ready:
            calls[slot.maker[0]] = None
        elif slot.maker[0] not in calls:
            stack += [(slot, True), *((x, False) for x in slot.maker[0].inputs[::-1])]
    return list(calls), list(starts)


class Replay:
    """Runs calls as the stock model does, from the tensors of some slots."""

    def __init__(self, given: dict[Slot, Tensor]) -> None:
        self._given = given
        self._results: dict[Call, list[Any]] = {}

    def __getitem__(self, slot: Slot) -> Tensor:
        if slot in self._given or slot.maker is None:
            return self._given[slot]
        return self._results[slot.maker[0]][slot.maker[1]]

    def run(self, calls: Sequence[Call]) -> Any:
        """Gives the results of the last."""
        results = None
        with quietly(DROPPED_MASK):  # no result depends on such a mask any more
            for call in calls:
                args, kwargs = map_values(self.__getitem__, (call.args, call.kwargs))
                results = call.operation(*args, **kwargs)
                self._results[call] = keras.tree.flatten(results)
        return results


class Subgraph:
    """One call, after those that make its inputs without a batch axis.

    Its operands are the data and then the Keras masks that say more than the padding does. Its
    results are the call's tensors, and then the masks that the code itself gives them.
    """

    def __init__(self, plan: Builder, call: Call) -> None:
        earlier, self.data = ancestry(call.inputs, lambda slot: slot.is_deferred)
        self.call, self.calls, self.name = call, [*earlier, call], call.name
        own = [x for x in self.data if x.mask_rank and (x.has_fine_mask or list(x.times) != [1])]
        self.mask_index = {x: len(self.data) + i for i, x in enumerate(own)}
        self.operands = [*self.data, *map(plan.keras_mask, own)]
        self.timelines = list(dict.fromkeys(t for x in self.operands for t in x.times.values()))
        self.roots: list[Timeline] = list(dict.fromkeys(t.root for t in self.timelines))
        self.first_timelines = [next(t for t in self.timelines if t.root is x) for x in self.roots]
        # Hears of each attribute that the code reads while it is read, by layer number and name.
        self.note_read: Callable[[tuple[int, str]], Any] = lambda _: None
        self.watch = Watch(self.layers)
        self.masks_itself = any(map(_makes_masks, self.layers()))
        # An example may not hit the values that these leave out.
        self.masks_any_value = has_rule(call.operation) or isinstance(
            call.operation, keras.layers.Lambda
        )
        keeps_masks = self.masks_itself or any(x.has_fine_mask for x in self.data)
        ranks = [x.mask_rank for x in values_in(call.outputs)]
        self.masked = {i: n for i, n in enumerate(ranks) if n > 2 or (n == 2 and keeps_masks)}

    @property
    def takes_positions(self) -> bool:
        return any(map(holds_positions, self.operands))

    def layers(self) -> list[keras.Layer]:
        found = (layer for call in self.calls for layer in private.layers_in(call.operation))
        return list({id(layer): layer for layer in found}.values())

    def structured(self, tensors: Sequence[Tensor], masks: dict[Slot, Tensor] | None = None) -> Any:
        """`masks` are for operands with padding. Without one, all steps are real."""
        given = {}
        for slot, x in zip(self.data, tensors, strict=False):
            mask = (masks or {}).get(slot)
            if slot in self.mask_index:
                mask = tensors[self.mask_index[slot]]
            elif mask is None and slot.mask_rank:
                mask = arrays.full(arrays.shape(x)[:2], True, "bool")
            given[slot] = with_mask(x, mask)
        return Replay(given).run(self.calls)

    def tensors_in(self, results: Any) -> list[Any]:
        """The graph may have a tensor where the code gives None."""
        leaves = keras.tree.flatten(results)
        if self.call.outputs is None:
            return list(filter(is_tensor, leaves))
        pairs = zip(leaves, keras.tree.flatten(self.call.outputs), strict=False)
        return [x if is_tensor(x) else None for x, spec in pairs if isinstance(spec, Value)]

    def __call__(
        self, tensors: Sequence[Tensor], masks: dict[Slot, Tensor] | None = None
    ) -> list[Tensor]:
        results = self.tensors_in(self.structured(tensors, masks))
        results = [arrays.full((), False, "bool") if x is None else x for x in results]
        return [*results, *(mask_or_ones(results[i], rank) for i, rank in self.masked.items())]


def holds_positions(x: Slot) -> bool:
    """Indices that come with the batch count the places of the padded input."""
    return "int" in x.dtype and not x.times and bool(x.origins) and x.shape[1:] == (None,)


def _makes_masks(layer: keras.Layer) -> bool:
    if isinstance(layer, keras.layers.Lambda):
        return layer.supports_masking
    is_own = not is_from_keras(type(layer).compute_mask)
    marks = isinstance(layer, keras.layers.Masking) or getattr(layer, "mask_zero", False)
    return bool(marks) or (is_own and package_of(type(layer)) != "keras")
