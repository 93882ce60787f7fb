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
def _load_tile(
    x: tl.tensor,
    tiles: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    first_column: tl.constexpr,
    STRIDE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    STRIP: tl.constexpr,
) -> tl.tensor:
    """Loads [ROWS, STRIP] from row `first` of a head's `rows`, padded with zeros. `tiles` is a descriptor, or None."""
    if tiles is not None:
        tile = tiles.load([first, first_column])
    else:
        row, column = first + tl.arange(0, ROWS)[:, None], first_column + tl.arange(0, STRIP)[None, :]
        tile = tl.load(x + row.to(tl.int64) * STRIDE + column, (row < rows) & (column < HEAD_SIZE), 0.0)
    return tile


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
    STRIP: tl.constexpr,
    RELOAD_Q: tl.constexpr,
) -> None:
    """Computes out = softmax(scale * q k^T) v and lse = log(sum(exp(scale * q k^T))). `reference` has the shapes.

    With `bounds` (cu_seqlens), the one batch holds `sequences` that attend only within themselves, and any rows after
    them get zeros. A program owns QUERIES queries of one head, and takes KEYS keys at a time. GROUP heads share a KV
    head, and the strides in capitals are from one token to the next. With CAUSAL, the last query sees the last key.

    A head is cut into strips of STRIP columns, so that a head of 96 costs no more than 96 columns. With RELOAD_Q, the
    queries are read again for each tile of keys. That frees the registers for twice as many queries in a warp, which
    then share each load of keys and values.

    Softmax may subtract any number from the scores, and the running maximum only keeps the weights in range. bfloat16
    has so much range that, with SKIP_MAX, the unmasked keys are first tried with nothing subtracted, which saves
    finding the maximum and rescaling. If a query's largest scaled score turns out not to lie between about -55 and 69,
    the program starts again with the usual online softmax.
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
        tile -= begin // QUERIES + sequence  # counts from the sequence's first tile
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

    STRIPS: tl.constexpr = (HEAD_SIZE + STRIP - 1) // STRIP
    q_tiles, k_tiles, v_tiles = None, None, None
    if DESCRIPTORS:
        q_tiles = tl.make_tensor_descriptor(q, [queries, HEAD_SIZE], [Q_STRIDE, 1], [QUERIES, STRIP])
        k_tiles = tl.make_tensor_descriptor(k, [tl.maximum(keys, 1), HEAD_SIZE], [K_STRIDE, 1], [KEYS, STRIP])
        v_tiles = tl.make_tensor_descriptor(v, [tl.maximum(keys, 1), HEAD_SIZE], [V_STRIDE, 1], [KEYS, STRIP])
    held: tl.tuple = ()
    acc: tl.tuple = ()
    for strip in tl.static_range(STRIPS):
        acc += (tl.zeros((QUERIES, STRIP), tl.float32),)
        if not RELOAD_Q:
            held += (_load_tile(q, q_tiles, first, queries, strip * STRIP, Q_STRIDE, HEAD_SIZE, QUERIES, STRIP),)
    log2_scale = scale * 1.4426950408889634  # log2(e), because exp2 is one instruction
    row_max = tl.full((QUERIES,), 0.0 if SKIP_MAX else INITIAL_MAX, tl.float32)
    row_sum = tl.zeros((QUERIES,), tl.float32)
    for MASKED in tl.static_range(2):
        if MASKED and SKIP_MAX:
            in_range = tl.min(((row_sum > MIN_SUM) & (row_sum < MAX_SUM)).to(tl.int32)) == 1
            if not in_range:
                unmasked_end, row_max = unmasked_end * 0, tl.full((QUERIES,), INITIAL_MAX, tl.float32)
                row_sum, acc = tl.zeros_like(row_sum), [tl.zeros_like(part) for part in acc]
        for start in range(unmasked_end if MASKED else 0, keys_end if MASKED else unmasked_end, KEYS):
            scores = tl.zeros((QUERIES, KEYS), tl.float32)
            if MASKED:  # The mask is the matmul's first addend. Applied afterwards, it would spill on Intel.
                at = start + tl.arange(0, KEYS)[None, :]
                visible = at - (first + keys - queries) <= tl.arange(0, QUERIES)[:, None] if CAUSAL else at < keys
                scores = tl.where(visible, scores, float("-inf"))
            for strip in tl.static_range(STRIPS):
                if RELOAD_Q:
                    again = first + (start >> 31)  # `first`, in a form that the compiler cannot hoist out of the loop
                    query = _load_tile(q, q_tiles, again, queries, strip * STRIP, Q_STRIDE, HEAD_SIZE, QUERIES, STRIP)
                else:
                    query = held[strip]
                key = _load_tile(k, k_tiles, start, keys, strip * STRIP, K_STRIDE, HEAD_SIZE, KEYS, STRIP)
                scores = tl.dot(query, key.T, scores)
            if MASKED or not SKIP_MAX:
                new_max = tl.maximum(row_max, tl.max(scores, 1) * log2_scale)
                rescale = tl.exp2(row_max - new_max)
                row_max, row_sum, acc = new_max, row_sum * rescale, [part * rescale[:, None] for part in acc]
            weights = tl.exp2(scores * log2_scale - row_max[:, None])
            row_sum += tl.sum(weights, 1)
            added: tl.tuple = ()
            for strip in tl.static_range(STRIPS):
                value = _load_tile(v, v_tiles, start, keys, strip * STRIP, V_STRIDE, HEAD_SIZE, KEYS, STRIP)
                added += (tl.dot(weights.to(value.dtype), value, acc[strip]),)
            acc = added

    no_keys = row_sum == 0
    row_sum += no_keys.to(tl.float32)  # IGC 2.40 crashes on a `tl.where` here, in float16 with `lse`
    if DESCRIPTORS:
        out_tiles = tl.make_tensor_descriptor(out, [queries, HEAD_SIZE], [HEADS * HEAD_SIZE, 1], [QUERIES, STRIP])
    for strip in tl.static_range(STRIPS):
        result = (acc[strip] * (1 / row_sum)[:, None]).to(out.dtype.element_ty)
        if DESCRIPTORS:
            out_tiles.store([first, strip * STRIP], result)
        else:
            column = strip * STRIP + tl.arange(0, STRIP)[None, :]
            inside = (row[:, None] < queries) & (column < HEAD_SIZE)
            tl.store(out + row[:, None].to(tl.int64) * (HEADS * HEAD_SIZE) + column, result, inside)
    if lse is not None:
        log_sum = tl.where(no_keys, float("-inf"), (row_max + tl.log2(row_sum)) * 0.6931471805599453)  # ln(2)
        tl.store(lse + (batch * HEADS + head) * queries + row, log_sum, row < queries)
