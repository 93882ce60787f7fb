"""Loads a program's queries and stores its results. A row is one head of one token.

A program's tile of ROWS rows has HEADS heads of its first token, then those of its next token, up to TOKENS tokens.
`rows` is (a pointer to the first row, the stride of a token, and how many of the heads and tokens are not padding).
"""

import triton
import triton.language as tl

from sglang_xpu.ops.paged_attention.kernels.cache import gather


@triton.jit
def recompute_rows(index: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Returns 0 to ROWS - 1, in a form that the compiler cannot hoist out of a loop.

    `index` is never negative, but the compiler does not know that, so it recomputes here whatever depends on the rows.
    Otherwise those values would stay in registers, and Intel's compiler would spill.
    """
    return tl.minimum(index, 0) + tl.arange(0, ROWS)


@triton.jit
def load_queries(
    rows: tl.tuple,
    index: tl.tensor,
    SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    PART: tl.constexpr,
    LOAD: tl.constexpr,
) -> tl.tensor:
    """Loads the columns of the queries that match tile `index` of the keys. `cache` explains LOAD.

    A block load needs rows with one stride: those of one head, of one token, or of packed tokens.
    """
    q, stride, heads, tokens = rows
    if LOAD == "gather":
        row = recompute_rows(index, ROWS)
        token, head = tl.minimum(row // HEADS, tokens - 1), tl.minimum(row % HEADS, heads - 1)
        tile = gather(q + (token * stride + head * SIZE), index * PART, SIZE, PART)
    else:
        WIDTH: tl.constexpr = 2 * PART if LOAD == "pairs" else PART
        tiles = tl.make_tensor_descriptor(q, [heads * tokens, SIZE], [stride if HEADS == 1 else SIZE, 1], [ROWS, WIDTH])
        tile = tiles.load([0, (index // 2 if LOAD == "pairs" else index) * WIDTH])
    if LOAD == "pairs":  # a matmul picks the even or the odd columns, as slicing would go through shared memory
        picks = tl.arange(0, 2 * PART)[:, None] == 2 * tl.arange(0, PART)[None, :] + index % 2
        picks = tl.where(picks, 1.0, 0.0).to(tile.dtype)
        tile = tl.dot(tile, picks, input_precision="ieee" if tile.dtype == tl.float32 else None).to(tile.dtype)
    return tile


@triton.jit
def hold_queries(
    rows: tl.tuple, SIZE: tl.constexpr, HEADS: tl.constexpr, ROWS: tl.constexpr, PART: tl.constexpr, LOAD: tl.constexpr
) -> tl.tuple:
    """Loads all the columns of the queries, to stay in registers."""
    held = ()
    for INDEX in tl.static_range((SIZE + PART - 1) // PART):
        held += (load_queries(rows, INDEX, SIZE, HEADS, ROWS, PART, LOAD),)  # type: ignore[assignment]
    return held


@triton.jit
def store_results(
    rows: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    tile: tl.tensor,
    SIZE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Stores a tile from `column` on, in rows of SIZE columns. `row` is 0 to ROWS - 1.

    With BLOCKS it uses 2D block stores, which ignore the rows of the tile that lie outside the descriptor.
    """
    out, stride, heads, tokens = rows
    tile = tile.to(out.dtype.element_ty)
    if BLOCKS and HEADS == 1:
        one_head = tl.make_tensor_descriptor(out, [tokens, SIZE], [stride, 1], [tile.shape[0], tile.shape[1]])
        one_head.store([0, column], tile)
    elif BLOCKS:
        for token in range(tokens):
            first = out + token * stride
            one_token = tl.make_tensor_descriptor(
                first, [heads, SIZE], [HEAD_STRIDE, 1], [tile.shape[0], tile.shape[1]]
            )
            one_token.store([-token * HEADS, column], tile)
    else:
        token, head, across = row // HEADS, row % HEADS, column + tl.arange(0, tile.shape[1])[None, :]
        real = (token < tokens) & (head < heads)
        tl.store(out + ((token * stride + head * HEAD_STRIDE)[:, None] + across), tile, real[:, None] & (across < SIZE))
