"""What a program does with its tile of rows. A row is one head of one token."""

import triton
import triton.language as tl

from sglang_xpu.ops.paged_attention.kernels.cache import load_tile


@triton.jit
def rows_again(top_row: tl.tensor, index: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """A program's rows. `index` is never negative, but the compiler does not know that.

    So it works out here whatever follows from the rows. Otherwise it would do so once, and Intel's would then spill.
    """
    return top_row + tl.minimum(index, 0) + tl.arange(0, ROWS)


@triton.jit
def load_queries(
    q: tl.tensor,
    top_row: tl.tensor,
    count: tl.tensor,
    stride: tl.tensor,
    part: tl.tensor,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    PART: tl.constexpr,
) -> tl.tensor:
    """`q` points at the top row's token. Rows past the request's end repeat its last token."""
    row = rows_again(top_row, part, ROWS)
    token = tl.minimum(row // GROUP, count - 1) - top_row // GROUP
    return load_tile(q + (token * stride + row % GROUP * SIZE), part, SIZE, PART, 0)


@triton.jit
def add_scores(scores: tl.tensor, query: tl.tensor, key: tl.tensor, DOT: tl.constexpr) -> tl.tensor:
    if DOT:
        scores = tl.dot(query, key.T, scores, input_precision="ieee" if key.dtype == tl.float32 else None)
    else:
        scores += tl.sum(query.to(tl.float32)[:, None, :] * key.to(tl.float32)[None, :, :], 2)
    return scores


@triton.jit
def add_values(piece: tl.tensor, weights: tl.tensor, value: tl.tensor, DOT: tl.constexpr) -> tl.tensor:
    if DOT:
        weights = weights.to(value.dtype)
        piece = tl.dot(weights, value, piece, input_precision="ieee" if value.dtype == tl.float32 else None)
    else:  # with the keys as the middle dimension, Triton would make a `tl.dot` of this
        piece += tl.sum(weights.T[:, :, None] * value.to(tl.float32)[:, None, :], 0)
    return piece
