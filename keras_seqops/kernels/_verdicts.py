"""Which GPUs the CUDA kernels have proved themselves on.

A verdict is a file beside the library, for one build, GPU model and driver. It is empty for a pass,
and says what went wrong otherwise.
"""

import contextlib
import functools
import hashlib
from pathlib import Path

import filelock

from keras_seqops.kernels import _trial
from keras_seqops.kernels._library import Gpu, Library

_RECHECK = "Run `python -m keras_seqops check` for details, or to try again."
_DRIVER_VERSION = Path("/sys/module/nvidia/version")
# Set in the process that runs the check, which must reach kernels that failed before.
on_trial = False


def models(library: Library) -> dict[int, Gpu]:
    """The first GPU of each model, by its number."""
    return {i: gpu for i, gpu in enumerate(library.gpus) if gpu not in library.gpus[:i]}


def read(library: Library, gpu: Gpu) -> str | None:
    """None if there is no verdict yet."""
    with contextlib.suppress(OSError):
        return _path(library, gpu).read_text()
    return None


def record(library: Library, gpu: Gpu, outcomes: list[_trial.Outcome]) -> str:
    """Gives the verdict. A check that could not start says nothing lasting about the kernels."""
    failed = [outcome for outcome in outcomes if outcome.problem]
    verdict = f"{failed[0].case}: {failed[0].problem}" if failed else ""
    if not any(outcome.case == _trial.START for outcome in outcomes):
        # With a read-only cache, it holds for this process alone.
        with contextlib.suppress(OSError):
            staged = _path(library, gpu).with_suffix(".staged")
            staged.write_text(verdict)
            staged.replace(_path(library, gpu))
    return verdict


def objection(library: Library, insist: bool) -> str | None:
    """Why not to use the CUDA kernels. If we `insist` on a pass, this may run the quick check."""
    return None if on_trial else _objection(library, insist)


@functools.cache
def _objection(library: Library, insist: bool) -> str | None:
    for number, gpu in models(library).items():
        verdict = read(library, gpu)
        if verdict is None and insist:
            verdict = _check_once(library, number, gpu)
        if verdict:
            return (
                f"The CUDA kernels did not pass their check on {gpu.name} ({verdict}). {_RECHECK}"
            )
    return None


def _check_once(library: Library, number: int, gpu: Gpu) -> str:
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.enter_context(filelock.FileLock(library.path.with_name("check.lock")))
        if (verdict := read(library, gpu)) is not None:
            return verdict
        return record(library, gpu, _trial.run(library.framework, f"gpu:{number}", quick=True))


def _path(library: Library, gpu: Gpu) -> Path:
    driver = _DRIVER_VERSION.read_text() if _DRIVER_VERSION.exists() else ""
    key = hashlib.sha256(repr((library.manifest.sha256, gpu, driver)).encode()).hexdigest()
    return library.path.with_name(f"verdict-{key[:16]}.txt")
