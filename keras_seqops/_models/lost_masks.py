"""Finds, while a model is built, the Keras mask that an earlier layer has dropped.

It goes forward through the calls that made a tensor, and asks their rules whether each step stays
in its place.
"""

import dataclasses
import warnings
from typing import Any

import keras

from keras_seqops._layout import Tensor
from keras_seqops._models import private
from keras_seqops._models.graph.calls import Call, Value, describer, is_graph_model
from keras_seqops._models.graph.masks import mask_or_ones
from keras_seqops._models.graph.quiet import quietly
from keras_seqops._models.plan.effects import results_in_place
from keras_seqops._models.program.steps import Slot
from keras_seqops._models.program.timelines import Timeline
from keras_seqops._models.rules import every  # noqa: F401
from keras_seqops._models.rules.planner import Planner
from keras_seqops._models.rules.table import rule
from keras_seqops._stock import Layer

_ERASE_MASKS = keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention  # of their inputs
_DROP_MASKS = keras.layers.RNN, keras.layers.Bidirectional, keras.layers.TimeDistributed


@keras.saving.register_keras_serializable(package="keras_seqops")
class KerasMask(keras.Operation):
    """The mask that a tensor has when the model runs, as (batch, time). Its name is saved."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name=name)

    def call(self, x: Tensor) -> Tensor:
        return _over_time(mask_or_ones(x, 2))

    def compute_output_spec(self, x: Tensor) -> Tensor:
        return keras.KerasTensor(x.shape[:2], "bool")

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name}


@rule("keras_seqops", "KerasMask")
def _mask_of_steps(plan: Planner, call: Call) -> Any:
    x = call.x
    if list(x.times) == [1] and not x.has_fine_mask:
        return plan.ones(x.timeline, x.shape)
    return plan.run(call, times={1: x.times[1]} if 1 in x.times else {})


def _over_time(mask: Tensor) -> Tensor:
    rank = len(mask.shape)
    return mask if rank == 2 else keras.ops.any(mask, tuple(range(2, rank)))


@dataclasses.dataclass(frozen=True, eq=False)
class _Source:
    """A tensor that has a mask, or an input that a model around this one may give one."""

    tensor: Tensor
    through: tuple[Any, ...] = ()  # the calls of the nested models that it lies in, innermost first
    moved_by: str | None = None  # the layer since then that has moved the steps

    @property
    def is_certain(self) -> bool:
        return private.symbolic_mask(self.tensor) is not None


def mask_for(x: Tensor, layer: str, is_over_axis_1: bool) -> Tensor:
    """A symbolic mask for `x`, or None if Keras brings its mask along or there is none."""
    if private.maker_of(x) is None or len(x.shape) < 2:
        return None
    earlier = _ancestors(x)
    calls = {call for own in earlier for call in private.calls_around(own)}
    layers = [part for call in calls for part in private.layers_in(call.operation)]
    if private.symbolic_mask(x) is not None:
        is_erased = any(isinstance(part, _ERASE_MASKS) for part in layers)
        if not (is_erased and is_over_axis_1 and len(private.symbolic_mask(x).shape) == 2):
            return None
    elif not any(map(_has_mask_within, earlier)) and not any(
        isinstance(part, _DROP_MASKS) for part in layers
    ):
        return None
    with quietly():
        source = _source_of(x)
    if source is None:
        return None
    mask = _mask_of(source) if source.moved_by is None and is_over_axis_1 else None
    if mask is None and source.is_certain and private.symbolic_mask(x) is None:
        cause = (
            f"{source.moved_by!r} drops the Keras mask and may move the steps"
            if source.moved_by
            else f"{private.maker_of(x).operation.name!r} gives no Keras mask"
        )
        warnings.warn(
            f"{layer} cannot tell where the padding is, because {cause}. Convert the model with "
            "`keras_seqops.unpad`, or pass `[x, mask]`.",
            stacklevel=4,
        )
    return mask


def _ancestors(x: Tensor) -> list[Tensor]:
    """Each after those that it is made from, and `x` last."""
    found: dict[int, Tensor] = {}
    stack = [(x, False)]
    while stack:
        tensor, is_ready = stack.pop()
        if is_ready:
            found.setdefault(id(tensor), tensor)
        elif id(tensor) not in found:
            stack += [(tensor, True), *((own, False) for own in _made_from(tensor))]
    return list(found.values())


def _made_from(x: Tensor) -> list[Tensor]:
    call = private.maker_of(x)
    return [] if call is None else list(call.input_tensors)


def _inner(x: Tensor) -> Tensor:
    """The output of the nested model that made `x`, or None."""
    call = private.maker_of(x)
    if call is None or not is_graph_model(call.operation):
        return None
    return call.operation.outputs[private.place_of(x)]


def _has_mask_within(x: Tensor) -> bool:
    inner = _inner(x)
    is_inside = inner is not None and any(map(_has_mask_within, _ancestors(inner)))
    return private.symbolic_mask(x) is not None or is_inside


def _source_of(x: Tensor) -> _Source | None:
    sources: dict[int, _Source | None] = {}
    for tensor in _ancestors(x):
        sources[id(tensor)] = _next_source(tensor, sources) if len(tensor.shape) > 1 else None
    return sources[id(x)]


def _next_source(x: Tensor, sources: dict[int, _Source | None]) -> _Source | None:
    call, given = private.maker_of(x), [sources[id(own)] for own in _made_from(x)]
    if not given:
        return _Source(x)
    if private.symbolic_mask(x) is not None:
        # The first tensor with this mask is the safest, since attention erases those after it.
        return next((own for own in given if own and _passes_mask_on(call, own)), _Source(x))
    if (inner := _inner(x)) is not None:
        source = _source_of(inner)
        if source is None or source.is_certain:
            return source and dataclasses.replace(source, through=(*source.through, call))
        outer = _given_for(source.tensor, call)
        own = None if outer is None else sources[id(outer)]
        return own and dataclasses.replace(own, moved_by=own.moved_by or source.moved_by)
    found = [own for own in given if own]
    return _through_call(x, call, sources, [own for own in found if own.is_certain] or found)


def _passes_mask_on(call: Any, source: _Source) -> bool:
    layer = call.operation
    is_default = type(layer).compute_mask is Layer.compute_mask
    is_attention = isinstance(layer, _ERASE_MASKS) and source.tensor is call.input_tensors[0]
    is_plain = source.is_certain and source.moved_by is None
    return is_plain and (is_attention or (is_default and len(call.input_tensors) == 1))


def _through_call(
    x: Tensor, call: Any, sources: dict[int, _Source | None], found: list[_Source]
) -> _Source | None:
    if not found:
        return None
    timelines = {source: Timeline() for source in found}

    def slot(tensor: Any) -> Any:
        if not isinstance(tensor, keras.KerasTensor):
            return tensor
        timeline = timelines.get(sources[id(tensor)])  # type: ignore[arg-type]
        if (
            timeline is None
            and len(tensor.shape) < len(x.shape)
            and not isinstance(call.operation, Layer)
        ):
            return Slot((1,) * len(tensor.shape), tensor.dtype)  # such as a table of positions
        return Slot(tuple(tensor.shape), tensor.dtype, times={1: timeline} if timeline else {})

    args, kwargs = keras.tree.map_structure(slot, (call.arguments.args, call.arguments.kwargs))
    outputs: list[Value] = describer()(call.outputs)
    own = Call(call.operation, tuple(args), dict(kwargs), outputs if outputs[1:] else outputs[0])
    results = results_in_place(own)
    result = None if results is None else keras.tree.flatten(results)[private.place_of(x)]
    times = None if results is None else getattr(result, "times", {})  # it may be a constant
    if times == {}:
        return None
    for source, timeline in timelines.items():
        if times and times.get(1) is timeline:
            return source
    return dataclasses.replace(found[0], moved_by=found[0].moved_by or call.operation.name)


def _given_for(inner: Tensor, call: Any) -> Tensor:
    """The tensor that a nested model was given for one of its inputs."""
    given = keras.tree.flatten(call.arguments.args[:1])
    pairs = zip(call.operation.inputs, given, strict=False)
    return next((x for own, x in pairs if own is inner), None)


def _mask_of(source: _Source) -> Tensor:
    mask = private.symbolic_mask(source.tensor)
    inputs = {id(x) for x in _ancestors(source.tensor)}
    # Keras may have computed it from tensors that are no part of the graph.
    if mask is None or not all(_made_from(x) or id(x) in inputs for x in _ancestors(mask)):
        mask = KerasMask()(source.tensor)
    for call in source.through:
        made: dict[int, Tensor] = {}
        for x in _ancestors(mask):
            made[id(x)] = _made_again(x, made) if _made_from(x) else _given_for(x, call)
        mask = made[id(mask)]
    return _over_time(mask)


def _made_again(x: Tensor, made: dict[int, Tensor]) -> Tensor:
    call = private.maker_of(x)
    args, kwargs = keras.tree.map_structure(
        lambda own: made.get(id(own), own), (call.arguments.args, call.arguments.kwargs)
    )
    return keras.tree.flatten(call.operation(*args, **kwargs))[private.place_of(x)]
