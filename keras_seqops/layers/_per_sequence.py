"""The wrapper that gives each sequence the result that a stock layer gives it alone."""

from typing import Any

import keras

from keras_seqops import ops
from keras_seqops._backends import arrays, tracing
from keras_seqops._core import arguments, cuts
from keras_seqops._core.results import as_int32, offsets_spec, spec
from keras_seqops._core.sequences import Sequences, read_sequences
from keras_seqops._core.sizes import packed_output, padded_output
from keras_seqops._core.symbolic import errors_named
from keras_seqops._layout import Kind, Tensor
from keras_seqops._models.graph.masks import with_mask
from keras_seqops._models.keras_versions import with_symbolic_mask
from keras_seqops._models.plan.one_layer import LayerPlan, LayerPlans, is_tensor
from keras_seqops._models.plan.placing import placed
from keras_seqops._models.program.packing import from_rows, to_rows
from keras_seqops._models.program.run import Run
from keras_seqops._models.program.steps import Slot
from keras_seqops._models.program.timelines import Timeline
from keras_seqops._models.rules.own import all_options
from keras_seqops._primitives.move import move
from keras_seqops._primitives.rows import offsets_of, rows_of
from keras_seqops._stock import Layer
from keras_seqops.layers._base import detached, read_inputs, register, stand_ins
from keras_seqops.layers._sequences import Given, SequenceLayer


