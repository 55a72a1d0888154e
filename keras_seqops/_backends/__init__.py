"""The active Keras backend. No other framework is imported."""

import importlib

import keras

from keras_seqops._backends.base import Backend

_name = keras.config.backend()
backend: Backend = (
    importlib.import_module(f"{__name__}.{_name}").BACKEND
    if _name in ("tensorflow", "jax", "torch", "numpy")
    else Backend()
)
