import json
import os

import pytest

from sglang_xpu import ops
from tests.harness import faults, plain_environment


def test_a_wrong_kernel_is_named_and_the_rest_still_run(command, tmp_path):
    result = command("verify", "activation", "rope", env=os.environ | faults.environment("activation=wrong", tmp_path))
    table = {tuple(line.split()[:2]): line.split()[-1] for line in result.stdout.splitlines() if line}
    assert result.returncode == 1 and "[1/" in result.stderr and "FAILED activation (triton) [" in result.stdout
    assert table["activation", "triton"] == "FAILED"
    assert all(float(table[row]) <= 1 for row in [("activation", "torch"), ("rope", "triton"), ("rope", "torch")])


@pytest.mark.full
def test_the_json_report_has_every_edge_case(command):
    result = command("verify", "--json", "norm.rms")
    report = json.loads(result.stdout)
    assert result.returncode == 0 and report["ok"] and report["format"] == 1
    passed = {(row["provider"], row["case"]) for row in report["cases"] if row["error"] <= 1}
    assert passed >= {(side, case.name) for side in ("triton", "torch") for case in ops.declared()["norm.rms"].edges}


@pytest.mark.full
def test_sglangs_attention_passes(command):
    result = command("verify", "sglang_attention")
    assert result.returncode == 0 and result.stdout.endswith(" passed, 0 failed\n")
    assert "sglang_attention.prefill" in result.stdout and "sglang_attention.decode" in result.stdout


@pytest.mark.full
@pytest.mark.simulator
def test_it_does_not_pass_for_want_of_anything_to_check(command):
    unknown, no_gpu = command("verify", "ropes"), command("verify", env=plain_environment())
    assert unknown.returncode == 1 and "There is no op 'ropes'" in unknown.stderr
    assert no_gpu.returncode == 1 and "sees no XPU" in no_gpu.stderr


@pytest.mark.full
def test_graphs_are_replayed_under_load_and_a_crash_is_named(command, tmp_path):
    assert command("verify", "graphs").stdout.endswith("1 passed, 0 failed\n")
    crashed = command("verify", "graphs", env=os.environ | faults.environment("capture=crash", tmp_path))
    assert crashed.returncode == 1 and "Segmentation fault" in crashed.stdout
