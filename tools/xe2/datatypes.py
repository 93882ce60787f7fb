"""The data types, their immediates, and the conversions between them (vISA, 2_datatypes.md).

The control register cr0 holds the float mode. Its bits are as in Mesa's src/intel/compiler (BRW_CR0_*, BRW_RND_MODE_*).
"""

import functools
import re

import numpy as np

from tools.xe2.errors import Unsupported

INTEGERS = {
    name: np.dtype(code)
    for name, code in dict(b="i1", ub="u1", w="i2", uw="u2", d="i4", ud="u4", q="i8", uq="u8").items()
}
# NumPy has no bfloat16, so it is stored as its bits.
FLOATS = {"hf": np.dtype("f2"), "bf": np.dtype("u2"), "f": np.dtype("f4"), "df": np.dtype("f8")}
STORAGE = INTEGERS | FLOATS

ALTERNATIVE_MODE = 1 << 0
ROUNDING_BITS = 3 << 4
NEAREST, UP, DOWN, TOWARDS_ZERO = (mode << 4 for mode in range(4))
KEEP_DENORMALS = {"df": 1 << 6, "f": 1 << 7, "bf": 1 << 7, "hf": 1 << 10}
IEEE_MODE = NEAREST | KEEP_DENORMALS["df"] | KEEP_DENORMALS["f"] | KEEP_DENORMALS["hf"]  # It is also NumPy's mode.
_SMALLEST_NORMAL = {"hf": 2.0**-14, "bf": 2.0**-126, "f": 2.0**-126, "df": 2.0**-1022}


@functools.cache
def immediate(text: str, datatype: str) -> np.ndarray:
    """Returns an immediate in its type's storage. A hexadecimal one gives the bits, even of a float."""
    dtype = STORAGE[datatype]
    bits = np.dtype(f"u{dtype.itemsize}")
    if re.fullmatch(r"0x[0-9A-Fa-f]+", text) or (datatype in INTEGERS and re.fullmatch(r"-?(\d+|0x\w+)", text)):
        return np.array(int(text, 0) % (1 << 8 * dtype.itemsize), bits).view(dtype)
    if dtype.kind == "f":
        if nan := re.fullmatch(r"(-?)([qs])nan\((0x\w+)\)", text):
            infinity = int(np.array(float(f"{nan[1]}inf"), dtype).view(bits))
            quiet = 1 << np.finfo(dtype).nmant - 1 if nan[2] == "q" else 0
            return np.array(infinity | quiet | int(nan[3], 16), bits).view(dtype)
        if re.fullmatch(r"-?(inf|[\d.]+(e[-+]?\d+)?)", text):
            return np.array(float(text), dtype)
    raise Unsupported(f"unknown immediate {text}:{datatype}")


def packed_vector(text: str, signed: bool) -> np.ndarray:
    """Returns the eight 4-bit integers of a `:v` or `:uv` immediate, the lowest first."""
    nibbles = int(text, 16) >> 4 * np.arange(8) & 15
    return np.where(nibbles > 7, nibbles - 16, nibbles).astype("i2") if signed else nibbles.astype("u2")


def from_bfloat16(bits: np.ndarray) -> np.ndarray:
    return np.left_shift(bits, 16, dtype="u4").view("f4")


def to_bfloat16(values: np.ndarray) -> np.ndarray:
    """Rounds to the nearest, with ties to even, and returns the bits."""
    bits = values.astype("f4", copy=False).view("u4")
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(values), bits >> 16 | 0x40, rounded).astype("u2")


def to_float(values: np.ndarray, datatype: str) -> np.ndarray:
    """Rounds to the nearest, with ties to even."""
    return to_bfloat16(values) if datatype == "bf" else values.astype(FLOATS[datatype], copy=False)


def to_float_in_mode(values: np.ndarray, datatype: str, control: np.ndarray) -> np.ndarray:
    """Rounds as each thread's cr0 says. A conversion to bfloat16 always rounds to the nearest."""
    nearest = to_float(values, datatype)
    if datatype == "bf":
        return nearest
    if values.dtype.kind != "f":
        values = values.astype(np.longdouble)  # This holds every 64-bit integer on x86-64.
    mode = control & ROUNDING_BITS
    too_high = (nearest > values) & ((mode == DOWN) | (mode == TOWARDS_ZERO) & (values > 0))
    too_low = (nearest < values) & ((mode == UP) | (mode == TOWARDS_ZERO) & (values < 0))
    infinity = FLOATS[datatype].type(np.inf)
    raised = np.where(too_low, np.nextafter(nearest, infinity), nearest)
    return np.where(too_high, np.nextafter(nearest, -infinity), raised)


def flushed(values: np.ndarray, datatype: str, control: np.ndarray) -> np.ndarray:
    """Replaces the denormals of a type by zeros of their sign, in the threads whose cr0 does not keep them."""
    flush = (control & KEEP_DENORMALS[datatype] == 0) & (abs(values) < _SMALLEST_NORMAL[datatype])
    return np.where(flush, values * 0, values)


def sum_rounded_to_odd(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Adds so that rounding the sum to a narrower type, in any mode, is the same as rounding the exact sum."""
    total, error = _sum_and_error(a, b)
    is_even = np.ldexp(np.frexp(total)[0], np.finfo(total.dtype).nmant) % 1 == 0
    return np.where((error != 0) & np.isfinite(error) & is_even, np.nextafter(total, error * np.inf), total)


def mad_rounded_to_odd(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """As `sum_rounded_to_odd`, for a + b * c. It finds what the product loses by Dekker's method."""
    (b_high, b_low), (c_high, c_low), product = _split(b), _split(c), b * c
    product_error = b_high * c_high - product + b_high * c_low + b_low * c_high + b_low * c_low
    total, error = _sum_and_error(a, product)
    rest = sum_rounded_to_odd(error, product_error)
    return np.where(np.isfinite(rest) & (rest != 0), sum_rounded_to_odd(total, rest), total)


def _sum_and_error(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    total = a + b
    part_of_b = total - a
    return total, (a - (total - part_of_b)) + (b - part_of_b)


def _split(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns two parts, each with half of the mantissa's bits."""
    scaled = values * (2.0 ** (np.finfo(values.dtype).nmant // 2 + 1) + 1)
    high = scaled - (scaled - values)
    return high, values - high


def to_integer(values: np.ndarray, datatype: str) -> np.ndarray:
    """Saturates to an integer type. A float is rounded towards zero, and NaN becomes 0."""
    dtype, limits = INTEGERS[datatype], np.iinfo(INTEGERS[datatype])
    if values.dtype.kind == "f":
        values = np.where(np.isnan(values), 0, values).astype("f8")
    inside = np.where(values <= limits.min, dtype.type(limits.min), values.astype(dtype))
    return np.where(values >= limits.max, dtype.type(limits.max), inside)


def saturated(values: np.ndarray) -> np.ndarray:
    """Clamps floats to [0, 1]. NaN becomes 0."""
    return np.fmin(np.fmax(values, 0), 1)
