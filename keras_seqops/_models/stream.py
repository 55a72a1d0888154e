"""The entry point of streaming."""

from typing import Any

import keras

from keras_seqops._dtypes import INTEGER_RANGE
from keras_seqops._models import private
from keras_seqops._models.functional import structures_of
from keras_seqops._models.graph.calls import is_converted, is_graph_model, shows_its_graph, stock_of
from keras_seqops._models.graph.quiet import quietly
from keras_seqops._models.streamed import Streamed, around
from keras_seqops._stock import is_from_keras


def stream(model: keras.Model, *, history: int | None = None) -> keras.Model:
    """Makes a model that runs `model` chunk by chunk, with a stream in each row of the batch.

    However a sequence is cut into chunks, its output steps, joined, are what `model` gives for it
    alone. A model that needs the future is refused, with the name of the layer that does.

    Args:
        model: A built functional or `Sequential` model, converted by `unpad` or not.
        history: The number of steps that causal attention keeps, unless it has a sliding window.
            A stream that outgrows it raises an error on a CPU, and elsewhere gives NaN.

    Returns:
        A Keras model `step` on the same weights, to call as
        `y, y_lengths, state = step([x, lengths, ends, state])`. `x` is the next chunk, padded at
        the end, and `lengths` counts its steps. `ends` is true where a stream ends with it.
        `y` holds the output steps that are now settled, and `y_lengths` counts them. An output
        without steps is the result so far. `step.initial_state(batch_size)` gives the first state.

    Example:

    >>> import keras, keras_seqops, numpy as np
    >>> layer = keras.layers.Conv1D(1, 2, padding="causal", kernel_initializer="ones")
    >>> step = keras_seqops.stream(keras.Sequential([keras.Input((None, 1)), layer]))
    >>> state = step.initial_state(1)
    >>> for chunk in np.float32([[[[1], [2]]], [[[3], [4]]]]):
    ...     y, y_lengths, state = step([chunk, [2], [False], state])
    ...     print(keras.ops.convert_to_numpy(y).ravel())
    [1. 3.]
    [5. 7.]
    """
    stock = stock_of(model)
    if not shows_its_graph(model):
        raise TypeError(
            "`stream` takes a built functional or `Sequential` model; received "
            f"{type(model).__name__}. Start a `Sequential` with `keras.Input`, and wrap a "
            "subclassed model as `keras.Model(inputs, model(inputs))`."
        )
    if history is not None and (
        isinstance(history, bool) or int(history) != history or history < 1
    ):
        raise ValueError(f"`history` must be a number of steps, at least 1; received {history!r}.")
    graph = _plain_graph(stock)
    if is_converted(model):
        axes, masks = _steps_by_padding(model)
    else:
        axes, masks = _steps_by_shape(graph.inputs), [False] * len(graph.inputs)
    core = Streamed(
        graph, axes, masks, history and int(history), name=_unused_name("stream", graph)
    )
    return around(core, *structures_of(stock), f"{model.name}_step")


def _plain_graph(model: keras.Model) -> keras.Model:
    """Subclasses such as keras-hub's backbones are saved as their constructor's arguments.

    That would untie a layer that one of them shares with the graph around it.
    """
    graph = keras.Model(model.inputs, model.outputs, name="stock")
    outer = {id(layer) for layer in graph.layers}

    def is_tied(layer: keras.Layer) -> bool:
        is_subclass = is_graph_model(layer) and not is_from_keras(type(layer))
        return is_subclass and any(id(part) in outer for part in private.layers_in(layer)[1:])

    def inline(layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        return layer.call(*args[:1]) if is_tied(layer) else layer(*args, **kwargs)

    if not any(map(is_tied, graph.layers)):
        return graph
    with quietly():
        return keras.models.clone_model(
            graph, graph.input, clone_function=lambda layer: layer, call_function=inline
        )


def _unused_name(name: str, model: keras.Model) -> str:
    taken = {layer.name for layer in model.layers} | {x.name for x in model.inputs}
    return _unused_name(f"{name}_again", model) if name in taken else name


def _steps_by_padding(model: keras.Model) -> tuple[list[int | None], list[bool]]:
    conversion = model._runner().conversion
    found = [(x, conversion.padding.get(x)) for x in conversion.graph.inputs]
    if not any(padding for _, padding in found):  # a later layer marks it
        return _steps_by_shape(model.inputs), [False] * len(found)
    return (
        [padding.axis_of(x) if padding else _free_axis(x.shape) for x, padding in found],
        [bool(own and own.kind == "mask" and own.carrier is x) for x, own in found],
    )


def _free_axis(shape: Any) -> int | None:
    return next((axis for axis, size in enumerate(shape) if axis and size is None), None)


def _steps_by_shape(inputs: list[Any]) -> list[int | None]:
    """Time is the first axis that varies. If no input has one, it is axis 1 of the sequences."""
    axes = [_free_axis(x.shape) for x in inputs]
    if any(axes):
        return axes
    fixed = [
        x.shape[1]
        if x.ndim > 2 or (x.ndim == 2 and (x.dtype in INTEGER_RANGE or len(inputs) == 1))
        else None
        for x in inputs
    ]
    widths = set(fixed) - {None, 1}
    if len(widths) != 1:
        raise ValueError(
            "`stream` cannot tell from their shapes which inputs have steps: "
            f"{ {x.name: x.shape for x in inputs} }. Build the model with None for the time axis."
        )
    return [1 if width in widths else None for width in fixed]
