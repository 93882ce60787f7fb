"""Several rows of inputs times a tile of weights, with `tl.dot`.

Codes are decoded two at a time, one in each half of a 32-bit word, and those two are not neighbours. So a tile's
columns come in *lanes*: lane j holds columns j, j + LANES, and so on. The inputs, which are few, are dealt to match.
"""

import triton
import triton.language as tl


@triton.jit
def _numbers(words: tl.tensor, CODE: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    """[outputs, lanes, words, 2] of the type HALF. int4 comes out too large by a constant, and floats too small."""
    BRAIN: tl.constexpr = tl.bfloat16 == HALF
    SIGNS: tl.constexpr = -0x7FFF8000
    if CODE == "fp8":
        lanes = tl.join(words << 8, words).permute(0, 2, 1)
        bits = lanes & SIGNS | (lanes >> 4 & 0x07F007F0 if BRAIN else lanes >> 1 & 0x3F803F80)
    else:
        lanes = tl.join(tl.join(words, words >> 8), tl.join(words >> 4, words >> 12))
        lanes = lanes.reshape(words.shape[0], words.shape[1], 4).permute(0, 2, 1)
        if CODE == "int4":
            bits = lanes & 0x000F000F | (0x43004300 if BRAIN else 0x64006400)
        else:
            bits = lanes << 12 & SIGNS | (lanes & 0x00070007) << (6 if BRAIN else 9)
    return tl.join(bits.to(tl.int16), (bits >> 16).to(tl.int16)).to(HALF, bitcast=True)


@triton.jit
def weight_tile(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    n: tl.tensor,
    real: tl.tensor,
    start: tl.tensor,
    outputs: tl.tensor,
    units: tl.tensor,
    TYPE: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    UNIT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The weights of rows `n` from column `start`, as [rows, lanes, groups, rest]. A whole row's scale is left out."""
    OUTPUTS: tl.constexpr = n.shape[0]
    LANES: tl.constexpr = 4 if CODE == "int4" or CODE == "mxfp4" else 2 if CODE == "fp8" else 1
    EACH: tl.constexpr = 1 if LANES == 1 else 2 * LANES  # codes in what is loaded
    # At least two, even of the same group: fewer scales than that are too few to be fetched ahead with the codes.
    GROUPS: tl.constexpr = 1 if GROUP == 0 else COLUMNS // GROUP if GROUP < COLUMNS else 2
    HALF: tl.constexpr = tl.bfloat16 if tl.bfloat16 == TYPE else tl.float16
    BRAIN: tl.constexpr = tl.bfloat16 == HALF

    across, width, wanted = start // EACH + tl.arange(0, COLUMNS // EACH), units * (UNIT // EACH), real[:, None]
    if UNIT < COLUMNS:
        wanted = wanted & (across < width)[None, :]
    if LANES > 1:
        codes = codes.to(tl.pointer_type(tl.int32))
    values = tl.load(
        codes + (n.to(tl.int64) * width)[:, None] + tl.multiple_of(across, COLUMNS // EACH)[None, :], wanted, 0
    )
    if LANES > 1:
        values = _numbers(values, CODE, HALF)
    values = values.reshape(OUTPUTS, LANES, GROUPS, COLUMNS // LANES // GROUPS).to(TYPE)

    group = (start + tl.arange(0, GROUPS) * (COLUMNS // GROUPS)) // GROUP if GROUP else tl.arange(0, 1)
    at, wanted = group[None, :] * outputs + n[:, None], real[:, None]
    if UNIT < COLUMNS:
        wanted = wanted & (group * GROUP < units * UNIT)[None, :]
    EXCESS: tl.constexpr = 0 if CODE == "int8" else 128 if BRAIN else 1024
    LACK: tl.constexpr = (2.0**120 if BRAIN else 2.0**8) if CODE == "fp8" else (2.0**126 if BRAIN else 2.0**14)
    if zeros is not None:
        values -= (tl.load(zeros + at, wanted, 0).to(tl.float32) + EXCESS).to(TYPE)[:, None, :, None]
    elif CODE == "int4":
        values -= tl.full((), EXCESS + 8, TYPE)
    elif CODE == "mxfp4" or (CODE == "fp8" and GROUP == 0):
        values *= tl.full((), LACK, TYPE)
    if GROUP:
        scale = tl.load(scales + at, wanted, 0)
        if CODE == "mxfp4":
            scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
        elif CODE == "fp8":
            scale *= LACK
        values = values.to(TYPE) * scale.to(TYPE)[:, None, :, None]
    return values.to(TYPE)


@triton.jit
def tile_product(
    x: tl.tensor,
    m: tl.tensor,
    live: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    order: tl.tensor,
    n: tl.tensor,
    real: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    outputs: tl.tensor,
    units: tl.tensor,
    inputs: tl.tensor,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    UNIT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """[outputs n, rows m] in float32, over steps `first` to `last` of COLUMNS columns each. It adds no bias."""
    OUTPUTS: tl.constexpr = n.shape[0]
    ROWS: tl.constexpr = m.shape[0]
    TYPE: tl.constexpr = x.dtype.element_ty
    rows = x + m.to(tl.int64)[:, None] * (units * UNIT if order is None else inputs)
    total = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for step in range(first, last):
        values = weight_tile(
            codes, scales, zeros, n, real, step * COLUMNS, outputs, units, TYPE, CODE, GROUP, UNIT, COLUMNS
        )
        column, wanted = step * COLUMNS + tl.arange(0, COLUMNS), live[:, None]
        if UNIT < COLUMNS:
            wanted = wanted & (column < units * UNIT)[None, :]
        if order is not None:
            column = tl.load(order + column, column < units * UNIT, 0)
        xs = tl.load(rows + column[None, :], wanted, 0.0)
        if values.shape[1] > 1:
            xs = xs.reshape(ROWS, COLUMNS // values.shape[1], values.shape[1]).permute(0, 2, 1).reshape(ROWS, COLUMNS)
        total = tl.dot(values.reshape(OUTPUTS, COLUMNS), xs.T, total, input_precision="ieee")
    if scales is not None and GROUP == 0:
        total *= tl.load(scales + n, real, 0.0).to(tl.float32)[:, None]
    return total
