import collections
import functools
import gc
import os
from inspect import getsource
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

# Whole models take seconds each where they are compiled, so a quick run has fewer of them.
MODELS_PER_CASE = {"jax": 2, "tensorflow": 2}.get(BACKEND, 1)


def pytest_addoption(parser):
    parser.addoption("--every", type=int, default=1, help="run only every nth quick case")
    parser.addoption("--rest", action="store_true", help="run all that `--every` would leave out")
    parser.addoption("--thin", type=int, default=1, help="of each test's rest, only every nth case")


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


def builds_models(item):
    return item.path.parent.name in ("models", "streaming")


def compiles_with_torch(item):
    """Each such case takes a second or more."""
    return hasattr(item, "callspec") and item.callspec.params.get("compiler") == "compile"


def runs_on_torch(item):
    """Which takes every case, so that other runs may leave it out."""
    marks = item.iter_markers("skipif")
    return all("torch" in mark.kwargs.get("backends", ["torch"]) for mark in marks)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    seen = collections.Counter()

    def is_quick(item):
        if item.get_closest_marker("slow"):
            return False
        is_model = builds_models(item)
        seen[key := item.path if is_model else item.function] += 1
        every = config.option.every
        return (seen[key] - 1) % (every * (MODELS_PER_CASE if is_model and every > 1 else 1)) == 0

    def is_kept(item):
        seen[key := ("rest", item.function, compiles_with_torch(item))] += 1
        thin, is_slow = config.option.thin, item.get_closest_marker("slow")
        if (not is_slow or compiles_with_torch(item)) and (seen[key] - 1) % thin:
            return False
        if thin == 1 or not (builds_models(item) and runs_on_torch(item)):
            return True
        seen[key := ("rest", item.path)] += 1
        return seen[key] % MODELS_PER_CASE == 0

    for item in items:
        if compiles_with_torch(item):
            item.add_marker(pytest.mark.slow)
    if config.option.rest:
        # It runs at the other precision, so the cases that depend on that run again.
        items[:] = [x for x in items if not is_quick(x) or "64" in x.nodeid + getsource(x.function)]
        items[:] = filter(is_kept, items)
    else:  # the markers decide on the slow ones
        items[:] = [item for item in items if is_quick(item) or item.get_closest_marker("slow")]
