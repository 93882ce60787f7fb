"""Small kernels that each have a fast form, and slow forms with one cause each."""

import torch
import triton.language as tl

from sglang_xpu.ops.core.launch import kernel


@kernel
def scaled_copy(x: tl.tensor, out: tl.tensor, tiles: tl.int32, STRIDE: tl.constexpr, ROUNDS: tl.constexpr):
    """One program takes `tiles` tiles of 1,024. It reads every STRIDE-th element, and works on each ROUNDS times."""
    for tile in range(tiles):
        at = (tl.program_id(0) * tiles + tile) * 1024 + tl.arange(0, 1024)
        values = tl.load(x + at * STRIDE)
        for _ in tl.static_range(ROUNDS):
            values = values * values + 0.5
        tl.store(out + at, values)


def copy(programs=4096, stride=1, rounds=1, size=1 << 22):
    out = torch.empty(size)
    scaled_copy((programs,), torch.empty(size * stride), out, size // 1024 // programs, STRIDE=stride, ROUNDS=rounds)
    return out


@kernel
def product(a: tl.tensor, b: tl.tensor, out: tl.tensor, DEPTH: tl.constexpr, GATHERED: tl.constexpr):
    """out = a @ b.T. One program owns 16 x 64 of it. A GATHERED b has the same values, but is read through pointers."""
    left, rows = tl.program_id(0) * 64, tl.num_programs(0) * 64
    a_tiles = tl.make_tensor_descriptor(a, [16, DEPTH], [DEPTH, 1], [16, 32])
    b_tiles = tl.make_tensor_descriptor(b, [rows, DEPTH], [DEPTH, 1], [64, 32])
    total = tl.zeros((16, 64), tl.float32)
    for start in range(0, DEPTH, 32):
        if GATHERED:
            tile = tl.load(b + (left + tl.arange(0, 64))[None, :] * DEPTH + (start + tl.arange(0, 32))[:, None])
        else:
            tile = b_tiles.load([left, start]).T
        total = tl.dot(a_tiles.load([0, start]), tile, total)
    tl.store(out + tl.arange(0, 16)[:, None] * rows + (left + tl.arange(0, 64))[None, :], total)


def matmul(gathered, outputs=10240, depth=4096):
    a, b = (torch.empty(rows, depth, dtype=torch.float16) for rows in (16, outputs))
    product((outputs // 64,), a, b, torch.empty(16, outputs), DEPTH=depth, GATHERED=gathered, num_warps=4)


@kernel
def row_sums(x: tl.tensor, lengths: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr):
    """One program adds up the first `lengths[row]` tiles of its row, and exits at once if there are none."""
    row = tl.program_id(0) + tl.program_id(1) * tl.num_programs(0)
    tiles = tl.load(lengths + row)
    if tiles > 0:
        total = tl.zeros((128,), tl.float32)
        for tile in range(tiles):
            total += tl.load(x + (row * WIDTH + tile) * 128 + tl.arange(0, 128))
        tl.store(out + row * 128 + tl.arange(0, 128), total)


def ragged_sums(lengths, width=64):
    """`lengths` has the shape of the grid, with its fastest axis last."""
    rows = lengths.numel()
    x, out = torch.empty(rows * width * 128), torch.empty(rows * 128)
    row_sums(tuple(reversed(lengths.shape)), x, lengths, out, WIDTH=width, num_warps=4)


@kernel
def repeat_rows(x: tl.tensor, out: tl.tensor, SHARERS: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, 128)
    tl.store(out + row * 128 + columns, tl.load(x + row // SHARERS * 128 + columns))


def shared_reads(sharers, rows=4096):
    repeat_rows((rows,), torch.empty(16 * rows, 128), torch.empty(rows, 128), SHARERS=sharers, num_warps=4)


@kernel
def fill(lengths: tl.tensor, value: tl.int32):
    tl.store(lengths + tl.program_id(0) * 64 + tl.arange(0, 64), value)


def sums_of_computed_lengths(tiles, rows=1024):
    lengths = torch.empty(rows, dtype=torch.int32)
    fill((rows // 64,), lengths, tiles, num_warps=1)
    ragged_sums(lengths)
