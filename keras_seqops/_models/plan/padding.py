"""Where the padding of an input is, and how the options of `unpad` and `audit` say it."""

import dataclasses
import functools
import math
import operator
from collections.abc import Collection
from typing import Any, Literal, NamedTuple

import keras
import numpy as np

from keras_seqops._backends import arrays
from keras_seqops._core import arguments
from keras_seqops._core.sequences import read_sequences
from keras_seqops._dtypes import INTEGER_RANGE
from keras_seqops._layout import Kind, Layout, Tensor
from keras_seqops._models.graph.calls import Value
from keras_seqops._models.graph.masks import holds_other_than
from keras_seqops._primitives.rows import PaddedRows

NO_PADDING = (
    "{op} cannot find the padding: no input of this model goes into `Embedding(mask_zero=True)` "
    "or `Masking`. Say where it is, in one of three ways:\n"
    '  mask="name"      an input that is true on the real steps\n'
    '  lengths="name"   an input that counts them\n'
    "  value=0.0        steps at either end that hold only this value are padding\n"
    "The inputs are {names}."
)


@dataclasses.dataclass(frozen=True)
class Padding:
    """`carrier` is the mask or the lengths; or the data, with `value` at the ends or anywhere."""

    kind: Literal["mask", "lengths", "ends", "anywhere"]
    carrier: Value
    value: Any = None
    also: tuple[Value, ...] = ()  # a step is real if it is so in any of these
    is_guess: bool = False  # a value was given for all inputs, and this one may not be meant

    def axis_of(self, x: Value) -> int:
        """Time is the only axis that varies, or else the first."""
        free = [axis for axis, size in enumerate(x.shape) if axis and size is None]
        is_fixed = self.kind == "anywhere" or (self.kind == "mask" and self.carrier.shape[1])
        return free[0] if len(free) == 1 and not is_fixed else 1

    def places(self, carrier: Tensor, x: Tensor, *others: Tensor, known: Tensor = None) -> Layout:
        """All have time on axis 1. `known` lengths, or a mask, win over a value at the ends."""
        if known is not None and self.kind == "ends":
            lengths, mask = (known, None) if len(known.shape) == 1 else (None, known)
            return read_sequences(x, lengths, mask, None, 1).layout()
        if self.kind == "lengths":
            return read_sequences(x, carrier, None, None, 1).layout()
        if self.kind == "mask":
            mask = arrays.squeeze(carrier, 2) if len(carrier.shape) == 3 else carrier
            return read_sequences(x, None, mask, None, 1).layout()
        real = functools.reduce(
            operator.or_, (holds_other_than(own, self.value) for own in (carrier, *others))
        )
        layout = read_sequences(x, None, real, None, 1).layout()
        if self.kind == "anywhere":
            return layout
        rows = PaddedRows(layout)
        begun, ended = rows.step() >= 0, rows.step() + 1 >= rows.spread(rows.lengths)
        return layout._replace(kind=Kind.MASK, tensor=rows.valid | (begun & ~ended))

    def lengths_on_host(self, given: dict[Value, Tensor], width: int) -> np.ndarray:
        """Those of `places`, in NumPy, where no op is compiled for the shape of a batch."""
        inputs = self.carrier, *self.also
        found = [np.asarray(keras.ops.convert_to_numpy(given[x])) for x in inputs]
        if self.kind == "lengths":
            return np.clip(np.ceil(found[0]), 0, width).astype(int).ravel()
        if self.kind == "mask":
            return np.count_nonzero(found[0], tuple(range(1, found[0].ndim)))
        real = np.zeros((len(found[0]), width), bool)
        for x, array in zip(inputs, found, strict=True):
            differs = array == array if math.isnan(self.value) else array != self.value
            real |= np.moveaxis(differs, self.axis_of(x), 1).any(tuple(range(2, differs.ndim)))
        if self.kind == "ends":
            begun = np.logical_or.accumulate(real, 1)
            real = begun & np.logical_or.accumulate(real[:, ::-1], 1)[:, ::-1]
        return real.sum(1)


class Uses(NamedTuple):
    """What the model's own layers do with its inputs."""

    marked: Collection[Value] = ()  # they mark the padding of these
    looked_up: Collection[Value] = ()  # and take these for tokens


