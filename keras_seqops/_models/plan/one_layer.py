"""Plans the call of one layer, for `PerSequence`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from keras_seqops._backends import arrays, new_reader, tracing
from keras_seqops._layout import Tensor
from keras_seqops._models import private
from keras_seqops._models.fallback.identity import Knowledge
from keras_seqops._models.fallback.inlining import holds_code, inline
from keras_seqops._models.fallback.step import Fallback
from keras_seqops._models.fallback.unknown import UnknownCode
from keras_seqops._models.graph.calls import Shape, StandIns, values_in
from keras_seqops._models.plan.conversion import MODES
from keras_seqops._models.program.steps import Program, Slot
from keras_seqops._models.program.timelines import Timeline
from keras_seqops._models.rules.own import inner_call
from keras_seqops._models.rules.planner import Planner
from keras_seqops._models.rules.recurrent import require_stateless
from keras_seqops._models.rules.table import has_rule

Form = tuple[Shape, str, int]  # of the sequences in a stock model, with the rank of their mask


class LayerPlan(NamedTuple):
    root: Timeline
    outputs: Any  # the values that the layer gives in a stock model
    programs: dict[bool | None, Program]  # by `training`


class LayerPlans:
    """By the shapes and options of a call. Not a dict, which Keras would track."""

    def __init__(self, layer: keras.Layer) -> None:
        if not (has_rule(layer) or holds_code(layer)):
            raise _refusal(layer, [layer.name])
        require_stateless(layer)
        self._layer, self._knowledge = layer, Knowledge()
        self._known: dict[Any, LayerPlan] = {}

    def forget(self) -> None:
        self._known.clear()

    def get(self, form: Form, options: dict[str, Any]) -> LayerPlan:
        def leaves(stand_in: Callable[..., Any]) -> list[Any]:
            return [stand_in(*_form(x)) if is_tensor(x) else x for x in keras.tree.flatten(options)]

        key = form, tuple(options), tuple(leaves(lambda *form: form))
        if key not in self._known:
            slots = keras.tree.pack_sequence_as(options, leaves(Slot))
            with tracing.outside_traces():
                self._known[key] = self._plan(Slot(*form), slots)
        return self._known[key]

    def _plan(self, x: Slot, options: dict[str, Any]) -> LayerPlan:
        root, programs, call = Timeline(), {}, inner_call(self._layer, x, options)
        x.times, x.source, x.is_input = {1: root}, x, False
        call.outputs = StandIns.of(call).outputs()
        for training in MODES:
            planner = Planner(training, UnknownCode(self._knowledge))
            outputs = planner.call(call)
            steps = [step for _, step, _ in planner.decisions if isinstance(step, Fallback)]
            if training is False and (
                names := [step.subgraph.name for step in steps if not _is_known(step, self._layer)]
            ):
                raise _refusal(self._layer, names)
            if any(slot.is_deferred for slot in values_in(outputs)):
                raise _refusal(self._layer, [call.name])
            others = [leaf for leaf in keras.tree.flatten(options) if isinstance(leaf, Slot)]
            programs[training] = Program([x, *others], planner.steps, outputs)
        return LayerPlan(root, call.outputs, programs)


def _is_known(step: Fallback, layer: keras.Layer) -> bool:
    """It has no op over time without a rule, and is right under any compiler."""
    operation, inliner = step.subgraph.call.operation, Planner(False, inline)
    is_activation = isinstance(operation, keras.layers.Activation)
    if is_activation and operation not in private.layers_in(layer) and not new_reader.is_blind:
        return step.works_step_by_step()  # as the activation of another layer must
    if not any(x.is_deferred for x in step.subgraph.call.inputs):
        inliner.call(step.subgraph.call)
    if step.caveat or not all(holds_code(call.operation) for call in inliner.refused):
        return False
    # A backend without traces has no compiler either, so code may run alone there.
    return new_reader.is_blind or step.outlook(under_xla=True).runs != "alone"


def is_tensor(x: Any) -> bool:
    return hasattr(x, "shape") and hasattr(x, "dtype") and x.shape != ()


def _form(x: Tensor) -> tuple[Shape, str]:
    return (None, *arrays.static_shape(x)[1:]), arrays.dtype(x)


def _refusal(layer: keras.Layer, names: list[str]) -> Exception:
    return ValueError(
        f"PerSequence cannot wrap {type(layer).__name__} {layer.name!r}, because it does not know "
        f"what {', '.join(dict.fromkeys(names))} does to a sequence. `keras_seqops.unpad` takes a "
        "model with any layer."
    )
