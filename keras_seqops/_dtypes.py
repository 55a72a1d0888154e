"""The real dtypes and their ranges."""

import math

FLOAT_MAX = {
    "float16": 65504.0,
    "bfloat16": 3.3895313892515355e38,
    "float32": 3.4028234663852886e38,
    "float64": 1.7976931348623157e308,
}
INTEGER_RANGE = {
    "bool": (0, 1),
    **{f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (0, 2**bits - 1) for bits in (8, 16, 32, 64)},
}
REAL_DTYPES = (*FLOAT_MAX, *INTEGER_RANGE)


def has_no_bits_set(value: float) -> bool:
    """True for 0 in every dtype, but not for -0.0."""
    return value == 0 and math.copysign(1, value) > 0
