"""`make test-gpu`: checks, tests and times each backend that sees a GPU, and writes one report.

It installs nothing. Each stage has a time limit, and together they stay under ten minutes.
"""

import argparse
import concurrent.futures
import importlib.util
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
FINDS_GPU = {
    "torch": "import torch; print(torch.cuda.get_device_name())",
    "jax": "import jax; print(jax.devices('gpu')[0].device_kind)",
    "tensorflow": "import tensorflow as tf; print(tf.config.list_physical_devices('GPU')[0].name)",
}
PYTEST = "-m pytest -q -p no:cacheprovider --tb=line"
PARITY = "tests/kernels/test_parity.py"
TESTS = {
    "ops": f"{PARITY} tests/kernels/test_torch.py tests/ops/test_against_reference.py "
    "tests/ops/test_attention.py tests/layers/test_harness.py",
    "models": "tests/models/test_architectures.py tests/models/test_recurrent.py "
    "tests/models/test_training.py tests/models/test_side_by_side.py "
    "tests/models/test_packed_attention.py "
    "tests/streaming/test_stream.py tests/streaming/test_generate.py",
}
# The processes share the GPU, and the tests expect the precision of float32.
SHARED = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
EXACT = {"NVIDIA_TF32_OVERRIDE": "0", "JAX_DEFAULT_MATMUL_PRECISION": "highest"}
UNPOOLED = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "TF_GPU_ALLOCATOR": "cuda_malloc"}


class Result(NamedTuple):
    name: str
    verdict: str
    seconds: float
    output: str


def run(name, arguments, limit, prefix=(), **variables):
    command, start = [*prefix, sys.executable, *arguments], time.perf_counter()
    environment = {**os.environ, **SHARED, "TF_CPP_MIN_LOG_LEVEL": "3", **variables}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    try:
        done = subprocess.run(command, cwd=ROOT, env=environment, timeout=limit, **pipes)
        verdict, output = "passed", done.stdout
        if done.returncode:
            verdict, output = "FAILED", done.stderr[-2000:] + output
    except subprocess.TimeoutExpired as error:
        verdict, output = f"NOT FINISHED in {limit:.0f} s", error.stdout or b""
    return Result(name, verdict, time.perf_counter() - start, output.decode().strip())


def at_once(jobs):
    with concurrent.futures.ThreadPoolExecutor(len(jobs)) as threads:
        return list(threads.map(lambda job: run(*job[:-1], **job[-1]), jobs))


def jobs_of_tests(backends, limit):
    for backend in backends:
        mode = "auto" if backend == "jax" else "always"
        variables = {"KERAS_BACKEND": backend, "KERAS_SEQOPS_KERNELS": mode, **EXACT}
        for name, paths in TESTS.items():
            arguments = f"{PYTEST} --cases one {paths}".split()
            yield f"{backend}: tests of {name}", arguments, limit, variables
        for tool in ("memcheck", "racecheck") if backend != "jax" else ():
            if sanitizer := shutil.which("compute-sanitizer"):
                prefix = sanitizer, "--tool", tool, "--error-exitcode", "1"
                arguments = f"{PYTEST} --cases one {PARITY}".split()
                yield f"{backend}: {tool}", arguments, limit, prefix, variables | UNPOOLED


def stages(backends, on_cpu):
    """Each gives its results."""
    scale = 3 if on_cpu else 1
    build = ["-m", "keras_seqops", "build", *["--cpu"] * on_cpu]
    yield [run("build the kernels, and check them", build, 190 * scale)]
    yield at_once(list(jobs_of_tests(backends, 180 * scale)))
    for backend in backends:  # one at a time, or they would slow each other
        limit = 190 * scale / len(backends)
        yield [run(f"{backend}: times", ["-m", "benchmarks.short"], limit, KERAS_BACKEND=backend)]


def written(devices, results):
    lines = [f"- {backend}: {device}" for backend, device in devices.items()]
    lines += ["- compute-sanitizer is not installed"] * (not shutil.which("compute-sanitizer"))
    lines += ["", "| Stage | Result | Seconds |", "| --- | --- | --- |"]
    lines += [f"| {x.name} | {x.verdict} | {x.seconds:.0f} |" for x in results]
    for x in results:
        is_table = x.verdict == "passed" and x.name.endswith("times")
        text = x.output if is_table else "\n".join(["```", *x.output.splitlines()[-25:], "```"])
        lines += ["", f"### {x.name}", "", text]
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", choices=FINDS_GPU, default=list(FINDS_GPU))
    parser.add_argument("--cpu", action="store_true", help="try this command without a GPU")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu-report.md")
    options = parser.parse_args()
    installed = list(filter(importlib.util.find_spec, options.backends))
    devices = dict.fromkeys(installed, "CPU")
    if installed and not options.cpu:
        found = at_once([(name, ["-c", FINDS_GPU[name]], 30, {}) for name in installed])
        devices = {x.name: x.output for x in found if x.verdict == "passed"}
    if not devices:
        sys.exit(f"No backend sees a GPU. Installed: {', '.join(installed) or 'none'}.")
    results = []
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for stage in stages(list(devices), options.cpu):
        print(*(f"{x.name}: {x.verdict}" for x in stage), sep="\n", flush=True)
        results += stage
        options.out.write_text(written(devices, results))
    print(f"Wrote {options.out}")
    sys.exit(any(x.verdict != "passed" for x in results))


if __name__ == "__main__":
    main()
