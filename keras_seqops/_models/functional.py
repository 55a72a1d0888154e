"""Builds the converted model around a functional or `Sequential` one."""

from typing import Any

import keras

from keras_seqops._models import private
from keras_seqops._models.graph.calls import is_graph_model
from keras_seqops._models.graph.quiet import quietly
from keras_seqops._models.plan.options import Options
from keras_seqops._models.unpadded import Output, Unpadded, UnpaddedModel


def structures_of(model: keras.Model) -> tuple[Any, Any]:
    """Of its inputs and its outputs."""
    if not isinstance(model, keras.Sequential):
        return model.input, model.output
    return model.inputs[0], model.outputs[0] if len(model.outputs) == 1 else model.outputs


def converted(model: keras.Model, options: Options) -> UnpaddedModel:
    given, results = structures_of(model)
    graph = plain_graph(model)
    core = Unpadded(graph, **options.config(), name=unused_name("unpadded", model))
    optional = {x.name for x in model.layers if getattr(x, "optional", False)}

    def like(x: Any) -> Any:
        extra = {"optional": True} if x.name in optional else {}
        return keras.Input(batch_shape=x.shape, dtype=x.dtype, name=x.name, **extra)

    inputs = keras.tree.map_structure(like, given)
    # Losses and metrics find an output by the name of its layer.
    taken = {x.name for x in model.inputs}
    names = [f"{name}_output" if name in taken else name for name in graph.output_names]
    layers = {name: Output(name=name) for name in names}
    outputs = [
        layers[name](x) for name, x in zip(names, core(keras.tree.flatten(inputs)), strict=True)
    ]
    result = UnpaddedModel(inputs, keras.tree.pack_sequence_as(results, outputs), name=model.name)
    result.dtype_policy = model.dtype_policy  # by which `compile` decides to scale the loss
    result._made_from = lambda: model  # a function, which Keras neither tracks nor saves
    return result


def plain_graph(model: keras.Model) -> keras.Model:
    """Subclasses such as keras-hub's backbones are saved as their constructor's arguments.

    That would untie a layer that one of them shares with the graph around it.
    """
    graph = keras.Model(model.inputs, model.outputs, name="stock")
    outer = {id(layer) for layer in graph.layers}

    def is_tied(layer: keras.Layer) -> bool:
        is_subclass = is_graph_model(layer) and not type(layer).__module__.startswith("keras.")
        return is_subclass and any(id(part) in outer for part in private.layers_in(layer)[1:])

    def inline(layer: Any, *args: Any, **kwargs: Any) -> Any:
        return layer.call(*args[:1]) if is_tied(layer) else layer(*args, **kwargs)

    if not any(map(is_tied, graph.layers)):
        return graph
    with quietly():
        return keras.models.clone_model(
            graph, graph.input, clone_function=lambda layer: layer, call_function=inline
        )


def unused_name(name: str, model: keras.Model) -> str:
    taken = {layer.name for layer in model.layers} | {x.name for x in model.inputs}
    return unused_name(f"{name}_again", model) if name in taken else name
