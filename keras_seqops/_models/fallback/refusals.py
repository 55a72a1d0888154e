"""Tells code that refuses its data from a machine that has run out of memory or stack."""

import traceback

from keras_seqops._stock import causes

_OUT_OF_MEMORY = "out of memory", "can't allocate memory", "resource_exhausted", "oom when"


class NeedsOwnLength(ValueError):
    """A program with static shapes cannot give some code each sequence at its own length."""


def raise_unless_refusal(error: Exception) -> None:
    """Code refuses data in any way, but going on after these errors would change the result."""
    for cause in causes(error):
        is_out_of_memory = any(text in str(cause).lower() for text in _OUT_OF_MEMORY)
        if is_out_of_memory or isinstance(cause, (MemoryError, RecursionError)):
            raise error
    for cause in causes(error):  # a frame may hold a scope open, as torch 2.6's checkpoint does
        traceback.clear_frames(cause.__traceback__)
