"""One batch under other paddings, and its sequences alone."""

from typing import Any, NamedTuple

import numpy as np

from keras_seqops._models.graph.calls import Value

# An odd number also moves the windows of a strided layer.
_WIDER = 3


class Sequences(NamedTuple):
    """An input, or several that share their padding."""

    real: np.ndarray  # (batch, time)
    fills: dict[Value, Any]  # what a step of padding holds, in each input
    ends_only: bool  # lengths cannot describe any other padding


class Batch(NamedTuple):
    inputs: dict[Value, np.ndarray]
    real: list[np.ndarray]  # for each group of `Sequences`

    def places(
        self, row: int, alone: tuple[int, ...], shape: tuple[int, ...], mask: np.ndarray | None
    ) -> Any:
        """Where a tensor of `shape`, with this Keras mask, has what one of shape `alone` holds."""
        known = [real[row] for real in self.real] + ([] if mask is None else [mask[row]])
        at_the_end = not self.real[0][row, 0] and self.real[0][row, -1]
        places = []
        for own, size in zip(alone[1:], shape[1:], strict=True):
            like = [real for real in known if (real.sum(), *real.shape) == (own, size)]
            steps = np.arange(own) + (size - own) * at_the_end
            places.append(np.flatnonzero(like[0]) if like else steps)
        return np.ix_(np.array([row]), *places)


def variants(inputs: dict[Value, np.ndarray], groups: list[Sequences]) -> list[Batch]:
    """As given; on the other side; and wider, on either side."""
    at_the_end = all(
        group.real[:, :1].all(where=group.real.any(1, keepdims=True)) for group in groups
    )
    others = [(0, at_the_end), (_WIDER, False), (_WIDER, True)]
    if all(group.ends_only for group in groups):
        others = [(_WIDER, False)]
    given = Batch(inputs, [group.real for group in groups])
    return [given, *(_repadded(inputs, groups, *other) for other in others)]


def _repadded(
    inputs: dict[Value, np.ndarray], groups: list[Sequences], more: int, in_front: bool
) -> Batch:
    inputs, reals = dict(inputs), []
    for real, fills, ends_only in groups:
        new = np.arange(real.shape[1] + more) < real.sum(1, keepdims=True)
        reals.append(new := new[:, ::-1] if in_front and not ends_only else new)
        for x, fill in fills.items():
            moved = np.full((*new.shape, *inputs[x].shape[2:]), fill, inputs[x].dtype)
            moved[new] = inputs[x][real]
            inputs[x] = moved
    return Batch(inputs, reals)


def alone(
    inputs: dict[Value, np.ndarray], groups: list[Sequences], row: int, copies: int
) -> dict[Value, np.ndarray]:
    result = {x: array[row] for x, array in inputs.items()}
    for group in groups:
        result.update({x: result[x][group.real[row]] for x in group.fills})
    return {x: np.repeat(array[None], copies, 0) for x, array in result.items()}
