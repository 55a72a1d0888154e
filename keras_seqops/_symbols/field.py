"""Arrays whose elements are known numbers, or symbols for what depends on data or weights.

A symbol is a hash of the expression that made it: a residue modulo a prime, kept in the payload of
a NaN so that NumPy moves it like any float. Sums and products are those of the prime's field. So
expressions that are equal by algebra get one symbol, and any others differ but for a chance of
2**-31, whatever values the data and weights will have.
"""

import functools
import math
import zlib
from collections.abc import Hashable, Sequence

import numpy as np

Symbols = np.ndarray  # of float64

ORDER = 536870869  # a prime too, and the order of the group that stands for rotations
PRIME = 4 * ORDER + 1
MASKED = -1e4  # a score this low has a weight of exactly 0 after a softmax

# What else is known of a symbol. `IS_MASKED` implies `MAY_BE_MASKED`.
MAY_BE_MASKED, IS_MASKED, IS_NONZERO, IS_MAXIMUM = 1 << 32, 3 << 32, 4 << 32, 8 << 32
IS_MINUS_INFINITY = 19 << 32  # and so masked

_NAN, _RESIDUE, _FLAGS = 0x7FF8 << 48, 2**31 - 1, 31 << 32
_LEAST_EXPONENT = -1200
MOST_ELEMENTS = 2**25


class Unreadable(Exception):
    """Symbols cannot show what the code gives. The reason follows a layer's name."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


def symbols(residues: np.ndarray, flags: np.ndarray | int = 0) -> Symbols:
    """A residue of 0 is the number 0."""
    return np.where(residues == 0, 0, residues | flags | _NAN).view("float64")


def numbers(values: object) -> Symbols:
    """NaN is a symbol of its own."""
    x = np.asarray(values).astype("float64")
    return np.where(x == x, x, symbols(np.array(key_of("nan"))))


def is_known(x: Symbols) -> np.ndarray:
    return np.asarray(x == x)


def flags_of(x: Symbols) -> np.ndarray:
    of_numbers = (x <= MASKED) * IS_MASKED | (x == -np.inf) * IS_MINUS_INFINITY
    return np.where(x == x, of_numbers, np.asarray(x).view("int64") & _FLAGS)


def residues_of(x: Symbols) -> np.ndarray:
    if np.size(x) > MOST_ELEMENTS:
        raise Unreadable("makes a tensor that is too large to read")
    result, known = np.array(np.asarray(x).view("int64") & _RESIDUE), is_known(x)
    if known.any():
        result[known] = exactly(np.asarray(x)[known], PRIME)
    return result


def exactly(values: np.ndarray, modulus: int) -> np.ndarray:
    """Each float as the fraction that it is."""
    mantissa, exponent = np.frexp(np.nan_to_num(values))
    whole = (mantissa * 2.0**53).astype("int64") % modulus
    return whole * _powers_of_two(modulus)[exponent - 53 - _LEAST_EXPONENT] % modulus


@functools.cache
def _powers_of_two(modulus: int) -> np.ndarray:
    return np.array([pow(2, n, modulus) for n in range(_LEAST_EXPONENT, -_LEAST_EXPONENT)])


def are_same(a: Symbols, b: Symbols) -> bool:
    return a.shape == b.shape and np.array_equal(residues_of(a), residues_of(b))


def key_of(name: Hashable) -> int:
    return zlib.crc32(repr(name).encode()) % (PRIME - 1) + 1


def hashed(name: Hashable, *residues: np.ndarray) -> np.ndarray:
    """A function without any algebra, and never 0. The arguments broadcast."""
    state = np.array([key_of(name)], "uint64")
    for x in residues:
        state = state * np.uint64(0x9E3779B97F4A7C15) + np.asarray(x, "int64").view("uint64")
        state *= np.uint64(0xD6E8FEB86659FD93)
        state ^= state >> np.uint64(32)
    shape = np.broadcast_shapes(*map(np.shape, residues))
    return (state % np.uint64(PRIME - 1)).view("int64").reshape(shape) + 1


def inverse(residues: np.ndarray) -> np.ndarray:
    """Of each but 0. Multiplying in pairs leaves only one true inversion."""
    x = np.where(residues == 0, 1, residues).ravel()
    if x.size < 2:
        return np.array([pow(int(n), -1, PRIME) for n in x], "int64").reshape(np.shape(residues))
    left, right = np.append(x, [1] * (x.size % 2)).astype("int64").reshape(2, -1)
    joint = inverse(left * right % PRIME)
    both = np.concatenate([joint * right, joint * left]) % PRIME
    return both[: x.size].reshape(residues.shape)


def power(base: int, exponents: np.ndarray) -> np.ndarray:
    result = np.ones_like(exponents)
    for bit in range(31):
        result = np.where(exponents >> bit & 1, result * pow(base, 2**bit, PRIME) % PRIME, result)
    return result


def fresh(name: Hashable, shape: Sequence[int]) -> Symbols:
    """Another symbol for each element."""
    return symbols(hashed(name, np.arange(math.prod(shape)))).reshape(shape)


def weights(name: Hashable, shape: Sequence[int], axes: Sequence[int] = ()) -> Symbols:
    """Symbols that differ along each axis and take no memory. A smaller shape gives a corner.

    `axes` names each axis by a number, so that it keeps its symbols wherever it is moved.
    """
    start, steps = key_of(name) % 2**16, [axis % 7 + 1 for axis in axes or range(len(shape))]
    pool = _pool(max((start + int(np.dot(shape, steps))).bit_length(), 20))
    return np.ndarray(shape, "float64", pool, 8 * start, [8 * step for step in steps])


def is_weights(x: Symbols) -> bool:
    """Whether it is a view of what `weights` gave. Nothing else is read-only at its base."""
    return isinstance(x.base, np.ndarray) and not x.base.flags.writeable


@functools.cache
def _pool(bits: int) -> Symbols:
    pool = fresh("weights", [2**bits]).copy()
    pool.flags.writeable = False
    return pool
