"""Saves a streaming model, with two chunks and what the stock model gives for both together."""

import sys

import keras
import numpy as np
from keras import layers as kl

from keras_seqops import stream
from tests.models.alone import floats, randomize

x = keras.Input((None, 4), name="x")
y = kl.Conv1D(4, 3, padding="same", dilation_rate=2)(x)
y = y + kl.MultiHeadAttention(2, 2)(y, y, use_causal_mask=True)
model = randomize(keras.Model(x, kl.GRU(2, return_sequences=True)(kl.MaxPooling1D()(y))))
whole = floats([10], 4)[0][None]
stream(model, history=10).save(f"{sys.argv[1]}.keras")
np.savez(sys.argv[1], whole[:, :5], whole[:, 5:], model.predict_on_batch(whole))
