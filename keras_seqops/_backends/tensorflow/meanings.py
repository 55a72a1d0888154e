"""The ops of TensorFlow that do not mix all their inputs. Any other is taken to."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_seqops._symbols import field, mixing
from keras_seqops._symbols.elementwise import apply, cast
from keras_seqops._symbols.field import Symbols, Unreadable
from keras_seqops._symbols.trace import NOISE, Kind, Meaning, Ref, along, elementwise

ELEMENTWISE = {
    "Add": "add", "AddV2": "add", "Sub": "sub", "Mul": "mul", "RealDiv": "div", "Neg": "neg",
    "FloorDiv": "floordiv", "FloorMod": "mod", "TruncateDiv": "truncdiv", "TruncateMod": "rem",
    "Abs": "abs",
    "Sign": "sign", "Floor": "floor", "Ceil": "ceil", "Round": "round", "Maximum": "max",
    "Minimum": "min", "Equal": "eq", "NotEqual": "ne", "Less": "lt", "LessEqual": "le",
    "Greater": "gt", "GreaterEqual": "ge", "Pow": "pow", "Exp": "exp", "Log": "log",
    "Sqrt": "sqrt", "Rsqrt": "rsqrt", "Tanh": "tanh", "Relu": "relu", "Sin": "sin", "Cos": "cos",
    "Square": "square", "Reciprocal": "reciprocal", "LogicalAnd": "and", "LogicalOr": "or",
    "LogicalNot": "not", "SelectV2": "select", "ClipByValue": "clip",
    "StopGradient": "stop_gradient",
    **dict.fromkeys(["Identity", "Snapshot", "EnsureShape", "CheckNumerics"], "identity"),
    **{name: name for name in [
        "Sigmoid", "Erf", "Erfc", "Expm1", "Log1p", "Softplus", "Softsign", "Elu", "Selu", "Relu6",
        "LeakyRelu", "Tan", "Asin", "Acos", "Atan", "Atan2", "Sinh", "Cosh", "Asinh", "Acosh",
        "Atanh", "Lgamma", "Digamma", "IsNan", "IsInf", "IsFinite", "Rint", "SquaredDifference",
        "DivNoNan", "MulNoNan", "Xlogy", "Real", "Imag", "Complex", "ComplexAbs", "BitwiseAnd",
        "BitwiseOr", "BitwiseXor",
    ]},
}  # fmt: skip
REDUCTIONS = {"Sum": "sum", "Mean": "mean", "Max": "max", "Min": "min", "Any": "any", "All": "all"}
# These only copy the elements of some of their inputs. The others must be known.
MOVES = {
    **dict.fromkeys(["StridedSlice", "Slice", "Tile", "ReverseV2", "Roll", "Unpack"], slice(1)),
    **dict.fromkeys(["SplitV", "Pad", "MirrorPad", "GatherNd", "ReverseSequence"], slice(1)),
    **dict.fromkeys(["SpaceToBatchND", "BatchToSpaceND", "MatrixDiagPartV3"], slice(1)),
    "ConcatV2": slice(-1),
    "Pack": slice(None),
    "Split": slice(1, 2),
    "PadV2": slice(0, 3, 2),
}
_NOISE = "RandomUniform", "RandomStandardNormal", "TruncatedNormal", "RandomNormal"


def values_of(x: np.ndarray) -> np.ndarray:
    """The text of a message does not matter."""
    return np.zeros(np.shape(x)) if np.asarray(x).dtype.kind in "OS" else x


def _whole(x: Symbols) -> Any:
    if not field.is_known(x).all():
        raise Unreadable("makes a tensor whose shape depends on the data")
    return x.astype("int64").tolist()


def _run(op: Any, *given: np.ndarray, moved: Sequence[int] = ()) -> list[np.ndarray]:
    """The op itself. The inputs that it has `moved` are numbers, whatever its own dtype."""
    function, arguments = getattr(tf.raw_ops, op.type), {}
    tensors = [
        tf.constant(x, "int32") if i in moved else tf.cast(tf.constant(x), own.dtype)
        for i, (x, own) in enumerate(zip(given, op.inputs, strict=True))
    ]
    names = iter(inspect.signature(function).parameters)
    for each in op.op_def.input_arg:
        count = op.get_attr(each.number_attr) if each.number_attr else None
        arguments[next(names)] = (
            tensors.pop(0) if count is None else [tensors.pop(0) for _ in range(count)]
        )
    arguments |= {name: op.get_attr(name) for name in names if name in op.node_def.attr}
    return [x.numpy() for x in tf.nest.flatten(function(**arguments))]


def of(op: Any, outputs: Sequence[Ref]) -> Meaning:
    name = op.type
    if name == "Const":
        value = field.numbers(values_of(tf.make_ndarray(op.get_attr("value"))))
        return Meaning(lambda: value, Kind.CONSTANT)
    if name in ELEMENTWISE:
        return elementwise(ELEMENTWISE[name])
    if name == "Cast":
        return elementwise(cast(op.inputs[0].dtype.name, op.outputs[0].dtype.name))
    if name == "Bitcast" and op.inputs[0].shape == op.outputs[0].shape:
        return elementwise(name)
    if name in REDUCTIONS or name in ("Prod", "ArgMax", "ArgMin"):
        return _reduction(op)
    if name in MOVES:
        return Meaning(functools.partial(_moved, op))
    if name.removeprefix("Stateless").removesuffix("V2").removesuffix("Int") in _NOISE:
        return NOISE
    if name in ("TopKV2", "RFFT", "IRFFT", "FFT", "IFFT"):
        return along(name, [-1], outputs)._replace(run=functools.partial(_run, op))
    if name in _SPECIAL:
        axes = [-1] if "Softmax" in name or "MatMul" in name else []
        return Meaning(functools.partial(_SPECIAL[name], op), axes=axes, reach=_reach(op))
    is_pure = not op.op_def.is_stateful and hasattr(tf.raw_ops, name) and name != "Placeholder"
    is_pure &= all(x.dtype.is_numeric or x.dtype.is_bool for x in (*op.inputs, *op.outputs))
    is_pure &= not any(x.type_list_attr for x in op.op_def.input_arg)
    return Meaning(run=functools.partial(_run, op) if is_pure else None)


def _reach(op: Any) -> int:
    if _SPECIAL[op.type] is _convolution:
        return mixing.reach_of(op.inputs[1].shape[:2], op.get_attr("dilations")[1:3])
    limits = op.inputs[1:] if op.type == "MatrixBandPart" else ()
    return max((int(tf.get_static_value(x) or 0) for x in limits), default=0)


def _reduction(op: Any) -> Meaning:
    def function(x: Symbols, given: Symbols) -> Symbols:
        axes = tuple(np.ravel(_whole(given)).astype(int))
        if op.type in REDUCTIONS:
            y = mixing.reduced(REDUCTIONS[op.type], x, axes)
        else:
            y = apply(op.type, mixing.folded(x, [axis % x.ndim for axis in axes]))
        return y if "Arg" not in op.type and op.get_attr("keep_dims") else y.squeeze(axes)

    known = tf.get_static_value(op.inputs[1])
    run = None if op.type in REDUCTIONS else functools.partial(_run, op)
    return Meaning(function, axes=[] if known is None else np.ravel(known).tolist(), run=run)


def _moved(op: Any, *xs: Symbols) -> list[Symbols] | None:
    moved = range(len(xs))[MOVES[op.type]]
    if not all(field.is_known(x).all() for i, x in enumerate(xs) if i not in moved):
        return None

    def run(*numbers: np.ndarray) -> list[np.ndarray]:
        given = dict(enumerate(xs)) | dict(zip(moved, numbers, strict=True))
        return _run(op, *given.values(), moved=moved)

    return mixing.moved(run, *(xs[i] for i in moved))


def _matmul(op: Any, a: Symbols, b: Symbols) -> Symbols:
    names = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    pairs = zip((a, b), names, strict=True)
    return mixing.matmul(*(x.swapaxes(-1, -2) if op.get_attr(name) else x for x, name in pairs))


def _einsum(op: Any, *xs: Symbols) -> Symbols:
    equation = op.get_attr("equation").decode()
    if len(xs) == 1:
        xs, equation = (*xs, np.ones(())), equation.replace("->", ",->")
    return mixing.product(functools.partial(np.einsum, equation, optimize=True), *xs)


def _running(name: str, op: Any, x: Symbols, given: Symbols) -> Symbols:
    axis = _whole(given)
    y = mixing.running(name, x, axis, op.get_attr("reverse"))
    return apply("sub" if name == "sum" else "without", y, x) if op.get_attr("exclusive") else y


def _band(_: Any, x: Symbols, lower: Symbols, upper: Symbols) -> Symbols:
    distance = np.subtract.outer(*map(np.arange, x.shape[-2:]))
    return np.where(
        ((lower < 0) | (distance <= lower)) & ((upper < 0) | (-distance <= upper)), x, 0
    )


def _one_hot(op: Any, index: Symbols, depth: Symbols, on: Symbols, off: Symbols) -> Symbols:
    is_hot = apply("eq", index[..., None], np.arange(float(_whole(depth))))
    return np.moveaxis(apply("select", is_hot, on, off), -1, op.get_attr("axis"))


def _convolution(op: Any, x: Symbols, kernel: Symbols) -> Symbols | None:
    padding = op.get_attr("padding").decode()
    if op.get_attr("data_format") != b"NHWC" or padding == "EXPLICIT":
        return None
    strides, rates, ends = op.get_attr("strides")[1:3], op.get_attr("dilations")[1:3], []
    for n, size, stride, rate in zip(x.shape[1:], kernel.shape, strides, rates, strict=False):
        total = max((n - 1) // stride * stride + (size - 1) * rate + 1 - n, 0) * (padding == "SAME")
        ends.append((total // 2, total - total // 2))
    if op.type != "Conv2D":  # a filter for each channel
        kernel = kernel.reshape(*kernel.shape[:2], 1, -1)
    y = mixing.convolution(np.moveaxis(x, 3, 1), kernel.transpose(3, 2, 0, 1), strides, ends, rates)
    return np.moveaxis(y, 1, 3)


def _bias(op: Any, x: Symbols, bias: Symbols) -> Symbols:
    is_last = op.get_attr("data_format") == b"NHWC"
    return apply("add", x, bias if is_last else bias.reshape(-1, *[1] * (x.ndim - 2)))


def _select(_: Any, condition: Symbols, a: Symbols, b: Symbols) -> Symbols:
    return apply("select", condition[(..., *[None] * (a.ndim - condition.ndim))], a, b)


_SPECIAL: dict[str, Callable[..., Any]] = {
    "Reshape": lambda _, x, shape: x.reshape(_whole(shape)),
    "ExpandDims": lambda _, x, axis: np.expand_dims(x, _whole(axis)),
    "Squeeze": lambda op, x: x.squeeze(tuple(op.get_attr("squeeze_dims")) or None),
    "Transpose": lambda _, x, order: x.transpose(_whole(order)),
    "BroadcastTo": lambda _, x, shape: np.broadcast_to(x, _whole(shape)),
    "Fill": lambda _, shape, value: np.broadcast_to(value, _whole(shape)),
    "ZerosLike": lambda _, x: np.zeros(x.shape),
    "OnesLike": lambda _, x: np.ones(x.shape),
    "Shape": lambda _, x: np.array(x.shape, "float64"),
    "Size": lambda _, x: np.array(x.size, "float64"),
    "Rank": lambda _, x: np.array(x.ndim, "float64"),
    "ReadVariableOp": lambda op, x: field.weights(field.residues_of(x).item(), op.outputs[0].shape),
    "AddN": lambda _, *xs: functools.reduce(functools.partial(apply, "add"), xs),
    "BiasAdd": _bias,
    "Select": _select,
    **dict.fromkeys(["MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"], _matmul),
    "Einsum": _einsum,
    "Softmax": lambda _, x: mixing.softmax(x, -1),
    "LogSoftmax": lambda _, x: mixing.softmax(x, -1, log=True),
    "Cumsum": functools.partial(_running, "sum"),
    "Cumprod": functools.partial(_running, "product"),
    "GatherV2": lambda op, x, i, axis: mixing.taken(x, i, _whole(axis), op.get_attr("batch_dims")),
    "MatrixBandPart": _band,
    "OneHot": _one_hot,
    "XlaDynamicUpdateSlice": lambda _, x, part, starts: mixing.updated(x, part, *starts),
    **dict.fromkeys(["Conv2D", "DepthwiseConv2dNative"], _convolution),
}