def declared_padding(
    inputs: dict[str, Value], uses: Uses, mask: Any, lengths: Any, value: Any
) -> dict[Value, Padding]:
    """By input."""
    options = {"mask": mask, "lengths": lengths, "value": value}
    given = {option: setting for option, setting in options.items() if setting is not None}
    if len(given) > 1 and not all(isinstance(setting, dict) for setting in given.values()):
        raise ValueError(
            "Give one of `mask`, `lengths` and `value`, or a dict by input for each; "
            f"received {' and '.join(f'`{option}`' for option in given)}."
        )
    result: dict[Value, Padding] = {}
    for option, setting in given.items():
        is_guess = not isinstance(setting, dict) and option == "value"
        if not isinstance(setting, dict):
            carrier = None if option == "value" else named_input(inputs, option, setting)
            setting = dict.fromkeys(_sequence_inputs(inputs, uses, option, carrier), setting)
        for name, entry in setting.items():
            data = named_input(inputs, option, name)
            if entry is None:  # it has no padding
                continue
            if data.rank < 2 or data in result:
                raise ValueError(
                    f"`{option}` needs an input of shape (batch, time, ...) that no other option "
                    f"describes; {name!r} has {data.shape}."
                )
            padding = dataclasses.replace(_padding(inputs, option, data, entry), is_guess=is_guess)
            result[data] = padding
            if option == "mask":
                result[padding.carrier] = padding
    return result


def named_input(inputs: dict[str, Value], option: str, name: Any) -> Value:
    if not isinstance(name, str):
        raise TypeError(
            f"`{option}` must be the name of an input, one of {list(inputs)}; "
            f"received {type(name).__name__}."
        )
    if name not in inputs:
        raise ValueError(f"`{option}` names {name!r}, but the inputs are {list(inputs)}.")
    return inputs[name]


def _padding(inputs: dict[str, Value], option: str, data: Value, entry: Any) -> Padding:
    if option == "value":
        number = arguments.read_number(entry)
        if not (math.isnan(number) and data.dtype not in INTEGER_RANGE):
            number = arguments.read_fill(number, data.dtype)
        return Padding("ends", data, number)
    carrier = named_input(inputs, option, entry)
    rank, shape = (2, "(batch, time)") if option == "mask" else (1, "(batch,)")
    fits = carrier.rank >= rank and carrier.shape[rank:] in ((), (1,))
    padding = Padding("mask" if option == "mask" else "lengths", carrier)
    if not fits or (
        option == "mask" and arguments.differ(carrier.shape[1], data.shape[padding.axis_of(data)])
    ):
        raise ValueError(
            f"`{option}` must name an input of shape {shape}, for data of shape {data.shape}; "
            f"{entry!r} has {carrier.shape}."
        )
    return padding


def _sequence_inputs(
    inputs: dict[str, Value], uses: Uses, option: str, carrier: Value | None
) -> list[str]:
    """Those that an option without a dict is about."""
    found = {name: x for name, x in inputs.items() if x is not carrier and x.rank > 1}
    if option == "mask" and carrier is not None and carrier.rank > 1:
        found = {n: x for n, x in found.items() if x.shape[1] == carrier.shape[1]} or found
    for is_likelier in (
        lambda x: x.shape[1] is None or x.shape[1:].count(None) == 1,
        lambda x: (
            x.rank > 2 or x in uses.looked_up or (x.dtype in INTEGER_RANGE and x.shape[1] != 1)
        ),
        # Beside tokens, other whole numbers are indices, unless they turn out to be merged in.
        lambda x: x.rank > 2 or x in uses.looked_up or not uses.looked_up,
        lambda x: x not in uses.marked,
    ):
        found = {name: x for name, x in found.items() if is_likelier(x)} or found
    if len({None if None in x.shape[1:] else x.shape[1] for x in found.values()}) != 1:
        shapes = {name: x.shape for name, x in inputs.items()}
        raise ValueError(
            f"`{option}` must be a dict from data input to its setting, because the shapes do not "
            f"show which inputs are sequences: {shapes}."
        )
    return list(found)
