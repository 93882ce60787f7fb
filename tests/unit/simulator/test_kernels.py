import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from sglang_xpu import simulator

pytestmark = pytest.mark.simulator

exp = tl.exp


@triton.jit
def apply(x, y, out, FUNCTION: tl.constexpr):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(out + at, FUNCTION(tl.load(x + at), tl.load(y + at)))


@triton.jit
def arithmetic(x, y):
    return (x * y - x) * 0.5


@triton.jit
def larger(x, y):
    return tl.where(x > y, x, -y)


@triton.jit
def product(x, y):
    return tl.dot(x, y)


@triton.jit
def reduced(x, y):
    return tl.max(x, 1)[:, None].to(tl.float32) + tl.sum(y, 0)[None, :]


@triton.jit
def rounded(x, y):
    return (x.to(tl.float32) * 1.2345).to(tl.bfloat16).to(tl.float16)


@triton.jit
def from_integers(x, y):
    return (x * 8).to(tl.int32).to(tl.bfloat16)


@triton.jit
def aliased(x, y):
    return exp(x) + libdevice.tanh(y)


@triton.jit
def looped(x, y):
    for step in range(3):
        x += step.to(tl.float32) * y
    return x


@triton.jit
def doubled(x, y):
    return x.to(tl.float64)


def run(function, x, y):
    out = torch.empty_like(x)
    apply[(1,)](x, y, out, function)
    return out


@pytest.mark.parametrize(
    ("function", "right"),
    [
        (arithmetic, lambda x, y: (x * y - x) * 0.5),
        (larger, lambda x, y: torch.where(x > y, x, -y)),
        (product, lambda x, y: x.float() @ y.float()),
        (reduced, lambda x, y: x.amax(1)[:, None].float() + y.sum(0)),
        (rounded, lambda x, y: x.float() * 1.2345),
        (from_integers, lambda x, y: (x * 8).int()),
    ],
)
def test_bfloat16_is_right_to_the_bit(function, right):
    x, y = torch.randn(2, 16, 16, dtype=torch.bfloat16, device="xpu")
    assert torch.equal(run(function, x, y), right(x, y).bfloat16())


@pytest.mark.parametrize(
    ("function", "right"), [(aliased, lambda x, y: x.exp() + y.tanh()), (looped, lambda x, y: x + 3 * y)]
)
def test_what_only_the_compiler_accepted(function, right):
    x, y = torch.randn(2, 16, 16, device="xpu")
    torch.testing.assert_close(run(function, x, y), right(x, y))


@pytest.mark.parametrize("elsewhere", ["cpu", "xpu:1"])
def test_a_pointer_to_other_memory_is_refused(elsewhere):
    with pytest.raises(ValueError, match=f"`y` of apply .* on {elsewhere}"):
        run(arithmetic, torch.ones(16, 16, device="xpu"), torch.ones(16, 16, device=elsewhere))


def test_a_card_without_float64_refuses_it_in_a_kernel():
    x = torch.ones(16, 16, device="xpu")
    assert torch.equal(run(doubled, x, x), x)
    with simulator.imitate(simulator.A770), pytest.raises(triton.TritonError, match="fp64"):
        run(doubled, x, x)
