"""The process that `kernels._trial` starts."""

import argparse
import json
from pathlib import Path

import keras

from keras_seqops._backends import arrays
from keras_seqops._check.cases import CASES
from keras_seqops._check.compare import compare
from keras_seqops.kernels import _verdicts
from keras_seqops.kernels._choose import binding, serves


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("log", type=Path)
    parser.add_argument("device")
    parser.add_argument("--skip", type=int, default=0)
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    _verdicts.on_trial = True
    with keras.device(arguments.device), arguments.log.open("w", buffering=1) as log:
        # If the device cannot be had, that must show before any case is blamed.
        probe = arrays.convert([1.0]) + 1
        keras.ops.convert_to_numpy(probe)
        if binding.device_of(probe) != ("cpu" if "cpu" in arguments.device else "cuda"):
            raise SystemExit(f"{keras.config.backend()} does not see {arguments.device}")
        device = binding.device_of(probe)
        served = [item for item in CASES.items() if serves(item[1].call_type, device)]
        for name, case in served[arguments.skip :]:
            print(json.dumps(name), file=log)
            # An error ends the process too: after one in CUDA, no later call can be trusted.
            print(json.dumps(compare(name, case, arguments.quick)._asdict()), file=log)


if __name__ == "__main__":
    main()
