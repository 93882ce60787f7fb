import pytest
import torch
import triton.language as tl

from sglang_xpu import ops
from sglang_xpu.ops.core import launch
from sglang_xpu.ops.core.cases import Maker
from sglang_xpu.ops.lora import cases


@launch.kernel
def gather(x: tl.tensor, out: tl.tensor, count: tl.int32, step: tl.tensor, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    tl.store(out + index, tl.load(x + index * step), index < count)


def test_a_cached_kernel_is_not_reused_for_another_specialisation(device):
    for dtype in (torch.float32, torch.float16) * 2:
        x = torch.arange(9000.0, device=device).to(dtype)
        for offset, step, count in (0, 1, 512), (1, 1, 512), (0, 16, 1), (0, 3, 17), (0, 1, 5):
            out = torch.zeros(512, dtype=dtype, device=device)
            gather((1,), x[offset:], out, count, step, BLOCK=512, num_warps=1)
            assert out.tolist() == x[offset::step][:count].tolist() + [0] * (512 - count)


def test_a_missing_or_unknown_constant_is_named():
    with pytest.raises(TypeError, match="BLOCK"):
        gather.bind(BLOK=4)


def test_interceptors_nest(device):
    x, out, seen = torch.ones(4, device=device), torch.zeros(4, device=device), []

    def noting(name):
        return lambda each: (seen.append(name), each.run())

    with launch.intercept(noting("outer")), launch.intercept(noting("inner")):
        gather((1,), x, out, 4, 1, BLOCK=4)
    assert (seen, out.tolist()) == (["inner", "outer"], [1] * 4)


def test_no_batch_size_needs_a_kernel_of_its_own():
    def kernels(batches):
        found = set()
        with launch.intercept(lambda each: found.add(each.binding)):
            for batch in batches:
                for graph in False, True:
                    args = cases.linear(Maker("meta", torch.float16), 256, (256, 64), 16, (16, 4), batch, graph)
                    ops.declared()["lora.linear"].triton(**args)
        return found

    warm = kernels([(1, 1), (100, 1), (2, 200)])
    assert kernels((requests, length) for requests in (1, 2, 7, 16, 65) for length in (1, 3, 16, 333)) == warm


@pytest.mark.simulator
def test_every_launch_is_direct_so_a_binding_that_overlooks_a_class_shows(monkeypatch):
    x, out = torch.arange(64.0, device="xpu"), torch.zeros(4, device="xpu")
    monkeypatch.setattr(launch, "_key", lambda value: ())
    binding = launch.Binding(gather, {"BLOCK": 4})
    binding((1,), x, out, 4, 16)
    assert out.tolist() == [0, 16, 32, 48]
    with pytest.raises(ValueError, match="`step` of gather was compiled as a multiple of 16"):
        binding((1,), x, out, 4, 3)


@launch.kernel
def copy_first(out: tl.tensor, tensors: tl.tuple):
    tl.store(out + tl.arange(0, 4), tl.load(tensors[0] + tl.arange(0, 4)))


def test_a_tuple_is_specialised_by_its_members(device):
    binding, out = launch.Binding(copy_first, {}), torch.zeros(4, device=device)
    for dtype, offset in (torch.float32, 0), (torch.float16, 0), (torch.float32, 1), (torch.float32, 4):
        binding((1,), out, (torch.arange(8.0, device=device).to(dtype)[offset:],))
        assert out.tolist() == [*range(offset, offset + 4)]
    assert len(binding._compiled) == 3


def test_the_ordinary_launch_keeps_no_binary(device, monkeypatch):
    x, out = torch.arange(64.0, device=device), torch.zeros(4, device=device)
    monkeypatch.setattr(launch, "_ordinary", True)
    binding = launch.Binding(gather, {"BLOCK": 4})
    binding((1,), x, out, 4, 3)
    assert out.tolist() == [0, 3, 6, 9] and not binding._compiled
