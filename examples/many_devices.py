"""Data-parallel training that runs unchanged on TensorFlow, JAX and torch.

    KERAS_BACKEND=tensorflow python examples/many_devices.py    # MirroredStrategy
    KERAS_BACKEND=jax python examples/many_devices.py           # keras.distribution.DataParallel
    KERAS_BACKEND=torch torchrun --nproc-per-node 2 examples/many_devices.py

It uses every GPU. Without any, `--cpu-devices` splits the CPU for TensorFlow and JAX.
"""

import argparse
import os

import keras
import numpy as np

from keras_seqops import layers

BATCH, STEPS = 64, 8  # the batch is that of all replicas together
Data = tuple[list[np.ndarray], np.ndarray]


def build_model() -> keras.Model:
    x, lengths = keras.Input((None, 4)), keras.Input((), dtype="int32")
    steps = keras.layers.Dense(8, "tanh")(layers.SequenceMask()([x, lengths]))
    first = layers.SequenceLast()(layers.SequenceReverse()(steps))
    values, offsets = layers.Pack()(steps)
    mean = layers.SequencePool(packed=True)([keras.layers.Dense(8, "tanh")(values), offsets])
    model = keras.Model([x, lengths], keras.layers.Dense(1)(first + mean))
    model.compile(keras.optimizers.SGD(0.2), "mse")
    return model


def make_data() -> Data:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(BATCH * STEPS, 10, 4)).astype("float32")
    return [x, rng.integers(1, 11, len(x)).astype("int32")], x[:, 0, :1]


def fit(model: keras.Model, data: Data) -> keras.Model:
    model.fit(*data, batch_size=BATCH, shuffle=False, verbose=0)
    return model


def train_tensorflow(data: Data, cpu_devices: int) -> tuple[keras.Model, int]:
    import tensorflow as tf

    parts = [tf.config.LogicalDeviceConfiguration()] * cpu_devices
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    with tf.distribute.MirroredStrategy(devices).scope():
        model = build_model()
    return fit(model, data), len(devices)


def train_jax(data: Data, cpu_devices: int) -> tuple[keras.Model, int]:
    import jax

    jax.config.update("jax_num_cpu_devices", cpu_devices)
    keras.distribution.set_distribution(keras.distribution.DataParallel())
    return fit(build_model(), data), jax.device_count()


def train_torch(data: Data, _: int) -> tuple[keras.Model, int]:
    import torch

    if "RANK" not in os.environ:
        return fit(build_model(), data), 1
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    rank, replicas = torch.distributed.get_rank(), torch.distributed.get_world_size()
    model = build_model()
    replica = torch.nn.parallel.DistributedDataParallel(model)
    (x, lengths), y = data
    for start in range(0, len(y), BATCH):
        mine = slice(start + rank, start + BATCH, replicas)
        model.zero_grad()
        keras.losses.MeanSquaredError()(y[mine], replica([x[mine], lengths[mine]])).backward()
        with torch.no_grad():
            model.optimizer.apply([w.value.grad for w in model.weights], model.weights)
    del replica  # if it outlives the group, torch can deadlock while freeing it
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    return model, replicas


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cpu-devices", type=int, default=2)
    parser.add_argument("--save", help="a .keras file for the trained model")
    arguments = parser.parse_args()
    keras.utils.set_random_seed(0)
    train = {"tensorflow": train_tensorflow, "jax": train_jax, "torch": train_torch}
    data = make_data()
    model, replicas = train[keras.config.backend()](data, arguments.cpu_devices)
    if os.environ.get("RANK", "0") == "0":
        error = np.mean((model.predict(data[0], BATCH, verbose=0) - data[1]) ** 2)
        print(f"{replicas} replicas, {STEPS} steps: mean squared error {error:.4f}")
        if arguments.save:
            model.save(arguments.save)


if __name__ == "__main__":
    main()
