"""Each cause for which padding may change a result, with its cure."""

from typing import NamedTuple


class Doubt(NamedTuple):
    reason: str
    cure: str

    def about(self, name: str) -> str:
        return f"Padding may change the result of {name}, which {self.reason}. {self.cure}"


_EAGERLY = "Compile with `jit_compile=False`, or call the model eagerly."

STATIC = Doubt("needs each sequence at its own length, which XLA and exports cannot give", _EAGERLY)
SIDE_EFFECTS = Doubt("has a loss or state that sees the padding under XLA", _EAGERLY)
ONE_WIDTH = Doubt(
    "works at one width only, so it runs padded",
    "Pool over time before it, or always pad to the same width.",
)
STATISTICS = Doubt(
    "keeps statistics over the batch, so it runs padded", "Move its normalization out of the layer."
)
NO_BATCH = Doubt(
    "gives an output without a batch axis, so it runs padded", "Keep the batch axis first."
)
TOO_EARLY = Doubt(
    "runs before the layer that marks the padding",
    "Say where that is with `mask`, `lengths` or `value`.",
)
UNSEEN = Doubt(
    "took none of the data that we made up to learn its outputs, so it runs as it did",
    "Convert `keras.Model(inputs, model(inputs))` instead.",
)
