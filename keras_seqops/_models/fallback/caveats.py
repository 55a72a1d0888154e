"""Each cause for which padding may change a result, with its cure."""

from typing import NamedTuple


class Caveat(NamedTuple):
    reason: str
    cure: str

    def about(self, name: str) -> str:
        return f"Padding may change the result of {name}, which {self.reason}. {self.cure}"


ONE_WIDTH = Caveat(
    "works at one width only, so it runs padded",
    "Pool over time before it, or always pad to the same width.",
)
NO_BATCH = Caveat(
    "gives an output without a batch axis, so it runs padded", "Keep the batch axis first."
)
TOO_EARLY = Caveat(
    "runs before the layer that marks the padding",
    "Say where that is with `mask`, `lengths` or `value`.",
)
