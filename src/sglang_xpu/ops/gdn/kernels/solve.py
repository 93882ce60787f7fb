"""Prefill's first kernel solves each chunk's triangular system. `chunked` has the maths, `layout` the shapes."""

import triton
import triton.language as tl

from sglang_xpu.ops.core.launch import kernel
from sglang_xpu.ops.core.sequences import find_chunk
from sglang_xpu.ops.gdn.kernels.rule import gates, l2_normalise, load, pick


@triton.jit
def _inverse(upper: tl.tensor, DTYPE: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    """Returns (I + upper)^-1, by merging inverted diagonal blocks in pairs. A power series would lose precision."""
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    apart = row ^ column  # its highest bit is the level at which the two fall in one block
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -upper, 0.0)).to(DTYPE)
    upper = upper.to(DTYPE)
    for level in tl.static_range(1, 6):
        if (1 << level) < CHUNK:
            joined = tl.dot(tl.dot(inverse, upper, input_precision="ieee").to(DTYPE), inverse, input_precision="ieee")
            inverse = tl.where(apart >> level == 1, (-joined).to(DTYPE), inverse)
    return inverse


@kernel
def gdn_solve(
    q: tl.tensor,
    k: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    log_rate: tl.tensor,
    bias: tl.tensor,
    starts: tl.tensor,
    unit_qk: tl.tensor,
    mixes: tl.tensor,
    decays: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    a_stride: tl.int64,
    b_stride: tl.int64,
    sequences: tl.int32,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Solves one chunk of one key head and its group of value heads in each program.

    The log decay is g = -exp(log_rate) softplus(a + bias), G is its running sum, and beta = sigmoid(b). A token's
    residual is v - exp(G) S k, for the state S before the chunk. Tokens past a sequence's end count as zeros. Outputs:

    unit_qk [key_heads, chunks, 2, CHUNK, COLUMNS]   q and k, normalised
    mixes   [value_heads, chunks, CHUNK, 2, CHUNK]   [j, 0, i] weighs residual j in update i, decayed to the chunk's
                                                     end, and [j, 1, i] weighs it in output i
    decays  [value_heads, chunks, CHUNK]             exp(G), the decay since the chunk's start
    """
    chunk, key_head = tl.program_id(0) // KEY_HEADS, tl.program_id(0) % KEY_HEADS
    chunks = (tl.num_programs(0) // KEY_HEADS).to(tl.int64)
    _, first, length, offset = find_chunk(starts, sequences, chunk, CHUNK)
    if offset >= length:
        return
    index, column = tl.arange(0, CHUNK), tl.arange(0, COLUMNS)[None, :]
    token, live = (first + offset + index).to(tl.int64), offset + index < length
    at, inside = key_head * KEY_SIZE + column, live[:, None] & (column < KEY_SIZE)
    query = l2_normalise(load(q + token[:, None] * q_stride + at, inside)).to(unit_qk.dtype.element_ty)
    key = l2_normalise(load(k + token[:, None] * k_stride + at, inside)).to(unit_qk.dtype.element_ty)
    unit_qk += (key_head * chunks + chunk) * (2 * CHUNK * COLUMNS) + index[:, None] * COLUMNS + column
    tl.store(unit_qk, query)
    tl.store(unit_qk + CHUNK * COLUMNS, key)
    k_dot_q = tl.dot(key, tl.trans(query), input_precision="ieee")
    k_dot_k = tl.dot(key, tl.trans(key), input_precision="ieee")
    earlier, later = index[:, None], index[None, :]
    for head in range(key_head * GROUP, (key_head + 1) * GROUP):
        g, beta = gates(
            load(a + token * a_stride + head, live),
            load(b + token * b_stride + head, live),
            tl.load(log_rate + head).to(tl.float32),
            tl.load(bias + head).to(tl.float32),
        )
        g, beta = tl.where(live, g, 0.0), tl.where(live, beta, 0.0)
        g_sum = tl.cumsum(g, 0)
        tl.store(decays + (head * chunks + chunk) * CHUNK + index, tl.exp(g_sum))
        decay = tl.exp(tl.where(earlier <= later, g_sum[None, :] - g_sum[:, None], -float("inf")))
        inverse = _inverse(tl.where(earlier < later, k_dot_k * decay * beta[None, :], 0.0), key.dtype, CHUNK)
        in_outputs = tl.dot(inverse, (k_dot_q * decay).to(key.dtype), input_precision="ieee")
        in_state = inverse * tl.exp(pick(g_sum, index, CHUNK - 1) - g_sum)[None, :]
        square = mixes + (head * chunks + chunk) * (2 * CHUNK * CHUNK) + earlier * (2 * CHUNK) + later
        tl.store(square, (in_state * beta[:, None]).to(mixes.dtype.element_ty))
        tl.store(square + CHUNK, (in_outputs * beta[:, None]).to(mixes.dtype.element_ty))
