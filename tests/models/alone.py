"""The reference for whole models: the stock layer or model, on one sequence at a time."""

import keras
import numpy as np

from tests.frameworks import numpy, tensor


def floats(lengths, *features, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=(n, *features)).astype("float32") for n in lengths]


def tokens(lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(1, 20, n).astype("int32") for n in lengths]


def real_steps(lengths, width, side="post"):
    mask = np.arange(width) < np.array(lengths)[:, None]
    if side == "gaps":
        return np.random.default_rng(1).permuted(mask, axis=1)
    return mask[:, ::-1].copy() if side == "pre" else mask


def pad(sequences, mask, value=0):
    result = np.full((*mask.shape, *sequences[0].shape[1:]), value, sequences[0].dtype)
    result[mask] = np.concatenate(sequences)
    return result


def randomize(model, seed=0):
    """Biases and moving statistics start as constants, which hides many mistakes."""
    rng = np.random.default_rng(seed)
    for weight in model.weights:
        noise = rng.normal(0, 0.4, weight.shape)
        weight.assign(abs(noise) + 0.5 if "variance" in weight.path else noise)
    return model


def flat(outputs):
    return [numpy(x) for x in keras.tree.flatten(outputs)]


def run_alone(function, *inputs, **options):
    given = [tensor(x[None]) for x in inputs]
    return [y[0] for y in flat(function(given if len(given) > 1 else given[0], **options))]


def assert_row(actual, expected, real, tolerance=2e-4):
    """One row of a padded output is `expected` in its places, and 0 elsewhere."""
    wanted = np.zeros_like(actual)
    places = [
        np.flatnonzero(real) if (size, own) == (len(real), real.sum()) else np.arange(own)
        for size, own in zip(actual.shape, expected.shape, strict=True)
    ]
    wanted[np.ix_(*places)] = expected
    scale = max(abs(wanted).max(initial=0), 1)
    np.testing.assert_allclose(actual, wanted, atol=tolerance * scale, rtol=0, equal_nan=False)
