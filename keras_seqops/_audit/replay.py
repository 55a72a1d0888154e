"""Runs a graph call by call on several batches, and compares them with each sequence alone."""

import dataclasses
import inspect
from typing import Any

import keras
import numpy as np

from keras_seqops._audit.batches import Batch
from keras_seqops._audit.converted import unconverted
from keras_seqops._audit.report import Finding
from keras_seqops._backends import arrays, tracing
from keras_seqops._layout import Tensor
from keras_seqops._models import private
from keras_seqops._models.fallback.refusals import raise_unless_refusal
from keras_seqops._models.graph.calls import (
    Call,
    Graph,
    Value,
    inputs_of_graph,
    is_graph_model,
    map_values,
    record,
    values_in,
)
from keras_seqops._models.graph.masks import mask_of, with_mask
from keras_seqops._stock import Layer

Tensors = dict[Value, Tensor]

# Of a tensor's largest value. Accelerators multiply float32 with fewer bits.
_TOLERANCES = {"float16": 8e-3, "bfloat16": 5e-2}
_ON_CPU, _ON_ACCELERATOR = 2e-5, 4e-3


def flattened(graph: Graph) -> Graph:
    """With the calls of nested models in their place."""
    calls: list[Call] = []
    same: dict[Value, Value] = {}
    for call in graph.calls:
        call, model = call.mapped(lambda x: same.get(x, x)), call.operation
        given = inputs_of_graph(call) if is_graph_model(model) else None
        if not given or [x and x.dtype for x in given] != [x.dtype for x in model.inputs]:
            calls.append(call)
            continue
        inner = flattened(record(model.inputs, model.outputs))
        same.update(zip(inner.inputs, given, strict=True))
        calls += [each.mapped(lambda x: same.get(x, x)) for each in inner.calls]
        same.update(
            zip(values_in(call.outputs), [same.get(x, x) for x in inner.outputs], strict=True)
        )
    return Graph(graph.inputs, calls, [same.get(x, x) for x in graph.outputs])


