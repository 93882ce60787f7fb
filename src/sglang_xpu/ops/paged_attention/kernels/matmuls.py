"""The two matmuls of attention, on one tile of keys.

Keys are multiplied PART columns at a time, and values PIECE columns at a time, so the accumulator is a tuple of pieces.
On Intel every warp holds a whole tile of keys or values, and a wide one would spill.
"""

import triton
import triton.language as tl

from sglang_xpu.ops.paged_attention.kernels.cache import load_tile, to_dtype
from sglang_xpu.ops.paged_attention.kernels.rows import load_queries


@triton.jit
def _add_scores(
    scores: tl.tensor, query: tl.tensor, key: tl.tensor, MANTISSA: tl.constexpr, DOT: tl.constexpr
) -> tl.tensor:
    key = to_dtype(key, query.dtype, MANTISSA)
    if DOT:
        scores = tl.dot(query, key, scores, input_precision="ieee" if query.dtype == tl.float32 else None)
    else:
        scores += tl.sum(query.to(tl.float32)[:, None, :] * key.T.to(tl.float32)[None, :, :], 2)
    return scores


@triton.jit
def scores_of(
    queries: tl.tuple,
    keys: tl.tuple,
    SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PART: tl.constexpr,
    MANTISSA: tl.constexpr,
    LOAD: tl.constexpr,
    Q_LOAD: tl.constexpr,
    HOLD: tl.constexpr,
    DOT: tl.constexpr,
) -> tl.tensor:
    """Returns q k^T, [ROWS, KEYS]. `keys` is a `load_tile` source, and `queries` is `rows`, or with HOLD its tiles."""
    scores = tl.zeros((ROWS, KEYS), tl.float32)
    if HOLD:
        for INDEX in tl.static_range(len(queries)):
            key = load_tile(keys, INDEX, SIZE, KEYS, PART, MANTISSA, LOAD, True)
            scores = _add_scores(scores, queries[INDEX], key, MANTISSA, DOT)
    else:
        for index in range((SIZE + PART - 1) // PART):
            key = load_tile(keys, index, SIZE, KEYS, PART, MANTISSA, LOAD, True)
            scores = _add_scores(
                scores, load_queries(queries, index, SIZE, HEADS, ROWS, PART, Q_LOAD), key, MANTISSA, DOT
            )
    return scores


@triton.jit
def add_values(
    acc: tl.tuple,
    rescale: tl.tensor,
    weights: tl.tensor,
    values: tl.tuple,
    block: tl.tensor,
    DTYPE: tl.constexpr,
    SIZE: tl.constexpr,
    MANTISSA: tl.constexpr,
    LOAD: tl.constexpr,
    DOT: tl.constexpr,
) -> tl.tuple:
    """Returns acc * rescale + weights v. `acc` is a tuple of pieces, which together are this `block` of the columns."""
    added = ()
    for P in tl.static_range(len(acc)):
        index = block * len(acc) + P
        value = load_tile(values, index, SIZE, weights.shape[1], acc[P].shape[1], MANTISSA, LOAD, False)
        value = to_dtype(value, DTYPE, MANTISSA)
        piece = acc[P] * rescale[:, None]
        if DOT:
            piece = tl.dot(
                weights.to(DTYPE), value, piece, input_precision="ieee" if value.dtype == tl.float32 else None
            )
        else:  # with the keys as the middle dimension, Triton would make a `tl.dot` of this
            piece += tl.sum(weights.T[:, :, None] * value.to(tl.float32)[:, None, :], 0)
        added += (piece,)  # type: ignore[assignment]
    return added


@triton.jit
def scaled(acc: tl.tuple, factor: tl.tensor) -> tl.tuple:
    result = ()
    for P in tl.static_range(len(acc)):
        result += (acc[P] * factor,)  # type: ignore[assignment]
    return result
