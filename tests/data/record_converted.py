"""Saves a converted model, and its inputs and outputs, with whichever release is importable."""

import sys

import keras
import numpy as np
from keras import layers as kl

from keras_seqops import layers, unpad
from tests.models.alone import pad, randomize, real_steps, tokens
from tests.models.architectures import Block, Positions, Table, centred

x = keras.Input((None,), dtype="int32", name="x")
y = Block(causal=True)(Positions()(x))
y = kl.Conv1D(4, 2, padding="same")(y + Table()(y))
last = layers.SequenceLast(name="last")(kl.GRU(1, return_sequences=True)(kl.Embedding(20, 2)(x)))
outputs = [kl.Activation(centred, name="steps")(y), kl.GRU(2, name="state")(y), last]
model = unpad(randomize(keras.Model(x, outputs)), size=12)
ids = pad(tokens([3, 6]), real_steps([3, 6], 7, "pre"))
model.save(f"{sys.argv[1]}.keras")
model.save_weights(f"{sys.argv[1]}.weights.h5")
np.savez(sys.argv[1], ids, *model.predict_on_batch(ids))
