"""`check`, and the pass that `auto` asks of a GPU, on the emulator with a kernel that we spoil."""

import functools
import logging
import os
import shutil
from unittest import mock

import pytest

from keras_seqops import __main__ as command_line
from keras_seqops import kernels, ops
from keras_seqops.kernels import _choose, _info, _report, _trial, _verdicts
from keras_seqops.kernels._build import build
from keras_seqops.kernels._cache import target_for
from keras_seqops.kernels._library import load
from tests.frameworks import needs_kernels, only, show
from tests.kernels.emulation import write_nvcc

pytestmark = [needs_kernels, only("torch"), pytest.mark.slow]


@pytest.fixture(scope="module")
def emulated_build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("emulated")
    settings = {"KERAS_SEQOPS_CACHE": str(folder / "cache"), "CUDACXX": write_nvcc(folder / "nvcc")}
    with mock.patch.dict(os.environ, settings):
        build([target_for("torch")], [90])
    return folder / "cache"


@pytest.fixture
def restart(emulated_build, tmp_path, monkeypatch):
    """A function that forgets what a new process would not know, and gives the library."""
    monkeypatch.setenv("KERAS_SEQOPS_CACHE", str(shutil.copytree(emulated_build, tmp_path / "c")))
    monkeypatch.setenv("KERAS_SEQOPS_KERNELS", "auto")
    monkeypatch.setattr(_choose.binding, "device_of", lambda x: "cuda")
    monkeypatch.setattr(_trial, "WORKER", "tests.kernels.emulation")
    monkeypatch.setattr(_report, "gpu_problem", lambda library: library.gpu_problem)
    fresh = functools.cache(load.__wrapped__)
    for module in _choose, _info, _report:
        monkeypatch.setattr(module, "load", fresh)

    def forget():
        for cached in fresh, _choose._warn_once, _verdicts._objection:
            cached.cache_clear()
        return fresh("torch")

    return forget


def kernel_calls_of_two_means(library):
    before = library.calls("cuda")
    for _ in range(2):
        assert show(ops.sequence_pool([[1.0, 3.0, 9.0]], [2])) == [2]
    return library.calls("cuda") - before


def test_a_gpu_is_checked_once_at_first_use_and_again_with_a_new_driver(restart, monkeypatch):
    assert kernel_calls_of_two_means(restart()) == 2
    run = mock.Mock(return_value=[_trial.Outcome("mask")])
    monkeypatch.setattr(_trial, "run", run)
    assert (kernel_calls_of_two_means(restart()), run.call_count) == (2, 0)
    monkeypatch.setenv("EMULATED_DRIVER", "13010")
    assert (kernel_calls_of_two_means(restart()), run.call_count) == (2, 1)


@pytest.mark.parametrize(
    ("sabotage", "reason"), [("wrong", "mean: wrong result"), ("crash", "crashed: Segmentation")]
)
def test_a_bad_kernel_gives_one_warning_and_the_portable_path(
    sabotage, reason, restart, monkeypatch, caplog
):
    monkeypatch.setenv("SABOTAGE", sabotage)
    with caplog.at_level(logging.WARNING, "keras_seqops"):
        assert kernel_calls_of_two_means(restart()) == 0
    assert [reason in record.message for record in caplog.records] == [True]
    monkeypatch.delattr(_trial, "run")
    assert kernel_calls_of_two_means(restart()) == 0
    with kernels.use("always"), pytest.raises(RuntimeError, match=reason):
        ops.sequence_pool([[1.0]])


def test_a_check_that_cannot_start_leaves_no_verdict(restart, monkeypatch):
    monkeypatch.setattr(_trial, "WORKER", "no_such_module")
    library = restart()
    assert kernel_calls_of_two_means(library) == 0
    assert _verdicts.read(library, library.gpus[0]) is None


def test_check_reports_a_crash_and_a_later_pass_clears_it(restart, monkeypatch, capsys):
    restart()
    monkeypatch.setenv("SABOTAGE", "crash")
    assert not _report.check(["torch"], quick=True)
    output = capsys.readouterr().out
    assert "on the CPU: passed" in output
    assert "on Emulated GPU: FAILED" in output
    monkeypatch.delenv("SABOTAGE")
    assert _report.check(["torch"], quick=True)
    assert kernel_calls_of_two_means(restart()) == 2


def test_the_full_check_goes_on_after_a_crash(monkeypatch, tmp_path):
    (tmp_path / "crashing.py").write_text("""
import json, os, sys
with open(sys.argv[1], "w", buffering=1) as log:
    for name in ["a", "b", "c"][int(sys.argv[3].removeprefix("--skip=")) :]:
        print(json.dumps(name), file=log)
        name == "b" and os.abort()
        print(json.dumps({"case": name}), file=log)
""")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(_trial, "WORKER", "crashing")
    outcomes = _trial.run("torch", "cpu:0", quick=False)
    assert [outcome[:2] for outcome in outcomes] == [
        ("a", ""),
        ("b", "crashed: Aborted"),
        ("c", ""),
    ]


def test_check_passes_with_a_table_of_times(monkeypatch, capsys):
    """For one framework, since each build has the others' quick check."""
    monkeypatch.setattr(command_line, "installed_frameworks", lambda: ["torch"])
    monkeypatch.setattr("sys.argv", ["keras_seqops", "check"])
    command_line._main()
    output = capsys.readouterr().out
    assert "torch on the CPU: passed" in output
    assert "  softmax " in output
