"""The command line: `python -m keras_seqops build`, `check` and `info`."""

import argparse
import os
import re
import sys

from keras_seqops import __version__
from keras_seqops.kernels._build import building
from keras_seqops.kernels._cache import Unavailable, installed_frameworks, target_for
from keras_seqops.kernels._info import describe, report
from keras_seqops.kernels._report import check


def _architectures(text: str) -> list[int]:
    words = re.split(r"[,; ]+", text.strip())
    matches = [re.fullmatch(r"(?:sm_|compute_)?(\d+)\.?(\d)(?:\+PTX)?", word) for word in words]
    if not all(matches):
        raise argparse.ArgumentTypeError(f"expected a list like 80,90 or 8.0;9.0, not {text!r}")
    return [int("".join(match.groups())) for match in matches if match]


def _build(architectures: list[int] | None) -> None:
    """None is for the CPU alone."""
    targets, built = [target_for(framework) for framework in installed_frameworks()], []
    if not targets:
        print("Nothing to build: none of TensorFlow, torch and JAX is installed.")
        return
    with building(architectures if any(target.takes_cuda for target in targets) else ()) as builder:
        for target in targets:
            print(
                f"{target.framework}: compiling the kernels, which may take minutes...", flush=True
            )
            try:
                manifest = builder.build(target)
            except Unavailable as problem:
                if target.framework != "jax":
                    raise
                # A build that works for the other frameworks does not fail over this one.
                print(f"jax: not built; everything works without it. {problem}")
            else:
                built.append(target.framework)
                print(f"{target.framework}: built for {describe(manifest)}, in {target.folder}")
    print("Checking them against the portable path...", flush=True)
    _check(built, quick=True, with_gpus=architectures is not None)


def _check(frameworks: list[str], quick: bool, with_gpus: bool = True) -> None:
    if not frameworks:
        print("There are no kernels to check.")
    elif not check(frameworks, quick, with_gpus):
        sys.exit("The check failed. KERAS_SEQOPS_KERNELS=off turns all kernels off.")


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m keras_seqops")
    commands = parser.add_subparsers(dest="command", required=True)
    builder = commands.add_parser("build", help="compile the kernels for the installed frameworks")
    devices = builder.add_mutually_exclusive_group()
    devices.add_argument("--cpu", action="store_true", help="leave out the CUDA kernels")
    devices.add_argument(
        "--arch",
        type=_architectures,
        action="extend",
        default=[],
        help="CUDA architectures, such as 80,90 (default: the GPUs present)",
    )
    checker = commands.add_parser("check", help="compare each kernel with the portable path")
    checker.add_argument("--quick", action="store_true", help="fewer sizes, and no times")
    commands.add_parser("info", help="say what is built, what is in use, and if not, why")
    arguments = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        if arguments.command == "build":
            _build(None if arguments.cpu else arguments.arch)
        elif arguments.command == "check":
            _check(installed_frameworks(), arguments.quick)
        else:
            print(f"keras-seqops {__version__}", *report(), sep="\n")
    except Unavailable as problem:
        sys.exit(f"The kernels were not built; everything works without them. {problem}")
    except ValueError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main()
