"""Scopes that hold back what a run does to variables and losses."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_seqops._backends import arrays, tracing
from keras_seqops._backends.base import Reader
from keras_seqops._layout import Tensor
from keras_seqops._models import private
from keras_seqops._models.fallback import attributes, foreign, hooks
from keras_seqops._models.fallback.subgraph import Subgraph
from keras_seqops._models.graph.flag import current_flag
from keras_seqops._models.graph.quiet import quietly
from keras_seqops._models.graph.watch import Watch
from keras_seqops._stock import Layer


def is_seed(variable: keras.Variable) -> bool:
    return "seed_generator" in variable.path


class DeferredUpdates(keras.StatelessScope):
    """Reads variables as the code around it does, and keeps updates and losses to itself."""

    def __init__(self, state: Iterable[tuple[keras.Variable, Tensor]] = ()) -> None:
        super().__init__(state, collect_losses=True)
        self.updates: dict[int, tuple[keras.Variable, Tensor]] = {}

    def get_current_value(self, variable: keras.Variable) -> Tensor:
        value, outer = super().get_current_value(variable), private.outer_scope(self)
        return outer.get_current_value(variable) if value is None and outer else value

    def add_update(self, update: tuple[keras.Variable, Tensor]) -> None:
        super().add_update(update)
        self.updates[id(update[0])] = update

    def kept(self) -> list[Tensor]:
        """The new values of variables other than seeds."""
        return [x for variable, x in self.updates.values() if not is_seed(variable)]

    def apply_updates(self, seeds_only: bool = False) -> None:
        """Call it after leaving the scope."""
        for variable, value in self.updates.values():
            if is_seed(variable) or not seeds_only:
                variable.assign(value)

    def commit(self, layers: Sequence[keras.Layer], share: float = 1) -> None:
        """Applies the updates, and hands a `share` of each loss to the layer that added it."""
        self.apply_updates()
        for loss in self.losses:
            owner = next((x for x in layers if private.has_added(x, loss)), layers[0])
            Layer.add_loss(owner, loss if share == 1 else loss * share)


class Isolated(DeferredUpdates):
    """For a run on example data, which must change nothing."""

    def __init__(self, layers: Sequence[keras.Layer]) -> None:
        super().__init__()
        self._layers = layers
        self.read: dict[int, keras.Variable] = {}

    def __enter__(self) -> "Isolated":
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(foreign.on_copied_buffers(self._layers))
        self._stack.enter_context(tracing.checked_lookups())
        return super().__enter__()

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        self._stack.close()

    def get_current_value(self, variable: keras.Variable) -> Tensor:
        self.read[id(variable)] = variable
        value = self.state_mapping.get(id(variable))
        if value is None and tracing.compiles_each_op():  # a step of JAX's may hold the real one
            return arrays.full(tuple(variable.shape), 1, variable.dtype)
        return value


class Symbolic(DeferredUpdates):
    """For a `Reader`, to which the value of each variable is unknown."""

    def __init__(self, reader: Reader, layers: Sequence[keras.Layer]) -> None:
        super().__init__()
        self._reader = reader
        # Equal blocks share what was read, so a weight goes by its place.
        self._names = {id(x): i for i, x in enumerate(x for own in layers for x in own.weights)}

    def get_current_value(self, variable: keras.Variable) -> Tensor:
        if id(variable) in self.state_mapping:
            return self.state_mapping[id(variable)]
        if is_seed(variable):  # torch reads it in Python
            return arrays.convert(np.ones(variable.shape, variable.dtype))
        return self._reader.variable(variable, self._names.get(id(variable), id(variable)))


class Reads(DeferredUpdates):
    """Notes whether the value of a weight is read, which a graph would then hold as a constant."""

    has_read = False

    def get_current_value(self, variable: keras.Variable) -> Tensor:
        self.has_read = True
        return super().get_current_value(variable)


@contextlib.contextmanager
def keeping_attributes(watch: Watch) -> Iterator[attributes.Shadows]:
    """What the code of these layers assigns meanwhile does not last."""
    layers = watch.now().layers
    with watch.restored(), hooks.subclassed(layers), attributes.shadowed(layers) as shadows:
        yield shadows


@contextlib.contextmanager
def reading(subgraph: Subgraph) -> Iterator[attributes.Shadows]:
    """Runs eagerly even inside a trace, and leaves the user's attributes and flag as they were."""
    layers = subgraph.layers()
    with (
        keeping_attributes(subgraph.watch) as shadows,
        attributes.reads(layers, lambda i, name: subgraph.note_read((i, name))),
        tracing.outside_traces(),
        hooks.unhandled(),
        quietly(),
    ):
        flag = current_flag()
        try:
            yield shadows
        finally:
            current_flag(training=flag)
