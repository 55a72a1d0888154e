"""What differs between versions of Keras, found by trying it."""

import functools

import keras
import numpy as np

from keras_seqops._backends import tracing
from keras_seqops._layout import Tensor
from keras_seqops._models.graph.calls import Graph, record
from keras_seqops._models.graph.masks import WithMask


@functools.cache
def graphs_hold_masks() -> bool:
    """Whether a Keras mask becomes an argument of the next call, and so part of the graph."""
    x = keras.Input((1, 1), dtype="float32", name="x")
    y = keras.layers.Masking(dtype="float32", name="masking")(x)
    y = keras.layers.GlobalAveragePooling1D(dtype="float32", name="mean")(y)
    return "mask" in record([x], y).calls[-1].kwargs


def with_symbolic_mask(x: Tensor, rank: int) -> Tensor:
    """Shows that a result will have a mask. A graph could not compute this one."""
    mask = keras.KerasTensor(x.shape[:rank], "bool")
    return x if graphs_hold_masks() else WithMask()([x, mask])


@functools.cache
def models_override_training() -> bool:
    """Whether the `training` given to a model wins over that given to a layer within it."""

    class Flag(keras.layers.Layer):
        def call(self, x: Tensor, training: bool = False) -> Tensor:
            return x + float(training)

    x = keras.Input((1,), dtype="float32", name="x")
    model = keras.Model(x, Flag(dtype="float32", name="flag")(x, training=False), name="model")
    return keras.ops.convert_to_numpy(model(np.zeros((1, 1), "float32"), training=True)).any()


@functools.cache
def average_skips_padding() -> bool:
    """Whether "same" average pooling counts only the steps that there are."""
    with tracing.outside_traces():
        x = np.arange(1, 6, dtype="float32").reshape(1, 5, 1)
        y = keras.ops.average_pool(x, 4, 4, "same", "channels_last")
        return np.allclose(keras.ops.convert_to_numpy(y).ravel(), [2, 4.5])


@functools.cache
def masked_query_averages() -> bool:
    """Whether fused attention gives a query that sees no key the mean of the values, and not 0."""
    with tracing.outside_traces():
        x, seen = np.ones((1, 2, 1, 1), "float32"), np.zeros((1, 1, 2, 2), "bool")
        y = keras.ops.dot_product_attention(x, x, x, mask=seen)
        return np.allclose(keras.ops.convert_to_numpy(y), 1)


def stacks_steps() -> bool:
    """Whether the batches of one execution reach JAX's step functions as one."""
    return tuple(map(int, keras.__version__.split(".")[:2])) >= (3, 16)


def runs_one_batch(model: keras.Model) -> bool:
    """Whether `predict_on_batch` works. Keras gives each of TensorFlow's replicas the whole batch,
    and on JAX it takes a batch for the stack of one execution.
    """
    if keras.config.backend() == "tensorflow":
        return model.distribute_strategy.num_replicas_in_sync == 1
    return keras.config.backend() != "jax" or model.steps_per_execution == 1 or not stacks_steps()


def without_fixed_training(graph: Graph) -> Graph:
    for call in graph.calls:
        if "training" in call.kwargs and models_override_training():
            del call.kwargs["training"]
    return graph
