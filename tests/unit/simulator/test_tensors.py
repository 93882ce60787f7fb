import copy
import threading

import numpy as np
import psutil
import pytest
import torch

from sglang_xpu import simulator

pytestmark = pytest.mark.simulator

FIRST, SECOND, HOST = torch.device("xpu", 0), torch.device("xpu", 1), torch.device("cpu")


def ones(device="xpu"):
    return torch.ones(4, device=device)


def by_default():
    with torch.device("xpu:1"):
        return torch.nn.Linear(2, 2).weight


def on_the_current_device():
    with torch.xpu.device(1):
        return ones()


@pytest.mark.parametrize(
    ("make", "place"),
    [
        (ones, FIRST),
        (lambda: ones(1), SECOND),
        (by_default, SECOND),
        (on_the_current_device, SECOND),
        (lambda: torch.tensor([1, 2], device="xpu"), FIRST),
        (lambda: torch.as_tensor(np.ones(2), device="xpu:1"), SECOND),
        (lambda: ones("cpu").to("xpu", torch.half), FIRST),
        (lambda: ones("cpu").xpu(1), SECOND),
        (lambda: ones("cpu").to(ones(1)), SECOND),
        (lambda: ones("cpu").type_as(ones()), FIRST),
        (lambda: ones("cpu").view_as(ones()), HOST),
        (lambda: ones("cpu").copy_(ones()), HOST),
        (lambda: ones().to(torch.half), FIRST),
        (lambda: ones().to(SECOND), SECOND),
        (lambda: ones().cpu(), HOST),
        (lambda: ones(1)[1:].view(3, 1) * 2, SECOND),
        (lambda: ones(1).new_zeros(2), SECOND),
        (lambda: ones(1).new_tensor([2]), SECOND),
        (lambda: ones()[torch.tensor([0, 1])], FIRST),
        (lambda: torch.tensor(2.0) * ones(), FIRST),
        (lambda: ones().sort().indices, FIRST),
        (lambda: torch.cat([ones(), ones()]), FIRST),
        (lambda: torch.empty_like(ones(1)), SECOND),
        (lambda: torch.empty_like(ones(), device="cpu"), HOST),
        (lambda: torch.empty_like(ones(), device="meta"), torch.device("meta")),
        (lambda: copy.deepcopy(ones()), FIRST),
        (lambda: torch.nn.Linear(2, 2).to("xpu").weight, FIRST),
        (lambda: torch.rand(2, device="xpu", generator=torch.Generator("xpu")), FIRST),
    ],
)
def test_a_tensor_reports_where_it_would_be(make, place):
    tensor = make()
    assert (tensor.device, tensor.is_xpu, tensor.is_cpu) == (place, place.type == "xpu", place == HOST)


def test_every_thread_simulates():
    found, made_here = [], ones(1)
    thread = threading.Thread(target=lambda: found.extend([(ones() + 1).device, made_here.device]))
    thread.start()
    thread.join()
    assert found == [FIRST, SECOND]


def test_moving_copies():
    host, array = ones("cpu"), np.ones(4)
    moved = host.to("xpu")
    moved.cpu().add_(5)
    moved.add_(1)
    torch.as_tensor(array, device="xpu").add_(1)
    assert (host.tolist(), moved.tolist(), array.tolist(), host.device) == ([1] * 4, [2] * 4, [1] * 4, HOST)


@pytest.mark.parametrize(
    "mix",
    [
        lambda: ones() + ones("cpu"),
        lambda: ones() + ones(1),
        lambda: ones("cpu") * ones().sum(),
        lambda: ones("cpu").add_(ones()),
        lambda: torch.cat([ones(), ones("cpu")]),
        lambda: torch.add(ones(), 1, out=ones("cpu")),
        lambda: torch.nn.functional.linear(ones(), torch.ones(2, 4)),
        lambda: ones("cpu")[ones().long()],
        lambda: ones().__setitem__(ones().long(), ones("cpu")),
        lambda: ones().index_select(0, ones("cpu").long()),
    ],
)
def test_mixed_operands_raise(mix):
    with pytest.raises(RuntimeError, match="same device"):
        mix()


@pytest.mark.parametrize("convert", [torch.Tensor.numpy, np.asarray])
def test_numpy_needs_a_copy_to_the_host(convert):
    with pytest.raises(TypeError, match="can't convert xpu:0"):
        convert(ones())
    assert convert(ones().cpu()).tolist() == [1] * 4


def test_there_is_no_third_gpu():
    assert torch.xpu.device_count() == 2
    with pytest.raises(RuntimeError, match="out of range"):
        ones("xpu:2")


def test_pinning():
    assert torch.ones(2, pin_memory=True).is_pinned() and ones("cpu").pin_memory().is_pinned()
    assert not ones("cpu").is_pinned()


@pytest.mark.parametrize(
    "make", [lambda: ones().double(), lambda: torch.ones(1).double().to("xpu"), lambda: ones().sum(dtype=torch.double)]
)
def test_a_card_without_float64_refuses_it(make):
    assert make().dtype == torch.float64
    with simulator.imitate(simulator.A770), pytest.raises(RuntimeError, match="fp64"):
        make()


def test_a_custom_op_takes_its_xpu_implementation():
    library = torch.library.Library("simulator_test", "DEF")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: x + torch.ones(4, device=x.device), "XPU")
    result = torch.ops.simulator_test.twice(ones(1))
    assert (result.device, result.tolist()) == (SECOND, [2] * 4)


def test_an_unwritten_cache_takes_no_memory():
    before = psutil.Process().memory_info().rss
    cache = torch.zeros(1 << 14, 1 << 14, device="xpu")
    cache[-1] += 1
    assert (cache.device, cache[-2:].sum().item()) == (FIRST, 1 << 14)
    assert psutil.Process().memory_info().rss - before < cache.nbytes / 8


def test_the_card_says_that_it_is_simulated():
    assert "simulated" in torch.xpu.get_device_name()


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_function_keeps_the_device():
    @torch.jit.script
    def doubled(x):
        return x + x

    assert doubled(ones()).device == FIRST


@pytest.mark.parametrize(("product", "shape"), [(torch.mm, (1, 1)), (torch.bmm, (1, 1, 1))])
def test_a_product_of_16_bits_can_be_kept_in_float32(product, shape):
    x = torch.full(shape, 255.0, dtype=torch.bfloat16, device="xpu")
    wide = product(x, x, out_dtype=torch.float32)
    assert (wide.item(), wide.device) == (255 * 255, FIRST) and product(x, x).item() != 255 * 255
    with pytest.raises(RuntimeError, match="out_dtype"):
        product(x, x, out_dtype=torch.float16)
