"""Opens a subclassed layer: runs its `call` on symbolic tensors, to see the calls inside."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_seqops._backends import arrays
from keras_seqops._models import private
from keras_seqops._models.graph import Call, Graph, Shape, StandIns, Value, quietly, record
from keras_seqops._models.twins import fixed, twin


def open_call(call: Call, shape_of: Callable[[Any], Shape], shaken: bool = False) -> Graph | None:
    """None if the layer does what a graph cannot hold. If `shaken`, its weights are others.

    The inputs are those of `StandIns`. The outputs are the results, and the layer's own masks.
    """
    layer, found = call.operation, []
    stand_ins = StandIns.of(call, shape_of)

    def look_inside(self: Any, *args: Any, **kwargs: Any) -> Any:
        results, masks = self.call(*args, **kwargs), None
        if not type(layer).compute_mask.__module__.startswith("keras."):
            masks = self.compute_mask(args[0] if args else None, kwargs.get("mask"))
        found.append(record(stand_ins.tensors, [results, masks]))
        return keras.KerasTensor(())

    opened = twin(
        layer,
        compute_output_spec=look_inside,
        supports_masking=fixed(False),
        **private.members_that_open(layer),
    )
    # What `call` stores on itself must not reach the user's layer.
    object.__setattr__(opened, "__dict__", dict(layer.__dict__))
    floats = [w for w in layer.weights if shaken and keras.backend.is_float_dtype(w.dtype)]
    state = [(weight, weight * 1.25 + 0.375) for weight in floats]
    try:
        with quietly(), keras.StatelessScope(state, collect_losses=True) as scope:
            opened(*stand_ins.call.args, **stand_ins.call.kwargs)
    except Exception:  # code written for real tensors fails in any way
        return None
    has_effects = scope.losses or len(scope.state_mapping) > len(state)
    return None if has_effects else found[0]


def holds_constants(graph: Graph) -> bool:
    leaves = keras.tree.flatten([[call.args, call.kwargs] for call in graph.calls])
    return any(_is_array(leaf) for leaf in leaves)


def same_calls(narrow: Graph, wide: Graph, by_position: bool = False) -> bool:
    """With `by_position`, a constant of `wide` may go on where that of `narrow` ends."""
    if len(narrow.calls) != len(wide.calls):
        return False
    partners: dict[Value, Value] = dict(zip(narrow.inputs, wide.inputs, strict=True))

    def same(a: Any, b: Any) -> bool:
        ours, theirs = keras.tree.flatten(a), keras.tree.flatten(b)
        return len(ours) == len(theirs) and all(map(same_leaf, ours, theirs))

    def same_leaf(a: Any, b: Any) -> bool:
        if isinstance(a, Value):
            return partners.setdefault(a, b) is b
        if _is_array(a) and _is_array(b):
            a, b = keras.ops.convert_to_numpy(a), keras.ops.convert_to_numpy(b)
            if by_position and a.ndim == b.ndim:
                b = b[tuple(slice(size) for size in a.shape)]
                return a.shape == b.shape and np.allclose(
                    a.astype(float), b.astype(float), 1e-6, 1e-6
                )
            return np.array_equal(a, b)
        return a is b or (type(a) is type(b) and not isinstance(a, keras.Variable) and a == b)

    for a, b in zip(narrow.calls, wide.calls, strict=True):
        if type(a.operation) is not type(b.operation):
            return False
        if not same(
            [_identity(a), a.args, a.kwargs, a.outputs], [_identity(b), b.args, b.kwargs, b.outputs]
        ):
            return False
    return same(narrow.outputs, wide.outputs)


def _identity(call: Call) -> Any:
    """Ops, and layers without weights, may be made anew for each call."""
    operation = call.operation
    if isinstance(operation, keras.Layer):
        settings = {n: v for n, v in vars(operation).items() if isinstance(v, (int, float, tuple))}
        return id(operation) if operation.weights else settings
    return {n: v for n, v in vars(operation).items() if n != "name" and not n.startswith("_")}


def _is_array(x: Any) -> bool:
    return isinstance(x, np.ndarray) or (arrays.is_tensor(x) and not isinstance(x, keras.Variable))
