"""A loss or metric of the user's that takes the steps together runs as code without a rule."""

from collections.abc import Callable
from typing import Any

import keras

from keras_seqops._backends import arrays, tracing
from keras_seqops._layout import Tensor
from keras_seqops._models import private
from keras_seqops._models.fallback.alone import LossKind
from keras_seqops._models.fallback.scopes import DeferredUpdates
from keras_seqops._models.graph.calls import Call, Graph, Value
from keras_seqops._models.plan import outputs
from keras_seqops._models.plan.conversion import Conversion
from keras_seqops._models.plan.padding import Padding
from keras_seqops._models.program.packing import moved_axis
from keras_seqops._models.training.steps import Steps

Score = Callable[[Tensor, Tensor], Tensor]


class _Scores(keras.layers.Layer):
    """One number for the whole batch becomes its loss. Time is axis 1 of what it takes."""

    def __init__(self, function: Score, axes: tuple[int | None, int], name: str) -> None:
        super().__init__(name=name, autocast=False)
        self._function, self._axes, self.built = function, axes, True

    def call(self, target: Tensor, output: Tensor) -> Tensor:
        pairs = zip((target, output), self._axes, strict=True)
        values = self._function(
            *(x if axis in (None, 1) else keras.ops.moveaxis(x, 1, axis) for x, axis in pairs)
        )
        if len(values.shape):
            return values
        self.add_loss(values)
        return output


def on_real_steps(
    owner: Any, function: Score, steps: Steps, target: Tensor, output: Tensor, padded: Tensor
) -> tuple[Tensor, Tensor]:
    """What `function` gives in place of `padded`, and the steps if it is a mean over those."""
    if private.is_building():
        return padded, None
    return tracing.uncompiled(_scored)(owner, function, steps, target, output, padded)


def _scored(
    owner: Any, function: Score, steps: Steps, target: Tensor, output: Tensor, padded: Tensor
) -> tuple[Tensor, Tensor]:
    axes = steps.axis_in(target), steps.axis
    given = [
        arrays.alias(moved_axis(x, axis or 1, 1))
        for x, axis in zip((target, output), axes, strict=True)
    ]
    forms = tuple(
        (_any_batch(x, axis is not None), arrays.dtype(x))
        for x, axis in zip(given, axes, strict=True)
    )
    known = vars(owner).setdefault("_conversions", _Conversions()).by_form
    if (axes, forms) not in known:
        result = (
            (_any_batch(padded, False), arrays.dtype(padded)) if len(padded.shape) else forms[1]
        )
        with tracing.outside_traces():
            known[axes, forms] = _converted(
                _Scores(function, axes, owner.name), forms, Value(*result)
            )
    conversion, of_the_model = known[axes, forms], outputs.last()
    with DeferredUpdates() as scope:
        values = conversion([*given, steps.mask], None)
    outputs.record(of_the_model)
    if len(padded.shape):
        return values, None
    kinds = conversion.plan_for(None).fallbacks[0].traits.losses
    count = keras.ops.sum(steps.weights(None)) if kinds == (LossKind.MEAN_OF_STEPS,) else None
    return sum(scope.losses, arrays.full((), 0, arrays.dtype(padded))), count


class _Conversions:
    """Not a dict, which Keras would save."""

    def __init__(self) -> None:
        self.by_form: dict[Any, Conversion] = {}


def _any_batch(x: Tensor, has_steps: bool) -> tuple[int | None, ...]:
    return (None,) * (1 + has_steps) + tuple(arrays.static_shape(x)[1 + has_steps :])


def _converted(layer: _Scores, forms: Any, result: Value) -> Conversion:
    inputs, mask = [Value(*form) for form in forms], Value((None, None), "bool")
    conversion = Conversion(
        Graph([*inputs, mask], [Call(layer, tuple(inputs), {}, result)], result)
    )
    sequences = inputs[layer._axes[0] is None :]
    conversion.start(dict.fromkeys(sequences, Padding("mask", mask)), {}, modes=[None])
    return conversion
