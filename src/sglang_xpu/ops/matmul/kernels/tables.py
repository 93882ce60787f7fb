"""Loads a segment's tables, and applies its scales, zero points and bias. Indices have any shapes that broadcast."""

import triton
import triton.language as tl


@triton.jit
def plane_width(columns: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Returns the number of 16-bit words in a row of a plane, which is padded to whole blocks."""
    return (columns + 256 // BITS - 1) // (256 // BITS) * 16


@triton.jit
def _load_within_word(table: tl.tensor, at: tl.tensor) -> tl.tensor:
    """Returns table[at] from the 32-bit word that holds it. Intel's compiler waits for each narrower load in turn."""
    BITS: tl.constexpr = table.dtype.element_ty.primitive_bitwidth
    word = tl.load(table.to(tl.pointer_type(tl.int32)) + (at >> (2 if BITS == 8 else 1)))
    bits = word >> (at & 32 // BITS - 1) * BITS
    return bits.to(tl.int8 if BITS == 8 else tl.int16).to(table.dtype.element_ty, bitcast=True)


@triton.jit
def _load_entry(
    table: tl.tensor,
    expert: tl.tensor,
    n: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    outputs: tl.tensor,
    columns: tl.tensor,
    SPAN: tl.constexpr,
) -> tl.tensor:
    BITS: tl.constexpr = table.dtype.element_ty.primitive_bitwidth
    if SPAN == 0:  # SPAN columns share an entry, or with 0 the whole row
        table, at = table + expert * outputs, n
    else:
        # Intel's compiler makes a branch of a signed division, and moves no load across it.
        group = (tl.cast(column, tl.uint32) // SPAN).to(tl.int32)
        table, at = table + expert * outputs * ((columns + SPAN - 1) // SPAN), group * outputs + n
    if mask is not None:
        places, mask = tl.broadcast(table + at, mask)
        entry = tl.load(places, mask, 0)
    elif SPAN != 0 and BITS < 32:
        entry = _load_within_word(table, at)
    else:
        entry = tl.load(table + at)
    return entry


@triton.jit
def load_entries(
    tensors: tl.tuple,
    expert: tl.tensor,
    n: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    outputs: tl.tensor,
    columns: tl.tensor,
    CODEC: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Returns each table's entries for the rows `n` at `column`. The compiler drops the loads that go unused.

    Without a mask, `outputs` must be a multiple of 4.
    """
    PLANES: tl.constexpr = len(CODEC.planes)
    TABLES: tl.constexpr = len(CODEC.spans)
    entries: tl.tuple = ()
    for TABLE in tl.static_range(TABLES):
        entry = _load_entry(tensors[PLANES + TABLE], expert, n, column, mask, outputs, columns, CODEC.spans[TABLE])
        entries += (entry,)
    return entries


@triton.jit
def look_up(
    tensors: tl.tuple, expert: tl.tensor, entries: tl.tuple, quarter: tl.tensor, CODEC: tl.constexpr
) -> tl.tensor:
    """Returns the codebook's word for a quarter of the slice that has these entries. The expert must exist."""
    CODEBOOK: tl.constexpr = len(CODEC.planes) + len(CODEC.spans)
    return tl.load(tensors[CODEBOOK] + expert * CODEC.codebook + CODEC.word(entries, quarter))


@triton.jit
def with_looked_up_pairs(codes: tl.tensor, words: tl.tensor) -> tl.tensor:
    """Appends the codebook's 7 low bits to both codes in each int32. One of its words serves two adjacent int32s."""
    return codes << 7 | tl.join(words, words >> 8).reshape(codes.shape) & 0x7F007F


@triton.jit
def less_zero(numbers: tl.tensor, entries: tl.tuple, CODEC: tl.constexpr) -> tl.tensor:
    """Subtracts the zero point, if there is one. The difference is exact."""
    if CODEC.zero is not None:
        numbers -= CODEC.zero(entries, numbers.dtype).to(tl.float32).to(numbers.dtype)
    return numbers


@triton.jit
def dequantise(numbers: tl.tensor, entries: tl.tuple, CODEC: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Returns the weights without their row's scale. Each is rounded once, to DTYPE."""
    scale = tl.full((), 1, DTYPE) if CODEC.scale is None else CODEC.scale(entries, DTYPE)
    if numbers.dtype == DTYPE and scale.dtype == DTYPE and CODEC.minimum is None:
        weights = less_zero(numbers, entries, CODEC)
        if CODEC.scale is not None:
            weights *= scale
    else:
        weights = add_group(0.0, numbers.to(tl.float32), 1.0, entries, CODEC)
    return weights.to(DTYPE)


@triton.jit
def add_group(
    total: tl.tensor, sums: tl.tensor, x_sums: tl.tensor, entries: tl.tuple, CODEC: tl.constexpr
) -> tl.tensor:
    """Adds one group's share of a matmul, given its sums of x * number and of x alone. All are float32."""
    scale = 1.0 if CODEC.scale is None else CODEC.scale(entries, tl.float32).to(tl.float32)
    if CODEC.zero is not None:
        total += x_sums * (CODEC.zero(entries, tl.float32).to(tl.float32) * -scale)
    if CODEC.minimum is not None:
        total += x_sums * -CODEC.minimum(entries, tl.float32).to(tl.float32)
    return total + sums * scale


@triton.jit
def finish(
    total: tl.tensor,
    tensors: tl.tuple,
    bias: tl.tensor,
    expert: tl.tensor,
    n: tl.tensor,
    real: tl.tensor,
    biased: tl.tensor,
    outputs: tl.tensor,
    columns: tl.tensor,
    CODEC: tl.constexpr,
) -> tl.tensor:
    """Applies the per-row scales, if any, to the float32 sums of the rows `n`, and adds their bias where `biased`."""
    if CODEC.row_scale is not None:
        entries = load_entries(tensors, expert, n, 0, real, outputs, columns, CODEC)
        total *= CODEC.row_scale(entries, tl.float32).to(tl.float32)
    if bias is not None:
        total += tl.where(biased, _load_entry(bias, expert, n, 0, real, outputs, columns, 0).to(tl.float32), 0.0)
    return total
