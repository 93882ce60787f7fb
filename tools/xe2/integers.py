"""The functions of the integer instructions, each with its number of sources (vISA, instructions/*.md)."""

from collections.abc import Callable

import numpy as np

Function = Callable[..., np.ndarray]

LOGICAL = ("and", "or", "xor", "not", "bfn")
# The low bits of these results depend only on the low bits of the sources, so they are computed in the result's type.
WRAPPING: dict[str, tuple[int, Function]] = {
    "add": (2, np.add),
    "add3": (3, lambda a, b, c: a + b + c),
    "mul": (2, np.multiply),
    "mad": (3, lambda a, b, c: a + b * c),
    "and": (2, np.bitwise_and),
    "or": (2, np.bitwise_or),
    "xor": (2, np.bitwise_xor),
    "not": (1, np.invert),
}


def _bit_length(a: np.ndarray) -> np.ndarray:
    return np.frexp(a.astype("f8"))[1]


def _reversed_bits(a: np.ndarray) -> np.ndarray:
    return sum((a >> bit & 1) << (31 - bit) for bit in range(32))


# These take unsigned 32-bit sources.
ON_BITS: dict[str, tuple[int, Function]] = {
    "lzd": (1, lambda a: 32 - _bit_length(a)),
    "fbl": (1, lambda a: _bit_length(a & np.negative(a)) - 1),
    "cbit": (1, np.bitwise_count),
    "bfrev": (1, _reversed_bits),
    "rol": (2, lambda a, b: a << (b & 31) | a >> (np.negative(b) & 31)),
    "ror": (2, lambda a, b: a >> (b & 31) | a << (np.negative(b) & 31)),
}


def boolean_function(table: int, inputs: int = 3) -> Function:
    """Returns the function of a `bfn`. Bit `s0 + 2 * s1 + 4 * s2` of the table is its result (BFN.md).

    The table is split on its last source, into the halves where that source is 0 and 1.
    """
    if not inputs:
        return (lambda *s: s[0] | ~s[0]) if table else (lambda *s: s[0] ^ s[0])
    last, half = inputs - 1, 1 << inputs - 1
    always = (1 << half) - 1
    if_clear, if_set = table & always, table >> half
    when_clear, when_set = boolean_function(if_clear, last), boolean_function(if_set, last)
    if if_clear == if_set:
        return when_set
    if if_clear == 0 and if_set == always:
        return lambda *s: s[last]
    if if_clear == 0:
        return lambda *s: s[last] & when_set(*s)
    if if_set == always:
        return lambda *s: s[last] | when_clear(*s)
    difference = boolean_function(if_clear ^ if_set, last)
    if if_clear ^ if_set == always:
        return lambda *s: when_clear(*s) ^ s[last]
    return lambda *s: when_clear(*s) ^ (s[last] & difference(*s))
