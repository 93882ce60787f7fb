"""The decode step of a batch too small to fill the device with a program for each key head.

The first launch gives each program a few rows of a state. They all read the convolution's history and none sees a whole
head, so a second launch moves the history on and norms the heads.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sglang_xpu.device import planned
from sglang_xpu.ops.conv.window import convolve
from sglang_xpu.ops.conv.window import sizes as conv_sizes
from sglang_xpu.ops.gdn.layout import pitch, sizes
from sglang_xpu.ops.gdn.rule import advance, gates, load, store, unit
from sglang_xpu.ops.launch import Binding, kernel
from sglang_xpu.ops.tiles import Tiles, cdiv, next_power_of_2

TILES = Tiles(
    "gdn.step:spread",
    {"ROWS": 16, "num_warps": 8, "finish_warps": 4, "BYTAP": False},
    {"ROWS": (4, 8, 16, 32), "num_warps": (1, 2, 4, 8), "finish_warps": (1, 2, 4, 8)},
    cuda={"ROWS": 8, "num_warps": 1},
)


@triton.jit
def _mixed(
    x: tl.tensor,
    history: tl.tensor,
    weight: tl.tensor,
    channel: tl.tensor,
    inside: tl.tensor,
    real: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    BYTAP: tl.constexpr,
) -> tl.tensor:
    if BYTAP:
        y = load(x + channel, inside) * load(weight + channel * WIDTH + (WIDTH - 1), inside)
        for tap in tl.static_range(WIDTH - 1):
            y += load(history + channel * (WIDTH - 1) + tap, inside & real) * load(
                weight + channel * WIDTH + tap, inside
            )
    else:
        y, _ = convolve(x, history, weight, channel, inside, real, WIDTH, TAPS)
    return y * tl.sigmoid(y)


@kernel
def gdn_spread(
    qkvz: tl.tensor,
    ba: tl.tensor,
    conv_pool: tl.tensor,
    conv_weight: tl.tensor,
    log_rate: tl.tensor,
    bias: tl.tensor,
    pool: tl.tensor,
    slots: tl.tensor,
    raw: tl.tensor,
    qkvz_pitch: tl.tensor,
    conv_pitch: tl.tensor,
    pool_pitch: tl.tensor,
    ba_pitch: tl.int64,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    BYTAP: tl.constexpr,
) -> None:
    """raw = delta_rule(silu(conv(q | k | v))). A program owns ROWS rows of one head's state."""
    HEADS: tl.constexpr = KEY_HEADS * GROUP
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    head, token = tl.program_id(1), tl.program_id(2).to(tl.int64)
    slot, value, in_value = tl.load(slots + token).to(tl.int64), head * VALUE_SIZE + row, row < VALUE_SIZE
    ba += token * ba_pitch + head
    g, strength = gates(load(ba + HEADS, True), load(ba, True), load(log_rate + head, True), load(bias + head, True))
    real, x, history = slot >= 0, qkvz + token * qkvz_pitch, conv_pool + slot * conv_pitch
    key, in_key = head // GROUP * KEY_SIZE + column, column < KEY_SIZE
    tile, inside = pool + slot * pool_pitch + (value[:, None] * KEY_SIZE + column), in_value[:, None] & in_key & real
    state = load(tile, inside)
    q = _mixed(x, history, conv_weight, key, in_key, real, WIDTH, TAPS, BYTAP)
    k = _mixed(x, history, conv_weight, KEY_HEADS * KEY_SIZE + key, in_key, real, WIDTH, TAPS, BYTAP)
    v = _mixed(x, history, conv_weight, 2 * KEY_HEADS * KEY_SIZE + value, in_value, real, WIDTH, TAPS, BYTAP)
    state, result = advance(state, unit(q) * KEY_SIZE**-0.5, unit(k), v, g, strength)
    store(tile, state, inside)
    store(raw + token * (HEADS * VALUE_SIZE) + value, result, in_value)


@kernel
def gdn_finish(
    qkvz: tl.tensor,
    conv_pool: tl.tensor,
    norm_weight: tl.tensor,
    slots: tl.tensor,
    raw: tl.tensor,
    out: tl.tensor,
    qkvz_pitch: tl.tensor,
    conv_pitch: tl.tensor,
    eps: tl.float32,
    HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """HEADS programs each give a head's out = rms_norm(raw) * silu(z). The rest each shift VALUES channels."""
    job, token, offset = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.arange(0, VALUES)
    x = qkvz + token * qkvz_pitch
    if job < HEADS:
        value, inside = job * VALUE_SIZE + offset, offset < VALUE_SIZE
        result, z = load(raw + token * (HEADS * VALUE_SIZE) + value, inside), load(x + CHANNELS + value, inside)
        gain = load(norm_weight + offset, inside) * z * tl.sigmoid(z)
        normed = result * tl.rsqrt(tl.sum(result * result) / VALUE_SIZE + eps)
        store(out + token * (HEADS * VALUE_SIZE) + value, normed * gain, inside)
    else:
        slot, channel = tl.load(slots + token).to(tl.int64), (job - HEADS) * VALUES + offset
        history, keep = conv_pool + slot * conv_pitch + channel * (WIDTH - 1), (channel < CHANNELS) & (slot >= 0)
        tap = tl.arange(0, TAPS)[None, :]
        later = load(history[:, None] + tap + 1, keep[:, None] & (tap < WIDTH - 2))
        later = tl.where(tap == WIDTH - 2, load(x + channel, keep)[:, None], later)
        tl.debug_barrier()
        store(history[:, None] + tap, later, keep[:, None] & (tap < WIDTH - 1))


@planned
def _plan(key_heads: int, state: tuple[int, ...], weight: tuple[int, int]) -> tuple[Binding, int, Binding, int]:
    """Each launch, and the programs across its grid."""
    (heads, value_size, _), tiles, conv = state, TILES.pick(), conv_sizes(weight, (weight[1], 1))
    values, warps = next_power_of_2(value_size), tiles.pop("finish_warps")
    finish = gdn_finish.bind(
        HEADS=heads, VALUE_SIZE=value_size, CHANNELS=weight[0], VALUES=values, num_warps=warps, **conv
    )
    spread = gdn_spread.bind(**sizes(key_heads, *state), **conv, **tiles)
    return spread, cdiv(value_size, tiles["ROWS"]), finish, heads + cdiv(weight[0], values)


def step(
    qkvz: Tensor,
    ba: Tensor,
    conv_pool: Tensor,
    conv_weight: Tensor,
    log_rate: Tensor,
    bias: Tensor,
    norm_weight: Tensor,
    pool: Tensor,
    slots: Tensor,
    out: Tensor,
    eps: float,
    key_heads: int,
) -> None:
    spread, blocks, finish, jobs = _plan(key_heads, pool.shape[1:], conv_weight.shape)
    raw, pitches = torch.empty_like(out, dtype=torch.float32), (pitch(qkvz), conv_pool.stride(0))
    tensors = qkvz, ba, conv_pool, conv_weight, log_rate, bias, pool, slots, raw
    spread((blocks, pool.shape[1], len(out)), *tensors, *pitches, pool.stride(0), pitch(ba))
    finish((jobs, len(out)), qkvz, conv_pool, norm_weight, slots, raw, out, *pitches, eps)
