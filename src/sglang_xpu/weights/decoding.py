"""What a codec gives the matmul kernels, and the pieces from which it builds its Triton decoder.

The kernels load a segment's tensors, each GPU family in its own way, and a decoder only turns what they loaded into
*numbers*, which are the values that the codes stand for before any scale. So a decoder is elementwise, and knows no
address, shape or orientation. A weight is

    ((number - zero) * scale - minimum) * row_scale
"""

from dataclasses import dataclass, field
from typing import Any

import triton
import triton.language as tl


@dataclass(frozen=True)
class Decoder:
    """A codec as a kernel sees it. It is the kernels' constexpr CODEC.

    A segment's tensors are its planes of codes (`layouts.Plane`), and then its tables (`layouts.TRANSPOSED`).

    `numbers(codes, DTYPE)` decodes int16 codes, or int32 pairs of codes, whose values get a last axis of 2. It returns
    `(values, before, after, offset)`, where number = value * before * after - offset, and the last three are constants.
    In a 16-bit DTYPE the values must be the numbers themselves, exactly. In float32 they may be a code's bits as they
    stand, which is far too small a float: the kernel multiplies x by `before`, and the sums by `after`. The function
    should use int16 codes once, because Intel's Triton loads a tile transposed only if a single chain of ops leads from
    the load to the dot.

    The other functions take `(entries, DTYPE)`, where `entries` has each table's entry for the weights at hand. They
    must round nothing. A scale is fastest in DTYPE, if it is exact there. A term whose function is None is left out.

    With a codebook, which is the segment's last tensor, the planes have only a code's high bits, and the low 7 are
    looked up. `word(entries, quarter)` returns the index of the int32 word that has them for a quarter of a slice. Its
    bytes are for columns 0, 2, 1 and 3 of those four, so that a mask gives a pair of codes.
    """

    planes: tuple[int, ...]  # the bits of each plane, lowest first; none if the weights are not quantised
    spans: tuple[int, ...] = ()  # the columns that share an entry, for each table: a multiple of 16, or 0 for a row
    numbers: Any = None
    zero: Any = None  # an integer
    scale: Any = None
    minimum: Any = None
    row_scale: Any = None  # it may use only tables whose span is 0
    word: Any = None
    codebook: int = 0  # its number of words
    single_chain: bool = True  # false if `numbers` must use its codes more than once
    # Triton's cache on disk keys a constexpr by its repr, which must therefore change with the functions' source.
    sources: str = field(init=False, compare=False)

    def __post_init__(self) -> None:
        functions = self.numbers, self.zero, self.scale, self.minimum, self.row_scale, self.word
        object.__setattr__(self, "sources", "".join(getattr(each, "cache_key", "")[:8] for each in functions))

    @property
    def group(self) -> int:
        """The fewest columns that share all their entries, or 0 if a whole row does."""
        return min((span for span in self.spans if span), default=0)

    @property
    def period(self) -> int:
        """The fewest columns that fill whole blocks in every plane."""
        return 256 // min(self.planes, default=16)


@triton.jit
def halves(codes: tl.tensor) -> tl.tensor:
    """Returns int16 values as they are, and splits int32 values along a new last axis."""
    if codes.dtype == tl.int32:
        codes = tl.join(codes.to(tl.int16), (codes >> 16).to(tl.int16))
    return codes


