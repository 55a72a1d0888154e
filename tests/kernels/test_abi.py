"""The ctypes mirror of the C interface, against what a compiler makes of the header."""

import ctypes
import subprocess

from keras_seqops._layout import Kind
from keras_seqops.kernels import _abi
from keras_seqops.kernels._cache import SOURCES
from tests.frameworks import needs_kernels, only


@only("torch")
@needs_kernels
def test_sizes_offsets_and_enums_agree():
    facts = [
        f"k{member.name.title().replace('_', '')} == {member.value}"
        for enum in (Kind, _abi.Mode, _abi.Real)
        for member in enum
    ]
    shared = [_abi.Integers, _abi.Layout, _abi.Rows, _abi.Context, _abi.Gpu]
    for struct in [*shared, *_abi.FAMILIES.values(), *_abi.CPU_FAMILIES.values()]:
        name = struct.__name__
        facts.append(f"sizeof({name}) == {ctypes.sizeof(struct)}")
        for field, _ in struct._fields_:
            facts.append(f"offsetof({name}, {field}) == {getattr(struct, field).offset}")
            facts.append(f"sizeof({name}::{field}) == {getattr(struct, field).size}")
    lines = ["#include <cstddef>", '#include "seqops.h"', "using namespace seqops;"]
    source = "\n".join([*lines, *(f"static_assert({fact});" for fact in facts)])
    command = ["g++", "-std=c++17", "-fsyntax-only", f"-I{SOURCES}", "-x", "c++", "-"]
    result = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
