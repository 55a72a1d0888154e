"""The active Keras backend, by job. No other framework is imported."""

import importlib

import keras

from keras_seqops._backends.base import Arrays, Autodiff, Loops, Reader, Tracing

NAME: str = keras.config.backend()
_module = importlib.import_module(
    f"{__name__}.{NAME if NAME in ('tensorflow', 'jax', 'torch', 'numpy') else 'base'}"
)

arrays: Arrays = _module.Arrays()
autodiff: Autodiff = _module.Autodiff()
loops: Loops = _module.Loops()
tracing: Tracing = _module.Tracing()
new_reader: type[Reader] = _module.Reader
