import collections
import functools
import gc
import hashlib
import os
from pathlib import Path
from unittest import mock

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# The tests compile thousands of tiny programs, and do not care how fast those run.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# Many tests compile the same programs, and so do the runs.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / "build" / "jax"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
# The frameworks keep millions of objects, which each full collection would visit.
gc.set_threshold(100_000, 50, 100)

import keras
import pytest

from keras_seqops.kernels._library import Library, load
from tests.frameworks import BACKEND, KERNELS_ON


def pytest_addoption(parser):
    parser.addoption(
        "--cases",
        choices=["one", "sample", "all"],
        default="sample",
        help="of a test marked `sample(n)`: one of its cases, n of them, or all",
    )


def pytest_configure():
    if BACKEND == "jax":
        import jax
        from jax._src.interpreters import mlir

        # A new context for each tiny program takes a sixth of the time.
        mlir.make_ir_context = functools.cache(mlir.make_ir_context)
        # These make compiling a third faster. JAX reads them once; TensorFlow would abort on them.
        flags = "--xla_cpu_parallel_codegen_split_count=1"
        flags += " --xla_cpu_use_fusion_emitters=false" * (jax.__version_info__ < (0, 11))
        with mock.patch.dict(os.environ, XLA_FLAGS=flags):
            keras.ops.ones(1) + 1
    if KERNELS_ON and not isinstance(problem := load(BACKEND), Library):
        raise pytest.UsageError(f"{problem} Or test without them: KERAS_SEQOPS_KERNELS=off.")


def pytest_sessionfinish():
    gc.freeze()  # or pytest and Python search all those objects several times before they exit


@pytest.fixture
def kernel_calls():
    """A function that gives the number of kernel calls run since it was last called."""
    library = load(BACKEND)
    devices = ("cpu", "cuda") if library.manifest.architectures else ("cpu",)
    last = sum(map(library.calls, devices))

    def count():
        nonlocal last
        before, last = last, sum(map(library.calls, devices))
        return last - before

    return count


def pytest_itemcollected(item):
    """Each case under torch.compile takes a second or more."""
    if hasattr(item, "callspec") and item.callspec.params.get("compiler") == "compile":
        item.add_marker(pytest.mark.slow)


@pytest.hookimpl(trylast=True)  # after `-m` and `-k`
def pytest_collection_modifyitems(config, items):
    """A case's rank follows from its own name, so a new test changes no other's cases."""
    by_function = collections.defaultdict(list)
    for item in items:
        by_function[item.nodeid.partition("[")[0]].append(item)
    left_out = set()
    for cases in by_function.values():
        marker = cases[0].get_closest_marker("sample")
        if marker and config.option.cases != "all":
            count = 1 if config.option.cases == "one" else marker.args[0]
            left_out.update(sorted(cases, key=rank)[count:])
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def rank(item):
    """Skipped cases come last. Each run has its own order, so together they cover more."""
    is_skipped = any(mark.args[0] for mark in item.iter_markers("skipif"))
    return is_skipped, hashlib.sha1(f"{BACKEND} {KERNELS_ON} {item.nodeid}".encode()).digest()
