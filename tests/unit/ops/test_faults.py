"""The tool that plants faults in the kernels. `make test-full` runs all of its faults."""

import dataclasses
import os
import shutil
import subprocess
import sys

import pytest

from tools.faults import decoders, kernels
from tools.faults.fault import OPS, BadFault
from tools.faults.layers import LAYERS

FAULTS = decoders.FAULTS + kernels.FAULTS
(EXPONENT,) = (
    fault for fault in FAULTS if str(fault) == "weights/decoding.py: in float32, fp8 gains two exponent bits"
)


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


def test_each_fault_still_fits_its_kernel_and_each_family_has_some():
    assert all(fault.function() for fault in FAULTS)
    assert {layer for fault in FAULTS for layer in fault.layers} == LAYERS.keys()
    families = {path.parent.name for path in OPS.glob("*/reference.py")}
    assert {fault.file.partition("/")[0] for fault in FAULTS} == {*families, "weights"}


def test_a_fault_whose_text_has_gone_is_an_error(tmp_path):
    with pytest.raises(BadFault, match="occurs 0 times"):
        dataclasses.replace(EXPONENT, old="no such text").plant(tmp_path)


@pytest.mark.full
def test_an_fp8_decoder_that_is_right_only_for_large_codes_is_caught():
    done = python("-m", "tools.faults", str(EXPONENT))
    assert done.returncode == 0 and "the op tests caught 1 and the self-check caught 1" in done.stdout, done


@pytest.mark.full
def test_a_change_that_no_case_shows_fails_the_tool():
    harmless = "fault.in_file('norm/kernels.py', ('harmless', '/ WIDTH + eps', '/ WIDTH + 1 * eps', 'norm.rms'))"
    script = f"from tools.faults import __main__, fault, kernels; kernels.FAULTS += {harmless}; exit(__main__.main())"
    done = python("-c", script, "harmless")
    assert done.returncode == 1 and done.stdout.count("MISSED") == 2, done


@pytest.mark.full
def test_verify_fails_for_that_fp8_decoder(command, tmp_path):
    EXPONENT.plant(shutil.copytree(OPS.parent, tmp_path / "sglang_xpu"))
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    done = command("verify", "quant.fp8", env=os.environ | {"PYTHONPATH": path})
    assert done.returncode == 1 and "FAILED quant.fp8 (triton)" in done.stdout, done
