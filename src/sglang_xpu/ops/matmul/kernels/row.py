"""Multiplies one row of inputs by some rows of a weight (a GEMV), without `tl.dot`.

Here a *span* is one thread's share of a row: half of each block in `Decoder.period` columns, so that it loads 16 bytes
at a time. That is 8 columns from each of those slices. Span s is half s & 1 of period s >> 1. The scales are applied to
sums, and never to single weights.
"""

import triton
import triton.language as tl

from sglang_xpu.ops.matmul.kernels.tables import (
    add_group,
    finish,
    load_entries,
    look_up,
    plane_width,
    with_looked_up_pairs,
)


@triton.jit
def _slice_codes(
    tensors: tl.tuple,
    rows: tl.tensor,
    span: tl.tensor,
    wanted: tl.tensor,
    columns: tl.tensor,
    CODEC: tl.constexpr,
    SLICE: tl.constexpr,
) -> tl.tensor:
    """Returns the spans' codes in one slice, as int32 [spans, outputs, 4] with a code in each half.

    The slices of a block repeat each other's loads, which the compiler merges.
    """
    PLANES: tl.constexpr = len(CODEC.planes)
    codes = tl.zeros((rows.shape[0], rows.shape[1], 4), tl.int32)
    for PLANE in tl.static_range(PLANES - 1, -1, -1):
        bits = _plane_codes(tensors[PLANE], rows, span, wanted, columns, CODEC.planes[PLANE], CODEC.period, SLICE)
        codes = codes << CODEC.planes[PLANE] | bits
    return codes


@triton.jit
def _plane_codes(
    plane: tl.tensor,
    rows: tl.tensor,
    span: tl.tensor,
    wanted: tl.tensor,
    columns: tl.tensor,
    BITS: tl.constexpr,
    PERIOD: tl.constexpr,
    SLICE: tl.constexpr,
) -> tl.tensor:
    # `width` counts blocks, and `first` counts int32s, of which a block has 8.
    width, block = plane_width(columns, BITS) // 16, (span >> 1) * (PERIOD * BITS // 256) + SLICE * BITS // 16
    if PERIOD * BITS > 256:
        wanted = wanted & (block < width)[:, None]
    first = rows * (width * 8) + (block * 8 + (span & 1) * 4)[:, None]
    places = plane.to(tl.pointer_type(tl.int32)) + first[:, :, None] + tl.arange(0, 4)[None, None, :]
    return tl.load(places, wanted[:, :, None], 0) >> SLICE * BITS % 16 & ((1 << BITS) - 1) * 0x10001


@triton.jit
def row_matmul(
    x: tl.tensor,
    tensors: tl.tuple,
    order: tl.tensor,
    bias: tl.tensor,
    routes: tl.tensor,
    routing_weights: tl.tensor,
    n: tl.tensor,
    real: tl.tensor,
    experts: tl.tensor,
    outputs: tl.tensor,
    columns: tl.tensor,
    inputs: tl.tensor,
    CODEC: tl.constexpr,
    CHOICES: tl.constexpr,
    SPANS: tl.constexpr,
) -> tl.tensor:
    """Returns the outputs with the indices `n`, masked by `real`, in float32. It reads SPANS spans at a time.

    `routes` holds the ids of CHOICES experts, and an id outside [0, experts) adds nothing. Each has its own row of x,
    and the result is their weighted sum. Their spans are treated as one long row, so short rows keep all threads busy.
    """
    OUTPUTS: tl.constexpr = n.shape[0]
    PERIOD: tl.constexpr = CODEC.period
    GROUP: tl.constexpr = PERIOD if CODEC.group == 0 or CODEC.group > PERIOD else CODEC.group
    spans = (columns + PERIOD - 1) // PERIOD * 2
    total = tl.zeros((SPANS, OUTPUTS), tl.float32)
    for first in range(0, CHOICES * spans, SPANS):
        span = first + tl.arange(0, SPANS)
        live, choice, expert = span < CHOICES * spans, span * 0, tl.zeros((SPANS,), tl.int64)
        if CHOICES > 1:
            choice = tl.minimum(span // spans, CHOICES - 1)
            span -= choice * spans
        if routes is not None:
            expert += tl.load(routes + choice if CHOICES > 1 else routes)
            live = live & (expert >= 0) & (expert < experts)
        wanted, rows = live[:, None] & real[None, :], (expert * outputs)[:, None] + n[None, :]

        of_spans = tl.zeros((SPANS, OUTPUTS), tl.float32)
        for SLICE in tl.static_range(PERIOD // 16):
            start = (span >> 1) * PERIOD + 16 * SLICE + (span & 1) * 8
            column, inside = start[:, None] + tl.arange(0, 8)[None, :], live & (start < columns)
            if 16 * SLICE % GROUP == 0:
                mask = inside[:, None] & real[None, :]
                entries = load_entries(
                    tensors, expert[:, None], n[None, :], start[:, None], mask, outputs, columns, CODEC
                )
            before, after, offset = 1.0, 1.0, 0.0  # see `Decoder.numbers`
            if CODEC.numbers is None:
                places = tensors[0] + rows[:, :, None] * columns + column[:, None, :]
                values = tl.load(places, (inside[:, None] & real[None, :])[:, :, None], 0.0).to(tl.float32)
            else:
                codes = _slice_codes(tensors, rows, span, wanted, columns, CODEC, SLICE)
                if CODEC.word is not None:
                    existing, quarter = tl.where(live, expert, 0)[:, None], (span & 1)[:, None] * 2
                    left = look_up(tensors, existing, entries, quarter, CODEC)
                    right = look_up(tensors, existing, entries, quarter + 1, CODEC)
                    codes = with_looked_up_pairs(codes, tl.join(left, right))
                values, before, after, offset = CODEC.numbers(codes, tl.float32)
                values = values.reshape(SPANS, OUTPUTS, 8)
            if order is None:
                column += (choice * columns)[:, None]
            else:
                column = tl.load(order + (expert * columns)[:, None] + column, inside[:, None], 0)
                column += (choice * inputs)[:, None]
            xs = tl.load(x + column, inside[:, None], 0.0).to(tl.float32)
            scaled = (xs.reshape(SPANS, 4, 2) * before).reshape(SPANS, 1, 8)
            of_slice = tl.sum(values * scaled, 2)
            if 16 * SLICE % GROUP == 0:
                sums, x_sums = of_slice, xs
            else:
                sums, x_sums = sums + of_slice, x_sums + xs
            if 16 * (SLICE + 1) % GROUP == 0:
                x_sum = tl.sum(x_sums, 1)[:, None]
                # The offset is a constant, so the compiler keeps one side, and adds up x only if it must.
                sums = tl.where(offset == 0, sums * after, sums * after + x_sum * -offset)
                of_spans = add_group(of_spans, sums, x_sum, entries, CODEC)

        if routes is not None:
            first_span = (span == 0)[:, None]
            of_spans = finish(
                of_spans, tensors, bias, expert[:, None], n[None, :], wanted, first_span, outputs, columns, CODEC
            )
        if routing_weights is not None:
            of_spans *= tl.load(routing_weights + choice, live, 0.0)[:, None]
        total += of_spans
    sums = tl.sum(total, 0)
    if routes is None:
        sums = finish(sums, tensors, bias, 0, n, real, real, outputs, columns, CODEC)
    return sums
