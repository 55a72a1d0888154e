"""`Batches` as a converted model takes them: with the lengths that their padding does not show."""

from typing import Any

import keras
import numpy as np

from keras_seqops._models.graph.calls import values_in
from keras_seqops._models.plan.conversion import Conversion
from keras_seqops._models.plan.padding import Padding
from keras_seqops._models.training import lengths
from keras_seqops.data import Batches
from keras_seqops.data._batches import Sequences


class Feed(keras.utils.PyDataset):
    def __init__(self, model: keras.Model, batches: Batches, is_predicting: bool = False) -> None:
        super().__init__()
        self._batches, self._is_predicting = batches, is_predicting
        x, y, _ = batches._parts
        self.sent: dict[str, Sequences] = {}
        self._has_one_width = False
        inputs = model._runner().read(x, keras.utils.unpack_x_y_sample_weight(batches[0])[0])
        if inputs is None:
            return
        given = {value: x for value, x in inputs.given.items() if isinstance(x, Sequences)}
        require_padding_known(inputs.conversion, given)
        program, search = inputs.conversion.plan_for(False)
        outputs = values_in(program.outputs)
        if _needs_lengths(inputs.conversion, given):
            self.sent |= sequences_in(x, "x")
        if is_predicting:  # Keras joins the outputs of all batches
            self._has_one_width = any(slot.times for slot in outputs)
            return
        targets = {name: own for name, own in sequences_in(y, "y").items() if own.is_padded}
        groups = {own.group for own in given.values()}
        has_input_steps = len(search.roots) == 1 and all(
            list(slot.times.values()) == list(search.roots.values()) for slot in outputs
        )
        if not (has_input_steps and all({own.group} == groups for own in targets.values())):
            self.sent |= targets

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: int) -> Any:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(self._batches[index])
        samples, epoch = self._batches._samples(index), self._batches._epoch
        if self._has_one_width and np.ptp(epoch.widths, axis=0).any():
            x = self._batches._padded(samples, epoch.widths.max(0))[0]
        x = lengths.joined(x, lengths_of(self.sent, samples))
        return (
            (x,)
            if y is None or self._is_predicting
            else (x, y, weights)[: 2 + (weights is not None)]
        )

    def on_epoch_begin(self) -> None:
        if not self._is_predicting:
            self._batches.on_epoch_begin()

    def on_epoch_end(self) -> None:
        if not self._is_predicting:
            self._batches.on_epoch_end()


def sequences_in(part: Any, name: str) -> dict[str, Sequences]:
    """By the keys that `lengths.joined` takes."""
    leaves = enumerate(keras.tree.flatten(part))
    return {f"{name}{i}": leaf for i, leaf in leaves if isinstance(leaf, Sequences)}


def lengths_of(sequences: dict[str, Sequences], samples: np.ndarray) -> dict[str, np.ndarray]:
    return {name: own.lengths[samples].astype("int32") for name, own in sequences.items()}


def require_padding_known(conversion: Conversion, given: dict[Any, Sequences]) -> None:
    """Raises where the model would take the padding of `Batches` for steps."""
    search = conversion.plan_for(False).search
    for x, own in given.items():
        padding = conversion.padding.get(x)
        if not own.is_padded:
            continue
        if x.rank > 1 and x not in search.described and x in conversion.used_inputs:
            raise ValueError(
                f"The batches pad {own.name}, but `unpad` knows no padding for that input, so it "
                "would count as steps. Name the input in `mask`, `lengths` or `value`."
            )
        is_marked = padding and padding.carrier is x and padding.kind in ("mask", "anywhere")
        if padding and is_marked and not _pads_alike(own, padding):
            raise ValueError(
                f"The batches are padded with {own.value}, but this model takes "
                f"{padding.value or 0} for padding, so it would count the padding as steps. Pass "
                f"`value={padding.value or 0}` to `Batches` or `predict`."
            )


def _pads_alike(own: Sequences, padding: Padding) -> bool:
    return np.array_equal(own.value, padding.value or 0, equal_nan=True)


def _needs_lengths(conversion: Conversion, given: dict[Any, Sequences]) -> bool:
    """Whether `value` would find other steps than the real ones."""
    if conversion.second_axes.keys() & given.keys():
        return True
    for padding in set(conversion.padding.values()):
        carriers = [given[x] for x in (padding.carrier, *padding.also) if x in given]
        if padding.kind != "ends" or not carriers:
            continue
        if any(own.is_padded and not _pads_alike(own, padding) for own in carriers):
            return True
        ends = [own.ends_hold(padding.value) for own in carriers]
        if len({own.group for own in carriers}) > 1 or np.all(ends, 0).any():
            return True
    return False
