"""Says how each layer of a conversion runs, and refuses or warns where a result may be wrong."""

import dataclasses
import warnings

import keras

from keras_seqops._backends import tracing
from keras_seqops._models import private
from keras_seqops._models.fallback.caveats import TOO_EARLY, Caveat
from keras_seqops._models.fallback.step import Fallback
from keras_seqops._models.graph.calls import Value
from keras_seqops._models.plan.conversion import Conversion
from keras_seqops._models.plan.effects import mixes_steps
from keras_seqops._models.plan.options import Options


@dataclasses.dataclass(frozen=True)
class Entry:
    layer: str
    runs: str  # "packed", "padded" or "alone"
    reason: str
    _caveat: Caveat | None = dataclasses.field(default=None, repr=False)


def predicts_under_xla(model: keras.Model) -> bool:
    if model.compiled and keras.config.backend() in ("jax", "tensorflow"):
        return bool(model.jit_compile) and not model.run_eagerly
    # A layer may turn XLA off, as an LSTM that can use cuDNN does on TensorFlow.
    return tracing.compiles_with_xla() and all(x.supports_jit for x in private.layers_in(model))


def entries(conversion: Conversion, under_xla: bool) -> list[Entry]:
    """For inference, in the order of the graph."""
    planner = conversion.plan_for(False).planner
    early = [
        call.name
        for call in planner.before_padding
        if mixes_steps(call, planner.knowledge) is not False
    ]
    found = [Entry(name, "padded", TOO_EARLY.reason, TOO_EARLY) for name in early]
    for name, how, why in planner.decisions:
        if isinstance(how, Fallback):
            runs, more, caveat = how.outlook(under_xla)
            found.append(Entry(name, runs, ", and ".join(filter(None, [why, more])), caveat))
        else:
            found.append(Entry(name, how, why))
    return list(dict.fromkeys(found))


def check(conversion: Conversion, inputs: dict[str, Value], options: Options) -> None:
    """Raises if padding would count as steps because nothing says where it is."""
    if not options.is_checked:
        return
    planner = conversion.plan_for(False).planner
    whole = {inputs[name] for name in options.without_padding}
    widths = {(x.shape[1], 3) for x in planner.described} | {(None, 2), (None, 3)}
    missed = [
        name
        for name, x in inputs.items()
        if x.dtype != "bool"
        and x in conversion.used_inputs
        and (*x.shape[1:2], x.rank) in widths
        and x not in planner.described | whole
    ]
    if missed:
        raise ValueError(
            f"`unpad` found no padding for the inputs {missed}. Say where it is, in a dict by "
            "input for `mask`, `lengths` or `value`. For an input without any, pass "
            f"`value={{{missed[0]!r}: None}}`."
        )
    for call, origins in planner.before_padding.items():
        if not origins <= whole and mixes_steps(call, planner.knowledge):
            raise ValueError(
                f"{call.name} may mix steps before the layer that marks the padding, so it would "
                "read the padding. Say where that is with `mask`, `lengths` or `value`; for an "
                "input without any, `value={name: None}`."
            )


def warn(conversion: Conversion) -> None:
    """Of code without a rule. With `exact`, what holds for every batch is an error."""
    planner, names = conversion.plan_for(False).planner, dict[Caveat, list[str]]()
    caveats: list[tuple[str, Caveat | None]] = [
        (call.name, TOO_EARLY)
        for call in planner.before_padding
        if mixes_steps(call, planner.knowledge) is None
    ]
    caveats += [(name, x.caveat) for name, x, _ in planner.decisions if isinstance(x, Fallback)]
    for name, caveat in dict.fromkeys(caveats):
        if caveat is not None:
            names.setdefault(caveat, []).append(name)
    notes = [caveat.about(" and of ".join(layers)) for caveat, layers in names.items()]
    if notes and conversion.exact:
        raise ValueError(f"`unpad(exact=True)` cannot go on. {' '.join(notes)}")
    if notes:
        warnings.warn(f"`unpad`: {' '.join(notes)}", stacklevel=4)
