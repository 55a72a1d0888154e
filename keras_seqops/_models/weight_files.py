"""Tells a file of a converted model's weights from one of a stock model's."""

import contextlib
import json
import zipfile
from pathlib import Path
from typing import Any

import h5py


def has_converted_layout(filepath: Any) -> bool:
    """That is how a whole converted model is saved, and how earlier releases saved its weights."""
    path, core = Path(filepath), "layers/unpadded"
    if not path.is_file():
        return False
    if path.suffix == ".json":  # the index of shards
        files = json.loads(path.read_text())["weight_map"]
        return any(name.lstrip("/").startswith(f"{core}/") for name in files)
    with contextlib.ExitStack() as stack:
        file: Any = path
        if zipfile.is_zipfile(path):
            file = stack.enter_context(zipfile.ZipFile(path)).open("model.weights.h5")
        return core in stack.enter_context(h5py.File(file, "r"))
