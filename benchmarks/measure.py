"""Time and peak memory, on whatever backend and device there is."""

import ctypes
import importlib
import platform
import random
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import keras

framework: Any = importlib.import_module(f"benchmarks.on_{keras.config.backend()}")


def seconds(calls: Mapping[str, Callable[[], Any]], patience: float = 0.15) -> dict[str, float]:
    """The best time per call, as noise only adds. The calls take turns, in shuffled order.

    Each gets 25 turns, or down to 3 if those would take more than `patience` seconds.
    """

    def timed(call: Callable[[], Any], repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats - 1):
            call()
        framework.wait(call())
        return (time.perf_counter() - start) / repeats

    first = {name: min(timed(call, 1), timed(call, 1)) for name, call in calls.items()}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(25):
        for name, call in random.Random(turn).sample(list(calls.items()), len(calls)):
            if turn < 3 or turn * first[name] < patience:
                if first[name] < 0.01:
                    timed(call, 1)  # so that none pays for the cache that the last one left
                samples[name].append(timed(call, max(1, min(100, int(0.003 / first[name])))))
    return {name: min(times) for name, times in samples.items()}


def peak_bytes(call: Callable[[], Any]) -> int:
    """How far one call raises memory use, outputs included. On a CPU: resident memory."""
    if framework.GPU:
        return framework.peak_gpu_bytes(call)

    def status(field: str) -> int:
        return 1024 * int(
            re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]
        )

    time.sleep(0.005)  # some frameworks free on another thread
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS")
    result = call()
    framework.wait(result)
    return max(status("VmHWM") - before, 0)


def setting() -> str:
    cpus = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    device = framework.GPU or f"{len(cpus)} cores of {cpus[0] if cpus else platform.machine()}"
    return f"{framework.VERSION}, Keras {keras.__version__}, {device}"


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(
        "| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows]
    )
