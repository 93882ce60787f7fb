"""The interpreter agrees with Intel's compiler about what its code means, and sees faults planted in that code.

These kernels use instructions and messages that the ops' own kernels may not.
"""

import dataclasses
import re

import pytest
import torch
import triton
import triton.language as tl

from tools import xe2
from tools.intel import interpret, launches

pytestmark = pytest.mark.simulator


def run(kernel, *arguments, edit=("", ""), groups=1, **constants):
    """Runs a kernel's machine code, and returns its listing. `edit` is a pattern in that, and its replacement."""
    found = []
    with launches.building(found.append):
        triton.JITFunction(kernel)[(groups,)](*arguments, **constants)
    (launch,) = found
    binary = launch.binary
    listing, edits = re.subn(*edit, binary.listing, count=1)
    assert edits == 1
    edited = xe2.Kernel(listing, binary.ze_info, launch.spirv.entry, binary.constants)
    xe2.run(dataclasses.replace(interpret.prepare(launch), kernel=edited))
    return listing


def elementwise(x, y, out, HOW: tl.constexpr):
    at = tl.arange(0, 512)
    a, b = tl.load(x + at), tl.load(y + at)
    if HOW == "subtract":
        result = a - b
    elif HOW == "quotient":
        result = a // b
    elif HOW == "remainder":
        result = a % b
    elif HOW == "product":
        result = a * b
    elif HOW == "divide":
        result = tl.div_rn(a, b)
    elif HOW == "sine":
        result = tl.sin(a)
    elif HOW == "erf":
        result = tl.erf(a)
    else:
        result = a
    tl.store(out + at, result.to(out.dtype.element_ty))


def matmul(a, b, out, rows, TRANSPOSED: tl.constexpr):
    left = tl.make_tensor_descriptor(a, [rows, 64], [64, 1], [32, 64]).load([0, 0])
    right = tl.make_tensor_descriptor(b, [64, 64], [64, 1], [64, 64]).load([0, 0])
    if TRANSPOSED:
        right = right.T
    tl.make_tensor_descriptor(out, [rows, 64], [64, 1], [32, 64]).store([0, 0], tl.dot(left, right))


def reduce_by_atomics(x, bins, totals, maxima):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    values, places = tl.load(x + at), tl.load(bins + at)
    tl.atomic_add(totals + places, values)
    tl.atomic_max(maxima + places, values.to(tl.int32))


def transpose(x, out):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tl.store(out + at, tl.load(x + at).T)


def hoard(x, out, steps):
    at = tl.arange(0, 8192)
    tile = tl.load(x + at)
    for step in range(steps):
        tile = tile * tl.load(x + step) + 1
    tl.store(out + at, tile)


def wide_integers(dtype):
    """Returns integers of every magnitude and both signs, and no zero."""
    limits = torch.iinfo(dtype)
    return (
        torch.randint(limits.min // 2, limits.max // 2, (512,), dtype=dtype)
        >> torch.arange(512) % 62 % (limits.bits - 2)
        | 1
    )


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("how", ["quotient", "remainder", "product"])
def test_integer_arithmetic_is_exact(how, dtype):
    """The compiler divides by float instructions that round towards zero, and multiplies through the accumulator."""
    x, y, out = wide_integers(dtype).to(dtype), wide_integers(dtype).to(dtype).flip(0), torch.zeros(512, dtype=dtype)
    run(elementwise, x, y, out, HOW=how)
    expected = {"quotient": x.div(y, rounding_mode="trunc"), "remainder": x.fmod(y), "product": x * y}
    assert torch.equal(out, expected[how])


@pytest.mark.parametrize("how", ["divide", "sine", "erf"])
def test_library_functions_are_as_precise_as_they_promise(how):
    x, y, out = torch.randn(512).mul(4).exp(), torch.randn(512), torch.zeros(512)
    # No divisor is 0, for which Intel's library returns NaN.
    x[:4], y[:4] = torch.tensor([0, 1e-40, 3e38, 1]), torch.tensor([1, 3, 1e30, 3e38])
    run(elementwise, x, y, out, HOW=how)
    exact = x.double()
    expected = {"divide": exact / y, "sine": exact.sin(), "erf": exact.erf()}[how].float()
    ulps = {"sine": 4, "erf": 16}.get(how, 0)  # OpenCL's limits
    torch.testing.assert_close(out, expected, rtol=ulps * 2**-23, atol=2**-149 if ulps else 0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int32, torch.int64])