@register
class PerSequence(SequenceLayer):
    """Applies a stock Keras layer to each sequence as if it were alone and unpadded.

    It knows convolutions, pooling, recurrent layers, self-attention, normalization, layers that
    work step by step, and models and subclassed layers made of those. It refuses any other.

    Args:
        layer: The layer. It keeps its own weights.
        size: If the layer changes the lengths: the width of a padded output, or the rows of a
            packed one.
        packed: Whether the input is `[values, offsets]`.

    Call arguments:
        inputs: `x` with its Keras mask, `[x, lengths]`, `[x, mask]`, or a `Padded` or `Packed`.
        **kwargs: Passed to the layer, such as `initial_state` or `use_causal_mask`.

    Returns:
        The form that it was given: a tensor with its new Keras mask, `Padded`, `(values, mask)` or
        `Packed`; a plain tensor if the layer removes time. Padding holds 0. Steps keep their
        places if the layer keeps every length, and are padded at the end if not.

    Example:

    >>> import keras, numpy as np
    >>> from keras_seqops import layers
    >>> x = np.array([[[1.0], [2.0], [3.0], [9.0]]])
    >>> values, lengths = layers.PerSequence(keras.layers.MaxPooling1D(2))([x, [3]])
    >>> keras.ops.convert_to_numpy(values).tolist(), keras.ops.convert_to_numpy(lengths).tolist()
    ([[[2.0], [0.0]]], [1])
    """

    _options = ("size", "packed")

    def __init__(
        self, layer: keras.Layer, size: int | None = None, packed: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(1, packed, **kwargs)
        if not isinstance(layer, Layer):
            raise TypeError(f"`layer` must be a Keras layer; received {layer!r}.")
        self._plans = LayerPlans(layer)
        self.layer = layer
        self.size = arguments.read_size(size)

    def build(self, input_shape: Any) -> None:
        while isinstance(input_shape, dict) or isinstance(input_shape[0], (list, tuple)):
            input_shape = input_shape["values" if isinstance(input_shape, dict) else 0]
        x = spec(tuple(input_shape), self.layer.compute_dtype)
        self._plan(Given(x, {"offsets": None} if self.packed else {}), None, {})

    def _read_call(self, inputs: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        self.built = True  # the call builds the layer, since that may need its arguments
        inputs = self._recorded(inputs)
        tensors = {
            name: read_inputs(kwargs.pop(name))
            for name in list(kwargs)
            if name != "mask" and any(map(is_tensor, keras.tree.flatten(kwargs[name])))
        }
        return self._joined(inputs, arguments=tensors) if tensors else inputs, kwargs

    def _has_mask(self, inputs: Any) -> bool:
        """Whether the call has the form `[x, mask]`."""
        return self._given(inputs, None).where.get("mask") is not None

    def _plan(self, given: Given, inputs: Any, options: dict[str, Any]) -> LayerPlan:
        shape = arrays.static_shape(given.x)
        if len(shape) < 2 - given.is_packed:
            raise ValueError(f"`x` must have shape (batch, time, ...); received {shape}.")
        is_unrolled = getattr(getattr(self.layer, "forward_layer", self.layer), "unroll", False)
        width = shape[1] if is_unrolled and not given.is_packed else None
        mask_rank = 2 if given.fine_mask is None else len(given.fine_mask.shape)
        form = (None, width, *shape[2 - given.is_packed :]), arrays.dtype(given.x), mask_rank
        return self._plans.get(form, all_options(inputs, options))

    @tracing.as_written
    def call(
        self, inputs: Any, mask: Any = None, training: bool | None = None, **kwargs: Any
    ) -> Any:
        given = self._given(inputs, mask)
        plan, run = self._plan(given, inputs, kwargs), Run()
        sequences = _sequences(given.x, given)
        run.start(plan.root, sequences.layout())
        run.invalidate(sequences.cut())
        packing = run[plan.root]

        def pack(x: Tensor) -> Tensor:
            return from_rows(move(x, sequences.layout(), packing.layout))

        x = pack(sequences.x)
        x = x if given.fine_mask is None else with_mask(x, pack(given.fine_mask))
        others = keras.tree.flatten(all_options(inputs, kwargs))
        program = plan.programs[training if training is None else bool(training)]
        results = program(run, [x, *filter(is_tensor, others)])
        if run.is_stale:
            self._plans.forget()
            return self.call(inputs, mask, training, **kwargs)
        slots = keras.tree.flatten(program.outputs)
        results = [
            self._returned(run, inputs, given, *pair) for pair in zip(slots, results, strict=True)
        ]
        return _structured(plan.outputs, results)

    def _returned(self, run: Run, inputs: Any, given: Given, slot: Slot, x: Tensor) -> Any:
        if list(slot.times) != [1]:
            if given.is_packed and slot.times:  # such as attention scores, which are padded
                for timeline in slot.times.values():
                    run[timeline].places = None
            return placed(run, slot, x)
        packing = run[slot.timeline]
        size = self.size if packing.places is None else None  # which holds only for new lengths
        if packing.places is None and given.is_packed:
            packing.places = packed_output(
                "lengths", packing.lengths, packing.batch, size, packing.rows
            )
        elif size is not None:
            packing.places = padded_output("lengths", packing.lengths, packing.batch, size, 1)
        if packing.places is not None and packing.places.kind is Kind.OFFSETS:
            values = move(to_rows(x), packing.layout, packing.places)
            places = packing.places._replace(tensor=offsets_of(packing.places))
            return cuts.paired(values, places, packing.lengths, size, run.invalid)
        run.invalidate(cuts.beyond(packing.lengths, size))
        values = placed(run, slot, x)
        rows = rows_of(packing.places or packing.at_the_end())
        if given.where.get("lengths") is not None:
            return ops.Padded(values, as_int32(rows.lengths))
        return (values, rows.valid) if self._has_mask(inputs) else values

    def compute_output_spec(
        self, inputs: Any, mask: Any = None, training: Any = None, **kwargs: Any
    ) -> Any:
        with errors_named("PerSequence"):
            given = self._given(inputs, mask)
            batch = _sequences(detached(given.x), given).batch
            plan = self._plan(given, inputs, kwargs)
        slots = keras.tree.flatten(plan.programs[False].outputs)
        return _structured(
            plan.outputs, [self._spec(inputs, given, batch, plan.root, x) for x in slots]
        )

    def _spec(
        self, inputs: Any, given: Given, batch: int | None, root: Timeline, slot: Slot
    ) -> Any:
        def size(timeline: Timeline) -> int | None:
            if timeline is root:
                return given.x.shape[0 if given.is_packed else 1]
            if self.size is not None or given.is_packed or timeline.parent is None:
                return self.size
            return timeline.width(given.x.shape[1])

        if given.is_packed and list(slot.times) == [1]:
            return ops.Packed(
                spec((size(slot.timeline), *slot.shape[2:]), slot.dtype), offsets_spec(batch)
            )
        sizes = {axis: None if given.is_packed else size(t) for axis, t in slot.times.items()}
        shape = (batch, *(sizes.get(axis, n) for axis, n in enumerate(slot.shape) if axis))
        values = spec(shape, slot.dtype)
        if list(slot.times) != [1]:
            return values
        values = with_symbolic_mask(values, max(slot.mask_rank, 2))
        if given.where.get("lengths") is not None:
            return ops.Padded(values, spec((batch,), "int32"))
        return (values, spec(shape[:2], "bool")) if self._has_mask(inputs) else values

    def compute_output_shape(self, input_shape: Any) -> Any:
        return keras.tree.map_structure(
            lambda x: x.shape, self.compute_output_spec(stand_ins(input_shape))
        )

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "layer": keras.saving.serialize_keras_object(self.layer)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "PerSequence":
        return cls(**{**config, "layer": keras.saving.deserialize_keras_object(config["layer"])})


def _sequences(x: Tensor, given: Given) -> Sequences:
    lengths, mask, offsets = map(given.where.get, ("lengths", "mask", "offsets"))
    return read_sequences(x, lengths, mask, offsets, 1)


def _structured(like: Any, results: list[Any]) -> Any:
    parts = iter(results)
    return (
        keras.tree.map_structure(lambda _: next(parts), like)
        if keras.tree.is_nested(like)
        else results[0]
    )
