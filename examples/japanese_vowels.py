"""Speaker recognition with a bidirectional GRU that no padding can disturb.

Data: Japanese Vowels, by M. Kudo, J. Toyama and M. Shimbo (1999), from the UCI Machine Learning
Repository, as shipped with sktime. Nine speakers; 7 to 29 steps of 12 cepstrum coefficients.
"""

import logging.handlers
import tempfile
import warnings
from pathlib import Path

import keras
import numpy as np

from keras_seqops import layers

SPEAKERS, FEATURES = 9, 12
Sequences = list[np.ndarray]

# Keras's convolutions and RNNs drop the mask, and say so. The model takes care of that.
warnings.filterwarnings("ignore", ".*does not support masking")


def build_model(use_lengths: bool = True) -> keras.Model:
    steps, valid = keras.Input((None, FEATURES)), keras.Input((None,), dtype="bool")
    convolution = keras.layers.Conv1D(64, 3, padding="same", activation="tanh")
    if use_lengths:
        x = layers.SequenceAlign()([steps, valid])  # padding becomes zeros at the end
        lengths = layers.SequenceLengths()(x)
        x = layers.SequenceMask()([convolution(x), lengths])  # brings the mask back
        directions = [x, layers.SequenceReverse()(x)]
        states = [keras.layers.GRU(64, return_sequences=True)(d) for d in directions]
        summary = keras.layers.Concatenate()([layers.SequenceLast()([s, lengths]) for s in states])
    else:
        summary = keras.layers.Bidirectional(keras.layers.GRU(64))(convolution(steps))
    logits = keras.layers.Dense(SPEAKERS)(keras.layers.Dropout(0.3)(summary))
    model = keras.Model([steps, valid] if use_lengths else steps, logits)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(5e-3, 300)), loss)
    return model


def load(split: str) -> tuple[Sequences, np.ndarray]:
    from sktime.datasets import load_japanese_vowels

    frames, speakers = load_japanese_vowels(split=split, return_type="df-list")
    return [frame.to_numpy("float32") for frame in frames], np.asarray(speakers).astype(int) - 1


def pad(sequences: Sequences, width: int, side: str = "post") -> list[np.ndarray]:
    steps = keras.utils.pad_sequences(sequences, width, "float32", side)
    valid = keras.utils.pad_sequences([[1] * len(s) for s in sequences], width, "bool", side)
    return [steps, valid]


def predict(model: keras.Model, inputs: object) -> np.ndarray:
    return keras.ops.convert_to_numpy(model(inputs))


def main() -> None:
    log = logging.handlers.BufferingHandler(10**6)  # the package logs each use of a kernel
    logger = logging.getLogger("keras_seqops")
    logger.addHandler(log)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False

    (train, train_speakers), (test, speakers) = load("train"), load("test")
    mean, deviation = np.concatenate(train).mean(0), np.concatenate(train).std(0)
    train, test = ([(s - mean) / deviation for s in split] for split in (train, test))
    print(f"{len(train)} training and {len(test)} test sequences, on {keras.config.backend()}")

    keras.utils.set_random_seed(0)
    model, naive = build_model(), build_model(use_lengths=False)
    progress = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: (
            epoch % 5 == 4 and print(f"epoch {epoch + 1}: loss {logs['loss']:.4f}", flush=True)
        )
    )
    options = {"y": train_speakers, "batch_size": 27, "epochs": 30, "verbose": 0}
    model.fit(pad(train, 29), callbacks=[progress], **options)
    path = sorted({record.getMessage() for record in log.buffer})
    print("Training a model that ignores lengths, to compare.", flush=True)
    naive.fit(pad(train, 29)[0], **options)

    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder) / "vowels.keras")
        reloaded = keras.saving.load_model(Path(folder) / "vowels.keras")

    print(f"\n{'test set':24}{'with seqops':>12}{'ignoring lengths':>18}")
    usual = predict(model, pad(test, 29))
    for name, inputs in {
        "padded as in training": pad(test, 29),
        "padded to 100 steps": pad(test, 100),
        "padded on the left": pad(test, 29, "pre"),
    }.items():
        logits = predict(reloaded, inputs)
        np.testing.assert_allclose(logits, usual, atol=1e-3)
        guesses = logits, predict(naive, inputs[0])
        ours, theirs = ((guess.argmax(1) == speakers).mean() for guess in guesses)
        print(f"{name:24}{ours:12.1%}{theirs:18.1%}")
    print("\nThe saved and reloaded model made the same predictions under every padding.")
    print("Path in fit:", " ".join(path) or "portable (see `python -m keras_seqops info`).")


if __name__ == "__main__":
    main()