class Replay:
    """Each batch runs twice: as it is, and with every error mended as soon as it arises."""

    def __init__(
        self, batches: list[Batch], alone: dict[int, dict[Value, np.ndarray]], is_fixed: bool
    ) -> None:
        self.batches, self.is_fixed = dict(enumerate(batches)), is_fixed
        self.alone = {row: _tensors(inputs) for row, inputs in alone.items()}
        self.stock = {i: _tensors(batch.inputs) for i, batch in self.batches.items()}
        self.mended = {i: _tensors(batch.inputs) for i, batch in self.batches.items()}
        self.dropped_by: dict[Value, str] = {}
        self.findings: dict[str, Finding] = {}
        self.tolerance = 0.0  # the loosest so far

    def run(self, call: Call) -> None:
        masked = [x for x in call.inputs if mask_of(self.stock[0][x]) is not None]
        reason = self._reason(call, masked)
        is_random = _run(call, self.stock[0])
        self._note_dropped_masks(call, masked)
        for i in list(self.batches):
            # A table of positions or a fixed width may rule out a wider batch.
            if not (_runs(call, self.mended[i]) and (i == 0 or _runs(call, self.stock[i]))):
                del self.batches[i]
        self._run_alone(call)
        tolerance = self._tolerance(call)
        self.tolerance = max(self.tolerance, tolerance)
        for x in values_in(call.outputs):
            difference = 0.0 if is_random else self.difference(x, self.mended, tolerance)
            if difference > getattr(self.findings.get(call.name), "difference", 0):
                self.findings[call.name] = Finding(call.name, difference, reason)
            for tensors in (self.mended, self.stock) if is_random else (self.mended,):
                self._mend(x, tensors)

    def difference(self, x: Value, tensors: dict[int, Tensors], tolerance: float) -> float:
        """The largest from the sequences alone, or 0 if it is within rounding."""
        largest = scale = 0.0
        for i in self.batches:
            array = _numpy(tensors[i][x]).astype("float64")
            for index, expected in self._places(x, i, tensors[i][x]):
                found, expected = array[index], expected.astype("float64")
                with np.errstate(invalid="ignore"):
                    gaps = np.nan_to_num(abs(found - expected), nan=np.inf, posinf=np.inf)
                same = (found == expected) | (np.isnan(found) & np.isnan(expected))
                largest = max(largest, gaps.max(initial=0, where=~same))
                scale = max(scale, abs(expected).max(initial=0, where=np.isfinite(expected)))
        is_float = keras.backend.is_float_dtype(arrays.dtype(tensors[0][x]))
        return float(largest) if largest > tolerance * scale * is_float else 0.0

    def _places(self, x: Value, i: int, padded: Tensor) -> list[tuple[Any, np.ndarray]]:
        """For each sequence, its index into batch `i` and its values alone."""
        batch, found, shape, mask = self.batches[i], [], tuple(padded.shape), mask_of(padded)
        mask = None if mask is None else _numpy(mask)
        size = len(batch.real[0])
        for row, tensors in self.alone.items():
            own, copies = _numpy(tensors[x]), len(next(iter(tensors.values())))
            if (
                shape[:1] != (size,)
                or own.shape[:1] != (copies,)
                or any(np.greater(own.shape, shape))
            ):
                return []  # it has no batch axis, as packed data has none
            own = own[row % copies][None]
            found.append((batch.places(row, own.shape, shape, mask), own))
        return found

    def _mend(self, x: Value, tensors: dict[int, Tensors]) -> None:
        for i in self.batches:
            old = tensors[i][x]
            array = _numpy(old).copy()
            for index, own in self._places(x, i, old):
                array[index] = own
            tensors[i][x] = with_mask(arrays.convert(array, arrays.dtype(old)), mask_of(old))

    def _run_alone(self, call: Call) -> None:
        call = dataclasses.replace(call, operation=unconverted(call.operation))
        failed = [
            row
            for row, tensors in self.alone.items()
            if not _runs(call, tensors)
            or any(0 in tensors[x].shape for x in values_in(call.outputs))
        ]
        if failed and self.is_fixed:
            # The layer needs the full width, so the batch as given stands for the sequences alone.
            for row, tensors in self.alone.items():
                tensors.update(
                    {
                        x: self._cut(self.mended[0][x], row, len(next(iter(tensors.values()))))
                        for x in values_in(call.outputs)
                    }
                )
            return
        for row in failed:  # too short for a window
            del self.alone[row]
        if not self.alone:
            raise ValueError(f"No sequence of `x` is long enough to pass {call.name} alone.")

    def _cut(self, x: Tensor, row: int, copies: int) -> Tensor:
        shape, mask = tuple(x.shape), mask_of(x)
        real = [
            real[row] for real in self.batches[0].real if len(shape) > 2 and real.shape == shape[:2]
        ]

        def cut(x: Tensor) -> Tensor:
            own = _numpy(x)[row][real[0]] if real else _numpy(x)[row]
            return arrays.convert(np.repeat(own[None], copies, 0), arrays.dtype(x))

        return with_mask(cut(x), None if mask is None else cut(mask))

    def _tolerance(self, call: Call) -> float:
        tensors = [self.stock[0][x] for x in (*call.inputs, *values_in(call.outputs))]
        layers = private.layers_in(call.operation)
        dtypes = [*map(arrays.dtype, tensors), *(getattr(x, "compute_dtype", "") for x in layers)]
        on_cpu = tracing.host_values(tensors[-1], wait=False) is not None
        return max(
            _TOLERANCES.get(dtype, _ON_CPU if on_cpu else _ON_ACCELERATOR) for dtype in dtypes
        )

    def _reason(self, call: Call, masked: list[Value]) -> str:
        layer = call.operation
        if getattr(layer, "go_backwards", False) and layer.return_sequences:
            return "returns the padding first, because of go_backwards"
        if type(layer).__name__ == "Unpack":
            return "does not return the steps to their places"
        takes_mask = any("mask" in name for name in inspect.signature(layer.call).parameters)
        lost = [self.dropped_by[x] for x in call.inputs if x in self.dropped_by and x not in masked]
        return f"its mask was dropped by {lost[0]}" if takes_mask and lost else "reads the padding"

    def _note_dropped_masks(self, call: Call, masked: list[Value]) -> None:
        earlier = [self.dropped_by[x] for x in call.inputs if x in self.dropped_by]
        culprit = call.name if masked else next(iter(earlier), None)
        # Attention erases the mask of its input too.
        for x in (*masked, *values_in(call.outputs)) if culprit else ():
            if len(self.stock[0][x].shape) > 2 and mask_of(self.stock[0][x]) is None:
                self.dropped_by[x] = str(culprit)


def _tensors(inputs: dict[Value, np.ndarray]) -> Tensors:
    return {
        x: keras.ops.convert_to_tensor(np.ascontiguousarray(array), x.dtype)
        for x, array in inputs.items()
    }


def _numpy(x: Tensor) -> np.ndarray:
    return keras.ops.convert_to_numpy(x)


def _run(call: Call, tensors: Tensors) -> bool:
    """Runs it for inference and changes no state. Says whether it drew random numbers."""
    args, kwargs = map_values(tensors.__getitem__, (call.args, call.kwargs))
    if isinstance(call.operation, Layer) and ("training" in kwargs or "training" not in call.named):
        kwargs = {**kwargs, "training": False}
    with keras.StatelessScope() as scope:
        results = call.operation(*args, **kwargs)
    for x, result in zip(*map(keras.tree.flatten, (call.outputs, results)), strict=True):
        if isinstance(x, Value):
            tensors[x] = result
    return any("int" in arrays.dtype(state) for state in scope.state_mapping.values())


def _runs(call: Call, tensors: Tensors) -> bool:
    try:
        _run(call, tensors)
    except Exception as error:  # each backend refuses a shape in its own way
        raise_unless_refusal(error)
        return False
    return True
