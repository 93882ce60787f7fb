"""Small ops with one fault each, and one with none."""

import torch
import triton
import triton.language as tl

from sglang_xpu.ops.core.cases import Cases, Work, case
from sglang_xpu.ops.core.casts import cast_reduced
from sglang_xpu.ops.core.launch import kernel
from sglang_xpu.ops.core.op import Op
from sglang_xpu.ops.core.spec import Spec

TWO = tl.constexpr(2.0)


@triton.jit
def _twice(x):
    return x * TWO


@kernel
def square(x: tl.tensor, out: tl.tensor, steps: tl.int32, SIZE: tl.constexpr, HOW: tl.constexpr):
    at = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    tile = tl.load(x + at)
    if HOW == "twice":
        tile = _twice(tile)
    elif HOW == "thrice":
        tile *= 3
    elif HOW == "stray":  # the value is right, and the last address is past the tensor's end
        tile = _twice(tile) + 0 * tl.load(x + at + 1)
    elif HOW == "float64":
        tile = tile.to(tl.float64) * 0.1
    elif HOW == "gather":  # through shared memory
        tile = tl.gather(tile, (at * 7) % SIZE, 0)
    elif HOW == "dot":
        tile = tl.dot(tile, tile, input_precision="ieee")
    elif HOW == "hoard":  # the whole tile stays live across a loop
        for step in range(steps):
            tile = tile * tl.load(x + step) + 1
    else:
        tl.static_assert(HOW == "known", "no such way")
    tl.store(out + at, tile.to(out.dtype.element_ty))


@kernel
def two_sums(x: tl.tensor, out: tl.tensor, SAFE: tl.constexpr):
    """The smallest kernel that we know IGC 2.40 to miscompile, unless SAFE. Its second sum is garbage."""
    row = tl.arange(0, 2)
    sums = tl.sum(tl.load(x + row[:, None] * 1024 + tl.arange(0, 1024)[None, :]), 1)
    tl.store(out + row, cast_reduced(sums, tl.float16) if SAFE else sums.to(tl.float16))


def sums_op(safe):
    def run(x):
        out = x.new_empty(2, dtype=torch.float16)
        two_sums((1,), x, out, SAFE=safe, num_warps=4, warp_size=16)
        return out

    cases = [case(lambda make: {"x": make.normal(2, 1024, dtype=torch.float32)}, torch.float16)]
    return _declare(lambda x: x.sum(1).half(), run, cases)


def op(how, size=16, dtype=torch.float32, **options):
    def run(x):
        out = torch.empty_like(x)
        square((1,), x, out, 3, SIZE=size, HOW=how, **options)
        return out

    def double(x):
        return 2 * x

    cases = [case(lambda make, size: {"x": make.normal(size, size)}, dtype, size=size)]
    return _declare(double, run, cases)


def _declare(reference, run, cases):
    return Op("planted", reference, reference, run, Cases(Spec, cases, lambda spec: cases, lambda x: Work(x.nbytes)))
