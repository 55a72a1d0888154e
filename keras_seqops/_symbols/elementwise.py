"""What ops that work element by element do to symbols. Any function has a meaning here."""

import functools
from collections.abc import Callable

import numpy as np

from keras_seqops._symbols import field
from keras_seqops._symbols.field import (
    IS_MASKED,
    IS_MAXIMUM,
    IS_MINUS_INFINITY,
    IS_NONZERO,
    MASKED,
    MAY_BE_MASKED,
    ORDER,
    PRIME,
    Symbols,
    Unreadable,
    flags_of,
    is_known,
    residues_of,
    symbols,
)


def rounded(x: np.ndarray) -> np.ndarray:
    """A position times a frequency that is so rounded is exact, and shifts as a rotation does."""
    return np.where(x % 1 == 0, x, x.astype("float32"))


# For masks and indices, whose values matter. Any other function of numbers gives a symbol.
_ON_NUMBERS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add, "mul": lambda a, b: rounded(a) * rounded(b), "neg": np.negative,
    "div": lambda a, b: rounded(a / b), "floordiv": np.floor_divide, "mod": np.mod,
    "truncdiv": lambda a, b: np.trunc(a / b), "rem": np.fmod, "abs": np.abs, "sign": np.sign,
    "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "round": np.round,
    "max": np.maximum, "min": np.minimum, "eq": np.equal, "ne": np.not_equal, "lt": np.less,
    "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "pow": np.power,
    "exp": np.exp, "log": np.log, "sqrt": np.sqrt, "rsqrt": lambda x: x**-0.5, "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0), "stop_gradient": np.positive,
}  # fmt: skip
_NOT_AT_ZERO = {"div": 1, "log": 0, "sqrt": 0, "rsqrt": 0}  # by the argument


def apply(name: str, *given: Symbols | float) -> Symbols:
    xs = [np.asarray(x, "float64") for x in given]
    if name in _COMPOSED:
        return _COMPOSED[name](*xs)
    known = functools.reduce(np.logical_and, map(is_known, xs))
    on_numbers = _ON_NUMBERS.get(name)
    if on_numbers and known.all():
        return field.numbers(on_numbers(*xs))
    if name in _NOT_AT_ZERO and (xs[_NOT_AT_ZERO[name]] == 0).any():
        raise Unreadable("gives NaN, or has no gradient, at a zero")
    result = _ON_SYMBOLS[name](*xs) if name in _ON_SYMBOLS else _any_function(name, *xs)
    if on_numbers and known.any():
        return np.where(known, field.numbers(on_numbers(*xs)), result)
    return result


def _any_function(name: str, *xs: Symbols, flags: np.ndarray | int = 0) -> Symbols:
    return symbols(field.hashed(name, *map(residues_of, xs)), flags)


def _add(a: Symbols, b: Symbols) -> Symbols:
    def masking(x: Symbols) -> np.ndarray | int:
        """A constant that is low throughout is no mask."""
        return 0 if (x <= MASKED).all() else flags_of(x) & IS_MINUS_INFINITY

    return symbols((residues_of(a) + residues_of(b)) % PRIME, masking(a) | masking(b))


def _sub(a: Symbols, b: Symbols) -> Symbols:
    """The maximum of scores that are all masked lifts them again."""
    result, lifts = apply("add", a, apply("neg", b)), flags_of(b) & MAY_BE_MASKED > 0
    if not lifts.any():
        return result
    return np.where(lifts & ~is_known(result), symbols(residues_of(result), MAY_BE_MASKED), result)


def _mul(a: Symbols, b: Symbols) -> Symbols:
    def factor(x: Symbols) -> np.ndarray:
        """A single 0 may be a gate that is shut for now, and would let NaN through."""
        return residues_of(x) if x.ndim or x != 0 else np.array(field.key_of("zero"))

    def masking(x: Symbols, by: Symbols) -> np.ndarray | int:
        if not is_known(by).any():
            return 0
        kept = flags_of(x) & np.where(by > 0.01, IS_MINUS_INFINITY, MAY_BE_MASKED)
        return kept | (abs(by) >= -MASKED) * MAY_BE_MASKED

    return symbols(factor(a) * factor(b) % PRIME, masking(a, b) | masking(b, a))


