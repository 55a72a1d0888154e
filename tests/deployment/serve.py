"""Runs exported files without keras_seqops: `serve.py INPUTS.npz ARTIFACT...`.

Writes the outputs of each, in order, to ARTIFACT.npz.
"""

import functools
import sys

import numpy as np


@functools.cache
def loaded(load, path):
    return load(path)


def saved_model(path, inputs):
    import tensorflow as tf

    model = loaded(tf.saved_model.load, path)
    function = model.signatures["serving_default"]
    names = function.structured_input_signature[1]
    return in_order(function(**{name: tf.constant(inputs[name]) for name in names}), inputs)


def onnx(path, inputs):
    import onnxruntime

    session = loaded(onnxruntime.InferenceSession, path)
    return session.run(None, {given.name: inputs[given.name] for given in session.get_inputs()})


def litert(path, inputs):
    from ai_edge_litert.interpreter import Interpreter  # which has no Flex delegate

    function = Interpreter(path).get_signature_runner("serving_default")
    return in_order(
        function(**{name: inputs[name] for name in function.get_input_details()}), inputs
    )


def in_order(results, inputs):
    """A stream names its outputs. Keras numbers those of any other model."""
    if "output_0" in results:
        return [np.asarray(results[f"output_{i}"]) for i in range(len(results))]
    ys = sorted((name for name in results if name[0] == "y"), key=lambda x: ("lengths" in x, x))
    return [np.asarray(results[name]) for name in (*ys, *(f"next_{x}" for x in list(inputs)[3:]))]


def run(artifact, inputs):
    runner = {"onnx": onnx, "tflite": litert}.get(artifact.rpartition(".")[2], saved_model)
    return runner(artifact, inputs)


if __name__ == "__main__":
    sys.modules["keras_seqops"] = None  # makes importing it an error
    for artifact in sys.argv[2:]:
        np.savez(f"{artifact}.npz", *run(artifact, dict(np.load(sys.argv[1]))))
