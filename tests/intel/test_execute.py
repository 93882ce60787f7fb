"""`make intel` runs the real machine code, passes a right kernel, and fails for a wrong one or a wrong compiler."""

import subprocess
import sys

import pytest
import torch

from sglang_xpu import ops
from tests.intel import planted
from tools import xe2
from tools.faults import kernels
from tools.intel import cache, execute, interpret, runs, toolchain

pytestmark = pytest.mark.simulator


@pytest.fixture
def make_intel(monkeypatch, capsys):
    def run(op, *arguments):
        monkeypatch.setattr(ops, "declared", lambda: {op.name: op})
        status = execute.main([*arguments, "--jobs=1"])
        return status, capsys.readouterr().out

    return run


@pytest.mark.parametrize("op", [planted.op("twice"), planted.sums_op(safe=True)])
def test_a_right_kernel_passes(make_intel, op):
    status, printed = make_intel(op, op.name)
    assert status == 0
    assert "0 of 1 runs failed" in printed


@pytest.mark.parametrize(("how", "cause"), [("thrice", "times the tolerance"), ("stray", "Fault: ")])
def test_a_wrong_kernel_fails_each_time(make_intel, how, cause):
    for _ in range(2):  # The second run finds whatever the first one cached.
        status, printed = make_intel(planted.op(how), "planted")
        assert status == 1
        assert cause in printed


def test_the_compiler_s_miscompile_fails(make_intel):
    if toolchain.versions() != toolchain.RECORDED:
        pytest.skip("another version of the compiler may not have this fault")
    status, printed = make_intel(planted.sums_op(safe=False), "planted")
    assert status == 1
    assert "FAILED planted" in printed
    assert "CompileError" not in printed


def test_a_kernel_that_no_case_launches_fails(make_intel):
    status, printed = make_intel(planted.op("twice"))
    assert status == 1
    assert "0 of 1 runs failed" in printed
    assert "FAILED rms_norm: no case" in printed


def test_only_the_same_binary_inputs_and_interpreter_skip_a_run(monkeypatch, tmp_path):
    folder_for, run, ran = cache.folder_for, xe2.run, []
    monkeypatch.setattr(
        cache, "folder_for", lambda step, *rest: folder_for(step.replace("interpreted", str(tmp_path)), *rest)
    )
    monkeypatch.setattr(xe2, "run", lambda launch: ran.append(run(launch)))

    def runs_again(how, x, factor):
        ran.clear()
        with interpret.running():
            out = torch.zeros_like(x)
            planted.square((1,), x, out, 3, SIZE=16, HOW=how)
        assert torch.equal(out, factor * x)
        return bool(ran)

    ones = torch.ones(16, 16)
    assert runs_again("twice", ones, 2)
    assert not runs_again("twice", ones.clone(), 2)
    assert runs_again("twice", ones + 1, 2)
    assert runs_again("thrice", ones, 3)
    monkeypatch.setattr(interpret, "_interpreter_digest", lambda: "another")
    assert runs_again("twice", ones, 2)


@pytest.mark.parametrize("name", ["norm.rms", "lora.linear", "moe.align"])
def test_the_fewest_runs_still_reach_every_kernel_dtype_and_switch(name):
    every = runs.every(ops.declared()[name], "bmg")
    fewest = runs.fewest(every)
    assert len(fewest) < len(every)
    assert {each for run in fewest for each in run.covers} == {each for run in every for each in run.covers}


def test_a_model_s_layer_is_run_in_each_dtype():
    op = ops.declared()["norm.rms"]
    dtypes = {dtype for run in runs.fewest(runs.every(op, "bmg")) if not run.is_edge for _, dtype in run.kernels}
    assert dtypes == {torch.float16, torch.bfloat16, torch.float32}


@pytest.mark.parametrize(
    ("description", "op"),
    [
        ("silu is an eighth too steep", "activation"),
        ("the saved history is one token old", "conv.prefill"),
        ("the last key is masked", "attention.dense"),
    ],
)
def test_a_planted_fault_fails(description, op, tmp_path):
    family = op.partition(".")[0]
    (fault,) = (each for each in kernels.FAULTS if each.description == description and each.file.startswith(family))
    fault.plant(tmp_path)
    program = (
        f"import sglang_xpu; sglang_xpu.__path__.insert(0, {str(tmp_path)!r});"
        f"import pathlib, tools.intel.toolchain; tools.intel.toolchain.HOME = pathlib.Path({str(toolchain.HOME)!r});"
        f"from tools.intel import execute; raise SystemExit(execute.main([{op!r}, '--case= float16', '--jobs=1']))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 1
    assert "Mismatch" in done.stdout, done.stderr
