"""The oracle: each op as a plain NumPy loop over sequences. It shares no code with the package."""

import numpy as np


def places(x, lengths=None, mask=None, offsets=None, axis=1):
    """For each sequence, the index into `x` of each of its steps."""
    if offsets is not None:
        return [[(r,) for r in range(offsets[b], offsets[b + 1])] for b in range(len(offsets) - 1)]
    result = []
    for b in range(x.shape[1 - axis]):
        steps = [(b, t) if axis == 1 else (t, b) for t in range(x.shape[axis])]
        if lengths is not None:
            steps = steps[: lengths[b]]
        result.append([step for step in steps if mask is None or mask[step]])
    return result


def features(x, where):
    return x.shape[2 if where.get("offsets") is None else 1 :]


def split(x, **where):
    return [[x[step] for step in steps] for steps in places(x, **where)]


def padded(sequences, row, dtype, size, axis, value=0):
    values = np.full((len(sequences), size, *row), value, dtype)
    for b, sequence in enumerate(sequences):
        for t, step in enumerate(sequence[:size]):
            values[b, t] = step
    lengths = np.array([min(len(sequence), size) for sequence in sequences], "int32")
    return values if axis == 1 else values.swapaxes(0, 1), lengths


def packed(sequences, row, dtype, size):
    steps, offsets = [], [0]
    for sequence in sequences:
        steps += sequence
        offsets.append(len(steps[:size]))
    values = np.zeros((len(steps) if size is None else size, *row), dtype)
    for r, step in enumerate(steps[:size]):
        values[r] = step
    return values, np.array(offsets, "int32")


def rebuilt(sequences, x, where, size, width):
    if where.get("offsets") is not None:
        return packed(sequences, x.shape[1:], x.dtype, size)
    size = width if size is None else size
    return padded(sequences, x.shape[2:], x.dtype, size, where.get("axis", 1))


def one_per_sequence(x, where, function):
    sequences = split(x, **where)
    result = np.zeros((len(sequences), *features(x, where)), x.dtype)
    for b, sequence in enumerate(sequences):
        if sequence:
            result[b] = function(sequence)
    return result


def sequence_mask(x, value=0, **where):
    result = np.full_like(x, value)
    for steps in places(x, **where):
        for step in steps:
            result[step] = x[step]
    return result


def sequence_first(x, **where):
    return one_per_sequence(x, where, lambda sequence: sequence[0])


def sequence_last(x, **where):
    return one_per_sequence(x, where, lambda sequence: sequence[-1])


def sequence_reverse(x, **where):
    result = x.copy()
    for steps in places(x, **where):
        for step, mirror in zip(steps, steps[::-1], strict=True):
            result[step] = x[mirror]
    return result


def sequence_shift(x, steps=1, value=0, **where):
    result = np.full_like(x, value)
    for sequence in places(x, **where):
        for t, place in enumerate(sequence):
            if 0 <= t - steps < len(sequence):
                result[place] = x[sequence[t - steps]]
    return result


def sequence_pool(x, mode="mean", weights=None, **where):
    def pool(sequence):
        steps = np.array(sequence, "float64" if "float" in x.dtype.name else x.dtype)
        if mode in ("max", "min", "sum", "var", "std"):
            return getattr(steps, mode)(0)
        if mode == "logsumexp":
            return np.logaddexp.reduce(steps)
        return steps.sum(0) / (len(steps) if mode == "mean" else np.sqrt(len(steps)))

    return (
        one_per_sequence(x, where, pool) if weights is None else weighted(x, mode, weights, where)
    )


def weighted(x, mode, weights, where):
    result = one_per_sequence(x, where, lambda sequence: 0)
    for b, steps in enumerate(places(x, **where)):
        pairs = [(np.float64(weights[step]), x[step].astype("float64")) for step in steps]
        total, weight = sum(w * step for w, step in pairs), sum(w for w, _ in pairs)
        if mode == "sum":
            result[b] = total
        elif weight:
            variance = sum(w * (step - total / weight) ** 2 for w, step in pairs) / weight
            result[b] = {"mean": total / weight, "var": variance, "std": np.sqrt(variance)}[mode]
    return result


