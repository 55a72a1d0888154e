"""Losing a private name of Keras's layers costs only time."""

import keras
import numpy as np
from keras import layers as kl

from keras_seqops._models import private
from tests.frameworks import numpy, once_per_backend, tensor
from tests.models.alone import floats, pad, randomize, real_steps
from tests.models.test_architectures import converted

pytestmark = once_per_backend


def test_attention_and_batch_statistics_without_them(monkeypatch):
    x = keras.Input((None, 2))
    y = kl.MultiHeadAttention(2, 2)(x, x, use_causal_mask=True)
    model = randomize(keras.Model(x, kl.BatchNormalization()(y)))
    sequences, mask = floats([3, 0, 3], 2), real_steps([3, 0, 3], 4, "pre")
    x, expected = (
        tensor(pad(sequences, mask)),
        numpy(model(np.stack(sequences[::2]), training=True)),
    )
    for name in "attention_parts", "with_moments":
        real = getattr(private, name)
        monkeypatch.setattr(private, name, lambda _, *rest, real=real: real(object(), *rest))
    found = numpy(converted(model, value=0, size=8)(x, training=True))
    np.testing.assert_allclose(found[::2, 1:], expected, atol=1e-5, equal_nan=False)
