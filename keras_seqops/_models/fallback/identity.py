"""When two pieces of unknown code are the same, or one has stopped being what was read."""

from collections.abc import Hashable
from typing import Any

import keras

from keras_seqops._models.fallback import attributes
from keras_seqops._models.fallback.evidence import Evidence
from keras_seqops._models.fallback.forms import Lineage
from keras_seqops._models.fallback.inlining import holds_code
from keras_seqops._models.fallback.samples import Roles
from keras_seqops._models.fallback.scopes import reading
from keras_seqops._models.fallback.subgraph import Subgraph
from keras_seqops._models.graph.settings import Watch, describe, describe_code
from keras_seqops._models.program.steps import Slot
from keras_seqops._stock import Layer

_KEPT = 256  # an attribute that changes with each batch must not fill the memory


class Knowledge:
    """All evidence on the code of one model."""

    def __init__(self) -> None:
        # Each comes with the names of the attributes that the code changed while it was read.
        self._evidence: dict[Hashable, tuple[Evidence, set[Hashable]]] = {}

    def about(self, identity: "Identity", roles: Roles) -> Evidence:
        before = identity.described()
        key = identity.calls, frozenset(item for item in before.items() if item[1] is not None)
        if (entry := self._evidence.get(key)) is None:
            with reading(identity.subgraph) as shadows:
                found = Evidence(identity.subgraph, roles)
            after = identity.described()
            changed = {name for name in before | after if before.get(name) != after.get(name)}
            for i, layer in enumerate(identity.subgraph.layers()):
                changed |= {(i, name) for name in attributes.changed(layer, shadows)}
            entry = self._evidence[key] = found, changed
            if len(self._evidence) > _KEPT:
                del self._evidence[next(iter(self._evidence))]
        identity.volatile |= {name: before.get(name) for name in entry[1]}
        return entry[0]


class Identity:
    def __init__(self, subgraph: Subgraph) -> None:
        self.subgraph = subgraph
        self.calls = tuple(
            (
                isinstance(call.operation, Layer) or tuple(describe_code(call.operation).items()),
                *(
                    (path, self._operand(x) if isinstance(x, Slot) else describe(x))
                    for path, x in keras.tree.flatten_with_path((call.args, call.kwargs))
                    if path != (1, "training")
                ),
            )
            for call in subgraph.calls
        )
        self._watch = Watch(subgraph.layers)
        self._stock: dict[Hashable, Hashable] = {}
        self._own: list[tuple[int, keras.Layer]] = []
        self._numbers: dict[int, int] = {}
        self.version = 0  # of the stock layers inside
        # What the code itself changes, such as a counter or a cache, counts as it was at first.
        self.volatile: dict[Hashable, Hashable] = {}

    def described(self) -> dict[Hashable, Hashable]:
        """The user's own layers may read lists, closures and globals, which no watch sees."""
        if self._watch.changed():
            layers = list(enumerate(self.subgraph.layers()))
            self._numbers = {id(layer): i for i, layer in layers}
            self._own = [(i, layer) for i, layer in layers if _is_live(layer)]
            stock = self._described([pair for pair in layers if not _is_live(pair[1])])
            self.version += stock != self._stock
            self._stock = stock
        return self._stock | self._described(self._own) | self.volatile

    def _described(self, layers: list[tuple[int, keras.Layer]]) -> dict[Hashable, Hashable]:
        return {
            (i, name): setting
            for i, layer in layers
            for name, setting in describe_code(layer, self._numbers).items()
        }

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


def _is_live(layer: keras.Layer) -> bool:
    return holds_code(layer) or isinstance(layer, keras.layers.TorchModuleWrapper)
