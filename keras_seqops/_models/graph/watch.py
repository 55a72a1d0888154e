"""Keeps the snapshot of some layers up to date, and takes back what reading their code writes."""

import contextlib
from collections.abc import Callable, Iterator

import keras

from keras_seqops._models.graph.places import ABSENT
from keras_seqops._models.graph.settings import Name, Snapshot


class Watch:
    """Its snapshot is one object for as long as nothing changes."""

    def __init__(self, layers: Callable[[], list[keras.Layer]]) -> None:
        self._layers = layers
        self._snapshot: Snapshot | None = None
        self.written: set[Name] = set()  # the settings that the code has been seen to change

    def now(self) -> Snapshot:
        if self._snapshot is None or self._snapshot.places.have_changed():
            self._snapshot = Snapshot(self._layers())
        return self._snapshot

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Takes back what the code writes outside its layers, as to a global or a helper."""
        before = self.now()
        try:
            with before.places.caches_cleared():
                yield
        finally:
            if before.places.have_changed():
                after = Snapshot(before.layers).settings
                before.places.restore()
                now = self.now().settings
                self.written |= {name for name in now if now[name] != after.get(name, ABSENT)}
