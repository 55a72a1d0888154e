"""Trains a causal model on whole utterances, then recognizes speakers live from an ONNX file.

Data: Japanese Vowels, by M. Kudo, J. Toyama and M. Shimbo (1999), from the UCI Machine Learning
Repository, as shipped with sktime. Run it with `make stream`; it needs the TensorFlow backend.
"""

import tempfile
from pathlib import Path

import keras
import numpy as np
import onnxruntime
from matplotlib.figure import Figure
from sktime.datasets import load_japanese_vowels

import keras_seqops
from keras_seqops.data import Batches

SPEAKERS, FEATURES, CHUNK = 9, 12, 3


def load(split: str) -> tuple[list[np.ndarray], np.ndarray]:
    frames, speakers = load_japanese_vowels(split=split, return_type="df-list")
    return [frame.to_numpy("float32") for frame in frames], np.asarray(speakers).astype(int) - 1


def trained_model(epochs: int) -> keras.Model:
    stock = keras.Sequential(
        [
            keras.Input((None, FEATURES), name="sound"),
            keras.layers.Conv1D(64, 3, padding="causal", activation="tanh"),
            keras.layers.GRU(64, return_sequences=True),
            keras.layers.GlobalAveragePooling1D(),
            keras.layers.Dense(SPEAKERS, "softmax"),
        ]
    )
    model = keras_seqops.unpad(stock, value=0)
    model.compile(keras.optimizers.Adam(5e-3), "sparse_categorical_crossentropy")
    model.fit(Batches(*load("train"), shuffle=True, seed=0), epochs=epochs, verbose=0)
    return model


def serve(path: str, sounds: list[np.ndarray]) -> list[dict[int, np.ndarray]]:
    """For each stream, its probabilities by the steps heard. It needs only onnxruntime."""
    session, rng = onnxruntime.InferenceSession(path), np.random.default_rng(0)
    inputs, totals = session.get_inputs(), np.array(list(map(len, sounds)))
    dtypes = {"tensor(int32)": "int32", "tensor(float)": "float32"}
    state = [np.zeros((len(sounds), *x.shape[1:]), dtypes[x.type]) for x in inputs[3:]]
    heard, results = np.zeros_like(totals), [dict[int, np.ndarray]() for _ in sounds]
    while (heard < totals).any():
        # Each stream delivers at its own pace, and sometimes nothing.
        lengths = np.minimum(rng.integers(CHUNK + 1, size=len(sounds)), totals - heard)
        chunk = np.zeros((len(sounds), CHUNK, FEATURES), "float32")
        for row, sound in enumerate(sounds):
            chunk[row, : lengths[row]] = sound[heard[row] :][: lengths[row]]
        heard += lengths
        given = chunk, lengths.astype("int32"), heard == totals, *state
        y, _, *state = session.run(None, {x.name: v for x, v in zip(inputs, given, strict=True)})
        for row in np.flatnonzero(lengths):
            results[row][heard[row]] = y[row]
    return results


def plot(results: list[dict[int, np.ndarray]], speakers: np.ndarray, path: Path) -> None:
    figure = Figure((7, 3.5), layout="constrained")
    panel = figure.subplots()
    for own, speaker in zip(results, speakers, strict=True):
        panel.plot(list(own), [y[speaker] for y in own.values()], ".-", label=speaker + 1)
    panel.set(xlabel="steps heard", ylabel="probability of the true speaker", ylim=(0, 1.02))
    figure.legend(title="speaker", loc="outside right")
    figure.savefig(path, dpi=80)


def main(picture: Path = Path("live_speakers.png"), epochs: int = 30) -> None:
    keras.utils.set_random_seed(0)
    model, (sounds, speakers) = trained_model(epochs), load("test")
    with tempfile.TemporaryDirectory() as folder:
        keras_seqops.stream(model).export(f"{folder}/step.onnx", format="onnx", verbose=False)
        results = serve(f"{folder}/step.onnx", sounds)
    live = np.stack([own[max(own)] for own in results])
    error = abs(live - keras_seqops.predict(model, sounds, verbose=0)).max()
    print(f"Accuracy on {len(sounds)} live streams: {np.mean(live.argmax(1) == speakers):.1%}")
    print(f"Largest difference from the model on whole utterances: {error:.1e}")
    plot(results[::62], speakers[::62], picture)
    print("Wrote", picture)


if __name__ == "__main__":
    main()
