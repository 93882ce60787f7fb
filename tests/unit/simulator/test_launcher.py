"""A compiled kernel's `run`, called as Intel's launcher is."""

import pytest
import torch
import triton
import triton.language as tl

from sglang_xpu import simulator

pytestmark = pytest.mark.simulator


@triton.jit(do_not_specialize=["count"])
def pick(x, out, count: tl.int32, step, skip, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    tl.store(out + index, tl.load(x + index * step + skip), index < count)


def relaunch(**changes):
    """Compiles for a step of 1 and a skip of 16, and launches by address."""
    x, out = torch.arange(64.0, device="xpu"), torch.zeros(4, device="xpu")
    compiled = pick.run(x, out, 1, 1, 16, BLOCK=4, grid=(1,), warmup=True)
    assert compiled.function is None
    run = compiled.run
    call = {"stream": torch._C._xpu_getCurrentRawStream(0), "function": compiled.function}
    call |= {"metadata": compiled.packed_metadata, "about": None, "before": None, "after": None}
    call |= {"x": x, "out": out, "count": 3, "step": 1, "skip": 32, "BLOCK": 4}
    call |= {name: change(x) for name, change in changes.items()}
    run(1, 1, 1, *(value.data_ptr() if isinstance(value, torch.Tensor) else value for value in call.values()))
    return out.tolist()


def test_a_kernel_takes_other_values_of_the_classes_that_it_was_compiled_for():
    assert relaunch() == [32, 33, 34, 0]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("x", lambda x: x.half(), "`x` of pick was compiled as torch.float32, and launched with torch.float16"),
        ("x", lambda x: x[1:], "`x` of pick was compiled as a multiple of 16"),
        ("x", lambda x: x.cpu(), "it is on cpu"),
        ("x", lambda x: x.to("xpu:1"), "it is on xpu:1"),
        ("x", lambda x: 1.5, "uint64 or have data_ptr"),
        ("step", lambda x: 2, "`step` of pick was compiled as the constant 1"),
        ("skip", lambda x: 17, "`skip` of pick was compiled as a multiple of 16"),
        ("skip", lambda x: 2**31, "32 bits"),
        ("count", lambda x: 3.0, "integer"),
        ("BLOCK", lambda x: 8, "the constant 4"),
        ("extra", lambda x: 0, "takes 6 arguments"),
        ("function", lambda x: None, "another kernel's function"),
        ("stream", lambda x: torch._C._xpu_getCurrentRawStream(1), "not a queue of that GPU"),
    ],
)
def test_a_call_that_does_not_fit_the_compiled_kernel_raises(name, change, message):
    with pytest.raises((ValueError, TypeError, OverflowError), match=message):
        relaunch(**{name: change})


@pytest.mark.parametrize("option", ["do_not_specialize", "do_not_specialize_on_alignment"])
def test_a_constexpr_cannot_be_left_unspecialised(option):
    x = torch.zeros(64, device="xpu")
    with pytest.raises(triton.TritonError, match="do_not_specialize: `BLOCK`"):
        triton.jit(pick.fn, **{option: ["BLOCK"]})[(1,)](x, x, 1, 1, 16, BLOCK=4)


@triton.jit
def follow(table, out):
    tl.store(out, tl.load(tl.load(table).to(tl.pointer_type(tl.float32))))


def test_a_kernel_follows_an_address_from_a_table():
    x, out = torch.arange(4.0, device="xpu"), torch.zeros(1, device="xpu")
    follow[(1,)](torch.tensor([x[3:].data_ptr()], dtype=torch.uint64, device="xpu"), out)
    assert out.item() == 3


@triton.jit
def double_rows(x, WIDTH: tl.constexpr, STRIDE: tl.constexpr):
    rows = tl.make_tensor_descriptor(x, [2, WIDTH], [STRIDE, 1], [2, 16])
    rows.store([0, 0], 2 * rows.load([0, 0]))


@pytest.mark.parametrize(("width", "stride"), [(12, 12), (12, 16), (16, 0)])
def test_a_descriptor_needs_rows_of_64_bytes_where_there_are_block_loads(width, stride):
    x = torch.ones(2, 16, device="xpu")
    double_rows[(1,)](x, 16, 16)
    assert (x == 2).all()
    with pytest.raises(triton.TritonError, match="64 bytes or more"):
        double_rows[(1,)](x, width, stride)
    with simulator.imitate(simulator.A770):
        double_rows[(1,)](x, width, stride)
