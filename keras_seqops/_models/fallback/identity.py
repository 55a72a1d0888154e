"""When two pieces of unknown code are the same, or one has stopped being what was probed."""

from collections.abc import Hashable
from typing import Any

import keras

from keras_seqops._models.fallback.evidence import Evidence, probing
from keras_seqops._models.fallback.forms import Lineage
from keras_seqops._models.fallback.opening import holds_code
from keras_seqops._models.fallback.region import Region
from keras_seqops._models.fallback.samples import Roles
from keras_seqops._models.graph.settings import Watch, describe, describe_code
from keras_seqops._models.program.steps import Slot

_KEPT = 256  # an attribute that changes with each batch must not fill the memory


class Knowledge:
    """All evidence on the code of one model."""

    def __init__(self) -> None:
        self._evidence: dict[Hashable, Evidence] = {}
        # Attributes that the code itself changes, such as counters and caches, are not settings.
        self._volatile: set[Hashable] = set()

    def about(self, identity: "Identity", roles: Roles, training: bool | None) -> Evidence:
        before = identity.described()
        if (found := self._evidence.get(self._key(identity, before))) is None:
            with probing(identity.region):
                found = Evidence(identity.region, roles, training)
                after = identity.described()
            self._volatile |= {
                name for name in before | after if before.get(name) != after.get(name)
            }
            self._evidence[self._key(identity, before)] = found
            if len(self._evidence) > _KEPT:
                del self._evidence[next(iter(self._evidence))]
        return found

    def _key(self, identity: "Identity", settings: dict[Hashable, Hashable]) -> Hashable:
        kept = frozenset(item for item in settings.items() if item[0] not in self._volatile)
        return identity.calls, kept


class Identity:
    def __init__(self, region: Region) -> None:
        self.region = region
        self.calls = tuple(
            (
                isinstance(call.operation, keras.Layer)
                or tuple(describe_code(call.operation).items()),
                *(
                    (path, self._operand(x) if isinstance(x, Slot) else describe(x))
                    for path, x in keras.tree.flatten_with_path((call.args, call.kwargs))
                    if path != (1, "training")
                ),
            )
            for call in region.calls
        )
        self._watch = Watch(region.layers)
        self._stock: dict[Hashable, Hashable] = {}
        self._own: list[tuple[int, keras.Layer]] = []
        self.version = 0  # of the stock layers inside

    def described(self) -> dict[Hashable, Hashable]:
        """The user's own layers may read lists, closures and globals, which no watch sees."""
        if self._watch.changed():
            layers = list(enumerate(self.region.layers()))
            self._own = [(i, layer) for i, layer in layers if holds_code(layer)]
            stock = _described([pair for pair in layers if not holds_code(pair[1])])
            self.version += stock != self._stock
            self._stock = stock
        return self._stock | _described(self._own)

    def _operand(self, x: Slot) -> Any:
        if x.is_deferred:
            return x.shape
        times = tuple((axis, Lineage.of(own, self.region.roots)) for axis, own in x.times.items())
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


def _described(layers: list[tuple[int, keras.Layer]]) -> dict[Hashable, Hashable]:
    return {
        (i, type(layer).__name__, name): setting
        for i, layer in layers
        for name, setting in describe_code(layer).items()
    }
