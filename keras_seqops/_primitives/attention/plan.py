"""What all forms of attention agree on: which keys a query sees, and which weights are dropped."""

from typing import NamedTuple

from keras_seqops._backends import arrays
from keras_seqops._layout import Layout, Tensor


class Options(NamedTuple):
    scale: float
    causal: bool = False
    window: int | None = None
    dropout: float = 0.0

    @property
    def sees_all(self) -> bool:
        return not self.causal and self.window is None

    def sees(self, query_step: Tensor, key_step: Tensor) -> Tensor:
        """Unless it `sees_all`. The two broadcast against each other."""
        behind = query_step - key_step
        if self.window is None:
            return behind >= 0
        return (behind < self.window) & (behind > (-1 if self.causal else -self.window))

    def kept(self, query_noise: Tensor, key_noise: Tensor) -> Tensor:
        """Whether dropout keeps a weight, so that the backward pass needs no table of them.

        The product of two random odd numbers wraps around to a uniform one.
        """
        if arrays.index_dtype == "int32":
            return query_noise * key_noise >= self.threshold
        product = arrays.as_index(query_noise) * arrays.as_index(key_noise) + 2**31
        return arrays.low_32_bits(product) >= self.threshold + 2**31

    @property
    def threshold(self) -> int:
        return int((self.dropout - 0.5) * 2**32)

    def dropped(self, weights: Tensor, kept: Tensor) -> Tensor:
        if kept is None:
            return weights
        return weights * arrays.cast(kept, arrays.dtype(weights))

    @property
    def gain(self) -> float:
        """Makes up for dropout."""
        return 1 / (1 - self.dropout)


class Plan(NamedTuple):
    """Both sides are packed, with offsets that are in range."""

    queries: Layout
    keys: Layout
    options: Options
    query_noise: Tensor = None  # (rows, heads)
    key_noise: Tensor = None
    longest: int | None = None  # a bound on the lengths, if one is known in advance
