"""When two pieces of unknown code are the same, or one has stopped being what was read."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import keras

from keras_seqops._models.fallback import attributes
from keras_seqops._models.fallback.evidence import Evidence
from keras_seqops._models.fallback.forms import Lineage
from keras_seqops._models.fallback.inlining import holds_code
from keras_seqops._models.fallback.samples import Roles
from keras_seqops._models.fallback.scopes import reading
from keras_seqops._models.fallback.subgraph import Subgraph
from keras_seqops._models.graph.settings import Name, Settings, Snapshot, describe
from keras_seqops._models.program.steps import Slot
from keras_seqops._stock import Layer

_KEPT = 256  # an attribute that changes with each batch must not fill the memory


class _Entry(NamedTuple):
    evidence: Evidence
    read: Settings  # the watchable ones on which it rests
    changed: set[Name]  # by the code, while it was read


class Knowledge:
    """All evidence on the code of one model. Blocks share it if they agree in what it rests on."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, list[_Entry]] = {}

    def about(self, identity: "Identity", roles: Roles, is_first: bool = True) -> Evidence:
        subgraph, before = identity.subgraph, identity.described()
        if identity.entries is None:
            fixed = frozenset(
                (name, name in identity.watchable or x)
                for name, x in before.items()
                if x is not None
            )
            identity.entries = self._entries.setdefault((identity.calls, fixed), [])
        entries = identity.entries
        entry = next((x for x in entries if x.read.items() <= before.items()), None)
        read = entry.read if entry else {}
        subgraph.note_read = lambda name: name in before and read.setdefault(name, before[name])
        if entry is None:
            with reading(subgraph) as shadows:
                found = Evidence(subgraph, roles)
            after = identity.described()
            changed = {name for name in before | after if before.get(name) != after.get(name)}
            if changed and is_first:  # it may happen only once, as an import does
                return self.about(identity, roles, is_first=False)
            for i, layer in enumerate(subgraph.layers()):
                changed |= {(i, name) for name in attributes.changed(layer, shadows)}
            entries.append(entry := _Entry(found, read, changed))
            del entries[:-_KEPT]
            if len(self._entries) > _KEPT:
                del self._entries[next(iter(self._entries))]
        entry.changed.update(subgraph.watch.written)
        identity.volatile |= {name: before.get(name) for name in entry.changed}
        return entry.evidence


class Identity:
    def __init__(self, subgraph: Subgraph) -> None:
        self.subgraph = subgraph
        self.calls = tuple(
            (
                isinstance(call.operation, Layer) or _settings(call.operation),
                *(
                    (path, self._operand(x) if isinstance(x, Slot) else describe(x))
                    for path, x in keras.tree.flatten_with_path((call.args, call.kwargs))
                    if path != (1, "training")
                ),
            )
            for call in subgraph.calls
        )
        self.snapshot: Snapshot | None = None  # as of the last `described`
        self._stock: Settings = {}
        self._described: Settings = {}
        self.entries: list[_Entry] | None = None  # for code that is described so
        self.watchable: set[Name] = set()  # the settings that count only once they are read
        self.version = 0  # of the stock layers inside
        # What the code itself changes, such as a counter or a cache, counts as it was at first.
        self.volatile: Settings = {}

    def described(self) -> Settings:
        if (snapshot := self.subgraph.watch.now()) is not self.snapshot:
            own = {i: layer for i, layer in enumerate(snapshot.layers) if holds_code(layer)}
            watched = {} if snapshot.looks_into_dicts else own
            self.watchable = {(i, n) for i, x in watched.items() for n in attributes.watchable(x)}
            stock = {name: x for name, x in snapshot.settings.items() if name[0] not in own}
            self.version += stock != self._stock
            self.snapshot, self._stock = snapshot, stock
        described = snapshot.settings | self.volatile if self.volatile else snapshot.settings
        if described is not self._described:
            self._described, self.entries = described, None
        return described

    def _operand(self, x: Slot) -> Any:
        if x.is_deferred:
            return x.shape
        times = tuple((axis, Lineage.of(own, self.subgraph.roots)) for axis, own in x.times.items())
        # Features are alike wherever they come from. A mask or an index has a meaning.
        is_features = (
            "float" in x.dtype and list(x.times) == [1] and x.rank > 2 and x.shape[-1] != 1
        )
        return (
            x.shape,
            x.dtype,
            times,
            x.mask_rank,
            x.has_holes,
            x.ones or is_features or id(x.source),
        )


def _settings(op: keras.Operation) -> Hashable:
    return tuple(Snapshot([op]).settings.items())
