"""Time and peak memory, on whatever backend and device there is."""

import ctypes
import importlib
import platform
import random
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import keras

framework: Any = importlib.import_module(f"benchmarks.on_{keras.config.backend()}")


def seconds(
    calls: Mapping[Any, Callable[[], Any]], patience: float = 0.15, turns: int = 7
) -> dict[Any, float]:
    """The lower quartile of the time per call, from many short turns in one shuffled order.

    Each call gets turns for about `patience` seconds, and at least `turns`. Between copies of one
    program, this quartile differs less than the minimum or the median does.
    """

    def timed(call: Callable[[], Any], repeats: int = 1) -> float:
        start = time.perf_counter()
        for _ in range(repeats - 1):
            call()
        framework.wait(call())
        return (time.perf_counter() - start) / repeats

    order = []
    for name, call in calls.items():
        once = min(timed(call), timed(call)) if patience else 1
        # Waiting for a GPU takes as long as a small call, so there a turn is several.
        repeats = max(1, int(0.003 / once)) if framework.GPU else 1
        order += [(name, repeats)] * min(max(int(patience / once / repeats), turns), 500)
    random.Random(0).shuffle(order)
    samples: dict[Any, list[float]] = {name: [] for name in calls}
    for name, repeats in order:
        samples[name].append(timed(calls[name], repeats))
    return {
        name: statistics.quantiles(times, n=4, method="inclusive")[0]
        for name, times in samples.items()
    }


def resident_bytes(field: str = "VmRSS") -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def peak_bytes(call: Callable[[], Any]) -> int:
    """How far one call raises memory use, outputs included. On a CPU: resident memory."""
    if framework.GPU:
        return framework.peak_gpu_bytes(call)

    time.sleep(0.005)  # some frameworks free on another thread
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident_bytes()
    result = call()
    framework.wait(result)
    return max(resident_bytes("VmHWM") - before, 0)


def setting() -> str:
    cpus = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    device = framework.GPU or f"{len(cpus)} cores of {cpus[0] if cpus else platform.machine()}"
    return f"{framework.VERSION}, Keras {keras.__version__}, {device}"


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(
        "| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows]
    )
