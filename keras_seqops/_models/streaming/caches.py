"""What causal attention keeps of earlier steps."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from keras_seqops._backends import arrays
from keras_seqops._layout import Tensor
from keras_seqops._models.program.steps import Slot
from keras_seqops._models.streaming.chunked import NeedsHistory, StreamPlanner
from keras_seqops._models.streaming.chunks import Chunk, StreamRun
from keras_seqops._overflow import Overflow


class Cache(NamedTuple):
    """If it `slides`, it holds the last steps. Otherwise it has a place for each of the stream."""

    kept: int
    slides: bool

    @classmethod
    def of(cls, plan: StreamPlanner, clock: Any, window: int | None) -> "Cache":
        history = plan.history
        if window is not None and window <= (history or window):
            return cls(window, slides=True)
        if history is None:
            raise NeedsHistory(
                "is causal attention, which needs `history`: the number of steps to keep"
            )
        if plan.is_new(("history", clock)):
            plan.each_step(lambda run: run.limit(run[clock].lengths, history, Overflow.HISTORY))
        return cls(history, slides=False)

    def state(
        self, plan: StreamPlanner, owner: Hashable, what: str, dims: Sequence[Any], dtype: str
    ) -> int:
        """The same for each step that recalls the same `owner`."""
        if (owner, self) not in plan.cached:
            plan.cached[owner, self] = plan.state(what, (self.kept, *dims), dtype)
        return plan.cached[owner, self]

    def places(self, chunk: Chunk) -> Tensor:
        """Of the keys, (streams or 1, keys). Those before the start of a stream are negative."""
        if self.slides:
            return chunk.places(self.kept)
        return arrays.expand_dims(arrays.arange(self.kept), 0)

    def recalled(self, chunk: Chunk, x: Tensor, state: int) -> Tensor:
        """The steps at those places, from those of the chunk. Where there is none, it holds 0."""
        earlier = chunk.run.state[state]
        x = arrays.cast(x, arrays.dtype(earlier))
        if self.slides:
            return chunk.recalled(arrays.select(chunk.mask(), x), state)
        # A chunk that is wider than the cache has more padding, or is a fault.
        places, is_real, x = (own[:, : self.kept] for own in (chunk.places(), chunk.mask(), x))
        places = places % self.kept
        x = arrays.select(is_real, x, arrays.take_steps(earlier, places, 1))
        chunk.run.changed[state] = arrays.put_steps(earlier, places, x, chunk.run.owns_state)
        return chunk.run.changed[state]


def memory_of(run: StreamRun, slots: Sequence[Slot], tensors: Sequence[Tensor]) -> Tensor:
    """(streams or 1, size): the real places of the first input without steps whose size varies."""
    for slot, x in zip(slots, tensors, strict=True):
        if not slot.times and None in slot.shape[1:]:
            places = arrays.expand_dims(
                arrays.arange(arrays.shape(x)[slot.shape.index(None, 1)]), 0
            )
            return (
                places < arrays.expand_dims(run.known[slot], 1)
                if slot in run.known
                else places >= 0
            )
    return None
