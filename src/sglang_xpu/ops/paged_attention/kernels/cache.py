"""Loads tiles of keys and values, from the KV cache or from a step's new tokens. `ops/kv_cache` writes the cache.

LOAD says how a tile is loaded, and what its `source` holds:

"gather"  (a pointer for each row,). It works on any GPU, for any page size and head size.
"block"   (base, stride, height, first row). Intel's 2D block loads put consecutive rows straight into the layout of the
          matrix units, where a gathered tile passes through shared memory. Rows outside [0, height) are zero.
"pairs"   The same for an fp8 cache. A transposing load cannot move single bytes, so keys are loaded as 16-bit words.
          Tile 2n takes the even columns of its words, and tile 2n + 1 takes the odd columns of the same words.
"tma"     (descriptor, first row), for new tokens on NVIDIA, whose compiler refuses a descriptor that is made in a loop.

An fp8 cache is converted with integer arithmetic, which every GPU has.
MANTISSA is the number of mantissa bits of an fp8 cache: 3 for e4m3 and 2 for e5m2. It is 0 for any other cache.
"""

import triton
import triton.language as tl


@triton.jit
def slots_of(table: tl.tensor, mapping: tl.tensor, token: tl.tensor) -> tl.tensor:
    slot = tl.load(table + token).to(tl.int64)
    if mapping is not None:
        slot = tl.load(mapping + slot)
    return slot


@triton.jit
def gather(rows: tl.tensor, first: tl.tensor, SIZE: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """Loads COLUMNS columns, from column `first`, of the rows at these pointers. Columns past SIZE are zero."""
    column = first + tl.arange(0, COLUMNS)
    if SIZE // COLUMNS * COLUMNS == SIZE:
        tile = tl.load(rows[:, None] + column[None, :])
    else:
        tile = tl.load(rows[:, None] + column[None, :], (column < SIZE)[None, :], 0)
    return tile


@triton.jit
def to_dtype(tile: tl.tensor, DTYPE: tl.constexpr, MANTISSA: tl.constexpr) -> tl.tensor:
    """Converts a tile from `load_tile`. An fp8 value is an int8, or the upper byte of an int16."""
    if MANTISSA:
        word = tile.to(tl.int16) << 8 if tile.dtype == tl.int8 else tile
        if MANTISSA == 2:  # e5m2 is the upper half of a float16
            tile = (word & -0x100).to(tl.float16, bitcast=True)
        else:  # the shift copies the sign into the top bit of the exponent, and the mask clears it
            tile = (word >> 1 & -0x4080).to(tl.float16, bitcast=True) * 256.0
    return tile.to(DTYPE)


@triton.jit
def load_tile(
    source: tl.tuple,
    index: tl.tensor,
    SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    MANTISSA: tl.constexpr,
    LOAD: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """Loads [KEYS, COLUMNS] from column index * COLUMNS of rows that are SIZE long, or its transpose."""
    if LOAD == "gather":
        rows = source[0]
        if MANTISSA:
            rows = rows.to(tl.pointer_type(tl.int8), bitcast=True)
        tile = gather(rows, index * COLUMNS, SIZE, COLUMNS)
    elif LOAD == "tma":
        tile = source[0].load([source[1], index * COLUMNS])
    elif LOAD == "block" or not TRANSPOSED:
        base, stride, height, row = source
        if MANTISSA:
            base = base.to(tl.pointer_type(tl.int8), bitcast=True)
        tiles = tl.make_tensor_descriptor(base, [height, SIZE], [stride, 1], [KEYS, COLUMNS])
        tile = tiles.load([row, index * COLUMNS])
    else:
        base, stride, height, row = source
        words = base.to(tl.pointer_type(tl.int16), bitcast=True)
        tiles = tl.make_tensor_descriptor(words, [height, SIZE // 2], [stride // 2, 1], [KEYS, COLUMNS])
        # The added term is zero. It keeps the two loads apart, as only a load with one use can be a transposing one.
        tile = tiles.load([row + tl.minimum(tl.program_id(0), 0) * (index % 2), index // 2 * COLUMNS])
    if TRANSPOSED:  # before any arithmetic, so that Intel's compiler makes a transposing load of it
        tile = tile.T
    if LOAD == "pairs" and TRANSPOSED:
        tile = tl.where(index % 2 == 0, tile << 8, tile)
    return tile


@triton.jit
def prefetch(
    source: tl.tuple,
    first: tl.tensor,
    COLUMNS: tl.constexpr,
    SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    LINE: tl.constexpr,
) -> tl.tensor:
    """Reads a word from every LINE elements (a cache line) in COLUMNS columns of a "block" or "pairs" source.

    Intel's compiler issues a few block loads at a time, so a tile would wait for memory once for every 64 bytes of its
    width. After these small loads, which are issued together, it waits once. The caller must use the result.
    """
    base, stride, height, _ = source
    rows, words = base + tl.minimum(tl.arange(0, KEYS), height - 1) * stride, tl.zeros((KEYS,), tl.int32)
    for COLUMN in tl.static_range(0, COLUMNS, LINE):
        words ^= tl.load((rows + tl.minimum(first + COLUMN, SIZE - LINE)).to(tl.pointer_type(tl.int32), bitcast=True))
    return words
