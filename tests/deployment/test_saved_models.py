"""The promise that saved models keep loading."""

import importlib.util
import warnings

import keras
import numpy as np
import pytest

from keras_seqops import layers, ops
from tests import every_layer, processes
from tests.data import record_stream_block  # noqa: F401  (registers its layer)
from tests.frameworks import BACKEND, assert_same, once_per_backend
from tests.models import architectures  # noqa: F401  (registers its layers)
from tests.models.alone import randomize

RELEASED = sorted((processes.ROOT / "tests" / "data").glob("every_layer_*.keras"))
INPUT_NAMES = list(every_layer.make_inputs(3, 3))


def check(path, recording):
    recorded = dict(np.load(recording))
    inputs = [recorded.pop(name) for name in INPUT_NAMES]
    model = keras.saving.load_model(path, safe_mode=True)
    assert_same(model(inputs), tuple(recorded.values()), 1e-5)
    return model


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.name)
def test_released_files_load_and_give_their_results(path):
    check(path, path.with_suffix(".npz"))


@pytest.mark.sample(3)
@pytest.mark.parametrize("version", [2, 3, 4])
def test_a_released_converted_model_and_its_weight_file_give_their_results(version, tmp_path):
    stem = processes.ROOT / "tests" / "data" / f"converted_v{version}"
    x, *expected = np.load(stem.with_suffix(".npz")).values()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "`unpad`")
        model = keras.saving.load_model(stem.with_suffix(".keras"))
        weights = model.get_weights()
        randomize(model, 1).load_weights(stem.with_suffix(".weights.h5"))
        model.save(tmp_path / "again.keras")
        model = keras.saving.load_model(tmp_path / "again.keras")
        assert all(map(np.array_equal, model.get_weights(), weights))
        assert_same(model.predict_on_batch(x), tuple(expected), 1e-4)


@pytest.mark.parametrize("name", ["stream_v3", "stream_block_v3"])
def test_a_released_streaming_model_gives_its_results(name):
    stem = processes.ROOT / "tests" / "data" / name
    *chunks, expected = np.load(stem.with_suffix(".npz")).values()
    step = keras.saving.load_model(stem.with_suffix(".keras"))
    state, parts = step.initial_state(1), []
    for chunk in chunks:
        y, count, state = step([chunk, [5], [chunk is chunks[-1]], state])
        parts.append(y[:, : int(count[0])])
    assert_same(keras.ops.concatenate(parts, 1), expected, 1e-4)


def test_the_released_files_hold_every_layer_and_op():
    held = {
        getattr(operation, "function", type(operation).__name__)
        for path in RELEASED
        for operation in keras.saving.load_model(path).operations
    }
    assert held >= {*layers.__all__, *ops.__all__} - {"Packed", "Padded"}


@pytest.mark.slow
@once_per_backend
@pytest.mark.parametrize("backend", [name for name in ("jax", "torch") if name != BACKEND])
def test_a_file_from_another_backend(backend, tmp_path):
    """With the released file, which TensorFlow saved, each backend reads one from each other."""
    program = (
        "import sys, keras, keras_seqops; keras.saving.load_model(sys.argv[1]).save(sys.argv[2])"
    )
    if not importlib.util.find_spec(backend):
        pytest.skip(f"{backend} is not installed")
    path = tmp_path / f"{backend}.keras"
    processes.run("-c", program, RELEASED[0], path, KERAS_BACKEND=backend)
    check(path, RELEASED[0].with_suffix(".npz"))
