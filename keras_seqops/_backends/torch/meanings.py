"""The ops of torch that do not mix all their inputs. Any other is taken to."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from keras_seqops._layout import Tensor
from keras_seqops._symbols import field, mixing
from keras_seqops._symbols.elementwise import apply, cast
from keras_seqops._symbols.field import Symbols
from keras_seqops._symbols.trace import (
    Kind,
    Meaning,
    Ref,
    Shape,
    along,
    elementwise,
    reduction,
)

Named = dict[str, Any]  # the arguments, by their names in the op's schema
Found = tuple[Meaning, Sequence[Any] | None]  # with its operands, or None for all its tensors

ELEMENTWISE = {
    "mul": "mul", "neg": "neg", "abs": "abs", "sign": "sign", "floor": "floor", "ceil": "ceil",
    "trunc": "trunc", "maximum": "max", "minimum": "min", "clamp_min": "max", "clamp_max": "min",
    "eq": "eq", "ne": "ne", "lt": "lt", "le": "le", "gt": "gt", "ge": "ge", "pow": "pow",
    "exp": "exp", "log": "log", "sqrt": "sqrt", "rsqrt": "rsqrt", "tanh": "tanh", "relu": "relu",
    "sin": "sin", "cos": "cos", "reciprocal": "reciprocal", "remainder": "mod", "fmod": "rem",
    "floor_divide": "floordiv", "where": "select", "clone": "identity",
    "lift_fresh_copy": "identity",
}  # fmt: skip
# torch tags most of the others as pointwise.
UNTAGGED = {"leaky_relu", "elu", "softplus", "hardtanh", "hardsigmoid", "hardswish", "mish", "silu"}
UNTAGGED |= {"gelu", "celu", "softshrink", "hardshrink", "_prelu_kernel", "log_sigmoid_forward"}
REDUCTIONS = {
    "sum": "sum",
    "mean": "mean",
    "amax": "max",
    "amin": "min",
    "any": "any",
    "all": "all",
}
# These work along `dim`, in a way that we do not follow.
ALONG = {"var", "std", "var_mean", "std_mean", "prod", "argmax", "argmin", "logsumexp", "median"}
ALONG |= {"linalg_vector_norm", "sort", "topk", "glu", "nansum", "_fft_r2c", "_fft_c2c", "_fft_c2r"}
MOVES = {"cat", "stack", "flip", "roll", "repeat", "_unsafe_view", "slice_scatter"}
MOVES |= {"select_scatter", "diag_embed", "unsafe_split", "split_with_sizes_copy"}
_DRAWS = {
    "rand",
    "randn",
    "randint",
    "rand_like",
    "randn_like",
    "randint_like",
    "uniform",
    "normal",
}
_DRAWS |= {"bernoulli", "exponential"}
_FILLS = {"ones_like": 1, "zeros_like": 0, "new_ones": 1, "new_zeros": 0, "zero": 0}
_EMPTY = {"empty_like", "new_empty", "new_empty_strided", "empty", "empty_strided"}
_numbers = itertools.count()
_SCALARS = bool, int, float


def reads_values(op: Any, name: str, given: Sequence[Tensor]) -> bool:
    """Whether they decide a Python value or a shape."""
    if name == "index":
        return any(x.dtype is torch.bool for x in given[1:])
    return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(op.tags)


def of(op: Any, name: str, named: Named, results: Sequence[Tensor]) -> Found:
    is_in_place, name = name.endswith("_"), name.removesuffix("_")
    arguments = [x for key, x in named.items() if key != "out"]
    tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
    if torch.Tag.nondeterministic_seeded in op.tags:
        return _noise(name, named, is_in_place)
    if name in _FILLS:
        return elementwise("identity"), [_FILLS[name]]
    if name in _EMPTY:  # an extension may write anything into it, unseen
        unwritten = field.fresh(next(_numbers), ())
        return Meaning(lambda: unwritten), []
    if name in ("full_like", "new_full", "fill"):
        return elementwise("identity"), [named.get("fill_value", named.get("value"))]
    if not tensors and name not in MOVES and len(results) == 1:
        value = field.numbers(results[0].detach().cpu().double().numpy())
        return Meaning(lambda: value, Kind.CONSTANT), []
    if name in _SPECIAL:
        return _SPECIAL[name](named, results)
    if name in ELEMENTWISE:
        return elementwise(ELEMENTWISE[name]), arguments[
            : 3 if name == "where" else 2 - (name == "clone")
        ]
    if name.startswith(("logical_", "bitwise_")) and (
        "logical" in name or results[0].dtype is torch.bool
    ):
        kind = name.partition("_")[2]
        casts = [cast(str(getattr(x, "dtype", "bool")), "bool") for x in arguments]
        return elementwise(
            lambda *xs: apply(kind, *(f(x) for f, x in zip(casts, xs, strict=True)))
        ), arguments
    if torch.Tag.pointwise in op.tags or name in UNTAGGED:
        options = str([x for x in arguments if isinstance(x, str)])
        operands = [x for x in arguments if isinstance(x, (torch.Tensor, *_SCALARS))]
        function = functools.partial(apply, name + options)
        if len(results) > 1:  # the others are for its gradient
            return Meaning(
                lambda *xs: [function(*xs), *(np.ones(y.shape) for y in results[1:])]
            ), operands
        return elementwise(function), operands
    if name in REDUCTIONS:
        return reduction(REDUCTIONS[name], _axes(named)), tensors[:1]
    if name in ALONG or name in ("max", "min"):
        return _along(name, named, results)
    if name in MOVES:
        return Meaning(
            functools.partial(_moved, op, named), axes=() if name == "stack" else _axes(named, ())
        ), None
    return Meaning(), None


def _noise(name: str, named: Named, is_in_place: bool) -> Found:
    """Each element gets a draw of its own, which may depend on that element of a tensor."""
    if name not in _DRAWS:
        return Meaning(), None
    takes_shape_only = is_in_place or name.endswith("_like")
    tensors = [
        x
        for key, x in named.items()
        if isinstance(x, torch.Tensor) and not (key == "self" and takes_shape_only)
    ]
    return Meaning(functools.partial(apply, "noise"), Kind.NOISE), tensors


def _axes(named: Named, default: Sequence[int] | None = None) -> Sequence[int]:
    given = named.get("dim", named.get("dims"))
    if given in (None, []):
        return range(named["self"].ndim) if default is None else default
    return [given] if isinstance(given, int) else given


def _along(name: str, named: Named, results: Sequence[Tensor]) -> Found:
    if "other" in named:
        return elementwise(name), [named["self"], named["other"]]
    axes, options = _axes(named), [x for x in named.values() if isinstance(x, _SCALARS)]
    others = along((name, *options), axes, [Ref(None, tuple(y.shape)) for y in results])
    if name not in ("max", "min"):
        return others, [named["self"]]
    assert others.function is not None
    every = others.function
    return Meaning(lambda x: [mixing.reduced(name, x, axes), *every(x)[1:]], axes=axes), [
        named["self"]
    ]


def _moved(op: Any, named: Named, *sources: Symbols) -> list[Symbols]:
    def run(*numbers: np.ndarray) -> list[np.ndarray]:
        remaining = map(torch.from_numpy, numbers)

        def filled(x: Any) -> Any:
            if isinstance(x, (list, tuple)):
                return list(map(filled, x))
            return next(remaining) if isinstance(x, torch.Tensor) else x

        results = op(*map(filled, named.values()))
        return [y.numpy() for y in (results if isinstance(results, (list, tuple)) else [results])]

    return mixing.moved(run, *sources)


def _sum_of(sign: int, first: str, second: str) -> Callable[..., Found]:
    def found(named: Named, _: Any) -> Found:
        factor = sign * named["alpha"]
        meaning = elementwise(
            lambda a, b: apply("add", a, b if factor == 1 else apply("mul", b, factor))
        )
        return meaning, [named[first], named[second]]

    return found


def _division(named: Named, _: Any) -> Found:
    name = {None: "div", "floor": "floordiv", "trunc": "truncdiv"}[named.get("rounding_mode")]
    return elementwise(name), [named["self"], named["other"]]


def _copy(source: str) -> Callable[..., Found]:
    def found(named: Named, results: Sequence[Tensor]) -> Found:
        return elementwise(cast(str(named[source].dtype), str(results[0].dtype))), [named[source]]

    return found


def _clamp(named: Named, _: Any) -> Found:
    limits = [
        x if x is not None else end for x, end in ((named["min"], -np.inf), (named["max"], np.inf))
    ]
    return elementwise("clip"), [named["self"], *limits]


def _triangle(comparison: str) -> Callable[..., Found]:
    def found(named: Named, _: Any) -> Found:
        rows, columns = np.indices(named["self"].shape[-2:], sparse=True)

        def function(x: Symbols, row: Symbols, column: Symbols, k: Symbols) -> Symbols:
            return apply("select", apply(comparison, column - row, k), x, 0)

        return elementwise(function), [named["self"], rows, columns, named["diagonal"]]

    return found


def _product(named: Named, _: Any) -> Found:
    return Meaning(mixing.matmul, axes=[-1]), None


def _affine(named: Named, _: Any) -> Found:
    def function(bias: Symbols, a: Symbols, b: Symbols, alpha: Symbols, beta: Symbols) -> Symbols:
        return apply(
            "add", apply("mul", bias, beta[None]), apply("mul", mixing.matmul(a, b), alpha)
        )

    return Meaning(function), [*list(named.values())[:3], named["alpha"], named["beta"]]


def _softmax(log: bool) -> Callable[..., Found]:
    def found(named: Named, _: Any) -> Found:
        return Meaning(lambda x: mixing.softmax(x, named["dim"], log), axes=[named["dim"]]), None

    return found


def _running(name: str) -> Callable[..., Found]:
    def found(named: Named, _: Any) -> Found:
        return Meaning(lambda x: mixing.running(name, x, named["dim"]), axes=[named["dim"]]), None

    return found


def _normalization(named: Named, results: Sequence[Tensor]) -> Found:
    axes = range(-len(named["normalized_shape"]), 0)
    return along("normalization", axes, [Ref(None, tuple(y.shape)) for y in results]), None


def _pad(named: Named, _: Any) -> Found:
    widths = np.reshape(named["pad"], (-1, 2))[::-1]

    def function(x: Symbols, value: Symbols) -> Symbols:
        ends = np.concatenate([np.zeros((x.ndim - len(widths), 2), int), widths])
        x = x[tuple(slice(-min(a, 0), min(b, 0) or None) for a, b in ends)]
        return np.pad(x, np.maximum(ends, 0), constant_values=value)

    return Meaning(function, reach=-widths.min(initial=0)), [named["self"], named["value"]]


def _index(named: Named, _: Any) -> Found:
    indices = named["indices"]

    def function(x: Symbols, *given: Symbols) -> Symbols | None:
        if len(given) == 1 and indices[-1].dtype is not torch.bool:
            return mixing.taken(x, given[0], len(indices) - 1)
        if not all(field.is_known(index).all() for index in given):
            return None
        remaining = iter(given)
        return x[
            tuple(
                slice(None)
                if own is None
                else next(remaining).astype(bool if own.dtype is torch.bool else int)
                for own in indices
            )
        ]

    return Meaning(function), None


def _convolution(named: Named, _: Any) -> Found:
    if named["transposed"]:
        return Meaning(), None
    count = named["weight"].ndim - 2
    strides, ends, rates = (
        (named[key] * count)[:count] for key in ("stride", "padding", "dilation")
    )

    def function(x: Symbols, kernel: Symbols, bias: Symbols | None = None) -> Symbols:
        y = mixing.convolution(x, kernel, strides, [(n, n) for n in ends], rates)
        return y if bias is None else apply("add", y, bias.reshape(-1, *[1] * count))

    reach = mixing.reach_of(named["weight"].shape[2:], rates)
    return Meaning(function, axes=range(1, count + 2), reach=reach), None


def _lookup(function: Callable[..., Symbols]) -> Callable[..., Found]:
    def found(named: Named, _: Any) -> Found:
        axis = named.get("dim", 0)
        return Meaning(lambda x, index: function(x, index, axis), axes=[axis]), None

    return found


def _gather(x: Symbols, index: Symbols, axis: int) -> Symbols:
    corner = [slice(None if a == axis % x.ndim else n) for a, n in enumerate(index.shape)]
    return mixing.taken_along(x[tuple(corner)], index, axis)


_SPECIAL: dict[str, Callable[[Named, Sequence[Tensor]], Found]] = {
    "add": _sum_of(1, "self", "other"),
    "sub": _sum_of(-1, "self", "other"),
    "rsub": _sum_of(-1, "other", "self"),
    "div": _division,
    "_to_copy": _copy("self"),
    "copy": _copy("src"),
    "clamp": _clamp,
    "masked_fill": lambda x, _: (elementwise("select"), [x["mask"], x["value"], x["self"]]),
    "tril": _triangle("le"),
    "triu": _triangle("ge"),
    **dict.fromkeys(["mm", "bmm", "mv", "dot"], _product),
    **dict.fromkeys(["addmm", "baddbmm"], _affine),
    **dict.fromkeys(["_softmax", "_safe_softmax"], _softmax(log=False)),
    "_log_softmax": _softmax(log=True),
    "cumsum": _running("sum"),
    "cumprod": _running("product"),
    "logcumsumexp": _running("logsumexp"),
    **dict.fromkeys(["native_layer_norm", "_fused_rms_norm"], _normalization),
    "constant_pad_nd": _pad,
    "index": _index,
    "index_select": _lookup(mixing.taken),
    "embedding": _lookup(mixing.taken),
    "gather": _lookup(_gather),
    "convolution": _convolution,
}


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Meaning, list[Any], Shape]:
    """Of `scaled_dot_product_attention`, with its operands and the shape of its result."""
    is_additive = attn_mask is not None and attn_mask.dtype is not torch.bool

    def function(q: Symbols, k: Symbols, v: Symbols, factor: Symbols, mask: Symbols) -> Symbols:
        bias = mask if is_additive else apply("select", mask, 0, -np.inf)
        return mixing.attention(q, k, v, factor, bias, is_causal)

    # As a constant of float32, which is what any other form of attention has.
    scale = float(np.float32(query.shape[-1] ** -0.5 if scale is None else scale))
    operands = [query, key, value, scale, 1 if attn_mask is None else attn_mask]
    return Meaning(function, axes=[-2]), operands, (*query.shape[:-1], value.shape[-1])
