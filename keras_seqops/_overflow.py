"""What a compiled program says when a batch does not fit a static size, or the model."""

import collections
import enum
from typing import NoReturn

_traced: collections.Counter[str] = collections.Counter()


class Overflow(enum.Enum):
    ROWS = "`size` is {limit}, but a batch needs {needed} rows. Raise it, or leave it out."
    STEPS = "`size` is {limit}, but a sequence needs {needed} steps. Raise it, or cut the sequence."
    COUNT = "`count` is {limit}, but a batch holds {needed} sequences. Raise it."
    MODEL = "`size` is {limit}, but a batch needs {needed} rows. Raise it, or convert without it."
    MERGE = "Sequences whose lengths differ, by {needed}, cannot be merged step by step."
    MASKED = (
        "The model's own mask leaves out {needed} steps of a sequence that are not its padding. "
        "Say where the padding is in one way only."
    )
    POSITIONS = "A sequence has {needed} steps, but the table of positions has {limit}."
    HISTORY = "A stream has {needed} steps, but `history` is {limit}. Raise it, or end the stream."
    BLIND = (
        "A mask hides all earlier steps from {needed} steps of a stream, which would then attend "
        "to later ones. Feed a stream only its real steps."
    )
    MISSING = (
        "A sequence is {needed} steps too short for the step that is taken. Leave such sequences "
        "out, or pool instead."
    )
    SECOND_AXIS = (
        "A sample is padded on a second axis, and must run at its own size, which a compiled "
        "function or an export cannot do. Call the model eagerly, or through `fit` or `predict`."
    )


def report(kind: str, limit: int, needed: int, where: str = "") -> NoReturn:
    message = Overflow[kind].value.format(limit=limit, needed=int(needed))
    raise ValueError(f"{where}: {message}" if where else message)


def note_traced(kind: str) -> None:
    _traced[kind] += 1


def checks_traced() -> int:
    """How often a program has got a check that raises, but for that of a model's `size`."""
    return _traced.total() - _traced[Overflow.MODEL.name]
