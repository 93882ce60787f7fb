"""Tensors whose last element lies past 2^31."""

import pytest
import torch

from sglang_xpu import ops
from sglang_xpu.ops.core.cases import Maker
from sglang_xpu.ops.core.comparison import TOLERANCE, distance
from sglang_xpu.ops.lora import cases
from sglang_xpu.ops.lora.layout import Run, StaticRouting, route

pytestmark = pytest.mark.gpu

ROWS, WIDTH, LAST = 180_000, 12_288, 4
OPS = ops.declared()


@pytest.fixture
def big(device):
    yield torch.randn(ROWS, WIDTH, dtype=torch.float16, device=device)
    torch.cuda.empty_cache()


def last_rows_agree(name, by_row, **rest):
    """`by_row` holds the arguments that have a row for each token."""
    tails = {key: value[-LAST:].cpu() for key, value in by_row.items()}
    host = {key: value.cpu() if isinstance(value, torch.Tensor) else value for key, value in rest.items()}
    got, want = OPS[name].triton(**by_row, **rest), OPS[name].reference(**tails, **host)
    pairs = [(by_row[key], tails[key]) for key in by_row] + ([] if want is None else [(got, want)])
    return all(distance(ours[-LAST:].cpu(), right, TOLERANCE[torch.float16]) <= 1 for ours, right in pairs)


def test_norms(big):
    weight = big[0, :256].clone()
    assert last_rows_agree("norm.rms", {"x": big[:, -256:]}, weight=weight, eps=1e-6)
    assert last_rows_agree("norm.add_rms", {"x": big[:, -256:], "residual": big[:, :256]}, weight=weight, eps=1e-6)


def test_activation(big):
    assert last_rows_agree("activation", {"x": big[:, :512], "out": big[:, -256:]}, function="silu")


def test_rope(big):
    by_row = {"q": big[:, :256], "k": big[:, -128:], "positions": torch.arange(ROWS, device=big.device) % 50}
    assert last_rows_agree("rope", by_row, cache=torch.randn(50, 128, device=big.device), head_size=128, neox=True)


def test_kv_cache(big):
    rows = torch.randn(2, WIDTH, dtype=big.dtype, device=big.device)
    OPS["kv_cache"].triton(rows[:1], rows[1:], big[:-1], big[1:], torch.tensor([ROWS - 2], device=big.device))
    assert torch.equal(big[-2:], rows)


@pytest.mark.parametrize(("adapted", "graph"), [(LAST, False), (200, False), (LAST, True)])
def test_lora(big, adapted, graph):
    pool = cases.pool(Maker(big.device, big.dtype), 256, (256,), 8, (8,))
    runs = [Run(ROWS - adapted, 0, 0, 0.0), Run(adapted, 0, 8, 1.0)]
    routing = StaticRouting(ROWS, 2, big.device).update(runs) if graph else route(runs, big.device)
    x, out, host = big[:, :256], big[:, -256:], {name: value.cpu() for name, value in pool.items()}
    tail = route([Run(LAST, 0, 8, 1.0)], torch.device("cpu"))
    ids = torch.arange(ROWS, device=big.device) % 256

    right = OPS["lora.linear"].reference(out[-LAST:].cpu, x[-LAST:].cpu(), edges=(0, 256), routing=tail, **host)
    OPS["lora.linear"].triton(lambda: out, x, edges=(0, 256), routing=routing, **pool)
    assert distance(out[-LAST:].cpu(), right, TOLERANCE[big.dtype]) <= 1

    right = out[-LAST:].cpu()
    OPS["lora.embedding"].reference(right, ids[-LAST:].cpu(), routing=tail, **host)
    OPS["lora.embedding"].triton(out, ids, routing=routing, **pool)
    assert distance(out[-LAST:].cpu(), right, TOLERANCE[big.dtype]) <= 1
