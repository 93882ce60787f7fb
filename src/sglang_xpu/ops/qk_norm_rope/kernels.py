"""The per-head RMS norm and rope in one Triton launch."""

import triton
import triton.language as tl
from torch import Tensor

from sglang_xpu.device import planned
from sglang_xpu.ops.core.launch import Binding, kernel
from sglang_xpu.ops.core.tiles import Tiles, cdiv, next_power_of_2

TILES = Tiles(
    "qk_norm_rope",
    {"ELEMENTS": 1024, "num_warps": 8},
    space={"ELEMENTS": (512, 1024, 2048), "num_warps": (4, 8, 16)},
    cuda={"ELEMENTS": 2048, "num_warps": 4},
)


@triton.jit
def _norm_and_turn(
    x: tl.tensor,
    weight: tl.tensor,
    positions: tl.tensor,
    cache: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    program: tl.tensor,
    HEADS: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    NEOX: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = program.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token, pair = row // HEADS, tl.arange(0, COLUMNS)[None, :]
    # What rope leaves alone is paired off too, and turned by an angle of zero.
    if NEOX:
        first_column = tl.where(pair < PAIRS, pair, pair + PAIRS) if 2 * PAIRS < SIZE else pair
        second_column = tl.where(pair < PAIRS, pair + PAIRS, pair + SIZE // 2) if 2 * PAIRS < SIZE else pair + PAIRS
    else:
        first_column, second_column = 2 * pair, 2 * pair + 1
    head, inside = x + token * TOKEN_STRIDE + row % HEADS * HEAD_STRIDE, (token < tokens) & (pair < SIZE // 2)
    first = tl.load(head + first_column, inside, 0.0).to(tl.float32)
    second = tl.load(head + second_column, inside, 0.0).to(tl.float32)
    factor = tl.rsqrt(tl.sum(first * first + second * second, 1) / SIZE + eps)[:, None]
    first *= factor * tl.load(weight + first_column, pair < SIZE // 2, 0.0).to(tl.float32)
    second *= factor * tl.load(weight + second_column, pair < SIZE // 2, 0.0).to(tl.float32)
    angle = cache + tl.load(positions + token, token < tokens, 0).to(tl.int64) * (2 * PAIRS) + pair
    cos = tl.load(angle, inside & (pair < PAIRS), 1.0).to(tl.float32)
    sin = tl.load(angle + PAIRS, inside & (pair < PAIRS), 0.0).to(tl.float32)
    tl.store(head + first_column, (first * cos - second * sin).to(x.dtype.element_ty), inside)
    tl.store(head + second_column, (second * cos + first * sin).to(x.dtype.element_ty), inside)


@kernel
def norm_rotate_qk(
    q: tl.tensor,
    k: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    positions: tl.tensor,
    cache: tl.tensor,
    tokens: tl.int32,
    eps: tl.float32,
    Q_HEADS: tl.constexpr,
    Q_TOKEN: tl.constexpr,
    Q_HEAD: tl.constexpr,
    K_HEADS: tl.constexpr,
    K_TOKEN: tl.constexpr,
    K_HEAD: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    NEOX: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """head = rope(weight * head / sqrt(mean(head^2) + eps)), in place, with nothing rounded between the two.

    q and k are [tokens, heads, SIZE], with the strides *_TOKEN and *_HEAD. cache is [positions, cos | sin] for the
    first PAIRS pairs. A program owns ROWS heads of q or of k.
    """
    program, q_programs = tl.program_id(0), tl.cdiv(tokens * Q_HEADS, ROWS)
    if program < q_programs:
        _norm_and_turn(
            q, q_weight, positions, cache, tokens, eps, program,
            Q_HEADS, Q_TOKEN, Q_HEAD, SIZE, PAIRS, NEOX, ROWS, COLUMNS,
        )  # fmt: skip
    else:
        _norm_and_turn(
            k, k_weight, positions, cache, tokens, eps, program - q_programs,
            K_HEADS, K_TOKEN, K_HEAD, SIZE, PAIRS, NEOX, ROWS, COLUMNS,
        )  # fmt: skip


Layout = tuple[int, ...]  # the heads, then the strides


@planned
def _plan(q: Layout, k: Layout, size: int, rotary: int, neox: bool) -> Binding:
    if (q[3], k[3], size % 2) != (1, 1, 0):
        raise ValueError(f"A head must be contiguous and of even size, not {size} with strides {q[3]} and {k[3]}.")
    tiles, columns = TILES.pick(), next_power_of_2(size // 2)
    tiles |= {"ROWS": max(tiles.pop("ELEMENTS") // (2 * columns), 1), "COLUMNS": columns}
    heads = {"Q_HEADS": q[0], "Q_TOKEN": q[1], "Q_HEAD": q[2], "K_HEADS": k[0], "K_TOKEN": k[1], "K_HEAD": k[2]}
    return norm_rotate_qk.bind(SIZE=size, PAIRS=rotary // 2, NEOX=neox, **heads, **tiles)


def qk_norm_rope(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, positions: Tensor, cache: Tensor, neox: bool, eps: float
) -> None:
    (tokens, q_heads, size), k_heads = q.shape, k.shape[1]
    launch = _plan((q_heads, *q.stride()), (k_heads, *k.stride()), size, cache.shape[1], neox)
    rows = launch.constants["ROWS"]
    grid = (cdiv(tokens * q_heads, rows) + cdiv(tokens * k_heads, rows),)
    launch(grid, q, k, q_weight, k_weight, positions.contiguous(), cache.contiguous(), tokens, eps)
