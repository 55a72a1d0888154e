"""Names the outputs of an exported stream. Keras numbers them, and keeps only their order."""

import tempfile
from typing import Any

import keras


def export(model: keras.Model, names: list[str], path: Any, *args: Any, **kwargs: Any) -> Any:
    """`model` gives a flat list."""
    kind = args[0] if args else kwargs.get("format", "tf_saved_model")
    if kind == "litert":
        model = keras.Model(
            model.input, dict(zip(names, model.outputs, strict=True)), name=model.name
        )
    model(model.input)  # ONNX takes only a model that has been called
    if kind == "tf_saved_model":
        return _saved_model(model, names, path, *args, **kwargs)
    result = model.export(path, *args, **kwargs)
    if kind == "onnx":
        _rename_in_onnx(names, path)
    return result


def _saved_model(
    model: keras.Model, names: list[str], path: Any, *args: Any, **kwargs: Any
) -> None:
    """`serve` gives the list, and the signatures give a dict."""
    import tensorflow as tf

    is_verbose = (*args[1:2], kwargs.get("verbose"))[0] in (None, True)
    with tempfile.TemporaryDirectory() as folder:
        model.export(
            folder,
            "tf_saved_model",
            False,
            *args[2:],
            **{name: x for name, x in kwargs.items() if name not in ("format", "verbose")},
        )
        loaded = tf.saved_model.load(folder)
    numbered = loaded.signatures["serve"]

    @tf.function(autograph=False)
    def named(**inputs: Any) -> dict[str, Any]:
        results = numbered(**inputs)
        return {name: results[f"output_{i}"] for i, name in enumerate(names)}

    signature = named.get_concrete_function(**numbered.structured_input_signature[1])
    signatures = dict.fromkeys(["serve", "serving_default"], signature)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)  # it only serves
    tf.saved_model.save(loaded, str(path), signatures, options)
    if is_verbose:
        print(f"Saved artifact at '{path}'.")


def _rename_in_onnx(names: list[str], path: Any) -> None:
    import onnx

    model = onnx.load(str(path), load_external_data=False)
    graph = model.graph
    for output, name in zip(graph.output, names, strict=True):
        graph.node.append(onnx.helper.make_node("Identity", [output.name], [name]))
        output.name = name
    onnx.save(model, str(path))
