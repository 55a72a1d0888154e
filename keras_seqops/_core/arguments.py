"""Turns arguments as users have them into checked tensors and options."""

import numbers
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, get_args

import keras
import numpy as np

from keras_seqops._backends import arrays, tracing
from keras_seqops._core import rules
from keras_seqops._core.pairs import PAIRS
from keras_seqops._dtypes import FLOAT_MAX, INTEGER_RANGE
from keras_seqops._layout import INT32_MAX, Tensor

_HOST_TYPES = (int, np.ndarray, np.generic)
X64_SWITCH = (
    f"64-bit integers are off on the {keras.config.backend()} backend: set "
    "KERAS_X64_MODE=explicit_x64 (before Keras 3.16, JAX_ENABLE_X64=1)"
)
OFFSETS_HINT = (
    " For packed data, pass `Packed(values, offsets)`, or give an op `offsets=` or a layer "
    "`packed=True`."
)


class SymbolicOffsets(keras.KerasTensor):
    """Known to have one entry more than the batch, even where the batch is unknown."""


def is_symbolic(x: Any) -> bool:
    return isinstance(x, keras.KerasTensor)


def as_array(name: str, value: Any) -> Tensor:
    """Something with a shape and a dtype. Host values stay on the host, to be checked there."""
    if isinstance(value, keras.Variable):
        return arrays.convert(value)
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise TypeError(
            f"`{name}` is a NumPy masked array, whose mask would be lost. Pass `{name}.filled(0)`, "
            f"and for data, the valid steps as `mask`: `~{name}.mask`, over batch and time."
        )
    if arrays.is_tensor(value):
        arrays.require_dense(name, value)
        return value
    if is_symbolic(value):
        return value
    if isinstance(value, PAIRS):
        raise TypeError(f"`{name}` must be one tensor; received {type(value).__name__} data.")
    if isinstance(value, (list, tuple)) and value and arrays.is_tensor(value[0]):
        return _stack(name, value)
    try:
        array = arrays.host_array(value)
    except ValueError as error:
        raise _not_rectangular(name) from error
    if isinstance(array, np.ndarray) and array.dtype.kind in "OSU":
        raise TypeError(f"`{name}` must hold numbers; received {value!r:.80}.")
    return array


def _stack(name: str, tensors: Sequence[Any]) -> Tensor:
    parts = [read_data(name, part) for part in tensors]
    shapes = [arrays.static_shape(part) for part in parts]
    if any(len(s) != len(shapes[0]) or any(map(differ, s, shapes[0])) for s in shapes):
        raise _not_rectangular(name)
    return arrays.convert(tensors)


def _not_rectangular(name: str) -> Exception:
    return ValueError(
        f"`{name}` must be rectangular; received rows of different lengths. Pad them first, "
        "with `keras_seqops.data.pad` or `keras.utils.pad_sequences`."
    )


def read_data(name: str, x: Any) -> Tensor:
    """A backend tensor of the dtype that `x` has, as far as the backend has that dtype."""
    array = as_array(name, x)
    if is_symbolic(array):
        return array
    if arrays.is_tensor(array):
        was_host = not arrays.is_tensor(x) and not isinstance(x, (list, tuple, keras.Variable))
        return keras.ops.convert_to_tensor(array) if was_host else arrays.convert(array)
    if array.dtype.name in ("int64", "uint64") and array.size:
        low, high = INTEGER_RANGE[array.dtype.name.replace("64", "32")]
        if not low <= array.min() <= array.max() <= high:
            if not arrays.has_64_bits():
                raise ValueError(f"`{name}` holds values that need 64 bits, but {X64_SWITCH}.")
            return arrays.convert(array, array.dtype.name)
    if isinstance(x, (list, tuple)):
        return arrays.convert(x)
    return arrays.convert(array, array.dtype.name if arrays.has_64_bits() else None)


def read_integers(name: str, value: Any) -> Tensor:
    """An array whose dtype can hold whole numbers exactly."""
    array = as_array(name, value)
    dtype = arrays.dtype(array)
    if dtype in ("float16", "bfloat16"):
        raise TypeError(
            f"`{name}` must be integers, float32 or float64; received {dtype}, which rounds "
            f"whole numbers above {2048 if dtype == 'float16' else 256}. Mixed precision casts "
            "the float inputs of a layer or model, so give it an integer dtype."
        )
    if "int" not in dtype and dtype not in ("float32", "float64"):
        hint = " A boolean mask goes in `mask`." if dtype == "bool" and name == "lengths" else ""
        raise TypeError(f"`{name}` must be integers, float32 or float64; received {dtype}.{hint}")
    return array


def read_vector(name: str, value: Any, batch: int | None = None) -> Tensor:
    """One whole number per sequence, in shape (batch,) or (batch, 1)."""
    array = read_integers(name, value)
    shape = arrays.static_shape(array)
    column = len(shape) == 2 and shape[1] == 1
    if (len(shape) != 1 and not column) or differ(shape[0], batch):
        rows = "batch + 1" if name == "offsets" else "batch" if batch is None else batch
        hint = " A mask goes in `mask`." if len(shape) == 2 and not column else ""
        hint = hint or (OFFSETS_HINT if name == "lengths" else "")
        raise ValueError(
            f"`{name}` must have shape ({rows},) or ({rows}, 1); received {shape}.{hint}"
        )
    return array


