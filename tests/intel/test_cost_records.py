"""The checks of `make intel` on what the cost model records: the shared-memory gate, and the published figures."""

import json

import pytest
import torch

from sglang_xpu.bench import modelled
from sglang_xpu.ops.core import tiles
from sglang_xpu.ops.core.cases import Case, Cases, Work
from sglang_xpu.ops.core.op import Op
from sglang_xpu.ops.core.spec import Spec
from tests.intel import planted_slowness
from tools.cost import gate, hardware, record, workloads

pytestmark = pytest.mark.simulator


@pytest.fixture
def plant(monkeypatch, tmp_path):
    """Returns a function that sets the call which the gate watches. The gate's list starts empty."""

    def plant(call):
        op = Op("planted", call, call, call, Cases(Spec, [], lambda spec: [], lambda: Work(1)))
        monkeypatch.setattr(workloads, "named", lambda name: workloads.Workload(op, Case("", torch.half, lambda _: {})))

    monkeypatch.setattr(gate, "WATCHED", ["planted"])
    monkeypatch.setattr(gate, "LIST", tmp_path / "list.txt")
    gate.LIST.touch()
    return plant


def test_the_gate_fails_when_a_free_loop_gains_shared_memory(plant, capsys):
    plant(lambda: planted_slowness.matmul(gathered=False))
    assert gate.main(["--update"]) == 0 and gate.LIST.read_text() == "planted product\n"
    assert gate.main([]) == 0

    plant(lambda: planted_slowness.matmul(gathered=True))
    assert gate.main([]) == 1
    assert "FAILED product has gained" in capsys.readouterr().out

    assert gate.main(["--update"]) == 0 and gate.LIST.read_text() == ""
    assert "Left the list: product in planted" in capsys.readouterr().out
    assert gate.main([]) == 0


def test_the_gate_fails_when_a_listed_kernel_is_not_launched(plant, capsys):
    gate.LIST.write_text("planted product\n")
    plant(planted_slowness.copy)
    assert gate.main([]) == 1
    assert "planted does not launch product" in capsys.readouterr().out


def test_figures_are_stale_once_a_launch_changes(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(record, "_jobs", lambda: [("bench.activation.1", hardware.B580)])
    for owner, name in (record, "RESULTS"), (modelled, "FILE"):
        monkeypatch.setattr(owner, name, tmp_path / f"{name}.json")
        getattr(owner, name).write_text(json.dumps({"fingerprint": record.fingerprint()}))
    assert record.main(["--check"]) == 0

    with tiles.trying({"activation": {"num_warps": tiles.TABLES["activation"].default["num_warps"] * 2}}):
        assert record.main(["--check"]) == 1
    assert capsys.readouterr().out.count("was made from other kernels") == 2
