"""What a compiled program says when a batch does not fit a static size, or the model."""

import collections
import enum
import logging

_logger = logging.getLogger("keras_seqops")
_told: set[tuple[str, int]] = set()
_traced: collections.Counter[str] = collections.Counter()


class Overflow(enum.Enum):
    ROWS = "`size` is {limit}, but a batch needs {needed} rows. Its last steps are dropped."
    STEPS = "`size` is {limit}, but a sequence needs {needed} steps. Its last ones are dropped."
    COUNT = "`count` is {limit}, but a batch holds {needed} sequences. Its last ones are dropped."
    MODEL = "`size` is {limit}, but a batch needs {needed} rows. Raise it, or leave it out."
    MERGE = "Sequences whose lengths differ, by {needed}, cannot be merged step by step."
    MASKED = (
        "The model's own mask leaves out {needed} steps of a sequence that are not its padding. "
        "Say where the padding is in one way only."
    )
    POSITIONS = "A sequence has {needed} steps, but the table of positions has {limit}."
    HISTORY = "A stream has {needed} steps, but `history` is {limit}. Raise it, or end the stream."


# A whole model has no released values to keep.
_ERRORS = (Overflow.MODEL, Overflow.MERGE, Overflow.MASKED, Overflow.POSITIONS, Overflow.HISTORY)


def report(kind: str, limit: int, needed: int, where: str = "") -> None:
    """Raises, or warns once."""
    message = Overflow[kind].value.format(limit=limit, needed=int(needed))
    if Overflow[kind] in _ERRORS:
        raise ValueError(f"{where}: {message}" if where else message)
    if (kind, limit) not in _told:
        _told.add((kind, limit))
        _logger.warning("keras_seqops: %s", message)


def rearm(kind: str, limit: int) -> None:
    """A newly traced program gets a warning of its own."""
    _told.discard((kind, limit))
    _traced[kind] += 1


def checks_traced() -> int:
    """How often a program has got a check that raises, but for that of a model's `size`."""
    return sum(_traced[kind.name] for kind in _ERRORS if kind is not Overflow.MODEL)
