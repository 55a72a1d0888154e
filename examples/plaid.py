"""A stock convolutional classifier, made immune to padding by one line.

Data: PLAID, the Plug Load Appliance Identification Dataset, by J. Gao, S. Giri, E. C. Kara and
M. Berges (2014), from the UCR time series archive, as shipped with sktime. 1,074 recordings of
the current drawn by 11 kinds of appliance, with up to 1,344 steps.
"""

import argparse

import keras
import numpy as np

import keras_seqops
from keras_seqops import data

CLASSES, BATCH = 11, 32


def build_model() -> keras.Model:
    """The fully convolutional network of Wang, Yan and Oates (2017), unaware of padding."""
    layers = [keras.Input((None, 1))]
    for filters, width in (128, 8), (256, 5), (128, 3):
        layers.append(keras.layers.Conv1D(filters, width, padding="same"))
        layers += [keras.layers.BatchNormalization(momentum=0.8), keras.layers.ReLU()]
    return keras.Sequential(
        [*layers, keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(CLASSES)]
    )


def load(split: str | None = None) -> tuple[list[np.ndarray], np.ndarray]:
    from sktime.datasets import load_plaid

    frames, kinds = load_plaid(split=split, return_type="df-list")
    # The currents span several powers of ten.
    return [np.arcsinh(frame.to_numpy("float32")) for frame in frames], np.asarray(kinds).astype(
        int
    )


def main(epochs: int = 8) -> None:
    (train, train_kinds), (test, kinds) = load("train"), load("test")
    keras.utils.set_random_seed(0)
    stock = build_model()
    print(keras_seqops.audit(stock, data.pad(test[::100]).values, value=0), end="\n\n")

    batches = data.Batches(train, train_kinds, batch_size=BATCH, shuffle=True, value=np.nan, seed=0)
    model = keras_seqops.unpad(stock, value=np.nan)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    rate = keras.optimizers.schedules.CosineDecay(3e-3, epochs * len(batches))
    model.compile(keras.optimizers.Adam(rate), loss, metrics=["accuracy"])
    model.fit(batches, epochs=epochs, verbose=2)

    test, kinds, longest = test[::3], kinds[::3], max(map(len, test))
    print(f"\naccuracy on {len(test)} test series{'unpad':>9}{'stock':>9}")
    found = []
    for name, width, side in [
        ("padded at the end", longest, "post"),
        ("padded wider", longest + 501, "post"),
        ("padded in front", longest, "pre"),
    ]:
        x = keras.utils.pad_sequences(test, width, "float32", side, value=np.nan)
        found.append(model.predict(x, BATCH, verbose=0))
        np.testing.assert_allclose(found[-1], found[0], atol=1e-3, equal_nan=False)
        guesses = found[-1], stock.predict(np.nan_to_num(x), BATCH, verbose=0)
        print(f"{name:27}" + "".join(f"{(y.argmax(1) == kinds).mean():9.1%}" for y in guesses))
    print("\nThe converted model made the same predictions under every padding.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=8)
    main(parser.parse_args().epochs)
