"""Convolutions wide enough for torch to leave their rows a feature at a time."""

import keras
import numpy as np
import pytest

from keras_seqops import unpad
from keras_seqops._primitives import by_column
from tests.frameworks import assert_same, numpy, on_a_cpu, only, tensor, vjp

pytestmark = pytest.mark.sample(3)

LENGTHS = [9, 0, 1, 14, 6]


@only("torch")
@pytest.mark.parametrize("size", [None, 37])
@on_a_cpu
def test_results_and_gradients(size, monkeypatch):
    monkeypatch.setattr(by_column, "_SMALL", 1)
    applied, applies = [], by_column._applies
    monkeypatch.setattr(
        by_column, "_applies", lambda *a: applied.append(applies(*a)) or applied[-1]
    )
    model = keras.Sequential(
        [
            keras.Input((None, 2)),
            keras.layers.SeparableConv1D(5, 4, padding="same"),
            keras.layers.SeparableConv1D(5, 2, padding="same"),
            keras.layers.Conv1D(3, 3, strides=2, padding="same"),
            keras.layers.MaxPooling1D(3, 1, "same"),
            keras.layers.GlobalAveragePooling1D(),
        ]
    )
    x = np.random.default_rng(0).normal(size=(5, 14, 2)).astype("float32")
    x[np.arange(14) >= np.array(LENGTHS)[:, None]] = np.nan
    expected = np.zeros((5, 3), "float32"), np.zeros_like(x)
    for b, n in enumerate(LENGTHS):
        if n:
            alone = numpy(vjp(model, tensor(x[b : b + 1, :n]), keras.ops.ones((1, 3))))
            expected[0][b], expected[1][b, :n] = alone[0][0], alone[1][0]
    converted = unpad(model, value=np.nan, size=size)
    assert_same(vjp(converted, tensor(x), keras.ops.ones((5, 3))), expected, 1e-5)
    assert applied[-4:] == [True] * 4
