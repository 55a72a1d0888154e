"""Builds the converted model around the stock one."""

import contextlib
from typing import Any

import keras

from keras_seqops._models.graph import is_graph_model
from keras_seqops._models.training import UnpaddedModel
from keras_seqops._models.unpadded import Output, Unpadded


def unpad(
    model: keras.Model,
    *,
    mask: str | dict[str, str] | None = None,
    lengths: str | dict[str, str] | None = None,
    value: float | dict[str, float] | None = None,
    size: int | dict[str, int] | tuple[int, ...] | None = None,
) -> keras.Model:
    """Makes a model give each sequence the result that it gets alone, and skip the padding.

    The padding is found from the model's own `Embedding(mask_zero=True)` and `Masking` layers, or
    from one of `mask`, `lengths` and `value`. Each of those may be a dict by data input. A layer
    that is not known runs padded, and one warning names all such layers.

    Args:
        model: A built functional or `Sequential` model. It is left as it is.
        mask: The name of the input that is true on the real steps.
        lengths: The name of the input that counts them, for data padded at the end.
        value: Steps at either end whose features all equal this are padding. It may be NaN.
        size: The number of packed rows, or a dict of them by input. Under XLA, the model saves
            little without it. A batch that needs more raises an error where the backend can;
            elsewhere its cut sequences give NaN.

    Returns:
        A functional model with the same inputs, outputs and weights. Outputs with a time axis
        hold 0 in the padding and have a Keras mask. It is compiled like `model`, with a new
        optimizer, unless that has custom objects.

    Example:

    >>> import keras, keras_seqops, numpy as np
    >>> model = keras.Sequential([
    ...     keras.Input((None, 1)),
    ...     keras.layers.Conv1D(1, 2, kernel_initializer="ones"),
    ...     keras.layers.GlobalAveragePooling1D(),
    ... ])
    >>> x = np.array([[[1.0], [2.0], [0.0], [0.0]]])
    >>> keras_seqops.unpad(model, value=0).predict(x, verbose=0)
    array([[3.]], dtype=float32)
    """
    _require_graph(model)
    if isinstance(size, (tuple, list)):  # as `Batches` gives it for a tuple of inputs
        if len(size) != len(model.inputs):
            raise ValueError(
                f"`size` must have an entry for each of the {len(model.inputs)} inputs."
            )
        size = {x.name: rows for x, rows in zip(model.inputs, size, strict=True)}
    options = {"mask": mask, "lengths": lengths, "value": value, "size": size}
    is_sequential = isinstance(model, keras.Sequential)
    given = model.inputs[0] if is_sequential else model.input
    results = model.outputs[0] if is_sequential and len(model.outputs) == 1 else None
    if results is None:
        results = model.outputs if is_sequential else model.output
    # Subclasses such as keras-hub's backbones would be saved as their constructor's arguments.
    graph = keras.Model(model.inputs, model.outputs, name="stock")
    core = Unpadded(graph, **options, name=_unused("unpadded", model))
    inputs = keras.tree.map_structure(
        lambda x: keras.Input(batch_shape=x.shape, dtype=x.dtype, name=x.name), given
    )
    # Losses and metrics find an output by the name of its layer.
    taken = {x.name for x in model.inputs}
    names = [f"{name}_output" if name in taken else name for name in graph.output_names]
    layers = {name: Output(name=name) for name in names}
    outputs = [
        layers[name](x) for name, x in zip(names, core(keras.tree.flatten(inputs)), strict=True)
    ]
    result = UnpaddedModel(inputs, keras.tree.pack_sequence_as(results, outputs), name=model.name)
    if model.compiled:
        with contextlib.suppress(TypeError, ValueError, NotImplementedError):  # a custom loss
            result.compile_from_config(model.get_compile_config())
    return result


def _require_graph(model: Any) -> None:
    if not isinstance(model, keras.Model):
        raise TypeError(
            f"`unpad` takes a Keras model; received {type(model).__name__}. For one layer, use "
            "`keras_seqops.layers.PerSequence`."
        )
    if is_graph_model(model):
        return
    if isinstance(model, keras.Sequential):
        raise ValueError(
            f"`unpad` needs a built model, and {model.name!r} is not. Start it with `keras.Input`."
        )
    raise TypeError(
        f"`unpad` takes a functional or Sequential model; {type(model).__name__} is subclassed. "
        "Call it on symbolic inputs, and pass `keras.Model(inputs, model(inputs))`."
    )


def _unused(name: str, model: keras.Model) -> str:
    taken = {layer.name for layer in model.layers} | {x.name for x in model.inputs}
    return _unused(f"{name}_again", model) if name in taken else name
