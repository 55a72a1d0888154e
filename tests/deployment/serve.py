"""Runs exported files without keras_seqops: `serve.py INPUTS.npz ARTIFACT...`.

Writes the outputs of each, in order, to ARTIFACT.npz.
"""

import sys

sys.modules["keras_seqops"] = None  # makes importing it an error

import numpy as np  # noqa: E402


def saved_model(path, inputs):
    import tensorflow as tf

    model = tf.saved_model.load(path)
    function = model.signatures["serving_default"]
    names = function.structured_input_signature[1]
    return in_order(function(**{name: tf.constant(inputs[name]) for name in names}))


def onnx(path, inputs):
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(None, {given.name: inputs[given.name] for given in session.get_inputs()})


def litert(path, inputs):
    from ai_edge_litert.interpreter import Interpreter  # which has no Flex delegate

    function = Interpreter(path).get_signature_runner("serving_default")
    return in_order(function(**{name: inputs[name] for name in function.get_input_details()}))


def in_order(results):
    return [np.asarray(results[f"output_{i}"]) for i in range(len(results))]


if __name__ == "__main__":
    for artifact in sys.argv[2:]:
        run = {"onnx": onnx, "tflite": litert}.get(artifact.rpartition(".")[2], saved_model)
        np.savez(f"{artifact}.npz", *run(artifact, dict(np.load(sys.argv[1]))))
