"""Plans the call of one stock layer, for `PerSequence`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from keras_seqops._backends import arrays, tracing
from keras_seqops._layout import Tensor
from keras_seqops._models import blocks
from keras_seqops._models.graph import Call, Shape, StandIns
from keras_seqops._models.planner import Planner
from keras_seqops._models.program import Program, Slot
from keras_seqops._models.rules.recurrent import require_stateless
from keras_seqops._models.table import rule_for
from keras_seqops._models.timelines import Timeline

Form = tuple[Shape, str, int]  # of the sequences in a stock model, with the rank of their mask


class LayerPlan(NamedTuple):
    root: Timeline
    outputs: Any  # the values that the layer gives in a stock model
    programs: dict[bool, Program]  # by `training`


class LayerPlans:
    """By the shapes and options of a call. Not a dict, which Keras would track."""

    def __init__(self, layer: keras.Layer) -> None:
        if rule_for(layer) is None and not blocks.may_open(layer):
            raise _refusal(layer, [layer.name])
        require_stateless(layer)
        self._layer = layer
        self._known: dict[Any, LayerPlan] = {}

    def get(self, form: Form, options: dict[str, Any]) -> LayerPlan:
        def leaves(stand_in: Callable[..., Any]) -> list[Any]:
            return [stand_in(*_form(x)) if is_tensor(x) else x for x in keras.tree.flatten(options)]

        key = form, tuple(options), tuple(leaves(lambda *form: form))
        if key not in self._known:
            slots = keras.tree.pack_sequence_as(options, leaves(Slot))
            with tracing.outside_traces():
                self._known[key] = _plan(self._layer, Slot(*form), slots)
        return self._known[key]


def is_tensor(x: Any) -> bool:
    return hasattr(x, "shape") and hasattr(x, "dtype") and x.shape != ()


def _plan(layer: keras.Layer, x: Slot, options: dict[str, Any]) -> LayerPlan:
    root, programs, call = Timeline(), {}, inner_call(layer, x, options)
    x.times = {1: root}
    x.source = x
    call.outputs = StandIns.of(call).outputs()
    for training in False, True:
        planner = Planner({}, {}, {}, training)
        outputs = planner.call(call)
        if planner.unknown:
            raise _refusal(layer, planner.unknown)
        others = [leaf for leaf in keras.tree.flatten(options) if isinstance(leaf, Slot)]
        programs[training] = Program([x, *others], planner.steps, outputs)
    return LayerPlan(root, call.outputs, programs)


def all_options(inputs: Any, options: dict[str, Any]) -> dict[str, Any]:
    """With those that hold tensors, which `PerSequence` gets in its `inputs`."""
    return {**options, **(inputs.get("arguments", {}) if isinstance(inputs, dict) else {})}


def inner_call(layer: keras.Layer, x: Slot, options: dict[str, Any]) -> Call:
    """Attention is to the sequence itself."""
    if isinstance(layer, (keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention)):
        return Call(layer, (x,) if "value" in options else (x, x), options)
    return Call(layer, ([x, x] if isinstance(layer, keras.layers.Attention) else x,), options)


def _form(x: Tensor) -> tuple[Shape, str]:
    return (None, *arrays.static_shape(x)[1:]), arrays.dtype(x)


def _refusal(layer: keras.Layer, names: list[str]) -> Exception:
    return ValueError(
        f"PerSequence cannot wrap {type(layer).__name__} {layer.name!r}, because it does not know "
        f"what {', '.join(dict.fromkeys(names))} does to a sequence."
    )
