"""Data together with its lengths or offsets, and how an op takes such a pair apart."""

from collections.abc import Collection
from typing import Any, NamedTuple

from keras_seqops._layout import Tensor

_DESCRIPTIONS = ("lengths", "mask", "offsets")


class Padded(NamedTuple):
    """Padded data with its lengths. Ops and layers take it in place of the two.

    Args:
        values: A tensor (batch, time, ...), padded at the end.
        lengths: The number of real steps in each row, (batch,).

    Returns:
        A named tuple.

    Example:

    >>> from keras_seqops import data, ops
    >>> data.to_list(ops.Padded([[1, 2], [3, 0]], [2, 1]))[1].tolist()
    [3]
    """

    values: Tensor
    lengths: Tensor


class Packed(NamedTuple):
    """Sequences end to end, with their offsets. Ops and layers take it in place of the two.

    Args:
        values: A tensor (rows, ...), with a row for each real step.
        offsets: Where each sequence starts, and where the last ends, (batch + 1,).

    Returns:
        A named tuple.

    Example:

    >>> from keras_seqops import data, ops
    >>> data.to_list(ops.Packed([1, 2, 3], [0, 2, 3]))[1].tolist()
    [3]
    """

    values: Tensor
    offsets: Tensor


PAIRS = (Padded, Packed)


def split_pairs(op: str, parameters: Collection[str], given: dict[str, Any]) -> dict[str, Any]:
    """The arguments `given` to an op, with the parts of each pair under their own names."""
    result = dict(given)
    first = next(iter(parameters))
    makes_steps = "size" in parameters and (first in _DESCRIPTIONS or op == "sequence_expand")

    def describe(kind: Any, index: Any) -> None:
        name = kind._fields[1]
        if name not in parameters:
            cure = {"offsets": " `unpack` pads it.", "lengths": " `pack` packs it."}[name]
            takes_other = "lengths" in parameters or "offsets" in parameters
            raise TypeError(f"`{op}` takes no {kind.__name__} data.{cure * takes_other}")
        if result.get(name) is not None:
            raise ValueError(f"{kind.__name__} data has its {name}; received `{name}` as well.")
        result[name] = index

    for name in "lengths", "offsets":
        if isinstance(pair := result.get(name), PAIRS):
            result[name] = None
            describe(type(pair), pair[1])
            if makes_steps and result.get("size") is None:
                result["size"] = {"like": pair.values}
    for name in ("key", "value") if first == "query" else ():
        if isinstance(pair := result.get(name), PAIRS):
            result[name] = pair._asdict()  # which a saved model keeps apart from a list
    data: Any = result.get(first)
    if isinstance(data, PAIRS) and first == "mask":
        raise TypeError(f"`{op}` takes a mask; received {type(data).__name__} data.")
    if isinstance(data, PAIRS) and first != "xs" and op != "sequence_expand":
        result[first] = data.values
        describe(type(data), data[1])
    elif first == "xs" and type(data) in (list, tuple):
        pairs = [x if isinstance(x, PAIRS) else None for x in data]
        result[first] = [x.values if isinstance(x, PAIRS) else x for x in data]
        for kind in PAIRS:
            if any(isinstance(pair, kind) for pair in pairs):
                describe(kind, [pair[1] if isinstance(pair, kind) else None for pair in pairs])
    return result
