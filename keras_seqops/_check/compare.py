"""Runs one case both ways, on the active backend."""

import time
from typing import Any

import keras
import numpy as np

from keras_seqops import _backends, kernels
from keras_seqops._backends import arrays, autodiff
from keras_seqops._check import cases
from keras_seqops._check.cases import Case, Sample
from keras_seqops.kernels._choose import binding
from keras_seqops.kernels._library import load
from keras_seqops.kernels._mode import Mode
from keras_seqops.kernels._trial import Outcome

_ROUNDING = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 1e-4, "float64": 1e-11}


def compare(name: str, case: Case, quick: bool) -> Outcome:
    library: Any = load(_backends.NAME)
    device = binding.device_of(arrays.constant(0, "float32"))
    first = library.calls(device)
    for sample in cases.samples(case, quick):
        expected = _results(case, sample, "off")
        before = library.calls(device)
        actual = _results(case, sample, "always")
        if library.calls(device) - before < len(actual):
            return Outcome(name, f"no kernel ran on {sample.label}")
        tolerance = _ROUNDING[sample.x.dtype.name] if case.rounds else 0
        for what, ours, theirs in zip(("result", "gradient"), actual, expected, strict=False):
            if not _agree(ours, theirs, tolerance):
                return Outcome(name, f"wrong {what} on {sample.label}")
    calls = library.calls(device) - first
    if quick:
        return Outcome(name, calls=calls)
    timed = cases.timed_sample(case)
    return Outcome(name, "", calls, _seconds(case, timed, "always"), _seconds(case, timed, "off"))


def _tensors(sample: Sample) -> tuple[Any, dict[str, Any]]:
    where = {name: arrays.convert(index) for name, index in sample.where.items()}
    return arrays.convert(sample.x, sample.x.dtype.name), where


def _results(case: Case, sample: Sample, mode: Mode) -> list[np.ndarray]:
    x, where = _tensors(sample)
    with kernels.use(mode):
        if "float" not in sample.x.dtype.name:
            return [keras.ops.convert_to_numpy(case.call(x, where, sample))]
        y, pull_back = autodiff.vjp(lambda x: case.call(x, where, sample), x)
        cotangent = np.random.default_rng(0).random(tuple(y.shape)).astype(sample.x.dtype)
        gradient = pull_back(arrays.convert(cotangent, cotangent.dtype.name))
    return [keras.ops.convert_to_numpy(result) for result in (y, gradient)]


def _agree(ours: np.ndarray, theirs: np.ndarray, tolerance: float) -> bool:
    if ours.shape != theirs.shape:
        return False
    ours, theirs = ours.astype("float64"), theirs.astype("float64")
    # Against the largest, since a softmax's gradient cancels.
    slack = tolerance * np.abs(np.nan_to_num(theirs)).max(initial=0)
    return np.allclose(ours, theirs, rtol=0, atol=slack, equal_nan=True)


def _seconds(case: Case, sample: Sample, mode: Mode) -> float:
    """The best of five calls with their gradient."""
    (x, where), times = _tensors(sample), []
    with kernels.use(mode):
        for _ in range(5):
            start = time.perf_counter()
            y, pull_back = autodiff.vjp(lambda x: case.call(x, where, sample), x)
            keras.ops.convert_to_numpy(pull_back(y)[0, 0])  # waits for the device
            times.append(time.perf_counter() - start)
    return min(times)
