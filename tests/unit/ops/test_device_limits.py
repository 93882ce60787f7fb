"""Arc A-series cards have no float64, and Intel's device addresses lie above 2^63, where int64 cannot hold them."""

import contextlib
import dataclasses
import sys

import pytest
import torch

from sglang_xpu import device, ops, simulator
from sglang_xpu.ops.core import launch
from sglang_xpu.ops.core.cases import Maker
from sglang_xpu.ops.core.compare import compare
from tests.intel import planted

pytestmark = pytest.mark.simulator

CARDS = {"dg2": simulator.A770, "bmg": simulator.B580}
OPS = list(ops.declared().values())
HIGH = 0xFF00 << 48


@pytest.fixture(autouse=True)
def _high_addresses(monkeypatch):
    """Our ops see addresses as a driver gives them. The simulator, which follows them, sees the real ones."""
    for owner in torch.Tensor, torch.UntypedStorage:

        def data_ptr(self, real=owner.data_ptr):
            caller = sys._getframe(1).f_globals["__name__"]
            return real(self) + HIGH * caller.startswith(("sglang_xpu.ops", __name__))

        monkeypatch.setattr(owner, "data_ptr", data_ptr)


@contextlib.contextmanager
def on(chip):
    with simulator.imitate(CARDS[chip]), device.assume(device.CHIPS[chip]):
        yield


def call_on_every_edge(op, provider, chip):
    """Runs the host's side. Launches are dropped: the kernels' turn comes below, and in `make intel`."""
    launches = []
    with on(chip), launch.intercept(launches.append):
        for case in op.edges:
            getattr(op, provider)(**case.build(Maker("xpu", case.dtype)))
    return launches


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
@pytest.mark.parametrize("chip", CARDS)
def test_fallbacks_need_no_float64_and_store_no_address(op, chip):
    assert call_on_every_edge(op, "torch", chip) == []


@pytest.mark.parametrize(
    ("op", "chip"),
    [
        pytest.param(op, chip, id=f"{op.name} {chip}")
        for op in OPS
        for chip in CARDS
        if not op.declines(device.CHIPS[chip])
    ],
)
def test_wrappers_need_no_float64_and_store_no_address(op, chip):
    launches = call_on_every_edge(op, "triton", chip)
    assert launches
    assert not [value for item in launches for value in item.args if isinstance(value, int) and value >= HIGH]


@pytest.mark.parametrize(
    ("op", "case"),
    [
        pytest.param(op, case, id=f"{op.name} {case.name}")
        for op in OPS
        if not op.declines(device.CHIPS["dg2"])
        for case in op.edges
    ],
)
def test_kernels_are_right_on_a_card_with_no_float64(op, case):
    with on("dg2"):
        assert compare(op, case, op.triton, "xpu") <= 1


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda x: x.double().float(), "no float64"),
        (lambda x: torch.tensor([x.data_ptr()], dtype=torch.int64, device=x.device), "Overflow"),
        (lambda x: torch.tensor([x.untyped_storage().data_ptr()], device=x.device), "Overflow"),
    ],
)
def test_a_fallback_with_either_fault_is_caught(fault, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        call_on_every_edge(dataclasses.replace(planted.op("twice"), torch=fault), "torch", "dg2")


def test_a_kernel_with_float64_is_caught():
    op = planted.op("float64")
    with on("dg2"), pytest.raises(Exception, match="no float64"):
        compare(op, op.edges[0], op.triton, "xpu")