def _div(a: Symbols, b: Symbols) -> Symbols:
    flags = flags_of(a) & np.where((b > 0) & (b < 100), IS_MINUS_INFINITY, MAY_BE_MASKED)
    return symbols(residues_of(a) * field.inverse(residues_of(b)) % PRIME, flags)


def _max(a: Symbols, b: Symbols) -> Symbols:
    either = _any_function("max", a, b, flags=flags_of(a) & flags_of(b) & IS_MASKED)
    return np.where(a == -np.inf, b, np.where(b == -np.inf, a, either))


def _select(condition: Symbols, a: Symbols, b: Symbols) -> Symbols:
    chosen, known = np.where(condition != 0, a, b), is_known(condition)
    if known.all():
        return chosen
    flags, other = (flags_of(a), flags_of(b)), residues_of(b)
    masking = flags[0] & flags[1] & IS_MASKED | (flags[0] | flags[1]) & MAY_BE_MASKED
    either = (residues_of(condition) * ((residues_of(a) - other) % PRIME) + other) % PRIME
    return np.where(known | (a == b), chosen, symbols(either, masking))


def _differs(a: Symbols, b: Symbols) -> Symbols:
    is_sure = (flags_of(a) & IS_NONZERO > 0) & (b == 0)
    return np.where(is_sure, 1.0, _any_function("ne", a, b))


def _rotation(angle: Symbols, is_sine: bool) -> Symbols:
    """Known angles keep their sum rules, which shows that rotary positions may be shifted."""
    result, known = _any_function(f"rotation {is_sine}", angle), is_known(angle)
    turn = field.power(16, field.exactly(angle[known], ORDER))  # 16 has that order
    back, i = field.inverse(turn), pow(2, ORDER, PRIME)
    twice = (back - turn) % PRIME * i % PRIME if is_sine else (turn + back) % PRIME
    result[known] = symbols(twice * pow(2, -1, PRIME) % PRIME)
    return result


def _pow(x: Symbols, exponent: Symbols) -> Symbols:
    if exponent.size == 1 and exponent.item() in (1, 2):
        return apply("mul", x, x if exponent.item() == 2 else np.ones(exponent.shape))
    if ((x == 0) & ~(exponent >= 1)).any():
        raise Unreadable("gives NaN, or has no gradient, at a zero")
    return _any_function("pow", x, exponent)


def _stop_gradient(x: Symbols) -> Symbols:
    """A softmax stops the gradient of the maximum that it takes off, which changes nothing."""
    flags = flags_of(x)
    return np.where(flags & IS_MAXIMUM, x, _any_function("stop_gradient", x, flags=flags))


_ON_SYMBOLS: dict[str, Callable[..., Symbols]] = {
    "add": _add,
    "mul": _mul,
    "div": _div,
    "neg": lambda x: symbols(-residues_of(x) % PRIME, flags_of(x) & MAY_BE_MASKED),
    "select": _select,
    "ne": _differs,
    "eq": lambda a, b: apply("not", _differs(a, b)),
    "max": _max,
    "exp": lambda x: np.where(flags_of(x) & IS_MASKED == IS_MASKED, 0.0, _any_function("exp", x)),
    "cos": functools.partial(_rotation, is_sine=False),
    "sin": functools.partial(_rotation, is_sine=True),
    "pow": _pow,
    "stop_gradient": _stop_gradient,
}
# The logical ones are for booleans.
_COMPOSED: dict[str, Callable[..., Symbols]] = {
    "identity": lambda x: x,
    "sub": _sub,
    "square": lambda x: apply("mul", x, x),
    "reciprocal": lambda x: apply("div", 1, x),
    "clip": lambda x, low, high: apply("min", apply("max", x, low), high),
    "not": lambda x: apply("sub", 1, x),
    "and": lambda a, b: np.where((a == 0) | (b == 0), 0.0, apply("mul", a, b)),
    "or": lambda a, b: apply("not", apply("and", apply("not", a), apply("not", b))),
    "xor": lambda a, b: apply("ne", a, b),
}


def cast(source: str, target: str) -> Callable[[Symbols], Symbols]:
    """Between dtypes, by their names. Precision does not decide what depends on what."""
    if "bool" in target and "bool" not in source:
        return lambda x: apply("ne", x, 0)
    return functools.partial(
        apply, "trunc" if "int" in target and "float" in source else "identity"
    )