def sequence_softmax(x, log=False, **where):
    result = np.zeros_like(x)
    for steps in filter(None, places(x, **where)):
        logits = np.array([x[step] for step in steps], "float64")
        shifted = logits - logits.max(0)
        total = np.exp(shifted).sum(0)
        for step, logit in zip(steps, shifted, strict=True):
            result[step] = logit - np.log(total) if log else np.exp(logit) / total
    return result


def sequence_truncate(x, limit, keep="first", size=None, **where):
    pieces = [s[:limit] if keep == "first" else s[::-1][:limit][::-1] for s in split(x, **where)]
    return rebuilt(pieces, x, where, size, limit)


def sequence_slice(x, start, count, size=None, **where):
    pieces = [steps[start[b] :][: count[b]] for b, steps in enumerate(split(x, **where))]
    return rebuilt(pieces, x, where, size, x.shape[where.get("axis", 1) % x.ndim])


def sequence_concat(xs, size=None, axis=1, **lists):
    parts = [
        split(x, axis=axis, **{name: given[i] for name, given in lists.items()})
        for i, x in enumerate(xs)
    ]
    joined = [[step for piece in pieces for step in piece] for pieces in zip(*parts, strict=True)]
    width = sum(x.shape[axis % x.ndim] for x in xs)
    return rebuilt(joined, xs[0], {**lists, "axis": axis}, size, width)


def sequence_expand(x, size=None, axis=1, lengths=None, mask=None, offsets=None):
    if offsets is not None:
        leading = (offsets[-1] if size is None else size,)
    else:
        if size is None:
            size = max(lengths, default=0) if mask is None else mask.shape[axis]
        leading = (len(x), size) if axis == 1 else (size, len(x))
    result = np.zeros(leading + x.shape[1:], x.dtype)
    for b, steps in enumerate(places(result, lengths, mask, offsets, axis)):
        for step in steps:
            result[step] = x[b]
    return result


def sequence_align(x, padding="post", axis=1, value=0, **where):
    values, mask = np.full_like(x, value), np.zeros(x.shape[:2], bool)
    for b, sequence in enumerate(split(x, axis=axis, **where)):
        first = 0 if padding == "post" else x.shape[axis] - len(sequence)
        for t, step in enumerate(sequence, first):
            place = (b, t) if axis == 1 else (t, b)
            values[place], mask[place] = step, True
    return values, mask


def pack(x, size=None, **where):
    return packed(split(x, **where), x.shape[2:], x.dtype, size)


def unpack(values, offsets, size=None, value=0, axis=1):
    sequences = split(values, offsets=offsets)
    size = max(map(len, sequences), default=0) if size is None else size
    return padded(sequences, values.shape[1:], values.dtype, size, axis, value)


def pack_runs(x, ids, size=None, count=None):
    runs = []
    for row, row_ids in zip(x, ids, strict=True):
        for t, step in enumerate(row):
            if row_ids[t] and (t == 0 or row_ids[t] != row_ids[t - 1]):
                runs.append([])
            if row_ids[t]:
                runs[-1].append(step)
    runs = runs if count is None else (runs + [[]] * count)[:count]
    return packed(runs, x.shape[2:], x.dtype, size)


def sequence_attention(query, key, value, ours, theirs, causal=False, window=None, scale=None):
    """`ours` and `theirs` say where the queries and the keys are."""
    result = np.zeros((*query.shape[:-1], value.shape[-1]), query.dtype)
    heads, scale = query.shape[-2], scale or query.shape[-1] ** -0.5
    for queries, keys in zip(places(query, **ours), places(key, **theirs), strict=True):
        k, v = (np.array([x[place] for place in keys], "float64") for x in (key, value))
        for t, place in enumerate(queries):
            seen = [
                s
                for s in range(len(keys))
                if (s <= t or not causal) and abs(s - t) < (window or np.inf)
            ]
            for head in range(heads if seen else 0):
                shared = head * key.shape[-2] // heads
                scores = k[seen, shared] @ query[place][head].astype("float64") * scale
                weights = np.exp(scores - scores.max())
                result[place][head] = weights @ v[seen, shared] / weights.sum()
    return result


def gradient(function, x, step=1e-4):
    """Central differences of a scalar function, in float64."""
    x, result = x.astype("float64"), np.zeros(x.shape)
    for index in np.ndindex(x.shape):
        nudge = np.zeros(x.shape)
        nudge[index] = step
        result[index] = (function(x + nudge) - function(x - nudge)) / (2 * step)
    return result