def test_conversions_round_as_torch_does(dtype):
    x, out = torch.randn(512) * 2.0 ** (torch.arange(512) % 52 - 26), torch.zeros(512, dtype=dtype)
    run(elementwise, x, x, out, HOW="convert")
    assert torch.equal(out, x.to(dtype))


@pytest.mark.parametrize(
    ("dtype", "transposed", "expected"),
    [
        (torch.float16, False, r"load_block2d\.ugm\.d16v"),
        (torch.bfloat16, True, r"load_block2d\.ugm\.d32t"),
        (torch.int8, False, r"load_block2d\.ugm\.d8v"),
        (torch.float32, False, r"dpas.*:tf32"),
    ],
)
def test_a_matmul_of_blocks(dtype, transposed, expected):
    a, b = (torch.randint(-128, 128, (rows, 64)).to(dtype) for rows in (21, 64))
    out = torch.full((32, 64), 7, dtype=torch.int32 if dtype == torch.int8 else torch.float32)
    assert re.search(expected, run(matmul, a, b, out, 21, TRANSPOSED=transposed))
    assert torch.equal(out[:21].double(), a.double() @ (b.T if transposed else b).double())
    assert (out[21:] == 7).all()


def test_atomics_from_many_groups():
    x, bins = torch.randint(-99, 99, (1024,)).float(), torch.randint(0, 9, (1024,))
    totals, maxima = torch.zeros(9), torch.zeros(9, dtype=torch.int32)
    run(reduce_by_atomics, x, bins, totals, maxima, groups=8)
    assert torch.equal(totals, torch.zeros(9).index_add(0, bins, x))
    assert torch.equal(maxima, torch.zeros(9).scatter_reduce(0, bins, x, "amax").int())


def test_a_kernel_that_spills():
    x, out = torch.randint(1, 5, (8192,)).float(), torch.zeros(8192)
    assert ".ss[" in run(hoard, x, out, 2, num_warps=2)
    assert torch.equal(out, (x * x[0] + 1) * x[1] + 1)


def test_a_flipped_operand_changes_the_result():
    x, y, out = torch.randn(512), torch.randn(512), torch.zeros(512)
    run(elementwise, x, y, out, HOW="subtract")
    assert torch.equal(out, x - y)
    run(elementwise, x, y, out, HOW="subtract", edit=(r"(r\S+:f) +-(r\S+:f)", r"\2 -\1"))
    assert (out == y - x).any() and ((out == y - x) | (out == x - y)).all()


def test_a_tensor_that_is_too_short_is_a_fault():
    with pytest.raises(xe2.Fault, match=r"outside the 2044 bytes.*store\.ugm"):
        run(elementwise, torch.zeros(512), torch.zeros(512), torch.zeros(511), HOW="subtract")


def test_a_descriptor_with_no_rows_is_a_fault():
    a = torch.zeros(64, 64, dtype=torch.float16)
    with pytest.raises(xe2.Fault, match="height must be 1"):
        run(matmul, a, a, torch.zeros(32, 64), 0, TRANSPOSED=False)


def test_a_deleted_barrier_is_a_fault():
    x, out = torch.randn(64, 64), torch.zeros(64, 64)
    run(transpose, x, out)
    assert torch.equal(out, x.T)
    with pytest.raises(xe2.Fault, match="barrier is missing"):
        run(transpose, x, out, edit=(r".*sync\.bar.*", ""))