@triton.jit
def integers(codes: tl.tensor, BITS: tl.constexpr, ZERO: tl.constexpr, DTYPE: tl.constexpr) -> tl.tuple:
    """Decodes unsigned codes to code - ZERO, without a conversion from integers, which is slow.

    In float32, a code is the mantissa of a subnormal. For a dot, it goes into the mantissa of 1024 in float16, or 128
    in bfloat16, where the last place is worth 1. Only NVIDIA subtracts in bfloat16, and its dots take pairs of codes.
    """
    IN_EACH_HALF: tl.constexpr = 0x10001 if codes.dtype == tl.int32 else 1
    before, after, offset = 1.0, 1.0, 0.0
    if tl.float32 == DTYPE and codes.dtype == tl.int32:
        # The codes of a pair share one shift. Each ends at the top of a byte, so their scales are 2 ** 16 apart.
        codes <<= 8 - BITS
        values = tl.join(codes & 0xFFFF, codes & -0x10000).to(DTYPE, bitcast=True)
        before, after, offset = tl.where(tl.arange(0, 2) == 0, 2.0**76, 2.0**60), 2.0 ** (65 + BITS), 1.0 * ZERO
    elif tl.bfloat16 == DTYPE and codes.dtype == tl.int32 and BITS <= 7:
        values = halves(codes | 0x4300 * IN_EACH_HALF).to(DTYPE, bitcast=True) - tl.full((), 128 + ZERO, DTYPE)
    else:
        values = halves(codes | 0x6400 * IN_EACH_HALF).to(tl.float16, bitcast=True)
        values -= tl.full((), 1024 + ZERO, tl.float16)
    return values.to(DTYPE), before, after, offset


@triton.jit
def signed_integers(codes: tl.tensor, BITS: tl.constexpr, DTYPE: tl.constexpr) -> tl.tuple:
    """Decodes codes in two's complement. Flipping the sign bit adds its value, and makes them unsigned."""
    SIGN: tl.constexpr = 1 << BITS - 1
    return integers(codes ^ SIGN * (0x10001 if codes.dtype == tl.int32 else 1), BITS, SIGN, DTYPE)


@triton.jit
def minifloats(codes: tl.tensor, EXPONENT: tl.constexpr, MANTISSA: tl.constexpr, DTYPE: tl.constexpr) -> tl.tuple:
    """Decodes small finite floats, with a sign and these many bits of exponent and mantissa.

    Their fields move into those of a wider float, and a multiplication makes up for its larger exponent bias. The
    arithmetic shifts leave the sign where it is.
    """
    PAIRS: tl.constexpr = codes.dtype == tl.int32  # each half holds a code, so the masks are repeated in both
    WIDE: tl.constexpr = DTYPE if PAIRS else tl.float16
    WIDE_EXPONENT: tl.constexpr = 5 if tl.float16 == WIDE else 8
    TO_SIGN: tl.constexpr = 15 - EXPONENT - MANTISSA
    GAP: tl.constexpr = WIDE_EXPONENT - EXPONENT
    MAGNITUDE: tl.constexpr = ((1 << EXPONENT + MANTISSA) - 1) << TO_SIGN - GAP
    BIAS_GAP: tl.constexpr = (1 << WIDE_EXPONENT - 1) - (1 << EXPONENT - 1)
    if tl.float32 == WIDE:
        bits = tl.join(codes << TO_SIGN + 16, codes << TO_SIGN) >> GAP & (MAGNITUDE - 0x8000) * 0x10000
        values, factor = bits.to(DTYPE, bitcast=True), 2.0 ** (BIAS_GAP // 2)
    else:
        if PAIRS:
            bits = halves(codes << TO_SIGN & -0x7FFF8000 | codes << TO_SIGN - GAP & MAGNITUDE * 0x10001)
        else:
            bits = codes << TO_SIGN >> GAP & MAGNITUDE - 0x8000
        values, factor = bits.to(WIDE, bitcast=True) * tl.full((), 2.0**BIAS_GAP, WIDE), 1.0
    return values.to(DTYPE), factor, factor, 0.0


@triton.jit
def exactly(numbers: tl.tuple) -> tl.tensor:
    """Applies the constants in a result of `Decoder.numbers` to its values, and so returns the numbers."""
    values, before, after, offset = numbers
    return values * before * after - offset if values.dtype == tl.float32 else values


@triton.jit
def first_entry(entries: tl.tuple, DTYPE: tl.constexpr) -> tl.tensor:
    return entries[0]


@triton.jit
def second_entry(entries: tl.tuple, DTYPE: tl.constexpr) -> tl.tensor:
    return entries[1]
