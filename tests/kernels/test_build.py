"""Building and loading when things go wrong: one clear message, and a working fallback.

The tests use the torch library, which compiles in seconds, except where TensorFlow is the point.
"""

import copy
import dataclasses
import functools
import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from keras_seqops import __main__ as command_line
from keras_seqops import kernels, ops
from keras_seqops.kernels import _choose, _info, _toolchain
from keras_seqops.kernels._build import build
from keras_seqops.kernels._cache import Unavailable, target_for
from keras_seqops.kernels._info import report
from keras_seqops.kernels._library import Gpu, Library, load
from tests import processes
from tests.frameworks import BACKEND, needs_kernels, only, show

pytestmark = needs_kernels
BUILD = (
    "from keras_seqops.kernels import _build, _cache; _build.build([_cache.target_for('torch')])"
)
# Passes for `python -m keras_seqops`, which leaves Keras unimported.
QUICK_BUILD = f"import sys; sys.argv = ['-m']; sys.orig_argv = ['keras_seqops']; {BUILD}"


@pytest.fixture(autouse=True)
def real_build(tmp_path, monkeypatch):
    """Moves to an empty cache, and gives the folder of the build that the other tests use."""
    folder = target_for(BACKEND).folder
    monkeypatch.setenv("KERAS_SEQOPS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("KERAS_SEQOPS_KERNELS", "auto")
    monkeypatch.setenv("CUDACXX", "no-such-nvcc")
    monkeypatch.setattr(_choose, "load", functools.cache(load.__wrapped__))
    monkeypatch.setattr(_info, "load", load.__wrapped__)
    monkeypatch.setattr(_info, "installed_frameworks", lambda: [BACKEND])
    _choose._warn_once.cache_clear()
    return folder


@pytest.fixture
def assert_falls_back(caplog):
    def check(reason, warnings=1):
        with caplog.at_level(logging.WARNING, "keras_seqops"):
            for _ in range(2):
                assert show(ops.sequence_last([[1, 2, 3]], [2])) == [2]
        assert [reason in record.message for record in caplog.records] == [True] * warnings
        assert reason in "".join(report())
        assert "in use: the portable path" in "".join(report())
        with kernels.use("always"), pytest.raises(RuntimeError, match=reason):
            ops.sequence_last([[1, 2, 3]], [2])

    return check


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize("gpu", [False, True])
def test_never_built_gets_a_hint_only_with_a_gpu(gpu, assert_falls_back, monkeypatch):
    monkeypatch.setattr(_choose.binding, "sees_gpu", lambda: gpu)
    assert_falls_back("No kernels are built", warnings=int(gpu))


def test_no_compiler(assert_falls_back, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(Unavailable, match="Install g"):
        build([target_for(BACKEND)])
    assert_falls_back("`no-such-compiler` was not found")


def test_a_failed_build(assert_falls_back, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", script(tmp_path / "cxx", "echo out of cheese; exit 1"))
    with pytest.raises(Unavailable, match="out of cheese"):
        build([target_for(BACKEND)])
    assert_falls_back("The last build failed")


def test_a_truncated_library(real_build, assert_falls_back):
    (library,) = shutil.copytree(real_build, target_for(BACKEND).folder).glob("*.so")
    os.truncate(library, library.stat().st_size // 2)
    assert_falls_back("truncated")


def test_a_damaged_manifest(real_build, assert_falls_back):
    (shutil.copytree(real_build, target_for(BACKEND).folder) / "manifest.json").write_text("{")
    assert_falls_back("Cannot read")


def test_a_build_of_other_sources(real_build, assert_falls_back):
    shutil.copytree(real_build, f"{target_for(BACKEND).folder}0")
    assert_falls_back("built for another keras-seqops")


@only("tensorflow")
def test_tensorflow_upgraded_after_the_build(real_build, assert_falls_back, monkeypatch):
    import tensorflow as tf

    shutil.copytree(real_build, target_for(BACKEND).folder)
    reason = f"built for TensorFlow {tf.__version__}, but this is 9.0.0-rc1"
    monkeypatch.setattr(tf, "__version__", "9.0.0-rc1")
    assert_falls_back(reason)


@only("torch")
@pytest.mark.slow
def test_a_read_only_cache(real_build, tmp_path):
    """Root may write anywhere, so the child first gives up that right."""
    drop = (
        ["setpriv", "--bounding-set=-dac_override", sys.executable]
        if os.geteuid() == 0
        else [sys.executable]
    )
    cache = tmp_path / "cache"
    cache.mkdir(0o555)
    output = processes.run(*drop[1:], "-c", QUICK_BUILD, python=drop[0], status=1)
    assert "Set KERAS_SEQOPS_CACHE to a folder that is writable" in output

    cache.chmod(0o755)
    shutil.copytree(real_build, target_for("torch").folder).chmod(0o555)
    loads = "from keras_seqops.kernels._library import Library; Library('torch')"
    processes.run(*drop[1:], "-c", f"{QUICK_BUILD}; {loads}", python=drop[0])


@only("torch")
@pytest.mark.slow
def test_an_interrupted_build_then_eight_at_once(assert_falls_back, tmp_path):
    target, started = target_for("torch"), tmp_path / "started"
    process = processes.start(
        "-c", QUICK_BUILD, CXX=script(tmp_path / "slow", f"touch {started}; sleep 99")
    )
    while not started.exists():
        assert process.poll() is None
        time.sleep(0.02)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    assert_falls_back("interrupted")

    counting = script(tmp_path / "cxx", f'echo "$@" >> {tmp_path}/calls; exec g++ "$@" -O0')
    for process in [processes.start("-c", QUICK_BUILD, CXX=counting) for _ in range(8)]:
        processes.finish(process)
    assert (tmp_path / "calls").read_text().count("cpu.cc ") == 1
    library = Library("torch")
    assert {path.name for path in target.folder.iterdir()} - {"lock"} == {
        "manifest.json",
        library.path.name,
    }
    assert "nvcc was not found" in library.gpu_problem
    assert library.calls("cpu") == 0


@only("torch")
@pytest.mark.slow
def test_a_driver_that_is_too_old(real_build, tmp_path):
    if not json.loads((real_build / "manifest.json").read_text())["architectures"]:
        pytest.skip("built without nvcc")
    source = "int cuDriverGetVersion(int* v) { *v = 11000; return 0; } int cuInit() { return 0; }"
    command = ["g++", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True)
    program = QUICK_BUILD.replace(
        BUILD,
        "from keras_seqops.kernels._library import Library; print(Library('torch').gpu_problem)",
    )
    output = processes.run(
        "-c", program, KERAS_SEQOPS_CACHE=real_build.parent, LD_LIBRARY_PATH=tmp_path
    )
    assert "too old for CUDA" in output


@pytest.mark.parametrize(
    ("built", "gpu", "driver", "problem"),
    [
        ([80], 86, (13, 0), None),
        ([80], 120, (13, 2), None),
        ([80], 90, (13, 0), "only PTX"),
        ([80, 100], 90, (13, 2), "not 90"),
        ([86], 80, (13, 2), "not 80"),
    ],
)
def test_which_gpus_a_build_serves(built, gpu, driver, problem):
    library = copy.copy(load(BACKEND))
    vars(library).pop("gpu_problem", None)
    library.manifest = dataclasses.replace(library.manifest, architectures=built, cuda="13.2")
    library.gpus = [Gpu("A GPU", gpu, driver)]
    assert problem in library.gpu_problem if problem else library.gpu_problem is None


def test_info_asks_the_framework_whether_it_sees_the_gpu():
    if _choose.binding.sees_gpu():
        pytest.skip("it does")
    library = copy.copy(load(BACKEND))
    library.gpu_problem = None
    assert "sees no" in _info.gpu_problem(library)


@pytest.mark.parametrize(
    ("driver", "gpu", "on_path", "expected"),
    [(12, 9, 12.4, "12.4"), (13, 7, 12.4, "12.4"), (13, 9, 11.8, "13.0"), (13, 10, 12.4, "13.0")],
)
def test_the_nvcc_that_suits_the_machine_wins(
    driver, gpu, on_path, expected, monkeypatch, tmp_path
):
    script(tmp_path / "nvidia-smi", f"echo {gpu}.0")
    script(tmp_path / "nvcc", rf"printf 'release {on_path}\ncompute_70\ncompute_90\n'")
    packaged = script(tmp_path / "extra", r"printf 'release 13.0\ncompute_90\ncompute_100\n'")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDACXX")
    monkeypatch.setattr(_toolchain, "_packaged_nvccs", lambda: [packaged])
    monkeypatch.setattr(_toolchain, "_driver_major", lambda: driver)
    assert _toolchain.find_cuda([]).version == expected


@pytest.mark.parametrize(
    ("gpus", "asked", "expected"),
    [("", [], [75]), ("8.0 9.0 8.0", [], [80, 90]), ("12.0", [], [90]), ("9.0", [80], [80])],
)
def test_architectures(gpus, asked, expected, monkeypatch, tmp_path):
    script(tmp_path / "nvidia-smi", f"echo {gpus}")
    nvcc = script(tmp_path / "nvcc", r"printf 'release 12.4\ncompute_75\ncompute_80\ncompute_90\n'")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("CUDACXX", nvcc)
    cuda = _toolchain.find_cuda(asked)
    assert (cuda.version, cuda.architectures) == ("12.4", expected)
    assert cuda.flags[-1].endswith(f"code=compute_{expected[-1]}")
    with pytest.raises(Unavailable, match=r"not for \[70\]"):
        _toolchain.find_cuda([70])


def test_architectures_as_users_write_them():
    assert command_line._architectures("8.0;8.6 sm_90,12.0+PTX") == [80, 86, 90, 120]


def test_bad_modes(monkeypatch):
    with pytest.raises(ValueError, match=r"`mode` must be one of.*'on'"), kernels.use("on"):
        pass
    monkeypatch.setenv("KERAS_SEQOPS_KERNELS", "1")
    with pytest.raises(ValueError, match="KERAS_SEQOPS_KERNELS must be one of"):
        ops.sequence_last([[1]])


@only("tensorflow")
@pytest.mark.slow
def test_the_command_line(real_build):
    output = processes.run("-m", "keras_seqops", "info", KERAS_SEQOPS_CACHE=real_build.parent)
    assert "in use: the tensorflow kernels" in output
    output = processes.run("-m", "keras_seqops", "build", "--arch", "90", status=1)
    assert "nvcc was not found" in output
    assert "Traceback" not in output
