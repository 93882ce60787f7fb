"""The rig's Triton 3.3 accepts what the later versions accept, and gives 2D block loads only where they would."""

import dataclasses
from typing import Any, NamedTuple

import pytest
import torch
import triton
import triton.language as tl

from tools.intel import interpret, launches

pytestmark = pytest.mark.simulator

HALVES = torch.empty(4096, dtype=torch.float16, device="meta")


def built(kernel, *args, **constants) -> launches.Launch:
    found = []
    with launches.building(found.append):
        triton.JITFunction(kernel)[(1,)](*args, **constants, num_warps=1)
    return found[0]


@triton.jit
def _load(tiles, row):
    return tiles.load([row, 0])


@triton.jit
def _scores(query, key, total):
    return tl.dot(query, key.T, total)


def scores(q, k, out, stride, steps, UNIT: tl.constexpr, HOW: tl.constexpr):
    query = tl.make_tensor_descriptor(q, [16, 32], [32, 1], [16, 32]).load([0, 0])
    keys = tl.make_tensor_descriptor(k, [steps * 16, 32], [stride * UNIT, 1], [16, 32])
    total = tl.zeros((16, 16), tl.float32)
    for step in range(steps):
        total = _scores(query, _load(keys, step * 16), total)
        if HOW == "twice":  # CSE makes this the same load
            total += tl.sum(_load(keys, step * 16).to(tl.float32))
    tl.make_tensor_descriptor(out, [16, 16], [16, 1], [16, 16]).store([0, 0], total)


@pytest.mark.parametrize(("unit", "how", "folded"), [(8, "once", True), (4, "once", False), (8, "twice", False)])
def test_a_transpose_folds_only_into_an_aligned_load_with_one_use(unit, how, folded):
    launch = built(scores, HALVES, HALVES, HALVES, 5, 3, UNIT=unit, HOW=how)
    assert ("load_block2d.ugm.d32t" in launch.binary.listing) == folded


@triton.JITFunction
def square_at(x, out, OFFSET: tl.constexpr):
    tile = tl.make_tensor_descriptor(x + OFFSET, [32, 32], [64, 1], [32, 32]).load([0, 0])
    tl.make_tensor_descriptor(out + OFFSET, [32, 32], [64, 1], [32, 32]).store([0, 0], tl.dot(tile, tile))


def test_a_descriptor_s_base_needs_only_16_bytes_of_alignment():
    x = torch.randint(-3, 4, (32, 64), generator=torch.Generator().manual_seed(0)).half()
    out, expected = torch.zeros_like(x), torch.zeros_like(x)
    expected[:, 8:40] = x[:, 8:40] @ x[:, 8:40]
    with interpret.running():
        square_at[(1,)](x, out, OFFSET=8, num_warps=1)
    assert torch.equal(out, expected)
    assert "store_block2d" in built(square_at.fn, x, out, OFFSET=8).binary.listing


def multiply_add(x):
    at = tl.arange(0, 32)
    tl.store(x + at, tl.load(x + at) * tl.load(x + 32 + at) + tl.load(x + 64 + at))


@pytest.mark.parametrize("fusion", [True, False])
def test_a_product_and_a_sum_fuse_unless_the_launch_forbids_it(fusion):
    listing = built(multiply_add, HALVES.float(), enable_fp_fusion=fusion).binary.listing
    assert any(" mad " in line and ":f" in line for line in listing.splitlines()) == fusion


class Operands(NamedTuple):
    data: Any
    absent: Any


@dataclasses.dataclass(frozen=True)
class Recipe:
    step: Any
    sizes: tuple[int, int]


@triton.constexpr_function
def _product(sizes):
    return sizes[0] * sizes[1]


def _adder(amount):
    amount = tl.constexpr(amount)

    @triton.jit
    def step(x):
        return x + amount

    return step


@triton.jit
def _apply(operands, RECIPE: tl.constexpr):
    data, absent = operands
    at = data + tl.arange(0, _product(RECIPE.sizes))
    if absent is None:
        tl.store(at, RECIPE.step(tl.load(at)) * RECIPE.sizes[0])


def records(operands, RECIPE: tl.constexpr, OTHER: tl.constexpr):
    _apply(operands, RECIPE)
    tl.store(operands.data + tl.arange(0, 32), OTHER(tl.load(operands.data + tl.arange(32, 64))))


def test_tuples_records_and_helpers_of_one_name_compile():
    operands = Operands(HALVES.int(), None)
    launch = built(records, operands, RECIPE=Recipe(_adder(1001), (4, 8)), OTHER=_adder(1002))
    assert [kind for kind, _ in launch.arguments] == ["*i32"]
    assert "dense<1001>" in launch.spirv.ttgir
    assert "dense<1002>" in launch.spirv.ttgir
