"""Flash attention in Triton: the softmax is kept as a running maximum and sum, so no score is ever stored."""

import triton
import triton.language as tl

from sglang_xpu.ops.core.launch import kernel

UNSEEN = tl.constexpr(-1e30)  # the top score of a query that has seen no key: finite, so that it makes no NaN
# Between these, no weight that matters has underflowed, and float32 has room for values of up to 2^27.
SMALLEST_TOTAL, LARGEST_TOTAL = tl.constexpr(2.0**-80), tl.constexpr(2.0**100)


@triton.jit
def _find_sequence(bounds: tl.tensor, sequences: tl.tensor, tile: tl.tensor, QUERIES: tl.constexpr) -> tl.tensor:
    """Sequence s owns the tiles from bounds[s] // QUERIES + s on, which leaves each enough whatever its length."""
    low, high = tile * 0, sequences + 1
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(bounds + middle).to(tl.int32) // QUERIES + middle <= tile
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return low


@triton.jit
def _load_rows(
    x: tl.tensor, row: tl.tensor, rows: tl.tensor, STRIDE: tl.constexpr, HEAD_SIZE: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    column = tl.arange(0, COLUMNS)[None, :]
    return tl.load(x + row[:, None].to(tl.int64) * STRIDE + column, (row[:, None] < rows) & (column < HEAD_SIZE), 0.0)


@kernel
def flash_attention(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    bounds: tl.tensor,
    sequences: tl.int32,
    queries: tl.int32,
    keys: tl.int32,
    scale: tl.float32,
    q_batch_stride: tl.int64,
    q_head_stride: tl.int64,
    k_batch_stride: tl.int64,
    k_head_stride: tl.int64,
    v_batch_stride: tl.int64,
    v_head_stride: tl.int64,
    Q_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    CAUSAL: tl.constexpr,
    FIXED_TOP: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """out = softmax(scale * q k^T) v and lse = log(sum(exp(scale * q k^T))), in the shapes of `reference`.

    With `bounds`, the one batch holds `sequences` that attend only within themselves, and any rows after them get
    zeros. A program owns QUERIES queries of one head. The strides in capitals are from one token to the next.

    Softmax may subtract any number from the scores, and the running maximum serves only to keep the weights in range.
    bfloat16 has so much range that, with FIXED_TOP, the unmasked keys are tried with nothing subtracted, which saves
    the search for a maximum and the rescaling. If a query's top score turns out not to lie between about -55 and 69,
    the program starts again the careful way.
    """
    tile, head, batch = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    q += batch * q_batch_stride + head * q_head_stride
    k += batch * k_batch_stride + head // GROUP * k_head_stride
    v += batch * v_batch_stride + head // GROUP * v_head_stride
    out += (batch * queries * HEADS + head) * HEAD_SIZE
    if bounds is not None:
        sequence = _find_sequence(bounds, sequences, tile, QUERIES)
        begin = tl.load(bounds + sequence).to(tl.int32)
        end = tl.load(bounds + sequence + 1, sequence < sequences, queries).to(tl.int32)
        tile -= begin // QUERIES + sequence
        queries = end - begin
        keys = tl.where(sequence < sequences, queries, 0)
        q += begin.to(tl.int64) * Q_STRIDE
        k += begin.to(tl.int64) * K_STRIDE
        v += begin.to(tl.int64) * V_STRIDE
        out += begin.to(tl.int64) * (HEADS * HEAD_SIZE)
    first = tile * QUERIES
    if first >= queries:
        return
    row = first + tl.arange(0, QUERIES)

    # Every query of this tile sees the keys before `shared`, and none sees those from `seen` on.
    shared, seen = keys, keys
    if CAUSAL:
        shared = tl.maximum(first + keys - queries + 1, 0)
        seen = tl.minimum(first + keys - queries + QUERIES, keys)
    shared = shared // KEYS * KEYS

    if DESCRIPTORS:
        query = tl.make_tensor_descriptor(q, [queries, HEAD_SIZE], [Q_STRIDE, 1], [QUERIES, COLUMNS]).load([first, 0])
        k_tiles = tl.make_tensor_descriptor(k, [tl.maximum(keys, 1), HEAD_SIZE], [K_STRIDE, 1], [KEYS, COLUMNS])
        v_tiles = tl.make_tensor_descriptor(v, [tl.maximum(keys, 1), HEAD_SIZE], [V_STRIDE, 1], [KEYS, COLUMNS])
    else:
        query = _load_rows(q, row, queries, Q_STRIDE, HEAD_SIZE, COLUMNS)
    to_bits = scale * 1.4426950408889634  # exp2 is one instruction
    top = tl.full((QUERIES,), 0.0 if FIXED_TOP else UNSEEN, tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    mixed = tl.zeros((QUERIES, COLUMNS), tl.float32)
    for MASKED in tl.static_range(2):
        if MASKED and FIXED_TOP:
            held = tl.min(((total > SMALLEST_TOTAL) & (total < LARGEST_TOTAL)).to(tl.int32)) == 1
            if not held:
                shared, top = shared * 0, tl.full((QUERIES,), UNSEEN, tl.float32)
                total, mixed = tl.zeros_like(total), tl.zeros_like(mixed)
        for start in range(shared if MASKED else 0, seen if MASKED else shared, KEYS):
            at = start + tl.arange(0, KEYS)
            key = k_tiles.load([start, 0]) if DESCRIPTORS else _load_rows(k, at, keys, K_STRIDE, HEAD_SIZE, COLUMNS)
            scores = tl.dot(query, key.T)
            if MASKED:
                visible = at[None, :] <= row[:, None] + keys - queries if CAUSAL else at[None, :] < keys
                scores = tl.where(visible, scores, float("-inf"))
            if MASKED or not FIXED_TOP:
                new_top = tl.maximum(top, tl.max(scores, 1) * to_bits)
                fade = tl.exp2(top - new_top)
                top, total, mixed = new_top, total * fade, mixed * fade[:, None]
            weights = tl.exp2(scores * to_bits - top[:, None])
            value = v_tiles.load([start, 0]) if DESCRIPTORS else _load_rows(v, at, keys, V_STRIDE, HEAD_SIZE, COLUMNS)
            mixed = tl.dot(weights.to(value.dtype), value, mixed)
            total += tl.sum(weights, 1)

    blind = total == 0
    total = tl.where(blind, 1.0, total)
    result = (mixed / total[:, None]).to(out.dtype.element_ty)
    if DESCRIPTORS:
        out_tiles = tl.make_tensor_descriptor(out, [queries, HEAD_SIZE], [HEADS * HEAD_SIZE, 1], [QUERIES, COLUMNS])
        out_tiles.store([first, 0], result)
    else:
        column = tl.arange(0, COLUMNS)[None, :]
        inside = (row[:, None] < queries) & (column < HEAD_SIZE)
        tl.store(out + row[:, None].to(tl.int64) * (HEADS * HEAD_SIZE) + column, result, inside)
    if lse is not None:
        natural = tl.where(blind, float("-inf"), (top + tl.log2(total)) * 0.6931471805599453)
        tl.store(lse + (batch * HEADS + head) * queries + row, natural, row < queries)