def differ(a: int | None, b: int | None) -> bool:
    """Whether two dimensions are known to differ."""
    return a is not None and b is not None and a != b


def verify(rule: Callable[..., None], name: str, *values: Any) -> bool:
    """Applies `rule` if the values can be read without a stall, and says whether it did."""
    found = _on_host(values, wait=False)
    if found is None and os.environ.get("KERAS_SEQOPS_CHECK", "0") not in ("0", ""):
        found = _on_host(values, wait=True)
        if found is None and all(map(_has_values, values)):
            tracing.check_when_run(rule, name, values)
    if found is not None:
        rule(name, *found)
    return found is not None


def _has_values(value: Any) -> bool:
    return isinstance(value, _HOST_TYPES) or arrays.is_tensor(value)


def _on_host(values: Sequence[Any], wait: bool) -> list[Any] | None:
    found = []
    for value in values:
        if not isinstance(value, _HOST_TYPES):
            value = tracing.host_values(value, wait) if arrays.is_tensor(value) else None
            if value is None:
                return None
        found.append(value)
    return found


class Counts(NamedTuple):
    """Lengths, offsets or the like, checked as far as they can be without computing anything."""

    given: Tensor
    in_range: bool

    @property
    def size(self) -> int | None:
        return arrays.static_shape(self.given)[0]

    def tensor(self) -> Tensor:
        """As an int32 or int64 vector, or scalar."""
        array = self.integers()
        return arrays.squeeze(array, 1) if len(array.shape) == 2 else array

    def integers(self) -> Tensor:
        """The same in the shape that was given."""
        array = self.given
        if not arrays.is_tensor(array):
            whole = np.rint(array) if array.dtype.kind == "f" else array
            array = arrays.convert(np.asarray(whole, "int32"), "int32")
        array, dtype = arrays.convert(array), arrays.dtype(array)
        if "float" in dtype:
            array = array + arrays.clip(array * rules.FLOAT_SLACK, 0, 0.25)
            # Casting NaN or a huge float to an integer differs between devices.
            array = arrays.select(array > 0, arrays.clip(array, 0, 2.0**31 - 128))
        elif dtype in ("uint32", "uint64"):
            array = arrays.cast(array, dtype[1:])
            array = arrays.select(array >= 0, array, INT32_MAX)
        return array if arrays.dtype(array) == "int64" else arrays.as_index(array)


def read_counts(
    name: str, array: Tensor, rule: Callable[..., None] = rules.counts, limit: Any = INT32_MAX
) -> Counts:
    in_range = verify(rule, name, array, INT32_MAX if limit is None else limit)
    if not in_range and not isinstance(limit, int):
        verify(rule, name, array, INT32_MAX)  # the limit is traced, but the values may not be
    return Counts(array, in_range)


def read_int(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, np.integer)):
        raise TypeError(f"`{name}` must be a Python integer; received {value!r}.")
    return value if isinstance(value, int) else int(value)


def read_size(size: Any, name: str = "size") -> int | None:
    if size is None:
        return None
    size = read_int(name, size)
    if not 0 <= size <= INT32_MAX:
        raise ValueError(f"`{name}` must be from 0 to {INT32_MAX}; received {size}.")
    return size


def read_shift(name: str, value: Any) -> int:
    if abs(value := read_int(name, value)) > INT32_MAX:
        raise ValueError(f"`{name}` must be from {-INT32_MAX} to {INT32_MAX}; received {value}.")
    return value


def read_flag(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"`{name}` must be True or False; received {value!r}.")
    return bool(value)


def read_time_axis(axis: Any) -> int:
    if read_int("axis", axis) not in (0, 1):
        raise ValueError(f"`axis` must be 1 (batch first) or 0 (time first); received {axis}.")
    return int(axis)


def read_axis(name: str, axis: Any, rank: int) -> int:
    if not -rank <= read_int(name, axis) < rank:
        raise ValueError(f"`{name}` must be from {-rank} to {rank - 1}; received {axis}.")
    return int(axis) % rank


def read_choice(name: str, value: Any, literal: Any) -> Any:
    choices = get_args(literal)
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"`{name}` must be one of {list(choices)}; received {value!r}.")
    return value


def read_number(value: Any) -> Any:
    """The fill value as a Python number."""
    if type(value) in (bool, int, float):
        return value
    host = tracing.host_values(value, True) if arrays.is_tensor(value) else value
    if isinstance(host, (np.ndarray, np.generic)) and host.ndim == 0:
        host = host.item()
    if not isinstance(host, numbers.Real):
        raise TypeError(f"`value` must be one real number, known in advance; received {value!r}.")
    return host


def read_fill(value: Any, dtype: str) -> Any:
    """The fill value, if `dtype` can hold it."""
    value = read_number(value)
    if dtype in INTEGER_RANGE:
        low, high = INTEGER_RANGE[dtype]
        if not low <= value <= high or value != int(value):
            raise ValueError(
                f"`value` must be a whole number from {low} to {high} for {dtype} data; "
                f"received {value}."
            )
        return int(value)
    if dtype in FLOAT_MAX and FLOAT_MAX[dtype] < abs(value) < float("inf"):
        raise ValueError(
            f"`value` must be infinite or at most {FLOAT_MAX[dtype]:g} in magnitude for {dtype} "
            f"data; received {value}."
        )
    return float(value)
