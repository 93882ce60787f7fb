"""Rope in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from sglang_xpu.device import planned
from sglang_xpu.ops.core.launch import Binding, kernel
from sglang_xpu.ops.core.tiles import Tiles, cdiv, next_power_of_2

TILES = Tiles(
    "rope",
    {"ELEMENTS": 1024, "num_warps": 8},
    space={"ELEMENTS": (256, 512, 1024, 2048), "num_warps": (2, 4, 8, 16)},
    cuda={"num_warps": 4},
)


@triton.jit
def _turn(
    x: tl.tensor,
    positions: tl.tensor,
    cache: tl.tensor,
    tokens: tl.tensor,
    program: tl.tensor,
    HEADS: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    PAIRS: tl.constexpr,
    NEOX: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = program.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token, pair = row // HEADS, tl.arange(0, COLUMNS)[None, :]
    inside = (token < tokens) & (pair < PAIRS)
    angle = cache + tl.load(positions + token, token < tokens, 0).to(tl.int64) * (2 * PAIRS) + pair
    cos = tl.load(angle, inside, 0.0).to(tl.float32)
    sin = tl.load(angle + PAIRS, inside, 0.0).to(tl.float32)
    first_at = x + token * TOKEN_STRIDE + row % HEADS * HEAD_STRIDE + pair * (1 if NEOX else 2)
    second_at = first_at + (PAIRS if NEOX else 1)
    first = tl.load(first_at, inside, 0.0).to(tl.float32)
    second = tl.load(second_at, inside, 0.0).to(tl.float32)
    tl.store(first_at, (first * cos - second * sin).to(x.dtype.element_ty), inside)
    tl.store(second_at, (second * cos + first * sin).to(x.dtype.element_ty), inside)


@kernel
def rotate_qk(
    q: tl.tensor,
    k: tl.tensor,
    positions: tl.tensor,
    cache: tl.tensor,
    tokens: tl.int32,
    q_programs: tl.int32,
    Q_HEADS: tl.constexpr,
    Q_TOKEN: tl.constexpr,
    Q_HEAD: tl.constexpr,
    K_HEADS: tl.constexpr,
    K_TOKEN: tl.constexpr,
    K_HEAD: tl.constexpr,
    PAIRS: tl.constexpr,
    NEOX: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Turns each pair (a, b) of a head to (a cos - b sin, b cos + a sin), in place.

    cache is [positions, cos | sin]. Pair i is (i, i + PAIRS) if NEOX, else (2i, 2i + 1); the rest of a head is not
    touched. A program owns ROWS heads of q or of k. Q_TOKEN, Q_HEAD, K_TOKEN and K_HEAD are strides.
    """
    program = tl.program_id(0)
    if program < q_programs:
        _turn(q, positions, cache, tokens, program, Q_HEADS, Q_TOKEN, Q_HEAD, PAIRS, NEOX, ROWS, COLUMNS)
    else:
        _turn(k, positions, cache, tokens, program - q_programs, K_HEADS, K_TOKEN, K_HEAD, PAIRS, NEOX, ROWS, COLUMNS)


Layout = tuple[int, ...]  # the shape without the tokens, then the strides


def _heads(name: str, layout: Layout, head_size: int) -> dict[str, int]:
    if layout[-1] != 1:
        raise ValueError(f"A head of {name.lower()} must be contiguous, but its stride is {layout[-1]}.")
    if len(layout) == 3:
        return {f"{name}_HEADS": layout[0] // head_size, f"{name}_TOKEN": layout[1], f"{name}_HEAD": head_size}
    return {f"{name}_HEADS": layout[0], f"{name}_TOKEN": layout[2], f"{name}_HEAD": layout[3]}


@planned
def _plan(q: Layout, k: Layout, head_size: int, rotary: int, neox: bool) -> tuple[Binding, int, int, int]:
    tiles, columns = TILES.pick(), next_power_of_2(rotary // 2)
    rows = max(tiles.pop("ELEMENTS") // columns, 1)
    heads = _heads("Q", q, head_size) | _heads("K", k, head_size)
    launch = rotate_qk.bind(PAIRS=rotary // 2, NEOX=neox, ROWS=rows, COLUMNS=columns, **heads, **tiles)
    return launch, rows, heads["Q_HEADS"], heads["K_HEADS"]


def rope(q: Tensor, k: Tensor, positions: Tensor, cache: Tensor, head_size: int, neox: bool) -> None:
    """Rotates q and k in place. Each is [tokens, heads, head_size] or [tokens, heads * head_size]."""
    layouts = (*q.shape[1:], *q.stride()), (*k.shape[1:], *k.stride())
    launch, rows, q_heads, k_heads = _plan(*layouts, head_size, cache.shape[1], neox)
    tokens = q.shape[0]
    q_programs = cdiv(tokens * q_heads, rows)
    grid = (q_programs + cdiv(tokens * k_heads, rows),)
    launch(grid, q, k, positions.contiguous(), cache.contiguous(), tokens, q_programs)
