"""The options of `unpad`, and how they start a conversion."""

from typing import Any

from keras_seqops._core import arguments
from keras_seqops._models.graph.calls import Value
from keras_seqops._models.plan.conversion import Conversion
from keras_seqops._models.plan.padding import NO_PADDING, Uses, declared_padding, named_input


class Options:
    """Not a dict, which Keras would track."""

    def __init__(
        self,
        mask: Any = None,
        lengths: Any = None,
        value: Any = None,
        size: Any = None,
        exact: bool = False,
        is_checked: bool = True,
    ) -> None:
        """A model that is not `is_checked` may leave padding unknown, as older files do."""
        self.mask, self.lengths, self.exact = mask, lengths, bool(exact)
        self.value = _each(arguments.read_number, value)
        self.size = _each(arguments.read_size, size)
        self.is_checked = is_checked

    @property
    def padding(self) -> dict[str, Any]:
        return {"mask": self.mask, "lengths": self.lengths, "value": self.value}

    def config(self) -> dict[str, Any]:
        return dict(vars(self))

    @property
    def without_padding(self) -> set[str]:
        """The inputs that are said to have none."""
        settings = [x for x in self.padding.values() if isinstance(x, dict)]
        return {name for setting in settings for name, x in setting.items() if x is None}

    def start(self, conversion: Conversion, inputs: dict[str, Value]) -> None:
        has_choice = sum(x.rank > 1 for x in inputs.values()) > 1 + isinstance(self.mask, str)
        asks = has_choice and any(
            not isinstance(s, (dict, type(None))) for s in self.padding.values()
        )
        padding = declared_padding(inputs, conversion.uses() if asks else Uses(), **self.padding)
        conversion.start(padding, _read_sizes(inputs, self.size))
        if not conversion.padding:
            raise ValueError(NO_PADDING.format(op="`unpad`", names=list(inputs)))


def _each(read: Any, setting: Any) -> Any:
    if isinstance(setting, dict):
        return {name: _each(read, entry) for name, entry in setting.items()}
    return None if setting is None else read(setting)


def _read_sizes(inputs: dict[str, Value], size: Any) -> dict[Value, int]:
    sizes = size if isinstance(size, dict) else dict.fromkeys(inputs, size)
    found = {named_input(inputs, "size", name): rows for name, rows in sizes.items()}
    return {x: rows for x, rows in found.items() if rows is not None}
