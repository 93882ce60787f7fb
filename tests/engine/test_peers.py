"""What `bench` times beside our ops must do the same job."""

import dataclasses
import functools
import importlib
from unittest import mock

import pytest
import torch

from sglang_xpu import discovery, integration, ops
from sglang_xpu.bench import kernels, tables
from sglang_xpu.bench.limits import Limits
from sglang_xpu.integration import peers
from sglang_xpu.ops import conv, expert_lora, experts, gdn, lora
from sglang_xpu.ops.core import compare
from sglang_xpu.ops.core.cases import Maker, case
from sglang_xpu.ops.core.comparison import TOLERANCE, distance
from sglang_xpu.ops.experts.spec import ExpertLayer
from sglang_xpu.weights.codecs.int4 import Int4
from sglang_xpu.weights.codecs.plain import PLAIN
from tests.harness import rig
from tests.harness.child import Child

HALF = torch.float16
LAYER = {"heads": (1, 2), "sizes": (32, 32)}
POOL = {"inputs": 32, "max_rank": 16, "ranks": (16, 8)}
EXPERTS = {"tokens": 6, "top_k": 2, "experts": 3}
CASES = {
    "lora.linear": [
        case(lora.cases.linear, HALF, widths=widths, batch=batch, **POOL)
        for widths, batch in (((32,), (2, 1)), ((32, 16, 16), (2, 3)))
    ],
    "lora.swiglu": [case(lora.cases.swiglu, HALF, widths=(32, 32), batch=(2, 1), **POOL)],
    "gdn.decode": [case(gdn.cases.decode, HALF, slots=2, **LAYER)],
    "gdn.buffered": [case(gdn.cases.buffered, HALF, slots=2, ring=16, **LAYER)],
    "gdn.step": [case(gdn.cases.step, HALF, slots=2, ring=ring, **LAYER) for ring in (0, 16)],
    "gdn.prefill": [case(gdn.cases.prefill, HALF, lengths=(20,), **LAYER)],
    "conv.decode": [case(conv.cases.decode, HALF, slots=2, channels=32)],
    "conv.prefill": [case(conv.cases.prefill, HALF, lengths=(9,), channels=32)],
    "experts": [
        case(experts.cases.build, HALF, layer=ExpertLayer(HALF, 3, 2, 256, 128, formats=(form, form)), tokens=tokens)
        for form, tokens in ((PLAIN, 2), (Int4(128), 1), (Int4(128), 5))
    ],
    "expert_lora.align": [case(expert_lora.cases.build_align, HALF, slots=2, **EXPERTS)],
    "expert_lora.add": [
        case(expert_lora.cases.build_add, HALF, ranks=(16, 16), inputs=64, outputs=64, down=down, **EXPERTS)
        for down in (False, True)
    ],
}


@pytest.fixture(scope="module")
def child():
    with Child() as child:
        yield child


def outputs(result, arguments):
    found = [arguments["out"]] if result is None else result if isinstance(result, tuple) else [result]
    return [tensor.flatten().cpu() for tensor in found]


def check_sglang(name):
    from benchmarks import _nvidia_peers  # imports SGLang

    op, checked, offered = ops.declared()[name], set(), [*peers.of(name), *_nvidia_peers.of(name)]
    for one in CASES[name]:
        given = one.build(Maker("cpu", one.dtype))
        right = outputs(op.reference(**given), given)
        for peer in offered:
            if call := peer.prepare(**(given := one.build(Maker(rig.DEVICE, one.dtype)))):
                for got, want in zip(outputs(call(), given), right, strict=True):
                    distance(got, want, TOLERANCE[torch.bfloat16])  # they round between launches
                checked.add(peer.name)
    return checked, {peer.name for peer in offered}


@pytest.mark.parametrize("name", CASES)
def test_sglang_s_kernels_give_the_op_s_result(name, child):
    checked, offered = child.call(check_sglang, name)
    assert offered and checked == offered


def check_wheel():
    integration.activate()
    from sglang_xpu.integration.core import stand_in

    with mock.patch.object(stand_in, "installed", lambda: False):
        found = [
            peer for name in discovery.submodules(peers.__name__) for peer in importlib.import_module(name).peers()
        ]
    ours = (peer for peer in found if not peer.op.startswith(("lora", "experts")))  # the stand-in has neither
    wheel = {peer.op: peer.prepare for peer in ours if peer.name == "intel_xpu"}

    def run(name, **given):
        result = wheel[name](**given)()
        return None if result is given.get("out") else result

    [one] = CASES["conv.decode"]  # it works on a copy of the pool, so only its output can be compared
    right = ops.declared()["conv.decode"].reference(**one.build(Maker("cpu", one.dtype)))
    distance(run("conv.decode", **one.build(Maker(rig.DEVICE, one.dtype))).cpu(), right, TOLERANCE[HALF])
    chosen = [ops.declared()[name] for name in wheel.keys() - {"conv.decode"}]
    return {
        op.name: compare.compare(op, op.edge_cases[0], functools.partial(run, op.name), rig.DEVICE) for op in chosen
    }


def test_the_wheel_is_called_as_sglang_calls_it(child):
    """The stand-in takes its place: the engine's tests hold that to SGLang's calls."""
    errors = child.call(check_wheel)
    assert len(errors) == 7 and max(errors.values()) <= 1


def report():
    def fail(**arguments):
        raise RuntimeError("no such kernel")

    op, [one] = dataclasses.replace(ops.declared()["conv.prefill"], torch=fail), CASES["conv.prefill"]
    sets, limits = [one.build(Maker(rig.DEVICE, one.dtype))], Limits(1e9, 1e12)
    row = kernels.compare(op, "short", sets, limits, True, sample=lambda calls, graph: [len(calls[0]()) * 1e-6])
    return tables.kernels([dataclasses.asdict(row)])


def test_a_rival_that_fails_costs_only_its_own_cell(child):
    _, _, row, _, failure = child.call(report).splitlines()
    assert [cell.strip() for cell in row.split("|")[3:7]] == ["9.0 / 9.0", "", "9.0", "triton"]
    assert failure == "conv.prefill [short] failed in torch: RuntimeError: no such kernel"
