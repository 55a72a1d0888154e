"""What planning gives: a list of steps over slots, and the loop that runs it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras

from keras_seqops._backends import tracing
from keras_seqops._layout import Tensor
from keras_seqops._models.graph.calls import Call, Value, map_values, values_in
from keras_seqops._models.program.gapped import without_gaps
from keras_seqops._models.program.run import Run
from keras_seqops._models.program.timelines import Timeline

Times = dict[int, Timeline]


@dataclasses.dataclass(eq=False)
class Slot(Value):
    """A tensor of the program. Its `shape` is that in the stock model.

    Without a time axis it is plain. With one it is packed. With more it is padded at the end.
    """

    times: Times = dataclasses.field(default_factory=dict)
    ones: bool = False  # true on every real step, so as a mask it only marks the padding
    any_feature: bool = False  # true in some feature of every real step
    never: Any = None  # a value that no real step has in all its features
    is_input: bool = False  # the padding was read from it, and its spare rows hold 0
    as_given: "Slot | None" = None  # the input of the model that it is
    has_holes: bool = False  # its Keras mask leaves out real steps
    maker: tuple[Call, int] | None = None  # which result of which call it is in the stock model
    is_deferred: bool = False  # it has no batch axis, so each call that takes it makes it anew
    # For a plain slot:
    source: Value | None = None  # the tensor of the graph that it is, but for its dtype
    origins: frozenset[Value] = frozenset()  # the inputs whose steps it may have
    history: tuple[Call, ...] = ()  # the calls since then that may have mixed those
    offsets_of: Timeline | None = None

    def stands_for(self, x: Value) -> None:
        """A slot from inside a block learns what the graph outside knows."""
        self.source, self.mask_rank = self.source or x, self.mask_rank or min(x.mask_rank, 2)
        if self.rank == x.rank:
            sizes = enumerate(zip(self.shape, x.shape, strict=True))
            self.shape = tuple(a if axis in self.times else a or b for axis, (a, b) in sizes)

    def with_one_step(self) -> Value:
        return Value(
            tuple(1 if a in self.times else n for a, n in enumerate(self.shape)), self.dtype
        )

    @property
    def is_packed(self) -> bool:
        return len(self.times) == 1

    @property
    def axis(self) -> int:
        (axis,) = self.times
        return axis

    @property
    def timeline(self) -> Timeline:
        return self.times[self.axis]

    @property
    def has_fine_mask(self) -> bool:
        """A Keras mask that says more than the timeline stays attached."""
        return self.mask_rank > 2 or self.has_holes


class Step(NamedTuple):
    function: Callable[..., Any]  # (run, *arguments)
    arguments: tuple[Any, ...]
    results: list[Any]
    takes_gaps: bool = False  # its argument may be `Gapped`


def filler(tree: Any, kind: type = Value) -> Callable[[Callable[[Any], Any]], Any]:
    """Given a function, it maps the leaves of this `kind`. `keras.tree` takes longer than an op."""
    if isinstance(tree, kind):
        return lambda read: read(tree)
    if not any(isinstance(x, kind) for x in keras.tree.flatten(tree)):
        return lambda _: tree
    if type(tree) is dict:
        named = [(name, filler(x, kind)) for name, x in tree.items()]
        return lambda read: {name: fill(read) for name, fill in named}
    if type(tree) in (list, tuple):
        parts, is_list = [filler(x, kind) for x in tree], type(tree) is list
        return lambda read: [f(read) for f in parts] if is_list else tuple([f(read) for f in parts])
    return lambda read: keras.tree.map_structure(
        lambda x: read(x) if isinstance(x, kind) else x, tree
    )


class Program:
    def __init__(self, inputs: list[Slot], steps: list[Step], outputs: Any) -> None:
        self.inputs, self.steps, self.outputs = inputs, steps, outputs
        self._arguments = [filler(step.arguments) for step in steps]
        # Each tensor goes after its last use, or a batch would hold all its activations.
        kept = set(values_in(outputs))
        self.last_uses: list[list[Slot]] = []
        for step in reversed(steps):
            self.last_uses.insert(0, [x for x in values_in(step.arguments) if x not in kept])
            kept.update(self.last_uses[0])

    @tracing.as_written
    def __call__(self, run: Run, inputs: Sequence[Tensor]) -> Any:
        """The tensors of the `outputs`, flattened; or None, if the plan turns out to be stale."""
        tensors = dict(zip(self.inputs, inputs, strict=True))

        def packed(slot: Slot) -> Tensor:
            tensors[slot] = without_gaps(tensors[slot])
            return tensors[slot]

        for step, arguments, done in zip(self.steps, self._arguments, self.last_uses, strict=True):
            results = step.function(
                run, *arguments(tensors.__getitem__ if step.takes_gaps else packed)
            )
            if run.is_stale:
                return None
            if step.results:
                is_nested = isinstance(results, (list, tuple, dict))
                tensors.update(
                    zip(
                        step.results,
                        keras.tree.flatten(results) if is_nested else [results],
                        strict=True,
                    )
                )
            for slot in done:
                del tensors[slot]
        return map_values(packed, keras.tree.flatten(self.outputs))
