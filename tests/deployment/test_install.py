"""Installs into fresh environments with one backend each, builds the kernels there, and trains."""

import re
import subprocess
import sys
import zipfile

import pytest

from tests import processes

pytestmark = pytest.mark.install

TRAIN = """
import importlib.util, logging
import keras, numpy as np, keras_seqops

assert "site-packages" in keras_seqops.__file__
backends = [name for name in ("tensorflow", "jax", "torch") if importlib.util.find_spec(name)]
assert backends == [keras.config.backend()]
logging.getLogger("keras_seqops").setLevel("DEBUG")
logging.getLogger("keras_seqops").addHandler(logging.StreamHandler())

x, lengths = keras.Input((None, 1)), keras.Input(())
last = keras_seqops.layers.SequenceLast()([keras.layers.Dense(1)(x), lengths])
model = keras.Model([x, lengths], last)
model.compile(keras.optimizers.SGD(0.3), "mse")
data = np.random.default_rng(0).normal(size=(640, 5, 1))
model.fit([data, np.full(640, 3)], 2 * data[:, 2], verbose=0)
print("learned", round(model.get_weights()[0].item(), 2))
"""


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The committed state of the project."""
    folder = tmp_path_factory.mktemp("clone")
    subprocess.run(["git", "clone", "-q", processes.ROOT, folder], check=True)
    return folder


@pytest.fixture(scope="module")
def wheel(clone):
    processes.run("-m", "build", cwd=clone)
    (path,) = (clone / "dist").glob("*-py3-none-any.whl")
    return path


def test_the_wheel_carries_sources_and_no_binary(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert {"keras_seqops/py.typed", "keras_seqops/kernels/csrc/cuda.cu"} <= set(names)
    assert not [name for name in names if name.endswith(".so") or name.startswith("tests")]


@pytest.mark.parametrize(
    ("backend", "extras", "source"),
    [
        ("tensorflow", "tensorflow,cuda", "wheel"),
        ("torch", "torch", "git"),
        ("jax", "jax", "wheel"),
    ],
)
def test_install_build_and_train(backend, extras, source, clone, wheel, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    options = {
        "python": tmp_path / "venv/bin/python",
        "cwd": tmp_path,
        "KERAS_SEQOPS_CACHE": tmp_path / "cache",
        **dict.fromkeys(["KERAS_BACKEND", "KERAS_SEQOPS_KERNELS", "PYTHONPATH"]),
        # Any nvcc but the extra's is hidden.
        "CUDACXX": None if "cuda" in extras else "no-such-nvcc",
        "PATH": "/usr/bin:/bin",
    }
    url = wheel.as_uri() if source == "wheel" else f"git+file://localhost{clone}"
    pins = ["-c", processes.ROOT / "tests" / "constraints.txt"]
    processes.run("-m", "pip", "install", *pins, f"keras-seqops[{extras}] @ {url}", **options)

    arch = ["--arch", "80,90"] * ("cuda" in extras)
    output = processes.run("-m", "keras_seqops", "build", *arch, **options)
    expected = {
        "tensorflow": "sm_80, sm_90",
        "torch": "CPU only",
        "jax": "attention and recurrence",
    }
    assert expected[backend] in output
    output = processes.run("-c", TRAIN, **{**options, "KERAS_BACKEND": backend})
    assert "learned 2.0" in output
    assert ("Using the CPU kernel" in output) == (backend != "jax")
    snippets = re.findall(r"```python\n(.*?)```", (clone / "README.md").read_text(), re.DOTALL)
    output = processes.run("-c", "".join(snippets), **{**options, "KERAS_BACKEND": backend})
    assert "Padding changes the results" in output
