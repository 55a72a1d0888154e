"""What a compiled program says when a batch does not fit a static size."""

import enum
import logging

_logger = logging.getLogger("keras_seqops")
_told: set[tuple[str, int]] = set()


class Overflow(enum.Enum):
    ROWS = "`size` is {limit}, but a batch needs {needed} rows. Its last steps are dropped."
    STEPS = "`size` is {limit}, but a sequence needs {needed} steps. Its last ones are dropped."
    COUNT = "`count` is {limit}, but a batch holds {needed} sequences. Its last ones are dropped."
    MODEL = "`size` is {limit}, but a batch needs {needed} rows. Raise it, or leave it out."


def report(kind: str, limit: int, needed: int) -> None:
    """Warns once. A whole model has no released values to keep, and raises."""
    message = Overflow[kind].value.format(limit=limit, needed=int(needed))
    if Overflow[kind] is Overflow.MODEL:
        raise ValueError(message)
    if (kind, limit) not in _told:
        _told.add((kind, limit))
        _logger.warning("keras_seqops: %s", message)


def rearm(kind: str, limit: int) -> None:
    """A newly traced program gets a warning of its own."""
    _told.discard((kind, limit))
