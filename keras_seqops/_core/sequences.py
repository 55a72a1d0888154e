"""Reads data with its lengths, mask or offsets into one checked `Layout`."""

from collections.abc import Callable
from typing import Any

from keras_seqops._backends import backend
from keras_seqops._core import arguments, rules
from keras_seqops._core.arguments import differ, is_symbolic
from keras_seqops._layout import FULL, INT32_MAX, LENGTHS, MASK, OFFSETS, Layout, Size, Tensor

# Eager code repeats a few shapes, and on small inputs checking them costs more than the kernel.
_checked: dict[tuple, tuple[int, Size, tuple[Size, ...]]] = {}
_RULES: dict[int, tuple[Callable[..., None], str]] = {
    LENGTHS: (rules.lengths_in_width, "lengths"),
    OFFSETS: (rules.offsets_in_rows, "offsets"),
}


def read_sequences(
    x: Any, lengths: Any, mask: Any, offsets: Any, axis: Any, name: str = "x"
) -> tuple[Tensor, Layout]:
    given = lengths if lengths is not None else mask if mask is not None else offsets
    if type(axis) is not int or not backend.are_ready(x, given):
        return _read(x, lengths, mask, offsets, axis, name)
    key = (lengths is None, mask is None, offsets is None, axis, x.shape, given.shape, given.dtype)
    if known := _checked.get(key):
        kind, batch, shape = known
        axis, width = (1, shape[0]) if kind == OFFSETS else (axis, shape[axis])
        in_range = kind != MASK and arguments.verify(*_RULES[kind], given, width)
        return x, Layout(kind, batch, shape, given, axis, in_range)
    x, layout = _read(x, lengths, mask, offsets, axis, name)
    if layout.tensor is given:
        if len(_checked) >= 4096:
            _checked.clear()
        _checked[key] = layout[:3]
    return x, layout


def _read(
    x: Any, lengths: Any, mask: Any, offsets: Any, axis: Any, name: str
) -> tuple[Tensor, Layout]:
    require_at_most_one(lengths, mask, offsets)
    axis = arguments.read_time_axis(axis)
    x = arguments.read_data(name, x)
    static, rank = backend.static_shape(x), 2 if offsets is None else 1
    if len(static) < rank:
        expected = (
            ["(time, batch, ...)", "(batch, time, ...)"][axis] if rank == 2 else "(rows, ...)"
        )
        raise ValueError(f"`{name}` must have shape {expected}; received {static}.")
    shape = shape_of(x)[:rank]
    require_indexable(shape)
    if offsets is not None:
        return x, read_offsets(offsets, shape[0], rules.offsets_in_rows)
    batch = shape[1 - axis]
    if mask is not None:
        mask = read_mask(mask, static[:2])
        return x, Layout(MASK, batch, shape, with_shape(mask, shape), axis)
    if lengths is None:
        return x, Layout(FULL, batch, shape, None, axis)
    lengths = arguments.read_vector("lengths", lengths, static[1 - axis])
    lengths, in_range = arguments.read_counts(
        "lengths", lengths, rules.lengths_in_width, shape[axis]
    )
    return x, Layout(LENGTHS, batch, shape, with_shape(lengths, (batch,)), axis, in_range)


def read_offsets(offsets: Any, rows: Size, rule: Callable[..., None]) -> Layout:
    offsets = arguments.read_vector("offsets", offsets)
    if backend.static_shape(offsets) == (0,):
        raise ValueError("`offsets` must have shape (batch + 1,), starting with 0; received (0,).")
    offsets, in_range = arguments.read_counts("offsets", offsets, rule, rows)
    count = shape_of(offsets)[0]
    return Layout(OFFSETS, None if count is None else count - 1, (rows,), offsets, 1, in_range)


def read_mask(mask: Any, expected: tuple[int | None, ...] = (None, None)) -> Tensor:
    mask = arguments.as_array("mask", mask)
    shape = backend.static_shape(mask)
    if len(shape) != 2 or differ(shape[0], expected[0]) or differ(shape[1], expected[1]):
        raise ValueError(
            f"`mask` must have the two axes of batch and time, {expected}; received {shape}."
        )
    if is_symbolic(mask):
        return mask
    if backend.dtype(mask) == "bool":
        return backend.convert(mask)
    mask = arguments.read_data("mask", mask)
    if backend.dtype(mask) == "bfloat16":
        mask = backend.cast(mask, "float32")  # torch cannot hand bfloat16 to NumPy
    arguments.verify(rules.zero_or_one, "mask", mask)
    return backend.cast(mask, "bool")


def require_at_most_one(lengths: Any, mask: Any, offsets: Any) -> None:
    if (lengths is not None) + (mask is not None) + (offsets is not None) > 1:
        given = {"lengths": lengths, "mask": mask, "offsets": offsets}
        names = " and ".join(f"`{name}`" for name, value in given.items() if value is not None)
        raise ValueError(f"Give at most one of `lengths`, `mask` and `offsets`; received {names}.")


def require_indexable(shape: tuple[Size, ...]) -> None:
    """Rows are numbered in int32."""
    rows = 1
    for size in shape:
        rows *= size if isinstance(size, int) else 1
    if rows > INT32_MAX:
        raise ValueError(
            f"A tensor may hold at most {INT32_MAX} steps, padding included; received {shape}."
        )


def shape_of(x: Tensor) -> tuple[Size, ...]:
    return x.shape if is_symbolic(x) else backend.shape(x)


def with_shape(tensor: Tensor, shape: tuple[Size, ...]) -> Tensor:
    """Makes a mismatch in sizes that are unknown while tracing fail, where it could broadcast."""
    if is_symbolic(tensor) or any(size is None for size in shape):
        return tensor
    known = None not in backend.static_shape(tensor) and all(isinstance(s, int) for s in shape)
    # TensorFlow drops a reshape from one vector to another, hence the further axis.
    return tensor if known else backend.squeeze(backend.reshape(tensor, (1, *shape)), 0)
