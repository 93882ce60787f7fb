"""`make intel` passes a sound kernel, and fails for each fault that it is there to find, with the real compilers."""

import dataclasses

import pytest
import torch

from sglang_xpu import ops
from tests.intel import planted
from tools.intel import compiler, toolchain
from tools.intel.__main__ import main

pytestmark = pytest.mark.simulator

HOARDER = planted.op("hoard", size=64, num_warps=1)


@pytest.fixture
def make_intel(monkeypatch, capsys):
    def run(op, *gpu_families):
        monkeypatch.setattr(ops, "declared", lambda: {op.name: op})
        status = main([op.name, *(f"--chip={name}" for name in gpu_families)])
        return status, capsys.readouterr().out

    return run


def test_a_sound_kernel_passes_on_every_gpu_family(make_intel):
    status, printed = make_intel(planted.op("twice"))
    assert status == 0
    assert "| planted | `square` | 0 / 128 | 0 / 128 | 0 / 128 |" in printed
    assert "0 of 3 builds failed" in printed  # every model asked for the same variant


def test_a_matrix_kernel_passes_with_dpas(make_intel):
    status, printed = make_intel(planted.op("dot", dtype=torch.float16), "bmg", "pvc")
    assert status == 0
    assert "| 0 / 128 DPAS | 0 / 128 DPAS |" in printed


@pytest.mark.parametrize(
    ("op", "gpu_family", "cause"),
    [
        (planted.op("float64"), "bmg", "uses float64"),
        (planted.op("dot"), "pvc", "gets no DPAS"),
        (planted.op("dot", dtype=torch.float16), "dg2", "uses tl.dot"),
        (planted.op("gather", size=256, num_warps=32), "dg2", "needs 263,168 bytes of shared memory"),
        (planted.op("twice", size=64, num_warps=64), "bmg", "needs 64 warps of 32"),
        (planted.op("unknown"), "bmg", "does not compile"),
    ],
)
def test_a_fault_fails(make_intel, op, gpu_family, cause):
    status, printed = make_intel(op, gpu_family)
    assert status == 1
    assert f"FAILED square on {gpu_family}: {cause}" in printed


@pytest.mark.parametrize(("recorded", "status", "level"), [(True, 1, "FAILED"), (False, 0, "WARNING")])
def test_a_spill_fails_under_the_recorded_compiler_and_warns_under_another(
    make_intel, monkeypatch, recorded, status, level
):
    monkeypatch.setattr(toolchain, "RECORDED", toolchain.versions() if recorded else {})
    found, printed = make_intel(HOARDER, "bmg")
    assert found == status
    assert f"{level} square on bmg: spills" in printed
    assert "with 256 registers" in printed  # the driver's second build is the one that counts


@pytest.mark.parametrize("gpu_family", ["bmg", "pvc"])
def test_the_miscompiled_cast_fails_and_its_safe_spelling_passes(make_intel, gpu_family):
    assert make_intel(planted.sums_op(safe=True), gpu_family)[0] == 0
    if toolchain.versions() != toolchain.RECORDED:
        pytest.skip("another version of the compiler may not have this fault")
    status, printed = make_intel(planted.sums_op(safe=False), gpu_family)
    assert status == 1
    assert f"FAILED two_sums on {gpu_family}: is miscompiled" in printed


def test_nothing_is_compiled_where_an_op_declines(make_intel):
    op = planted.op("dot", dtype=torch.float16)
    op = dataclasses.replace(op, declines=lambda device: None if device.matrix_units else "no matrix units")
    status, printed = make_intel(op, "bmg", "dg2")
    assert status == 0
    assert "| 0 / 128 DPAS | -   |" in printed


def test_a_second_run_compiles_nothing(make_intel, monkeypatch):
    make_intel(planted.op("twice"), "bmg")
    monkeypatch.setattr(compiler, "_run", None)
    assert make_intel(planted.op("twice"), "bmg")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["norms"], "'norms' is not one of"), (["norm", "-k", "absent"], "no kernel")],
)
def test_a_choice_that_would_check_nothing_is_refused(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err
