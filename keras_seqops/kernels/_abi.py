"""The types of csrc/seqops.h, for ctypes. `Kind` is in `_layout`. A test compares them all."""

import ctypes
import enum
import re
from ctypes import c_bool, c_float, c_int32, c_int64, c_void_p
from typing import Any

Mode = enum.IntEnum("Mode", "sum mean sqrt max min logsumexp", start=0)
Real = enum.IntEnum("Real", "not_real float16 bfloat16 float32 float64", start=0)


def _struct(name: str, /, **fields: Any) -> Any:
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})


Integers = _struct("Integers", data=c_void_p, wide=c_bool)
Layout = _struct(
    "Layout",
    kind=c_int32,
    time_major=c_bool,
    backwards=c_bool,
    in_range=c_bool,
    capacity=c_int64,
    lengths=Integers,
    mask=c_void_p,
    offsets=Integers,
    table=Integers,
    skip=Integers,
)
Rows = _struct("Rows", batch=c_int64, columns=c_int64, element_bytes=c_int64, real=c_int32)
Context = _struct(
    "Context", scratch=c_void_p, stream=c_void_p, parallel=c_void_p, pool=c_void_p, threads=c_int32
)
Gpu = _struct("Gpu", name=ctypes.c_char * 256, capability=c_int32, driver=c_int32)

_DATA = {"input": c_void_p, "output": c_void_p}
FAMILIES = {
    name: _struct(name, rows=Rows, **fields)
    for name, fields in {
        "Move": dict(source=Layout, target=Layout, fill=c_int64, keep=c_bool, **_DATA),
        "Pool": dict(layout=Layout, mode=c_int32, **_DATA, winners=c_void_p),
        "Spread": dict(layout=Layout, mode=c_int32, **_DATA),
        "Route": dict(layout=Layout, winners=c_void_p, **_DATA),
        "Softmax": dict(layout=Layout, log=c_bool, **_DATA),
        "SoftmaxGradient": dict(
            layout=Layout, log=c_bool, input=c_void_p, cotangent=c_void_p, output=c_void_p
        ),
        "RunningMax": _DATA,
    }.items()
}
_ATTENTION = {
    **dict.fromkeys(["batch", "heads", "features", "value_features"], c_int64),
    **dict(queries=Layout, keys=Layout, scale=c_float, causal=c_bool, window=c_int64),
    **dict(query_noise=c_void_p, key_noise=c_void_p, threshold=c_int32, gain=c_float),
    **dict.fromkeys(["query", "key", "value"], c_void_p),
}
_RECURRENCE = {
    **dict(batch=c_int64, units=c_int64, gates=c_int64, layout=Layout),
    **dict.fromkeys(["inputs", "kernel", "bias"], c_void_p),
}
# These run on a CPU only, and need no scratch.
CPU_FAMILIES = {
    name: _struct(name, **inputs, **dict.fromkeys(pointers.split(), c_void_p))
    for name, inputs, pointers in [
        ("Attention", _ATTENTION, "output"),
        ("AttentionGradient", _ATTENTION, "cotangent query_gradient key_gradient value_gradient"),
        ("Recurrence", _RECURRENCE, "start states"),
        (
            "RecurrenceGradient",
            _RECURRENCE,
            "products previous cotangent start_gradient inputs_gradient products_gradient",
        ),
    ]
}
# The fields that a binding reads off the shapes of the others.
SIZES = "batch", "heads", "features", "value_features", "units"


def entry_name(family: str) -> str:
    return re.sub("(?<=.)(?=[A-Z])", "_", family).lower()
