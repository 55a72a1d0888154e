"""What makes a value bad, in NumPy. Each rule raises a ValueError that names the first bad row."""

import numpy as np

# A float count may be off by this share of itself, as (1 / 41) * 41 is in float32.
FLOAT_SLACK = 2.0**-21


def _refuse(name: str, values: np.ndarray, bad: np.ndarray, expected: str) -> None:
    if bad.any():
        place = tuple(int(i) for i in np.argwhere(bad)[0])
        row = f" in row {place[0]}" if place else ""
        element = f" (element {place})" if len(place) > 1 else ""
        raise ValueError(f"`{name}` must {expected}; received {values[place]}{row}{element}.")


def _vector(values: np.ndarray) -> np.ndarray:
    """Counts as they will be used: a column is a vector, and a rounding error is forgiven."""
    values = values[:, 0] if values.shape[1:] == (1,) else values
    if values.dtype.kind != "f":
        return values
    nearest = np.rint(values)
    with np.errstate(invalid="ignore"):
        close = np.abs(values - nearest) <= np.minimum(np.abs(values) * FLOAT_SLACK, 0.25)
    return np.where(close, nearest, values)


def whole(name: str, values: np.ndarray) -> None:
    if values.dtype.kind == "f":
        bad = ~np.isfinite(values) | (values != np.floor(values))
        _refuse(name, values, bad, "hold whole numbers")


def counts(name: str, values: np.ndarray, limit: int, limit_name: str = "the limit") -> None:
    values = _vector(values)
    whole(name, values)
    # On short vectors, argmin and argmax cost a fifth of what min and max do.
    if (
        values.size
        and not 0 <= values.item(values.argmin()) <= values.item(values.argmax()) <= limit
    ):
        _refuse(name, values, values < 0, "not be negative")
        _refuse(name, values, values > limit, f"not exceed {limit_name}, {limit}")


def lengths_in_width(name: str, lengths: np.ndarray, width: int) -> None:
    counts(name, lengths, width, "the number of time steps")


def lengths_in_size(name: str, lengths: np.ndarray, size: int) -> None:
    counts(name, lengths, size, "`size`")


def lengths_in_longest(name: str, lengths: np.ndarray, longest: int) -> None:
    counts(name, lengths, longest, "`longest`")


def mask_in_size(name: str, ends: np.ndarray, size: int) -> None:
    _refuse(name, ends, ends > size, f"have its last valid step within `size`, {size}")


def total_in_size(name: str, lengths: np.ndarray, size: int, size_name: str = "`size`") -> None:
    ends = lengths.cumsum(dtype="int64")
    if ends.size and ends[-1] > size:
        row = int(np.argmax(ends > size))
        raise ValueError(
            f"`{name}` must fit {size_name}, {size} rows; received {ends[-1]} steps in all, "
            f"and row {row} ends at {ends[row]}."
        )


def total_in_int32(name: str, lengths: np.ndarray, limit: int) -> None:
    counts(name, lengths, limit)
    total_in_size(name, _vector(lengths), limit, "int32 offsets")


def offsets_in_rows(
    name: str, offsets: np.ndarray, rows: int, rows_name: str = "the number of rows"
) -> None:
    offsets = _vector(offsets)
    counts(name, offsets, rows, rows_name)
    if offsets[0] != 0:
        raise ValueError(
            f"`{name}` must start at 0; received {offsets[0]} in row 0. "
            "If these are lengths, `lengths_to_offsets` converts them."
        )
    falling = offsets[1:] < offsets[:-1]
    if np.count_nonzero(falling):
        _refuse(name, offsets, np.concatenate([[False], falling]), "never fall")


def offsets_in_size(name: str, offsets: np.ndarray, size: int) -> None:
    offsets_in_rows(name, offsets, size, "`size`")


def same_counts(name: str, counts: np.ndarray, lengths: np.ndarray) -> None:
    if np.count_nonzero(counts != lengths):
        row = int(np.argmax(counts != lengths))
        raise ValueError(
            f"`{name}` must have as many valid steps as each sequence has; received "
            f"{counts[row]} in row {row}, whose length is {lengths[row]}."
        )


def whole_sequences(name: str, ends: np.ndarray, offsets: np.ndarray) -> None:
    if ends[-1] != offsets[-1] or not np.isin(ends, offsets).all():
        raise ValueError(
            f"`{name}` must have a row for each of the {len(offsets) - 1} sequences, or rows that "
            f"each hold whole sequences and together all {offsets[-1]} steps; received "
            f"{len(ends) - 1} rows with {ends[-1]} steps."
        )


def runs_in_count(name: str, runs: np.ndarray, count: int) -> None:
    if runs[0] > count:
        raise ValueError(f"`{name}` must fit `count`, {count} sequences; received {runs[0]}.")


def zero_or_one(name: str, mask: np.ndarray) -> None:
    _refuse(name, mask, (mask != 0) & (mask != 1), "be boolean or hold only 0 and 1")


def slice_in_sequence(name: str, start: np.ndarray, count: np.ndarray, lengths: np.ndarray) -> None:
    outside = start.astype("int64") + count > lengths
    if np.count_nonzero(outside):
        row = int(np.argmax(outside))
        raise ValueError(
            f"`{name}` must not exceed the length of its sequence; received start {start[row]} "
            f"and count {count[row]} in row {row}, whose length is {lengths[row]}."
        )


def indices_in_shape(name: str, indices: np.ndarray, largest: np.ndarray, note: str = "") -> None:
    """`largest` is a number, or broadcasts against `indices` with one for each coordinate."""
    whole(name, indices)
    # Reducing each coordinate is several times faster than comparing along a short last axis.
    columns = np.moveaxis(indices, -largest.ndim, 0) if largest.ndim else [indices]
    limits = largest.ravel().tolist()
    if not indices.size or (
        indices.min() >= 0
        and all(c.max().item() <= n for c, n in zip(columns, limits, strict=True))
    ):
        return
    bad = (indices < 0) | (indices > largest)
    limit = np.broadcast_to(largest, indices.shape)[bad][0]
    _refuse(name, indices, bad, f"lie inside `shape`, from 0 to {limit}{note}")


def indices_in_int32(name: str, indices: np.ndarray, largest: np.ndarray) -> None:
    note = " (a -1 in `shape` goes past int32 with int64 indices and KERAS_X64_MODE=explicit_x64)"
    indices_in_shape(name, indices, largest, note)
