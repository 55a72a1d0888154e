"""The primitives of JAX that do not mix all their inputs. Any other is taken to."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from keras_seqops._layout import Tensor
from keras_seqops._symbols import field, mixing
from keras_seqops._symbols.elementwise import apply, cast
from keras_seqops._symbols.field import Symbols
from keras_seqops._symbols.trace import NOISE, Meaning, Ref, along, elementwise, reduction

ELEMENTWISE = {
    "add", "sub", "mul", "neg", "abs", "sign", "floor", "ceil", "round", "max", "min", "eq", "ne",
    "lt", "le", "gt", "ge", "pow", "exp", "log", "sqrt", "rsqrt", "tanh", "sin", "cos", "rem",
    "square", "stop_gradient", "exp2", "expm1", "log1p", "logistic", "erf", "erfc", "erf_inv",
    "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh", "cbrt",
    "lgamma", "digamma", "is_finite", "nextafter", "real", "imag", "conj", "complex",
    "shift_left", "shift_right_logical", "shift_right_arithmetic",
}  # fmt: skip
REDUCTIONS = {"reduce_sum": "sum", "reduce_max": "max", "reduce_min": "min"}
REDUCTIONS |= {"reduce_or": "any", "reduce_and": "all"}
_SAME = {"copy", "copy_p", "reduce_precision", "sharding_constraint", "device_put", "name", "pvary"}
_SAME |= {"squeeze", "expand_dims"}  # a result takes its own shape

CUDNN_ATTENTION = "dot_product_attention_fwd_wrapper"  # whose gradient is that of its result
SAME = elementwise("identity")


def _select(index: Symbols, *cases: Symbols) -> Symbols:
    if len(cases) == 2:
        return apply("select", index, cases[1], cases[0])
    return apply(
        "select", apply("eq", index, len(cases) - 1), cases[-1], _select(index, *cases[:-1])
    )


SELECT = elementwise(_select)


def bound(equation: Any, *xs: Tensor) -> list[Tensor]:
    """The results of the equation for other inputs of the same shapes."""
    pairs = zip(equation.invars, xs, strict=True)
    given = {own: x for own, x in pairs if not isinstance(own, core.Literal)}
    names = {"arg_names": ("",) * len(given), "result_paths": ("",) * len(equation.outvars)}
    about = _debug_info()._replace(**names)
    jaxpr = core.Jaxpr([], [*given], equation.outvars, [equation], equation.effects, about)
    return core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, []))(*given.values())


@functools.cache
def _debug_info() -> Any:
    return jax.make_jaxpr(lambda: ())().jaxpr.debug_info


def _run(equation: Any, *xs: np.ndarray) -> list[np.ndarray]:
    given = [x.astype(own.aval.dtype) for x, own in zip(xs, equation.invars, strict=True)]
    return list(map(np.asarray, bound(equation, *given)))


def of(equation: Any, outputs: Sequence[Ref]) -> Meaning:
    name, options = equation.primitive.name, equation.params
    source, target = (
        str(x[0].aval.dtype) if x else "" for x in (equation.invars, equation.outvars)
    )
    if name in ELEMENTWISE:
        return elementwise(name)
    if name in _SAME and len(outputs) == 1:
        return SAME
    if name in ("and", "or", "not", "xor"):
        return elementwise(name if source == "bool" else f"bitwise {name}")
    if name in ("div", "add_any"):
        return elementwise("add" if name != "div" else "div" if "float" in source else "truncdiv")
    if name == "convert_element_type":
        return elementwise(cast(source, target))
    if name == "bitcast_convert_type" and outputs[0].shape == equation.invars[0].aval.shape:
        return elementwise(name)
    if name in REDUCTIONS:
        return reduction(REDUCTIONS[name], options["axes"])
    if name in ("argmax", "argmin", "reduce_prod", "top_k", "fft") or (
        name == "sort" and options["num_keys"] == 1
    ):
        axes = options.get("axes", [options.get("dimension", options.get("axis", -1))])
        axes = range(-len(options["fft_lengths"]), 0) if name == "fft" else axes
        return _along(name, axes, outputs)._replace(run=functools.partial(_run, equation))
    if name in ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"):
        axis, reverse = options["axis"], options["reverse"]
        return Meaning(lambda x: mixing.running(name[3:], x, axis, reverse), axes=[axis])
    if name in _SPECIAL:
        return _SPECIAL[name](equation, **options)
    # Keys and effects do not run again.
    has_keys = any("key" in str(x.aval.dtype) for x in (*equation.invars, *equation.outvars))
    return Meaning(run=None if has_keys or equation.effects else functools.partial(_run, equation))


def _along(name: str, axes: Sequence[int], outputs: Sequence[Ref]) -> Meaning:
    """A sort takes other arrays along with its first."""
    meaning = along(name, axes, outputs)
    function = meaning.function
    assert function is not None
    return meaning._replace(function=lambda *xs: function(apply("beside", *xs)))


def _moving(function: Callable[..., Any], *axes: str) -> Callable[..., Meaning]:
    """`function(*inputs, **options)` does it in NumPy. `axes` names the option for those."""

    def meaning(_: Any, **options: Any) -> Meaning:
        own = np.ravel([options[name] for name in axes]).tolist()
        return Meaning(functools.partial(function, **options), axes=own)

    return meaning


def _broadcast(x: Symbols, shape: Any, broadcast_dimensions: Any, **_: Any) -> Symbols:
    new = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, new), shape)


def _reshape(x: Symbols, new_sizes: Any, dimensions: Any, **_: Any) -> Symbols:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def _slice(x: Symbols, start_indices: Any, limit_indices: Any, strides: Any) -> Symbols:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _dynamic_slice(x: Symbols, *starts: Symbols, slice_sizes: Any) -> Symbols | None:
    window = mixing.window(x, starts, slice_sizes)
    return None if window is None else x[window]


def _pad(x: Symbols, value: Symbols, padding_config: Any) -> Symbols:
    for axis, (before, after, between) in enumerate(padding_config):
        places = before + np.arange(x.shape[axis]) * (between + 1)
        size = before + after + x.shape[axis] + between * max(x.shape[axis] - 1, 0)
        result, x = np.full((size, *np.delete(x.shape, axis)), value), np.moveaxis(x, axis, 0)
        is_kept = (places >= 0) & (places < size)
        result[places[is_kept]] = x[is_kept]
        x = np.moveaxis(result, 0, axis)
    return x


def _gather(equation: Any, dimension_numbers: Any, slice_sizes: Any, **_: Any) -> Meaning:
    numbers, shape = dimension_numbers, equation.outvars[0].aval.shape

    def function(x: Symbols, index: Symbols) -> Symbols | None:
        places = np.indices(shape, sparse=True)
        of_batch = [own for axis, own in enumerate(places) if axis not in numbers.offset_dims]
        gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        kept = [axis for axis in range(x.ndim) if axis not in gone]
        key: list[Any] = [0] * x.ndim
        for axis, own in zip(kept, numbers.offset_dims, strict=True):
            key[axis] = places[own]
        pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
        for axis, own in pairs:
            key[axis] = of_batch[own]
        starts = {a: index[(*of_batch, i)] for i, a in enumerate(numbers.start_index_map)}
        if not field.is_known(index).all():
            if any(slice_sizes[axis] != 1 for axis in starts):
                return None
            return apply("lookup", mixing.folded(x, list(starts))[tuple(key)], *starts.values())
        is_outside = np.array(False)
        for axis, start in starts.items():
            first = np.clip(start, 0, x.shape[axis] - slice_sizes[axis])
            key[axis], is_outside = key[axis] + first.astype(int), is_outside | (first != start)
        return np.where(is_outside, apply("outside", x[tuple(key)]), x[tuple(key)])

    return Meaning(function, axes=numbers.start_index_map)


def _product(equation: Any, dimension_numbers: Any, **_: Any) -> Meaning:
    summed, batch = dimension_numbers

    def bilinear(*xs: np.ndarray) -> np.ndarray:
        parts = []
        for x, own, first in zip(xs, summed, batch, strict=True):
            free = [axis for axis in range(x.ndim) if axis not in (*own, *first)]
            sizes = [np.prod([x.shape[a] for a in axes], dtype=int) for axes in (first, free, own)]
            parts.append(x.transpose(*first, *free, *own).reshape(sizes))
        return (parts[0] @ parts[1].swapaxes(1, 2)).reshape(equation.outvars[0].aval.shape)

    return Meaning(lambda a, b: mixing.product(bilinear, a, b, summed), axes=summed[0])


def _convolution(equation: Any, dimension_numbers: Any, **options: Any) -> Meaning:
    if set(options["lhs_dilation"]) != {1} or options["batch_group_count"] != 1:
        return Meaning()
    ours, theirs, result = dimension_numbers
    settings = [options[name] for name in ("window_strides", "padding", "rhs_dilation")]

    def function(x: Symbols, kernel: Symbols) -> Symbols:
        y = mixing.convolution(x.transpose(ours), kernel.transpose(theirs), *settings)
        return y.transpose(np.argsort(result))

    sizes = [equation.invars[1].aval.shape[axis] for axis in theirs[2:]]
    return Meaning(function, axes=ours[1:], reach=mixing.reach_of(sizes, settings[2]))


def _cudnn_attention(equation: Any, mask_type: Any, layout: int, **options: Any) -> Meaning:
    """With (batch, steps, heads, features), a bias and no lengths."""
    is_plain = layout == 0 and not options["sliding_window_length"] and len(equation.outvars) == 1
    if not is_plain or mask_type.name not in ("NO_MASK", "CAUSAL"):
        return Meaning()

    def function(q: Symbols, k: Symbols, v: Symbols, bias: Symbols, *_: Symbols) -> Symbols:
        q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
        y = mixing.attention(
            q, k, v, options["scale"], bias if bias.size else 0, mask_type.name == "CAUSAL"
        )
        return y.swapaxes(1, 2)

    return Meaning(function, axes=[1])


_SPECIAL: dict[str, Callable[..., Meaning]] = {
    "select_n": lambda _: SELECT,
    "clamp": lambda _: elementwise(lambda low, x, high: apply("clip", x, low, high)),
    "integer_pow": lambda _, y: elementwise(lambda x: apply("pow", x, y)),
    "random_bits": lambda *_, **__: NOISE,
    "broadcast_in_dim": _moving(_broadcast),
    "reshape": _moving(_reshape),
    "transpose": _moving(lambda x, permutation: x.transpose(permutation)),
    "rev": _moving(lambda x, dimensions: np.flip(x, dimensions), "dimensions"),
    "concatenate": _moving(lambda *xs, dimension: np.concatenate(xs, dimension), "dimension"),
    "stack": _moving(lambda *xs, axis: np.stack(xs, axis)),
    "unstack": _moving(lambda x, axis: list(np.moveaxis(x, axis, 0)), "axis"),
    "split": _moving(lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis), "axis"),
    "tile": _moving(lambda x, reps: np.tile(x, reps)),
    "slice": _moving(_slice),
    "dynamic_slice": _moving(_dynamic_slice),
    "dynamic_update_slice": _moving(mixing.updated),
    "pad": lambda _, padding_config: Meaning(
        functools.partial(_pad, padding_config=padding_config),
        reach=-np.min(padding_config, initial=0),
    ),
    "gather": _gather,
    "dot_general": _product,
    CUDNN_ATTENTION: _cudnn_attention,
    "conv_general_dilated": _convolution,
}
