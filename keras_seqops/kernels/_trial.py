"""Runs the comparison of kernels and portable path in another process, which may crash."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

START = "starting the check"
WORKER = "keras_seqops._check"
_PATIENCE_SECONDS = 600


class Outcome(NamedTuple):
    case: str
    problem: str = ""
    calls: int = 0
    kernel_seconds: float = 0
    portable_seconds: float = 0


def run(framework: str, device: str, quick: bool) -> list[Outcome]:
    """After a crash it goes on with the next case, unless it is `quick`."""
    outcomes: list[Outcome] = []
    while True:
        finished, crash = _attempt(framework, device, quick, skip=len(outcomes))
        outcomes += [*finished, crash] if crash else finished
        if not crash or quick or crash.case == START:
            return outcomes


def _attempt(
    framework: str, device: str, quick: bool, skip: int
) -> tuple[list[Outcome], Outcome | None]:
    """The worker logs the name of each case as it starts, and its outcome as it ends."""
    environment = {
        **os.environ,
        "KERAS_BACKEND": framework,
        "KERAS_X64_MODE": "explicit_x64",
        "KERAS_SEQOPS_CHECK": "0",
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",  # the caller may hold most of the GPU's memory
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    with tempfile.NamedTemporaryFile(prefix="keras-seqops-") as log:
        command = [sys.executable, "-m", WORKER, log.name, device, f"--skip={skip}"]
        ending = _ending([*command, *["--quick"] * quick], environment)
        entries = [json.loads(line) for line in Path(log.name).read_text().splitlines()]
    finished = [Outcome(**entry) for entry in entries if isinstance(entry, dict)]
    if entries and isinstance(entries[-1], str):
        return finished, Outcome(entries[-1], ending or "it did not finish")
    return finished, Outcome(START, ending) if ending else None


def _ending(command: list[str], environment: dict[str, str]) -> str:
    """How the process went wrong, if it did."""
    try:
        result = subprocess.run(
            command,
            env=environment,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PATIENCE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"no answer in {_PATIENCE_SECONDS} seconds"
    except OSError as error:
        return str(error)
    if result.returncode < 0:
        return f"crashed: {signal.strsignal(-result.returncode)}"
    if result.returncode == 0:
        return ""
    lines = result.stderr.strip().splitlines() or [f"ended with status {result.returncode}"]
    return lines[-1][:300]
