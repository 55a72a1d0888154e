"""Says how each layer of a conversion runs, and refuses or warns where a result may be wrong."""

import dataclasses
import warnings
from collections.abc import Set

import keras

from keras_seqops._backends import tracing
from keras_seqops._models import private
from keras_seqops._models.fallback.caveats import NO_BATCH, TOO_EARLY, Caveat
from keras_seqops._models.fallback.step import Fallback
from keras_seqops._models.graph.calls import Value
from keras_seqops._models.plan.conversion import Conversion
from keras_seqops._models.plan.effects import may_mix_steps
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


def _too_early(conversion: Conversion, whole: Set[Value] = frozenset()) -> list[str]:
    """The calls that may read padding which only a later layer marks. One text has none."""
    search = conversion.plan_for(False).search
    return [
        call.name
        for call, origins in search.before_padding.items()
        if any(x not in whole and (x.dtype, x.shape[1:]) != ("string", (1,)) for x in origins)
        and may_mix_steps(call, search.code.knowledge)
    ]


def entries(conversion: Conversion, under_xla: bool) -> list[Entry]:
    """For inference, in the order of the graph."""
    found = [Entry(name, "padded", TOO_EARLY.reason, TOO_EARLY) for name in _too_early(conversion)]
    for name, how, why in conversion.plan_for(False).decisions:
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
    search = conversion.plan_for(False).search
    whole = {inputs[name] for name in options.without_padding}
    widths = {(x.shape[1], 3) for x in search.described} | {(None, 2), (None, 3)}
    missed = [
        name
        for name, x in inputs.items()
        if x.dtype != "bool"
        and x in conversion.used_inputs
        and (*x.shape[1:2], x.rank) in widths
        and x not in search.described | whole
    ]
    if missed:
        raise ValueError(
            f"`unpad` found no padding for the inputs {missed}. Say where it is, in a dict by "
            "input for `mask`, `lengths` or `value`. For an input without any, pass "
            f"`value={{{missed[0]!r}: None}}`."
        )
    for name in _too_early(conversion, whole):
        raise ValueError(
            f"{name} may mix steps before the layer that marks the padding, so it would read the "
            "padding. Say where that is with `mask`, `lengths` or `value`; for an input without "
            "any, `value={name: None}`."
        )
    for step in conversion.plan_for(False).fallbacks:
        if step.caveat is NO_BATCH:
            raise ValueError(
                f"{step.subgraph.name} gives an output without a batch axis, in which the padding "
                "would count. Keep the batch axis first, or hand a loss to `add_loss`."
            )


def warn(conversion: Conversion) -> None:
    """Of layers for which a sequence has no result alone. With `exact` that is an error."""
    steps = conversion.plan_for(False).fallbacks
    notes = [step.caveat.about(step.subgraph.name) for step in steps if step.caveat]
    if notes and conversion.exact:
        raise ValueError(f"`unpad(exact=True)` cannot go on. {' '.join(notes)}")
    if notes:
        warnings.warn(f"`unpad`: {' '.join(dict.fromkeys(notes))}", stacklevel=4)
