"""Arc A-series cards have no float64, no int64 holds an Intel address, and a block load needs rows of 64 bytes."""

import contextlib
import dataclasses

import pytest
import torch

from sglang_xpu import device, ops, simulator
from sglang_xpu.ops.core import launch
from sglang_xpu.ops.core.cases import Maker, case
from sglang_xpu.ops.core.compare import compare
from sglang_xpu.ops.gdn import cases as gdn
from sglang_xpu.ops.lora import cases as lora
from tests.intel import planted

pytestmark = pytest.mark.simulator

CARDS = {"dg2": simulator.A770, "bmg": simulator.B580}
OPS = list(ops.declared().values())
RARE = {op.name for op in OPS if op.family == "quant" and op.cases.more_edge_cases}
HIGH = 2**63


@contextlib.contextmanager
def on(gpu_family):
    with simulator.imitate(CARDS[gpu_family]), device.assume(device.FAMILIES[gpu_family]):
        yield


def call_on_every_edge(op, provider, gpu_family):
    """Runs the host's side. Launches are dropped: the kernels' turn comes below, and in `make intel`."""
    launches = []
    with on(gpu_family), launch.intercept(launches.append):
        for edge in op.edge_cases:
            getattr(op, provider)(**edge.build(Maker("xpu", edge.dtype)))
    return launches


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
@pytest.mark.parametrize("gpu_family", CARDS)
def test_fallbacks_need_no_float64_and_store_no_address(op, gpu_family):
    assert call_on_every_edge(op, "torch", gpu_family) == []


@pytest.mark.parametrize(
    ("op", "gpu_family"),
    [
        pytest.param(op, gpu_family, id=f"{op.name} {gpu_family}")
        for op in OPS
        for gpu_family in CARDS
        if not op.declines(device.FAMILIES[gpu_family])
    ],
)
def test_wrappers_need_no_float64_and_store_no_address(op, gpu_family):
    launches = call_on_every_edge(op, "triton", gpu_family)
    assert launches
    assert not [value for item in launches for value in item.args if isinstance(value, int) and value >= HIGH]


@pytest.mark.parametrize(
    ("op", "case"),
    [
        # The A-series' narrow tiles are slow to interpret, so the many formats that differ only in a decoder wait.
        pytest.param(op, case, id=f"{op.name} {case.name}", marks=[pytest.mark.full] if op.name in RARE else [])
        for op in OPS
        if not op.declines(device.FAMILIES["dg2"])
        for case in op.edge_cases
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
        compare(op, op.edge_cases[0], op.triton, "xpu")


def _heads(make, size):
    return {name: make.normal(1, 20, 2, size) for name in "qkv"} | {"scale": 0.2, "causal": False}


def _adapted(make, inputs, repeated=False):
    arguments = lora.linear(make, inputs, (32,), 8, (8,), (1, 100))
    return arguments | ({"x": arguments["x"][:1].expand(100, -1)} if repeated else {})


@pytest.mark.parametrize(
    ("name", "sizes", "descriptors"),
    [
        ("attention.dense", case(_heads, torch.float16, size=24), False),
        ("attention.dense", case(_heads, torch.float16, size=32), True),
        ("lora.linear", case(_adapted, torch.float16, inputs=24), False),
        ("lora.linear", case(_adapted, torch.float32, inputs=16), True),
        ("lora.linear", case(_adapted, torch.float16, inputs=32, repeated=True), False),
        ("gdn.prefill", case(gdn.prefill, torch.float16, lengths=(70,), marked=True, heads=(1, 1), sizes=(8, 8)), None),
    ],
)
def test_short_rows_are_read_without_descriptors(name, sizes, descriptors):
    op, launches = ops.declared()[name], []
    with launch.intercept(lambda item: (launches.append(item), item.run())):
        assert compare(op, sizes, op.triton, "xpu") <= 1
    assert launches[0].constants.get("DESCRIPTORS") == descriptors
