import json
import os

import pytest

from sglang_xpu import ops
from tests.harness import plain_environment
from tests.selfcheck import faults


def test_a_wrong_kernel_is_named_and_the_rest_still_run(command, tmp_path):
    result = command("verify", "activation", "rope", env=os.environ | faults.environment("activation=wrong", tmp_path))
    table = {tuple(line.split()[:2]): line.split()[-1] for line in result.stdout.splitlines() if line}
    assert result.returncode == 1 and "[1/" in result.stderr and "FAILED activation (triton) [" in result.stdout
    assert table["activation", "triton"] == "FAILED"
    assert all(float(table[row]) <= 1 for row in [("activation", "torch"), ("rope", "triton"), ("rope", "torch")])


@pytest.mark.full
def test_every_op_and_sglangs_attention_pass(command):
    result = command("verify", "--json")
    report = json.loads(result.stdout)
    assert [row for row in report["cases"] if row["failure"]] == []
    assert result.returncode == 0 and report["ok"] and report["format"] == 1
    assert {row["op"] for row in report["cases"] if row["provider"] == "triton"} == ops.declared().keys()
    assert len({row["op"] for row in report["cases"] if row["provider"] == "sglang"}) >= 2


@pytest.mark.full
@pytest.mark.simulator
def test_it_does_not_pass_for_want_of_anything_to_check(command):
    unknown, no_gpu = command("verify", "ropes"), command("verify", env=plain_environment())
    assert unknown.returncode == 1 and "There is no op 'ropes'" in unknown.stderr
    assert no_gpu.returncode == 1 and "sees no XPU" in no_gpu.stderr
