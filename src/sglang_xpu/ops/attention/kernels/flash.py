"""The flash attention kernel. It uses an online softmax, so the scores are never written to memory."""

import triton
import triton.language as tl

from sglang_xpu.ops.core.launch import kernel
from sglang_xpu.ops.core.sequences import find_sequence

# The running maximum of a query that has seen no key. It is finite, because -inf - -inf would be NaN.
INITIAL_MAX = tl.constexpr(-1e30)
# If a softmax's denominator lies between these, no weight that matters has underflowed, and the float32 accumulator has
# room for values of v up to 2^27.
MIN_SUM, MAX_SUM = tl.constexpr(2.0**-80), tl.constexpr(2.0**100)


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
    SKIP_MAX: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Computes out = softmax(scale * q k^T) v and lse = log(sum(exp(scale * q k^T))). `reference` has the shapes.

    With `bounds` (cu_seqlens), the one batch holds `sequences` that attend only within themselves, and any rows after
    them get zeros. A program owns QUERIES queries of one head, and takes KEYS keys at a time. GROUP heads share a KV
    head, COLUMNS is HEAD_SIZE padded, and the strides in capitals are from one token to the next.

    Softmax may subtract any number from the scores, and the running maximum only keeps the weights in range. bfloat16
    has so much range that, with SKIP_MAX, the unmasked keys are first tried with nothing subtracted, which saves
    finding the maximum and rescaling. If a query's largest score turns out not to lie between about -55 and 69, the
    program starts again with the usual online softmax.
    """
    tile, head, batch = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    q += batch * q_batch_stride + head * q_head_stride
    k += batch * k_batch_stride + head // GROUP * k_head_stride
    v += batch * v_batch_stride + head // GROUP * v_head_stride
    out += (batch * queries * HEADS + head) * HEAD_SIZE
    if bounds is not None:
        sequence = find_sequence(bounds, sequences + 1, tile, QUERIES)  # the rows after the last count as one more
        begin = tl.load(bounds + sequence).to(tl.int32)
        end = tl.load(bounds + sequence + 1, sequence < sequences, queries).to(tl.int32)
        tile -= begin // QUERIES + sequence  # the sequence's first tile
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

    # Every query of this tile sees the keys before `unmasked_end`, and none sees those from `keys_end` on.
    unmasked_end, keys_end = keys, keys
    if CAUSAL:
        unmasked_end = tl.maximum(first + keys - queries + 1, 0)
        keys_end = tl.minimum(first + keys - queries + QUERIES, keys)
    unmasked_end = unmasked_end // KEYS * KEYS

    if DESCRIPTORS:
        query = tl.make_tensor_descriptor(q, [queries, HEAD_SIZE], [Q_STRIDE, 1], [QUERIES, COLUMNS]).load([first, 0])
        k_tiles = tl.make_tensor_descriptor(k, [tl.maximum(keys, 1), HEAD_SIZE], [K_STRIDE, 1], [KEYS, COLUMNS])
        v_tiles = tl.make_tensor_descriptor(v, [tl.maximum(keys, 1), HEAD_SIZE], [V_STRIDE, 1], [KEYS, COLUMNS])
    else:
        query = _load_rows(q, row, queries, Q_STRIDE, HEAD_SIZE, COLUMNS)
    log2_scale = scale * 1.4426950408889634  # log2(e), because exp2 is one instruction
    row_max = tl.full((QUERIES,), 0.0 if SKIP_MAX else INITIAL_MAX, tl.float32)
    row_sum = tl.zeros((QUERIES,), tl.float32)
    acc = tl.zeros((QUERIES, COLUMNS), tl.float32)
    for MASKED in tl.static_range(2):
        if MASKED and SKIP_MAX:
            in_range = tl.min(((row_sum > MIN_SUM) & (row_sum < MAX_SUM)).to(tl.int32)) == 1
            if not in_range:
                unmasked_end, row_max = unmasked_end * 0, tl.full((QUERIES,), INITIAL_MAX, tl.float32)
                row_sum, acc = tl.zeros_like(row_sum), tl.zeros_like(acc)
        for start in range(unmasked_end if MASKED else 0, keys_end if MASKED else unmasked_end, KEYS):
            at = start + tl.arange(0, KEYS)
            key = k_tiles.load([start, 0]) if DESCRIPTORS else _load_rows(k, at, keys, K_STRIDE, HEAD_SIZE, COLUMNS)
            scores = tl.dot(query, key.T)
            if MASKED:
                visible = at[None, :] <= row[:, None] + keys - queries if CAUSAL else at[None, :] < keys
                scores = tl.where(visible, scores, float("-inf"))
            if MASKED or not SKIP_MAX:
                new_max = tl.maximum(row_max, tl.max(scores, 1) * log2_scale)
                rescale = tl.exp2(row_max - new_max)
                row_max, row_sum, acc = new_max, row_sum * rescale, acc * rescale[:, None]
            weights = tl.exp2(scores * log2_scale - row_max[:, None])
            value = v_tiles.load([start, 0]) if DESCRIPTORS else _load_rows(v, at, keys, V_STRIDE, HEAD_SIZE, COLUMNS)
            acc = tl.dot(weights.to(value.dtype), value, acc)
            row_sum += tl.sum(weights, 1)

    no_keys = row_sum == 0
    row_sum += no_keys.to(tl.float32)  # IGC 2.40 crashes on a `tl.where` here, in float16 with `lse`
    result = (acc / row_sum[:, None]).to(out.dtype.element_ty)
    if DESCRIPTORS:
        out_tiles = tl.make_tensor_descriptor(out, [queries, HEAD_SIZE], [HEADS * HEAD_SIZE, 1], [QUERIES, COLUMNS])
        out_tiles.store([first, 0], result)
    else:
        column = tl.arange(0, COLUMNS)[None, :]
        inside = (row[:, None] < queries) & (column < HEAD_SIZE)
        tl.store(out + row[:, None].to(tl.int64) * (HEADS * HEAD_SIZE) + column, result, inside)
    if lse is not None:
        log_sum = tl.where(no_keys, float("-inf"), (row_max + tl.log2(row_sum)) * 0.6931471805599453)  # ln(2)
        tl.store(lse + (batch * HEADS + head) * queries + row, log_sum, row < queries)
