"""Says how each layer of a conversion runs, and warns where a result may be wrong."""

import dataclasses
import warnings

import keras

from keras_seqops._backends import tracing
from keras_seqops._models.fallback.doubts import TOO_EARLY, Doubt
from keras_seqops._models.fallback.step import Fallback
from keras_seqops._models.graph.calls import Value
from keras_seqops._models.plan.conversion import Conversion


@dataclasses.dataclass(frozen=True)
class Entry:
    layer: str
    runs: str  # "packed", "padded" or "alone"
    reason: str
    _doubt: Doubt | None = dataclasses.field(default=None, repr=False)


def predicts_under_xla(model: keras.Model) -> bool:
    if not model.compiled or keras.config.backend() not in ("jax", "tensorflow"):
        return tracing.compiles_with_xla()
    return bool(model.jit_compile)


def entries(conversion: Conversion, under_xla: bool, with_gradients: bool = True) -> list[Entry]:
    """For inference, in the order of the graph."""
    planner = conversion.plan_for(False).planner
    found = [Entry(name, "padded", TOO_EARLY.reason, TOO_EARLY) for name in planner.before_padding]
    for name, how, why in planner.decisions:
        if isinstance(how, Fallback):
            runs, more, doubt = how.outlook(under_xla, with_gradients)
            found.append(Entry(name, runs, ", and ".join(filter(None, [why, more])), doubt))
        else:
            found.append(Entry(name, how, why))
    return list(dict.fromkeys(found))


def warn(conversion: Conversion, inputs: dict[str, Value], under_xla: bool) -> None:
    """With `exact`, what holds for every batch is an error."""
    planner, names = conversion.plan_for(False).planner, dict[Doubt, list[str]]()
    if under_xla and not conversion.exact:
        doubts = [(entry.layer, entry._doubt) for entry in entries(conversion, True, False)]
    else:
        doubts = [(name, TOO_EARLY) for name in planner.before_padding]
        doubts += [
            (name, how.doubt) for name, how, _ in planner.decisions if isinstance(how, Fallback)
        ]
    for name, doubt in dict.fromkeys(doubts):
        if doubt is not None:
            names.setdefault(doubt, []).append(name)
    notes = [doubt.about(" and of ".join(layers)) for doubt, layers in names.items()]
    if notes and conversion.exact:
        raise ValueError(f"`unpad(exact=True)` cannot go on. {' '.join(notes)}")
    widths = {(x.shape[1], 3) for x in planner.described} | {(None, 2), (None, 3)}
    missed = [
        name
        for name, x in inputs.items()
        if (*x.shape[1:2], x.rank) in widths and x not in planner.described
    ]
    if missed:
        notes.append(
            f"It found no padding for the inputs {missed}, so all their steps count. If they have "
            "some, name them in a dict for `mask`, `lengths` or `value`."
        )
    if notes:
        warnings.warn(f"`unpad`: {' '.join(notes)}", stacklevel=4)
