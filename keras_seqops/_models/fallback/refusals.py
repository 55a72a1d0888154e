"""Tells code that refuses its data from a machine that has run out of memory or stack."""

_OUT_OF_MEMORY = "out of memory", "can't allocate memory", "resource_exhausted", "oom when"


def raise_unless_refusal(error: Exception) -> None:
    """Code refuses data in any way, but going on after these errors would change the result."""
    cause: BaseException | None = error
    while cause is not None:  # Keras raises errors again as other classes
        is_out_of_memory = any(text in str(cause).lower() for text in _OUT_OF_MEMORY)
        if is_out_of_memory or isinstance(cause, (MemoryError, RecursionError)):
            raise error
        cause = cause.__context__
