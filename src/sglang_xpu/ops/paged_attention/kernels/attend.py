"""Flash attention over cached and new keys: one kernel for every kind of step, and one that merges its splits."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from sglang_xpu.ops.core.launch import kernel
from sglang_xpu.ops.kv_cache.kernels import store_tile
from sglang_xpu.ops.paged_attention.kernels.cache import gather, prefetch, slots_of
from sglang_xpu.ops.paged_attention.kernels.matmuls import add_values, scaled, scores_of
from sglang_xpu.ops.paged_attention.kernels.rows import hold_queries, recompute_rows, store_results

# The running maximum of a query that has seen no key. It is finite, because -inf - -inf would be NaN.
INITIAL_MAX = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(1.4426950408889634)  # scores are kept in base 2, because exp2 is one instruction
LONG_SPLIT = tl.constexpr(4096)  # a request uses the spare splits, rather than have splits of more keys than this
# A split's sums are followed by its maximum score, its softmax denominator and the number of unused splits.
# Padding makes that 64 bytes, as block stores need.
TRAILER = tl.constexpr(16)


@triton.jit
def _earliest(position: tl.tensor, reach: tl.tensor, LOCAL: tl.constexpr) -> tl.tensor:
    """Returns the first key that a query at this position sees."""
    return position // reach * reach if LOCAL == "chunk" else tl.maximum(position - reach + 1, 0)


@triton.jit
def _tanh(x: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    """Returns tanh(x). Unless EXACT it uses a formula, because libdevice's tanh spills registers on Intel.

    The formula is off by about 1e-7, which matters only in float32.
    """
    return libdevice.tanh(x) if EXACT else 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1)


@kernel
def paged_attention(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    partial: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    mapping: tl.tensor,
    table: tl.tensor,
    firsts: tl.tensor,
    cached: tl.tensor,
    starts: tl.tensor,
    sinks: tl.tensor,
    slots: tl.tensor,
    allowed: tl.tensor,
    mask_starts: tl.tensor,
    positions: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    all_tokens: tl.int32,
    wanted: tl.int32,
    shortest: tl.int32,
    reach: tl.int32,
    scale: tl.float32,
    k_scale: tl.float32,
    v_scale: tl.float32,
    k_inverse: tl.float32,
    v_inverse: tl.float32,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    LATENT: tl.constexpr,
    MANTISSA: tl.constexpr,
    CAUSAL: tl.constexpr,
    LOCAL: tl.constexpr,
    CAP: tl.constexpr,
    DOT: tl.constexpr,
    LOAD: tl.constexpr,
    NEW_LOAD: tl.constexpr,
    HOLD: tl.constexpr,
    PREFETCH: tl.constexpr,
    PACKED: tl.constexpr,
    UNMASKED_LOOP: tl.constexpr,
    HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    NEW_KEYS: tl.constexpr,
    PART: tl.constexpr,
    PIECE: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    """Computes out = softmax(scale * q k^T) v over a request's cached and new keys. `layout` has the shapes.

    A program owns TOKENS tokens of one request, HEADS heads that share a KV head, PIECES x PIECE columns of their
    result, and one split of the cached keys. The last split also takes the new keys. The first stores them, if there
    are `slots`. A request with one split writes `out`. The others write `partial`, for `paged_merge`, which is
    [splits, all_tokens, heads, VALUE_SIZE + TRAILER].

    Most tensors are fields of `layout`'s `Cache`, `Batch` and `Mask`. A request aims for `wanted` splits of at least
    `shortest` keys. SIZE is the head size of q and k. GROUP heads share a KV head, and with PACKED, q is [KV_HEADS,
    all_tokens, GROUP, SIZE]. LOCAL is "window", "chunk" or None, and `reach` is its length. CAP is the soft cap, DOT
    allows `tl.dot`, and `k_inverse` is 1 / k_scale. With HOLD, the queries stay in registers. `plans` explains the
    tiles.

    `cache` explains MANTISSA and PREFETCH, and LOAD and NEW_LOAD: how cached and new keys are loaded. With
    UNMASKED_LOOP, the tiles that need no mask get a loop of their own. Tiles of cached keys begin at multiples of KEYS,
    so a row's sums do not depend on which other rows share its program.
    """
    DTYPE: tl.constexpr = q.dtype.element_ty
    VALUES: tl.constexpr = PIECES * PIECE
    CACHED_PART: tl.constexpr = PART // 2 if LOAD == "pairs" else PART
    NEW_Q_LOAD: tl.constexpr = "gather" if LOAD == "gather" else NEW_LOAD  # how q is loaded to meet the new keys
    BLOCK_STORES: tl.constexpr = NEW_Q_LOAD == "block"
    LINE: tl.constexpr = 64 if MANTISSA else 32  # the KV cache's elements in 64 bytes
    RECORD: tl.constexpr = VALUE_SIZE + TRAILER
    K_STRIDE: tl.constexpr = KV_HEADS * SIZE
    V_STRIDE: tl.constexpr = KV_HEADS * (SIZE if LATENT else VALUE_SIZE)
    COLUMN_BLOCKS: tl.constexpr = (VALUE_SIZE + VALUES - 1) // VALUES
    HEAD_BLOCKS: tl.constexpr = (GROUP + HEADS - 1) // HEADS
    ACROSS: tl.constexpr = KV_HEADS * HEAD_BLOCKS * COLUMN_BLOCKS
    program, request = tl.program_id(0), tl.program_id(1)
    block, in_group = program % COLUMN_BLOCKS, program // COLUMN_BLOCKS % HEAD_BLOCKS * HEADS
    kv_head = program // (HEAD_BLOCKS * COLUMN_BLOCKS) % KV_HEADS
    first_head, heads = kv_head * GROUP + in_group, tl.minimum(GROUP - in_group, HEADS)
    first_token = (tl.num_programs(0) - 1 - program) // ACROSS * TOKENS  # the tokens with the most keys run first
    if starts is None:
        first, count = request.to(tl.int64), 1
    else:
        first = tl.load(starts + request).to(tl.int64)
        count = (tl.load(starts + request + 1) - first).to(tl.int32)
        if first_token >= count:
            return
    tokens = tl.minimum(count - first_token, TOKENS)
    prefix = request * 0 if table is None else tl.load(cached + request).to(tl.int32)

    # These rows see no key outside [low, high). Unless LOCAL, they all see the keys in [low, unmasked_end).
    low, unmasked_end, high = prefix * 0, prefix + count, prefix + count
    tokens_end = prefix + first_token + tokens
    if allowed is not None:
        unmasked_end = prefix
    elif CAUSAL:
        unmasked_end, high = prefix + first_token + 1, tokens_end
    elif LOCAL == "window":
        high = tl.minimum(high, tokens_end + reach - 1)
    if LOCAL is not None:
        low = _earliest(prefix if positions is not None else prefix + first_token, reach, LOCAL)

    split, splits, used = 0, 1, 1  # `splits` were launched, and this request fills `used` of them, `length` keys each
    if table is not None:
        split, splits = tl.program_id(2), tl.num_programs(2)
        begin, end = low // KEYS * KEYS, high if k is None else prefix
        span = tl.maximum(end - begin, 1)
        length = tl.maximum((span + splits - 1) // splits, tl.minimum((span + wanted - 1) // wanted, LONG_SPLIT))
        length = (tl.maximum(length, shortest) + KEYS - 1) // KEYS * KEYS
        used = (span + length - 1) // length
        if split >= used:
            return
        begin += split * length
        end = tl.where(low < end, tl.minimum(begin + length, end), begin)
        table += tl.load(firsts + request)
        if LOAD != "gather":  # each tile's slot is looked up a step ahead
            next_slot = slots_of(table, mapping, tl.maximum(begin, low))
        keys += kv_head * SIZE
        values += kv_head * (SIZE if LATENT else VALUE_SIZE)
    if k is not None:
        k += first * k_stride + kv_head * SIZE
        v += first * v_stride + kv_head * VALUE_SIZE

    if PACKED:
        q += (kv_head * all_tokens + first + first_token) * q_stride
    else:
        q += (first + first_token) * q_stride + first_head * SIZE
    unloaded = q, q_stride, heads, tokens
    queries = hold_queries(unloaded, SIZE, HEADS, ROWS, CACHED_PART, LOAD) if HOLD else unloaded
    row_max, row_sum = tl.full((ROWS,), INITIAL_MAX, tl.float32), tl.zeros((ROWS,), tl.float32)
    fetched = tl.zeros((KEYS,), tl.int32)
    acc = ()
    for _ in tl.static_range(PIECES):
        acc += (tl.zeros((ROWS, PIECE), tl.float32),)  # type: ignore[assignment]

    # Stages 0 and 1 walk the cached keys, 2 and 3 the new ones. The odd ones apply masks.
    for STAGE in tl.static_range(2 if table is None else 0, 2 if k is None else 4):
        if STAGE == 2:
            begin = prefix + tl.maximum(low - prefix, 0) // NEW_KEYS * NEW_KEYS
            end = tl.where(split == used - 1, high, begin)
            if HOLD and LOAD == "pairs":
                # New keys need the columns in order. The added zero stops the compiler from keeping the first load.
                queries = hold_queries(
                    (q + tl.minimum(end, 0), q_stride, heads, tokens), SIZE, HEADS, ROWS, PART, NEW_Q_LOAD
                )
            if NEW_LOAD == "tma":
                k_tiles = tl.make_tensor_descriptor(k, [count, SIZE], [k_stride, 1], [NEW_KEYS, PART])
                v_tiles = tl.make_tensor_descriptor(v, [count, VALUE_SIZE], [v_stride, 1], [NEW_KEYS, PIECE])
        if UNMASKED_LOOP or STAGE % 2:
            stop = end
            if STAGE % 2 == 0:
                stop = begin + tl.maximum(tl.minimum(unmasked_end, end) - begin, 0) // KEYS * KEYS
            factor = scale * k_scale if MANTISSA and STAGE < 2 else scale
            for start in range(begin, stop, KEYS if STAGE < 2 else NEW_KEYS):
                at = start + tl.arange(0, KEYS if STAGE < 2 else NEW_KEYS)
                # A key outside the range gets no weight. Its index is clamped, because its own slot may hold NaN.
                clamped = at
                if STAGE % 2:
                    clamped = tl.minimum(at if LOCAL is None else tl.maximum(at, low), stop - 1)
                if STAGE < 2 and LOAD == "gather":
                    slot = slots_of(table, mapping, clamped)
                    k_source: tl.tuple = (keys + slot * K_STRIDE,)
                    v_source: tl.tuple = (values + slot * V_STRIDE,)
                elif STAGE < 2:
                    # The tile lies within a page. Only its keys in [low, stop) are read, and the others are zero.
                    top = start if LOCAL is None else tl.maximum(start, low)
                    height = tl.minimum(start + KEYS, stop) - top if STAGE % 2 else KEYS
                    slot, next_slot = next_slot, slots_of(table, mapping, tl.minimum(start + KEYS, end - 1))
                    k_source = keys + slot * K_STRIDE, K_STRIDE, height, start - top
                    v_source = values + slot * V_STRIDE, V_STRIDE, height, start - top
                    if PREFETCH:
                        fetched ^= prefetch(k_source, 0, SIZE, SIZE, KEYS, LINE)
                        if not LATENT:
                            fetched ^= prefetch(v_source, block * VALUES, VALUES, VALUE_SIZE, KEYS, LINE)
                elif NEW_LOAD == "gather":
                    new_token = (clamped - prefix).to(tl.int64)
                    k_source, v_source = (k + new_token * k_stride,), (v + new_token * v_stride,)
                elif NEW_LOAD == "block":
                    k_source, v_source = (k, k_stride, count, start - prefix), (v, v_stride, count, start - prefix)
                else:
                    k_source, v_source = (k_tiles, start - prefix), (v_tiles, start - prefix)

                if STAGE < 2:
                    scores = scores_of(
                        queries, k_source, SIZE, HEADS, ROWS, KEYS, CACHED_PART, MANTISSA, LOAD, LOAD, HOLD, DOT
                    )
                else:
                    scores = scores_of(
                        queries, k_source, SIZE, HEADS, ROWS, NEW_KEYS, PART, 0, NEW_LOAD, NEW_Q_LOAD, HOLD, DOT
                    )
                log2_scale = factor * LOG2_E
                if CAP > 0:
                    scores, log2_scale = _tanh(scores * (factor / CAP), q.dtype.element_ty == tl.float32), CAP * LOG2_E

                if STAGE % 2:
                    token = first_token + tl.minimum(recompute_rows(start, ROWS) // HEADS, tokens - 1)
                    position = prefix + token if positions is None else tl.load(positions + first + token).to(tl.int32)
                    visible = (at < stop)[None, :]
                    if STAGE == 3 or k is None:
                        if allowed is not None:
                            place = tl.load(mask_starts + request) + token.to(tl.int64) * (prefix + count)
                            new = visible & (at >= prefix)[None, :]
                            visible = visible & (tl.load(allowed + place[:, None] + at[None, :], new, 1) != 0)
                        elif CAUSAL:
                            visible = visible & ((at - prefix)[None, :] <= token[:, None])
                        if positions is not None:
                            new_position = tl.load(positions + first + tl.maximum(clamped - prefix, 0)).to(tl.int32)
                            at = tl.where(at < prefix, at, new_position)
                    if LOCAL == "window" and positions is None:  # the same as below, with fewer values for each row
                        visible = visible & ((at - prefix + reach)[None, :] > token[:, None])
                    elif LOCAL is not None:
                        visible = visible & (at[None, :] >= _earliest(position, reach, LOCAL)[:, None])
                    if LOCAL == "window" and not CAUSAL:
                        visible = visible & (at[None, :] < position[:, None] + reach)
                    scores = tl.where(visible, scores, float("-inf"))

                new_max = tl.maximum(row_max, tl.max(scores, 1) * log2_scale)
                rescale, weights = tl.exp2(row_max - new_max), tl.exp2(scores * log2_scale - new_max[:, None])
                row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 1)
                if STAGE < 2:
                    acc = add_values(acc, rescale, weights, v_source, block, DTYPE, VALUE_SIZE, MANTISSA, LOAD, DOT)
                else:
                    acc = add_values(acc, rescale, weights, v_source, block, DTYPE, VALUE_SIZE, 0, NEW_LOAD, DOT)
            begin = stop
        if STAGE == 1 and MANTISSA:
            acc = scaled(acc, v_scale)

    # A prefill on NVIDIA takes the plain range. LLVM vectorises the recomputed one, along with the page table's
    # offsets, and the loop over cached keys then needs a register for each offset and spills more.
    row = tl.arange(0, ROWS) if NEW_LOAD == "tma" else recompute_rows(end, ROWS)
    if PREFETCH:  # this never stores, but without it the compiler would drop the loads
        tl.store(partial + tl.arange(0, KEYS), fetched.to(tl.float32), end < 0)
    if sinks is not None:
        sink = tl.load(sinks + first_head + tl.minimum(row % HEADS, heads - 1))
        sink = tl.where(split == 0, sink.to(tl.float32) * LOG2_E, INITIAL_MAX)
        new_max = tl.maximum(row_max, sink)
        sink_rescale = tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * sink_rescale + tl.exp2(sink - new_max)
        acc = scaled(acc, sink_rescale[:, None])
    out_row = (first + first_token) * (KV_HEADS * GROUP) + first_head
    if used == 1:
        rows = out + out_row * VALUE_SIZE, KV_HEADS * GROUP * VALUE_SIZE, heads, tokens
        factors = (1 / tl.where(row_sum == 0, 1.0, row_sum))[:, None]  # a row of padding may see no key
        for P in tl.static_range(PIECES):
            column = block * VALUES + P * PIECE
            store_results(rows, row, column, acc[P] * factors, VALUE_SIZE, VALUE_SIZE, HEADS, BLOCK_STORES)
    if table is not None:
        partial += (tl.program_id(2).to(tl.int64) * all_tokens * (KV_HEADS * GROUP) + out_row) * RECORD
        records = partial, KV_HEADS * GROUP * RECORD, heads, tokens
        if used > 1:
            for P in tl.static_range(PIECES):
                store_results(records, row, block * VALUES + P * PIECE, acc[P], VALUE_SIZE, RECORD, HEADS, BLOCK_STORES)
        if (splits > 1) & (block == 0):
            field = tl.arange(0, TRAILER)[None, :]
            trailer = tl.where(
                field == 0, row_max[:, None], tl.where(field == 1, row_sum[:, None], (splits - used) * 1.0)
            )
            store_results(records, row, VALUE_SIZE, trailer, RECORD, RECORD, HEADS, BLOCK_STORES)

    if slots is not None:  # noqa: SIM102
        if (split == 0) & (in_group == 0) & (block == 0):
            target = tl.load(slots + request).to(tl.int64)
            if mapping is not None:
                target = tl.load(mapping + target)
            for part in tl.static_range(0, SIZE if SIZE > VALUE_SIZE else VALUE_SIZE, PIECE):
                lane = part + tl.arange(0, PIECE)
                store_tile(keys + target * (KV_HEADS * SIZE) + lane, k + lane, lane < SIZE, k_inverse, MANTISSA)
                if not LATENT:
                    v_target = values + target * (KV_HEADS * VALUE_SIZE) + lane
                    store_tile(v_target, v + lane, lane < VALUE_SIZE, v_inverse, MANTISSA)


@kernel
def paged_merge(
    partial: tl.tensor,
    out: tl.tensor,
    splits: tl.int32,
    VALUE_SIZE: tl.constexpr,
    AT_ONCE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Adds up a row's splits, each rescaled to their common maximum, and divides by the softmax denominator.

    A program owns COLUMNS columns of one row. It loads AT_ONCE splits at a time.
    """
    row = tl.program_id(0).to(tl.int64)
    partial += row * (VALUE_SIZE + TRAILER)
    used = splits - tl.load(partial + VALUE_SIZE + 2).to(tl.int32)  # see TRAILER
    if used == 1:  # `paged_attention` has written `out`
        return
    first_column = tl.program_id(1) * COLUMNS
    top, total, acc = tl.full((), INITIAL_MAX, tl.float32), 0.0, tl.zeros((COLUMNS,), tl.float32)
    for first in range(0, used, AT_ONCE):
        split = first + tl.arange(0, AT_ONCE)
        records = partial + tl.minimum(split, used - 1).to(tl.int64) * tl.num_programs(0) * (VALUE_SIZE + TRAILER)
        tile = gather(records, first_column, VALUE_SIZE, COLUMNS)
        maxima, sums = tl.load(records[:, None] + VALUE_SIZE), tl.load(records[:, None] + VALUE_SIZE + 1)
        new_top = tl.maximum(top, tl.max(maxima))
        rescale, weights = tl.exp2(top - new_top), tl.where(split[:, None] < used, tl.exp2(maxima - new_top), 0.0)
        top, total, acc = new_top, total * rescale + tl.sum(sums * weights), acc * rescale + tl.sum(tile * weights, 0)
    column = first_column + tl.arange(0, COLUMNS)
    tl.store(out + row * VALUE_SIZE + column, (acc / total).to(out.dtype.element_ty), column < VALUE_SIZE)
