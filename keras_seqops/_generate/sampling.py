"""Picks a token from its scores, on the host, so that all backends draw alike."""

import math
from typing import Any, NamedTuple

import numpy as np

from keras_seqops._core import arguments


class Sampler(NamedTuple):
    temperature: float
    top_k: int | None
    top_p: float | None
    seed: int
    from_logits: bool

    @classmethod
    def checked(
        cls, temperature: Any, top_k: Any, top_p: Any, seed: Any, from_logits: Any
    ) -> "Sampler":
        if not (_is_number(temperature) and 0 <= temperature < math.inf):
            raise ValueError(f"`temperature` must be 0 or more; received {temperature!r}.")
        if top_k is not None and arguments.read_int("top_k", top_k) < 1:
            raise ValueError(f"`top_k` must be at least 1; received {top_k}.")
        if top_p is not None and not (_is_number(top_p) and 0 < top_p <= 1):
            raise ValueError(f"`top_p` must be above 0 and at most 1; received {top_p!r}.")
        if seed is None:  # it then follows `keras.utils.set_random_seed`
            seed = np.random.randint(2**31) if temperature else 0
        seed = arguments.read_int("seed", seed)
        from_logits = arguments.read_flag("from_logits", from_logits)
        return cls(float(temperature), top_k and int(top_k), top_p, seed % 2**64, from_logits)

    def draws_of(self, prompt: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, prompt])

    def token(self, scores: np.ndarray, draws: np.random.Generator) -> int:
        best = int(scores.argmax())  # the first NaN, if there is one
        if not np.isfinite(scores[best]):
            raise ValueError(f"The model gives a token the score {scores[best]}.")
        if not self.temperature:
            return best
        if not self.from_logits and scores.min() < 0:
            raise ValueError("The model gives negative scores, so it needs `from_logits=True`.")
        ids = np.arange(len(scores))
        if self.top_k is not None or self.top_p is not None:
            ids = np.argsort(-scores, kind="stable")[: self.top_k]
        scores = scores.astype("float64")
        if self.from_logits:
            weights = np.exp((scores[ids] - scores[best]) / self.temperature)
        else:
            weights = (scores[ids] / scores[best]) ** (1 / self.temperature)
        totals = weights.cumsum()
        if self.top_p is not None:
            totals = totals[: totals.searchsorted(self.top_p * totals[-1]) + 1]
        return int(ids[totals.searchsorted(draws.random() * totals[-1], "right")])


def _is_number(x: Any) -> bool:
    return isinstance(x, (int, float, np.integer, np.floating)) and not isinstance(x, bool)
