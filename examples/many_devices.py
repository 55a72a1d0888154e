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

from keras_seqops import data, unpad

BATCH, STEPS = 64, 8  # the batch is that of all replicas together


def build_model() -> keras.Model:
    x = keras.Input((None, 4))
    steps = keras.layers.Conv1D(8, 3, padding="same", activation="tanh")(x)
    steps = steps + keras.layers.MultiHeadAttention(2, 4)(steps, steps)
    summary = steps[:, 0] + keras.layers.GlobalAveragePooling1D()(steps)
    model = unpad(keras.Model(x, keras.layers.Dense(1)(summary)), value=0)
    model.compile(keras.optimizers.SGD(0.05), "mse")
    return model


def make_batches() -> data.Batches:
    rng = np.random.default_rng(0)
    x = [rng.normal(size=(n, 4)).astype("float32") for n in rng.integers(1, 11, BATCH * STEPS)]
    # Without shuffling, `fit` and a loop of our own see the same batches.
    return data.Batches(x, np.array([s[0, :1] for s in x]), batch_size=BATCH, arrange="balanced")


def fit(model: keras.Model, batches: data.Batches) -> keras.Model:
    model.fit(batches, shuffle=False, verbose=0)
    return model


def train_tensorflow(batches: data.Batches, cpu_devices: int) -> tuple[keras.Model, int]:
    import tensorflow as tf

    parts = [tf.config.LogicalDeviceConfiguration()] * cpu_devices
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    with tf.distribute.MirroredStrategy(devices).scope():
        model = build_model()  # each replica packs its own share
    return fit(model, batches), len(devices)


def train_jax(batches: data.Batches, cpu_devices: int) -> tuple[keras.Model, int]:
    import jax

    jax.config.update("jax_num_cpu_devices", cpu_devices)
    keras.distribution.set_distribution(keras.distribution.DataParallel())
    return fit(build_model(), batches), jax.device_count()


def train_torch(batches: data.Batches, _: int) -> tuple[keras.Model, int]:
    import torch

    if "RANK" not in os.environ:
        return fit(build_model(), batches), 1
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    rank, replicas = torch.distributed.get_rank(), torch.distributed.get_world_size()
    model = build_model()
    replica = torch.nn.parallel.DistributedDataParallel(model)
    for step in range(len(batches)):
        x, y = (part[rank::replicas] for part in batches[step])
        model.zero_grad()
        keras.losses.MeanSquaredError()(y, replica(x)).backward()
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
    model, replicas = train[keras.config.backend()](make_batches(), arguments.cpu_devices)
    if os.environ.get("RANK", "0") == "0":
        error = model.evaluate(make_batches(), verbose=0)
        print(f"{replicas} replicas, {STEPS} steps: mean squared error {error:.4f}")
        if arguments.save:
            model.save(arguments.save)


if __name__ == "__main__":
    main()
