import shlex
import shutil

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from sglang_xpu import integration
from sglang_xpu.cli import setup
from tests.harness.requirements import closure, direct

XPU_INDEX = "--index-url https://download.pytorch.org/whl/xpu"


def test_help_lists_every_command_and_imports_nothing(machine):
    machine.add_torch(xpu=False)
    result = machine.run("--help")
    assert result.returncode == 0 and not machine.imported
    assert all(
        f"\n    {name} " in result.stdout for name in ("demo", "doctor", "report", "setup", "simulate", "verify")
    )
    assert machine.run().returncode == machine.run("serve").returncode == 2


@pytest.mark.parametrize("arguments", [["setup"], ["setup", "--dry-run"], ["demo"]])
def test_an_intel_gpu_under_the_cuda_torch_stops_with_the_fix(machine, arguments):
    machine.add_torch(xpu=False)
    machine.add_pci()
    result = machine.run(*arguments)
    assert result.returncode == 1 and not result.stdout and not machine.imported
    assert "8086:e20b" in result.stderr and "without XPU support" in result.stderr
    install = f"{machine.python} -m pip install torch==2.14.1 torchvision==0.29.1 {XPU_INDEX}"
    assert f"uninstall --yes torch triton && {install}" in result.stderr


@pytest.mark.parametrize(
    "other", [{"vendor": "0x10de"}, {"kind": "0x020000"}, {"device": "0x3e92"}], ids=["NVIDIA", "Ethernet", "UHD 630"]
)
def test_other_devices_do_not_stop_it(machine, other):
    machine.add_torch(xpu=False)
    machine.add_pci(**other)
    assert machine.run("setup", "--dry-run").returncode == 0


def test_a_dry_run_prints_commands_that_keep_intels_torch_and_triton(machine):
    machine.add_torch(xpu=True)
    machine.add_pci()
    result = machine.run("setup", "--dry-run")
    resolved, unresolved, vision = map(shlex.split, result.stdout.splitlines())
    assert result.returncode == 0 and not machine.imported
    assert resolved[:4] == [str(machine.python), "-m", "pip", "install"] and "pillow<13" in resolved
    assert {"--no-deps", f"sglang=={integration.SUPPORTED_SGLANG}", "xgrammar==0.2.9"} <= set(unresolved)
    assert vision[-5:] == ["torchvision", "torch==2.14.1+xpu", "triton-xpu==3.8.0", *XPU_INDEX.split()]


def test_the_empty_triton_that_vllm_installs_is_not_asked_of_pytorchs_index(machine):
    machine.add_torch(xpu=True)
    machine.add("triton", "3.8.0+xpu", package=None)
    assert machine.run("setup", "--dry-run").stdout.endswith(f"torch==2.14.1+xpu triton-xpu==3.8.0 {XPU_INDEX}\n")


def test_diffusion_adds_its_packages_and_asks_for_ffmpeg(machine):
    machine.add_torch(xpu=False)
    result = machine.run("setup", "--diffusion", "--dry-run")
    assert {"--no-deps", "cache-dit==1.5.1"} <= set(result.stdout.splitlines()[1].split()) and "ffmpeg" in result.stderr
    assert "cache-dit" not in machine.run("setup", "--dry-run").stdout


def test_without_pip_it_takes_uv_or_says_how_to_get_pip(machine):
    machine.add_torch(xpu=False)
    shutil.rmtree(machine.site / "pip")
    assert "ensurepip" in machine.run("setup").stderr
    machine.add_program("uv", "exit 7")
    result = machine.run("setup")
    assert result.stdout.startswith(f"uv pip install --python {machine.python} ") and result.stdout.count("\n") == 1
    assert result.returncode == 1 and "failed with status 7" in result.stderr


@pytest.mark.simulator  # the rig's packages were not installed by `setup`
def test_the_lists_agree_with_the_packages_own_requirements():
    resolved = closure(setup.RESOLVED + setup.DIFFUSION_RESOLVED)
    assert "httpx" in resolved and not resolved & {"torch", "triton"}
    ours = {canonicalize_name(r.name): r for r in map(Requirement, setup.RESOLVED + setup.UNRESOLVED)}
    present = closure(setup.RESOLVED) | ours.keys() | {"torch", "triton"}
    for name in setup.UNRESOLVED[1:]:
        assert direct(Requirement(name).name).keys() <= present
    for name in setup.DIFFUSION_UNRESOLVED:
        assert direct(Requirement(name).name).keys() <= present | resolved | {"diffusers"}


@pytest.mark.simulator
def test_every_bound_is_sglangs_own():
    listed = setup.RESOLVED + setup.UNRESOLVED + setup.DIFFUSION_RESOLVED + setup.DIFFUSION_UNRESOLVED
    ours = {canonicalize_name(r.name): r for r in map(Requirement, listed)}
    sglang = direct("sglang", ["diffusion"])
    shared = ours.keys() & sglang.keys()
    assert len(shared) > 40 and "diffusers" in shared
    assert {name: ours[name].specifier for name in shared} == {name: sglang[name].specifier for name in shared}
