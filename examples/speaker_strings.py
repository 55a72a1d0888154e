"""Speech recognition in small: who spoke, in what order, by a stock model trained with CTC.

Data: Japanese Vowels, by M. Kudo, J. Toyama and M. Shimbo (1999), from the UCI Machine Learning
Repository, as shipped with sktime. Each sample joins one to six utterances of nine speakers.
"""

import itertools

import keras
import numpy as np

import keras_seqops
from keras_seqops import data

SPEAKERS, FEATURES, BLANK = 9, 12, 0
Strings = tuple[list[np.ndarray], list[np.ndarray]]


def strings(split: str, count: int, seed: int) -> Strings:
    """Sounds, and their speakers from 1 to 9."""
    from sktime.datasets import load_japanese_vowels

    frames, speakers = load_japanese_vowels(split=split, return_type="df-list")
    utterances = [frame.to_numpy("float32") for frame in frames]
    rng = np.random.default_rng(seed)
    chosen = [rng.choice(len(frames), rng.integers(1, 7)) for _ in range(count)]
    sounds = [np.concatenate([utterances[i] for i in own]) for own in chosen]
    return sounds, [np.asarray(speakers).astype("int32")[own] for own in chosen]


def build_model() -> keras.Model:
    """Written as if there were no padding."""
    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [
            keras.Input((None, FEATURES)),
            keras.layers.Conv1D(64, 3, strides=2, padding="same", activation="relu"),
            keras.layers.Conv1D(64, 3, strides=2, padding="same", activation="relu"),
            keras.layers.Bidirectional(keras.layers.GRU(48, return_sequences=True)),
            keras.layers.Dense(SPEAKERS + 1),
        ]
    )


def train(model: keras.Model, epochs: int) -> None:
    batches = data.Batches(*strings("train", 1024, 0), max_steps=1200, shuffle=True, seed=0)
    rate = keras.optimizers.schedules.CosineDecay(1e-2, epochs * len(batches))
    model.compile(keras.optimizers.Adam(rate, global_clipnorm=5), keras.losses.CTC())
    validation = data.Batches(*strings("test", 64, 1), max_steps=1200)
    model.fit(batches, validation_data=validation, epochs=epochs, verbose=2)


def decoded(logits: np.ndarray) -> list[int]:
    return [label for label, _ in itertools.groupby(logits.argmax(1)) if label != BLANK]


def edits(found: list[int], wanted: np.ndarray) -> int:
    """The least number of labels to insert, delete or replace."""
    row = list(range(len(wanted) + 1))
    for i, label in enumerate(found, 1):
        above, row = row, [i]
        for j, other in enumerate(wanted):
            row.append(min(above[j] + (label != other), above[j + 1] + 1, row[j] + 1))
    return row[-1]


def error_rate(logits: list[np.ndarray], labels: list[np.ndarray]) -> float:
    return sum(map(edits, map(decoded, logits), labels)) / sum(map(len, labels))


def main(epochs: int = 6) -> None:
    sounds, labels = strings("test", 256, 2)
    model = keras_seqops.unpad(build_model(), value=0)
    train(model, epochs)
    ours = error_rate(keras_seqops.predict(model, sounds), labels)

    stock = build_model()
    train(stock, epochs)
    padded = error_rate(list(stock.predict(data.pad(sounds).values, verbose=0)), labels)
    alone = error_rate(keras_seqops.predict(keras_seqops.unpad(stock, value=0), sounds), labels)
    print("\nLabels in error")
    print(f"  trained and run with unpad            {ours:6.1%}")
    print(f"  stock, trained and run padded         {padded:6.1%}")
    print(f"  stock, trained padded and run alone   {alone:6.1%}")


if __name__ == "__main__":
    main()
