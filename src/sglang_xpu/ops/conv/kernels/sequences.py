"""The causal convolution in Triton: y[t, c] = silu(bias[c] + sum_i weight[c, i] x[t - WIDTH + 1 + i, c]).

x is [tokens, channels], with any stride between tokens. The pool is [slots, channels, WIDTH - 1], oldest token first,
and may differ from x in type.
"""

import triton
import triton.language as tl
from torch import Tensor

from sglang_xpu.device import planned
from sglang_xpu.ops.conv.kernels.window import activate, convolve, shift, sizes, slot_stride
from sglang_xpu.ops.core.launch import Binding, Kernel, kernel
from sglang_xpu.ops.core.rows import matrix
from sglang_xpu.ops.core.sequences import chunk_count, find_chunk, one_each
from sglang_xpu.ops.core.tiles import Tiles, cdiv

_SPACE = {"BLOCK": (64, 128, 256, 512), "num_warps": (2, 4, 8)}
DECODE = Tiles("conv.decode", {"BLOCK": 256, "num_warps": 4}, _SPACE)
PREFILL = Tiles(
    "conv.prefill",
    {"TOKENS": 8, "BLOCK": 128, "num_warps": 8},
    _SPACE | {"TOKENS": (8, 16, 32)},
    cuda={"BLOCK": 256, "num_warps": 4},
)


@kernel
def conv_decode(
    x: tl.tensor,
    pool: tl.tensor,
    slots: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    token_stride: tl.tensor,
    pitch: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One token for each sequence. A program owns BLOCK channels of one."""
    token, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot, inside = tl.load(slots + token).to(tl.int64), channel < CHANNELS
    history = pool + slot * pitch
    y, window = convolve(x + token * token_stride, history, weight, channel, inside, slot >= 0, WIDTH, TAPS)
    y = activate(y, bias, channel, inside, SILU)
    tl.store(out + token * CHANNELS + channel, y.to(out.dtype.element_ty), inside)
    tl.debug_barrier()
    shift(history, window, channel, inside & (slot >= 0), WIDTH, TAPS)


@triton.jit
def _at(x: tl.tensor, history: tl.tensor, position: tl.tensor, inside: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """A sequence's tokens by position. Any `history` points past its end, where the negative ones count back from."""
    values = tl.load(x + position.to(tl.int64) * stride, inside & (position >= 0), 0.0).to(tl.float32)
    if history is not None:
        values += tl.load(history + position, inside & (position < 0), 0.0).to(tl.float32)
    return values


@triton.jit
def _weighted(
    x: tl.tensor,
    history: tl.tensor,
    weight: tl.tensor,
    position: tl.tensor,
    live: tl.tensor,
    within: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    y = tl.zeros((position.shape[0], x.shape[1]), tl.float32)
    for tap in tl.static_range(WIDTH):
        weights = tl.load(weight + tap, within, 0.0).to(tl.float32)
        y += weights * _at(x, history, position + (tap - WIDTH + 1), live & within, stride)
    return y


@kernel
def conv_prefill(
    x: tl.tensor,
    pool: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    resumed: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    token_stride: tl.tensor,
    pitch: tl.tensor,
    sequences: tl.int32,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    SILU: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Packed sequences. A program owns TOKENS by BLOCK. Only a sequence's first reads the history, so it also saves."""
    tl.static_assert(TOKENS >= WIDTH - 1)
    sequence, first, length, offset = find_chunk(starts, sequences, tl.program_id(0), TOKENS)
    if offset >= length:
        return
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    position, slot = offset + tl.arange(0, TOKENS)[:, None], tl.load(slots + sequence).to(tl.int64)
    saves, within = (offset == 0) & (slot >= 0), channel < CHANNELS
    resumes = saves & (tl.load(resumed + sequence) != 0)
    x, out = x + first.to(tl.int64) * token_stride + channel, out + first.to(tl.int64) * CHANNELS + channel
    weight += channel * WIDTH
    # The few tokens that need the history get a small tile of their own: gathering it costs many registers.
    live = (position < length) & (position >= tl.where(resumes, WIDTH - 1, 0))
    y = activate(_weighted(x, None, weight, position, live, within, token_stride, WIDTH), bias, channel, within, SILU)
    tl.store(out + position.to(tl.int64) * CHANNELS, y.to(out.dtype.element_ty), live & within)
    if saves:
        early, history = tl.arange(0, TAPS)[:, None], pool + slot * pitch + (channel + 1) * (WIDTH - 1)
        back, kept = early - (WIDTH - 1), within & (early < WIDTH - 1)
        if resumes:
            due = early < tl.minimum(length, WIDTH - 1)
            head = _weighted(x, history, weight, early, due, within, token_stride, WIDTH)
            head = activate(head, bias, channel, within, SILU)
            tl.store(out + early * CHANNELS, head.to(out.dtype.element_ty), due & within)
        last = _at(x, history, length + back, kept & (resumes | (length + back >= 0)), token_stride)
        tl.debug_barrier()
        tl.store(history + back, last.to(pool.dtype.element_ty), kept)


@planned
def plan(kernel: Kernel, table: Tiles, shape: tuple[int, ...], strides: tuple[int, ...], silu: bool) -> Binding:
    return kernel.bind(CHANNELS=shape[0], SILU=silu, **sizes(shape, strides), **table.pick())


def decode(x: Tensor, pool: Tensor, slots: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
    launch, out = plan(conv_decode, DECODE, weight.shape, weight.stride(), silu), x.new_empty(x.shape)
    grid = len(x), cdiv(len(weight), launch.constants["BLOCK"])
    launch(grid, x, pool, one_each(slots, len(x)), weight, bias, out, matrix(x).stride(0), slot_stride(pool))
    return out


def prefill(
    x: Tensor,
    pool: Tensor,
    slots: Tensor,
    starts: Tensor,
    resumed: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu: bool,
) -> Tensor:
    """A sequence that is not `resumed` starts from zeros, whatever its slot holds."""
    launch, out = plan(conv_prefill, PREFILL, weight.shape, weight.stride(), silu), x.new_empty(x.shape)
    grid = chunk_count(len(x), len(slots), launch.constants["TOKENS"]), cdiv(len(weight), launch.constants["BLOCK"])
    tensors = x, pool, slots.contiguous(), starts, resumed, weight, bias, out
    launch(grid, *tensors, matrix(x).stride(0), slot_stride(pool), len(slots))
    return out
