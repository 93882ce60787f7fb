"""Holds the model against published timings, and fails if one of them beats its floor.

The timings are of plain 16-bit matmuls on a Data Center GPU Max 1100, from Intel's Triton repository. They date from
February 2025, so their Triton is close to the 3.3 that compiles these kernels. The kernels here have the same loads,
but their tiles are our guess at what the autotuner chose.
"""

import argparse
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from sglang_xpu.bench.tables import table
from sglang_xpu.ops.core.cases import Work
from sglang_xpu.ops.core.launch import kernel
from tools.cost import calls, operands
from tools.cost.hardware import MAX_1100


@kernel
def block_matmul(
    a: tl.tensor, b: tl.tensor, c: tl.tensor,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, A_STRIDES: tl.constexpr, B_STRIDES: tl.constexpr,
) -> None:  # fmt: skip
    """c = a @ b, through block pointers. One program owns 256 x 256 of c."""
    top, left = tl.program_id(0) * 256, tl.program_id(1) * 256
    a_tile = tl.make_block_ptr(a, (M, K), (A_STRIDES[0], A_STRIDES[1]), (top, 0), (256, 32), (1, 0))
    b_tile = tl.make_block_ptr(b, (K, N), (B_STRIDES[0], B_STRIDES[1]), (0, left), (32, 256), (1, 0))
    total = tl.zeros((256, 256), tl.float32)
    for _ in range(0, K, 32):
        total = tl.dot(tl.load(a_tile, boundary_check=(0, 1)), tl.load(b_tile, boundary_check=(0, 1)), total)
        a_tile, b_tile = tl.advance(a_tile, (0, 32)), tl.advance(b_tile, (32, 0))
    c_tile = tl.make_block_ptr(c, (M, N), (N, 1), (top, left), (256, 256), (1, 0))
    tl.store(c_tile, total.to(tl.float16), boundary_check=(0, 1))


@kernel
def pointer_matmul(a: tl.tensor, b: tl.tensor, c: tl.tensor, width: tl.tensor, depth: tl.tensor) -> None:
    """c = a @ b, through tensors of pointers. One program owns 64 x 64 of c."""
    rows, columns = tl.program_id(0) * 64 + tl.arange(0, 64), tl.program_id(1) * 64 + tl.arange(0, 64)
    steps = tl.arange(0, 32)
    a_tile, b_tile = a + rows[:, None] * depth + steps[None, :], b + steps[:, None] * width + columns[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for _ in range(0, depth, 32):
        total = tl.dot(tl.load(a_tile), tl.load(b_tile), total)
        a_tile, b_tile = a_tile + 32, b_tile + 32 * width
    tl.store(c + rows[:, None] * width + columns[None, :], total.to(tl.float16))


def _by_blocks(a: Tensor, b: Tensor, c: Tensor) -> None:
    (height, width), options = c.shape, {"num_warps": 32, "num_stages": 3, "grf_mode": "256"}
    sizes = {"M": height, "N": width, "K": len(b), "A_STRIDES": a.stride(), "B_STRIDES": b.stride()}
    block_matmul((height // 256, width // 256), a, b, c, **sizes, **options)


def _by_pointers(a: Tensor, b: Tensor, c: Tensor) -> None:
    pointer_matmul((len(c) // 64, c.shape[1] // 64), a, b, c, c.shape[1], len(b), num_warps=4)


def _by_torch(a: Tensor, b: Tensor, c: Tensor) -> None:
    torch.mm(a, b, out=c)


@dataclass(frozen=True)
class Published:
    title: str
    teraflops: float
    issue: int  # of github.com/intel/intel-xpu-backend-for-triton
    matmul: Callable[[Tensor, Tensor, Tensor], None]
    shape: tuple[int, int, int] = 1024, 4096, 5120  # M, N and K; the first issue's ratio of FLOPs to bytes fits these
    transposed: str = ""  # "a" or "b", if that operand is stored transposed


PUBLISHED = (
    Published("Block loads", 108.8, 3328, _by_blocks),
    Published("Block loads, B transposed", 64.6, 3328, _by_blocks, transposed="b"),
    Published("A transposed, which is gathered", 26.4, 3328, _by_blocks, transposed="a"),
    # This issue does not name its card. Its speeds for oneDNN are those that others report for a Max 1100.
    Published("Pointers, through shared memory", 19.7, 3336, _by_pointers, shape=(2048, 2048, 2048)),
    Published("torch's matmul", 136.4, 3328, _by_torch),
)


class Comparison(NamedTuple):
    """Times in microseconds."""

    title: str
    issue: int
    published: float
    floor: float
    likely: float


def compare(timing: Published) -> Comparison:
    def matrix(name: str, height: int, width: int) -> Tensor:
        stored = torch.empty(height, width, dtype=torch.float16)
        return stored.view(width, height).T if name == timing.transposed else stored

    m, n, k = timing.shape
    with operands.LargeTensorsBlank():
        matrices = matrix("a", m, k), matrix("b", k, n), matrix("c", m, n)
    work = Work(sum(each.nbytes for each in matrices), 2 * m * n * k)
    cost = calls.cost_of(lambda: timing.matmul(*matrices), work, MAX_1100)
    return Comparison(timing.title, timing.issue, work.flops / timing.teraflops / 1e6, cost.floor, cost.likely)


def main(argv: Sequence[str] | None = None) -> int:
    argparse.ArgumentParser(prog="python -m tools.cost.calibration", description=__doc__).parse_args(argv)
    rows, beaten = [], []
    for title, _, published, floor, likely in map(compare, PUBLISHED):
        rows.append([title, *(f"{time:,.0f}" for time in (published, floor, likely)), f"{published / likely:.2f}"])
        if published < floor:
            beaten.append(title)
    print(table(["Matmul", "Published, µs", "Modelled floor", "Modelled likely", "Published over likely"], rows))
    for title in beaten:
        print(f"FAILED: the published time of {title!r} beats its floor.")
    return int(bool(beaten))


if __name__ == "__main__":
    sys.exit(main())
