"""One row of inputs times some rows of weights, with no `tl.dot`.

No integer is converted: a code's bits are moved into a float32, which takes two or three instructions for a weight. The
zero and the scale are applied to the sum of a *span*, which is 16 bytes of one row.
"""

import triton
import triton.language as tl

# Moved bits of fp8 and fp4 stand for far too small a number. The inputs make up this much of it, and the sums the rest.
HEADSTART = tl.constexpr(2.0**60)


@triton.jit
def _four(x: tl.tensor) -> tuple[tl.tensor, ...]:
    even, odd = tl.split(x.reshape(x.shape[0], 4, 2, 2))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _eight(x: tl.tensor) -> tuple[tl.tensor, ...]:
    even, odd = tl.split(x.reshape(x.shape[0], 4, 4, 2))
    evens, odds = _four(even), _four(odd)
    return evens[0], odds[0], evens[1], odds[1], evens[2], odds[2], evens[3], odds[3]


@triton.jit
def _moved(words: tl.tensor, LEFT: tl.constexpr) -> tl.tensor:
    return words << LEFT if LEFT >= 0 else words >> -LEFT


@triton.jit
def _sums(
    words: tl.tensor, x: tl.tensor, nought: tl.tensor, CODE: tl.constexpr, ZERO: tl.constexpr, FINE: tl.constexpr
) -> tl.tensor:
    """[spans, outputs] from words [spans, outputs, 4] and x [spans, 4, codes in a word]. ZERO is int4's.

    `nought` is a zero that the compiler cannot see. With two constants, a mask and an `or` would be two instructions.
    """
    EACH: tl.constexpr = x.shape[2]
    if CODE == "fp8" or CODE == "mxfp4":
        x *= HEADSTART
    places = _four(x) if EACH == 4 else _eight(x)  # the inputs for each place in a word
    if CODE == "int8":
        words = words ^ -0x7F7F7F80
    total, excess = tl.zeros(words.shape, tl.float32), tl.zeros(places[0].shape, tl.float32)
    for PLACE in tl.static_range(EACH):
        if CODE == "int4" and (FINE or PLACE % 2):  # otherwise two codes share a shift, and the lower loses four bits
            bits = _moved(words, 19 - 4 * PLACE) & 0x780000 | (0x41800000 + nought)
            excess += (16.0 + ZERO) * places[PLACE]
        elif CODE == "int4":
            bits = _moved(words, 15 - 4 * PLACE) & 0x78000 | (0x43800000 + nought)
            excess += (256.0 + ZERO) * places[PLACE]
        elif CODE == "int8":
            bits = _moved(words, 15 - 8 * PLACE) & 0x7F8000 | (0x43800000 + nought)
            excess += 384.0 * places[PLACE]
        elif CODE == "fp8":
            bits = words << (24 - 8 * PLACE) >> 4 & -0x78100000
        else:
            bits = words << (28 - 4 * PLACE) >> 6 & -0x7E400000
        total += bits.to(tl.float32, bitcast=True) * places[PLACE][:, None, :]
    if CODE == "fp8" or CODE == "mxfp4":
        sums = tl.sum(total, 2) * (HEADSTART if CODE == "fp8" else HEADSTART * 64)
    else:
        sums = tl.sum(total, 2) - tl.sum(excess, 1)[:, None]
    return sums


@triton.jit
def row_product(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    order: tl.tensor,
    bias: tl.tensor,
    routes: tl.tensor,
    shares: tl.tensor,
    n: tl.tensor,
    real: tl.tensor,
    experts: tl.tensor,
    outputs: tl.tensor,
    units: tl.tensor,
    inputs: tl.tensor,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    UNIT: tl.constexpr,
    CHOICES: tl.constexpr,
    SPANS: tl.constexpr,
) -> tl.tensor:
    """The outputs `n`, where `real`, in float32. A weight has `units` x UNIT columns.

    With `routes`, it is the sum over CHOICES experts, each times its share and on its own row of `inputs` in x. Their
    spans are walked as one long row, so that short rows still keep every lane busy.
    """
    EACH: tl.constexpr = 8 if CODE == "int4" or CODE == "mxfp4" else 2 if CODE == "plain" else 4
    SPAN: tl.constexpr = 4 * EACH
    columns = units * UNIT
    spans, groups = (columns + SPAN - 1) // SPAN, (columns + GROUP - 1) // GROUP if GROUP else 1
    total = tl.zeros((SPANS, n.shape[0]), tl.float32)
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

        if CODE == "plain":
            column = span[:, None] * SPAN + tl.arange(0, SPAN)[None, :]
            values = tl.load(codes + rows[:, :, None] * columns + column[:, None, :], wanted[:, :, None], 0.0)
            xs = tl.load(x + (choice * columns)[:, None] + column, live[:, None], 0.0)
            sums = tl.sum(values.to(tl.float32) * xs.to(tl.float32)[:, None, :], 2)
        else:
            word = span[:, None] * 4 + tl.arange(0, 4)[None, :]
            column, inside = word[:, :, None] * EACH + tl.arange(0, EACH)[None, None, :], live[:, None]
            if UNIT < SPAN:
                inside = inside & (word * EACH < columns)
            places = codes.to(tl.pointer_type(tl.int32)) + rows[:, :, None] * (units * (UNIT // EACH))
            words = tl.load(places + word[:, None, :], inside[:, None, :] & real[None, :, None], 0)
            group = expert * groups + (span * SPAN // GROUP if GROUP else 0)
            at = group[:, None] * outputs + n[None, :]
            scale = tl.load(scales + at, wanted, 0)
            if order is None:
                column += (choice * columns)[:, None, None]
            else:
                column = tl.load(order + (expert * columns)[:, None, None] + column, inside[:, :, None], 0)
                column += (choice * inputs)[:, None, None]
            xs = tl.load(x + column, inside[:, :, None], 0.0).to(tl.float32)
            sums = _sums(words, xs, units >> 31, CODE, 8 if zeros is None else 0, x.dtype.element_ty == tl.float32)
            if zeros is not None:
                sums -= tl.load(zeros + at, wanted, 0).to(tl.float32) * tl.sum(tl.sum(xs, 2), 1)[:, None]
            if CODE == "mxfp4":
                scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
            sums *= scale.to(tl.float32)

        if bias is not None:
            sums += tl.load(bias + rows, wanted & (span == 0)[:, None], 0.0).to(tl.float32)
        if shares is not None:
            sums *= tl.load(shares + choice, live, 0.0)[:, None]
        total += sums
    return tl.sum(total, 0)
