"""Training on two logical devices or processes gives the weights that one gives."""

import socket

import keras
import numpy as np
import pytest

from examples import many_devices
from tests import processes
from tests.frameworks import BACKEND, KERNELS_ON, once_per_backend, only

pytestmark = once_per_backend

# The example, and then how many kernel calls it made.
TRAIN = """
import keras
from examples import many_devices
from keras_seqops.kernels._library import load
many_devices.main()
if keras.config.backend() != "jax":
    print("kernel calls:", load(keras.config.backend()).calls("cpu"))
"""

# Three sequences make batches that two devices cannot share evenly.
PREDICT = """
import contextlib
import keras, keras_seqops
scope = contextlib.nullcontext()
if keras.config.backend() == "jax":
    import jax
    jax.config.update("jax_num_cpu_devices", 2)
    keras.distribution.set_distribution(keras.distribution.DataParallel())
else:
    import tensorflow as tf
    parts = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
    scope = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope()
with scope:
    model = keras.Sequential([keras.Input((None, 1)), keras.layers.GlobalAveragePooling1D()])
    model = keras_seqops.unpad(model, value=0)
x = [[[1.0]], [[2.0], [4.0], [6.0]], [[2.0], [3.0]]]
print(keras_seqops.predict(model, x, batch_size=2, verbose=0).tolist())
"""

PADDED_OPS_STAY_LOCAL = """
import re
import jax, keras
jax.config.update("jax_num_cpu_devices", 2)
from keras_seqops import ops
from tests import cases, frameworks

parallel = keras.distribution.DataParallel()

def shard(x):
    return jax.device_put(x, parallel.get_data_layout(x.shape).backend_layout)

def collectives(case):
    def step(x, cotangent, tensors):
        return frameworks.vjp(lambda x: case.call(ops, x, tensors), x, cotangent)

    arguments = jax.tree.map(shard, (case.x, case.cotangent(), case.tensors))
    program = jax.jit(step).lower(*arguments).compile()
    frameworks.assert_same(program(*arguments)[0], case.expected(), case.tolerance)
    return re.findall("all-gather|all-reduce|all-to-all|collective-permute", program.as_text())

for op, layout in cases.DISTINCT:
    if layout != "offsets":
        # Packing joins the shards, which also shows that this can see a collective.
        found = collectives(cases.draw(op, layout, 3 * (layout == "holes"), sized=True))
        assert bool(found) == (op == "pack"), (op, layout, found)
assert not collectives(cases.draw("sequence_slice", "holes", shape=(4, 5, 32)))

def loss(x, lengths):
    return (ops.sequence_reverse(x, lengths) * x).sum()

case, spec = cases.draw("sequence_reverse", "lengths"), jax.sharding.PartitionSpec("batch")
mesh = parallel.device_mesh.backend_mesh
mapped = jax.shard_map(jax.grad(loss), mesh=mesh, in_specs=spec, out_specs=spec)
frameworks.assert_same(mapped(case.clean, case.tensors["lengths"]), 2 * case.values(case.clean))

def pool_locally(x, lengths):
    values, offsets = ops.pack(x, lengths)
    return ops.sequence_pool(values, offsets=offsets)

case = cases.draw("sequence_pool", "lengths", mode="mean")
mapped = jax.jit(jax.shard_map(pool_locally, mesh=mesh, in_specs=spec, out_specs=spec))
frameworks.assert_same(mapped(case.x, case.tensors["lengths"]), case.expected(), 1e-6)
print("checked")
"""


@pytest.mark.slow
@only("tensorflow", "jax", "torch")
def test_two_replicas_match_one(tmp_path):
    command = ["-c", TRAIN, "--save", tmp_path / "two.keras"]
    options = {"KERAS_SEQOPS_KERNELS": "auto", "CUDA_VISIBLE_DEVICES": ""}
    if BACKEND == "torch":
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        options |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
        ranks = [processes.start(*command, RANK=rank, WORLD_SIZE=2, **options) for rank in (0, 1)]
        output = "".join([processes.finish(rank) for rank in ranks])
    else:
        output = processes.run(*command, **options)
    assert "2 replicas" in output
    if KERNELS_ON:
        assert int(output.split("kernel calls:")[-1].split()[0]) >= 8 * many_devices.STEPS

    keras.utils.set_random_seed(0)
    model = many_devices.build_model()
    before = model.get_weights()
    many_devices.fit(model, many_devices.make_batches())
    theirs = keras.saving.load_model(tmp_path / "two.keras").get_weights()
    assert np.abs(model.get_weights()[0] - before[0]).max() > 1e-2
    for one, two in zip(model.get_weights(), theirs, strict=True):
        np.testing.assert_allclose(two, one, atol=1e-5)


@pytest.mark.slow
@only("tensorflow", "jax")
def test_predict_takes_any_number_of_sequences():
    assert "[[1.0], [4.0], [2.5]]" in processes.run("-c", PREDICT, CUDA_VISIBLE_DEVICES="")


@pytest.mark.slow
@only("jax")
def test_padded_ops_need_no_collective():
    assert "checked" in processes.run("-c", PADDED_OPS_STAY_LOCAL)
