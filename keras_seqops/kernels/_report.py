"""What `python -m keras_seqops check` runs and prints."""

import time
from collections.abc import Sequence

from keras_seqops.kernels import _trial, _verdicts
from keras_seqops.kernels._cache import Unavailable
from keras_seqops.kernels._info import gpu_problem
from keras_seqops.kernels._library import load


def check(frameworks: Sequence[str], quick: bool, with_gpus: bool = True) -> bool:
    """Whether all kernels agree with the portable path. It records a verdict for each GPU."""
    passed = True
    for framework in frameworks:
        library = load(framework)
        if isinstance(library, Unavailable):
            print(f"{framework}: FAILED. {library}")
            passed = False
            continue
        passed &= _print(f"{framework} on the CPU", *_timed(framework, "cpu:0", quick))
        if not (library.takes_cuda and with_gpus):
            continue
        if problem := gpu_problem(library):
            print(f"{framework} on a GPU: not checked. {problem}")
            continue
        for number, gpu in _verdicts.models(library).items():
            outcomes, seconds = _timed(framework, f"gpu:{number}", quick)
            _verdicts.record(library, gpu, outcomes)
            passed &= _print(f"{framework} on {gpu.name}", outcomes, seconds)
    return passed


def _timed(framework: str, device: str, quick: bool) -> tuple[list[_trial.Outcome], float]:
    start = time.perf_counter()
    return _trial.run(framework, device, quick), time.perf_counter() - start


def _print(title: str, outcomes: list[_trial.Outcome], seconds: float) -> bool:
    failed = sum(bool(outcome.problem) for outcome in outcomes)
    verdict = f"FAILED {failed} of {len(outcomes)}" if failed else f"passed all {len(outcomes)}"
    calls = sum(outcome.calls for outcome in outcomes)
    print(f"{title}: {verdict} cases ({calls} kernel calls, {seconds:.0f} s)")
    if any(outcome.kernel_seconds for outcome in outcomes):
        print(f"  {'with gradient, us':18}{'kernel':>9}{'portable':>10}")
    for outcome in outcomes:
        if outcome.problem:
            print(f"  {outcome.case:18}{outcome.problem}")
        elif outcome.kernel_seconds:
            times = f"{outcome.kernel_seconds * 1e6:9.0f}{outcome.portable_seconds * 1e6:10.0f}"
            print(f"  {outcome.case:18}{times}")
    return not failed
