"""A GPU without one: g++ compiles the CUDA source against `emulator`.

Run as a module, it is the worker of `check` on that GPU.
"""

import contextlib
import shlex
from pathlib import Path

from keras_seqops.kernels._cache import SOURCES

EMULATOR = Path(__file__).parent / "emulator"
# A misaligned access or an overflow aborts.
_CHECKS = ["-fsanitize=alignment,bounds,signed-integer-overflow", "-fno-sanitize-recover"]
COMPILE = ["g++", "-std=c++17", "-Og", "-fPIC", *_CHECKS, f"-I{EMULATOR}", "-x", "c++"]


def write_nvcc(path):
    """An nvcc that builds `sabotaged.cu` in place of the kernels."""
    compile_it = shlex.join([*COMPILE, f"-I{SOURCES}", "-c", str(EMULATOR / "sabotaged.cu")])
    path.write_text(f"""#!/bin/bash
case "$*" in
  --version) echo release 13.0 ;;
  --list-gpu-arch) echo compute_80; echo compute_90 ;;
  *"/cuda.cu "*) exec {compile_it} -o "${{@: -1}}" ;;
  *) for word; do [[ $word =~ ^-(ccbin|cudart|X|lcudart) ]] || words+=("$word"); done
     exec g++ {shlex.join(_CHECKS)} "${{words[@]}}" ;;
esac
""")
    path.chmod(0o755)
    return str(path)


if __name__ == "__main__":
    import sys

    import keras

    from keras_seqops._check.__main__ import main
    from keras_seqops.kernels import _torch

    if "gpu:0" in sys.argv:
        keras.device = contextlib.nullcontext
        _torch.device_of = lambda x: "cuda"
    main()
