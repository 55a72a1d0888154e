"""Where Python keeps values: tells at little cost whether any has changed, and puts it back."""

import contextlib
import functools
import itertools
import operator
import pickle
import random
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from keras_seqops._models.graph.names import Names

SIMPLE = (bool, int, float, str, bytes, type(None), np.generic)
ABSENT = object()

Read = Callable[[], list[Any]]
Parts = list[tuple[Any, Any]]


class Places:
    """Each method for a kind of place starts to watch one, and gives what it holds."""

    def __init__(self) -> None:
        self._watched: list[tuple[Read, list[Any], Callable[[list[Any]], None] | None]] = []
        self._assigned, self._mutated = set[str](), set[str]()
        self.generators: list[Any] = []  # of random numbers
        self.caches: list[Any] = []  # of `functools`
        self.kept: list[Any] = []  # so that no other object gets their identity

    def watch(self, read: Read, restore: Callable[[list[Any]], None] | None = None) -> list[Any]:
        """`restore` gets the values that differ from those given here."""
        self._watched.append((read, values := read(), restore))
        return values

    def may_be_written(self, names: Names) -> None:
        """Only these are put back, since any other change is that of another thread."""
        self._assigned |= names.assigned
        self._mutated |= names.mutated

    def _by_name(
        self, names: Sequence[str], read: Read, write: Callable[[str, Any], None]
    ) -> Parts:
        def restore(now: list[Any]) -> None:
            for name, old, new in zip(names, values, now, strict=True):
                if old is not new and name in self._assigned:
                    write(name, old)

        values = self.watch(read, restore) if names else []
        return [pair for pair in zip(names, values, strict=True) if pair[1] is not ABSENT]

    def variables(self, space: dict[str, Any], names: Collection[str]) -> Parts:
        def write(name: str, x: Any) -> None:
            space.pop(name) if x is ABSENT else space.update({name: x})

        own = sorted(names)
        return self._by_name(own, lambda: _looked_up(space, own), write)

    def attributes(self, x: Any, names: Collection[str]) -> Parts:
        """Its own, without those of its class."""
        own = sorted(names) if hasattr(x, "__dict__") else []
        return self._by_name(own, lambda: _looked_up(vars(x), own), functools.partial(_assign, x))

    def slots(self, x: Any, names: Sequence[str]) -> Parts:
        write = functools.partial(_assign, x)
        return self._by_name(names, lambda: [getattr(x, name, ABSENT) for name in names], write)

    def closure(self, function: types.FunctionType) -> Parts:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        return self._by_name(
            list(cells),
            lambda: list(map(_content, cells.values())),
            lambda name, x: _assign(cells[name], "cell_contents", x),
        )

    def entries(self, x: Any, name: str | None) -> list[Any]:
        """Of a container that code knows by this name. A dict gives its keys, then its values."""

        def restore(_: list[Any]) -> None:
            if name not in self._mutated:
                return
            if isinstance(x, dict):
                half = len(values) // 2
                for key in x.keys() - values[:half]:
                    del x[key]
                for key, value in zip(values[:half], values[half:], strict=True):
                    x[key] = value
            else:
                x.clear()
                (x.update if isinstance(x, set) else x.extend)(values)

        def read() -> list[Any]:
            return [*x, *x.values()] if isinstance(x, dict) else list(x)

        values = read() if isinstance(x, (tuple, frozenset)) else self.watch(read, restore)
        return values

    def array(self, x: np.ndarray, name: str | None) -> bytes:
        def restore(_: list[Any]) -> None:
            if name in self._mutated and not x.dtype.hasobject:
                x[...] = np.frombuffer(values, x.dtype).reshape(x.shape)

        (values,) = self.watch(lambda: [x.tobytes()], restore)
        return values

    def have_changed(self) -> bool:
        return not all(_are_same(read(), values) for read, values, _ in self._watched)

    def restore(self) -> None:
        for read, values, restore in self._watched:
            if restore and not _are_same(now := read(), values):
                restore(now)

    def random_states(self) -> list[Any]:
        """One that draws from the system equals no other."""
        return [
            object() if isinstance(x, random.SystemRandom) else pickle.dumps(x)
            for x in self.generators
        ]

    @contextlib.contextmanager
    def caches_cleared(self) -> Iterator[None]:
        """Afterwards, if they have got a new entry, which may be a tensor of a finished trace."""
        misses = [(x, x.cache_info().misses) for x in self.caches]
        try:
            yield
        finally:
            for x, count in misses:
                if x.cache_info().misses != count:
                    x.cache_clear()


def _looked_up(space: Any, names: list[str]) -> list[Any]:
    return list(map(space.get, names, itertools.repeat(ABSENT)))


def _assign(owner: Any, name: str, x: Any) -> None:
    delattr(owner, name) if x is ABSENT else setattr(owner, name, x)


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def _are_same(now: list[Any], then: list[Any]) -> bool:
    return len(now) == len(then) and (
        all(map(operator.is_, now, then))
        or all(
            a is b or (type(a) is type(b) and isinstance(a, (int, bytes)) and a == b)
            for a, b in zip(now, then, strict=True)
        )
    )
