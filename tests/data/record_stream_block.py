"""Saves a streaming model with a block of the user's own, as `record_stream.py` does."""

import sys

import keras
import numpy as np

from keras_seqops import stream
from tests.models.alone import floats, randomize


@keras.saving.register_keras_serializable(package="tests")
class Branches(keras.layers.Layer):
    """Keras lists its branches in another order than it calls them, and each has a state."""

    def build(self, shape):
        self.parts = [keras.layers.Conv1D(4, n, padding="causal") for n in (2, 3, 4, 5)]
        for part in self.parts:
            part.build(shape)

    def call(self, x):
        first, second, third, fourth = self.parts
        return first(x) + fourth(third(second(x)))


if __name__ == "__main__":
    model = randomize(keras.Sequential([keras.Input((None, 4), name="x"), Branches()]))
    whole = floats([10], 4)[0][None]
    stream(model).save(f"{sys.argv[1]}.keras")
    np.savez(sys.argv[1], whole[:, :5], whole[:, 5:], model.predict_on_batch(whole))
