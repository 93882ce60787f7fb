"""Finds the known faults of an install from files and environment variables alone, without importing torch."""

import csv
import grp
import importlib.metadata
import os
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from sglang_xpu.cli import Stop, _gpus, _packages, require_settings
from sglang_xpu.cli._packages import INTEL_TRITONS, PYTORCH_INDEX, folder, pip, shell, version

IPEX = "intel_extension_for_pytorch"
PLUGIN = "sglang_xpu"


@dataclass(frozen=True)
class Finding:
    name: str
    cause: str
    fix: str
    fatal: bool = True  # whether serving would fail


def in_packages() -> Iterator[Finding]:
    """Checks the installed packages. If a finding is fatal, importing Triton or SGLang is not safe."""
    if cause := _packages.torch_misses_the_gpu():
        yield Finding("torch", cause, _packages.xpu_torch_command())
    elif not folder("torch"):
        yield Finding("torch", "torch is not installed.", _packages.xpu_torch_command())
    torch, vision = version("torch") or "", version("torchvision")
    if torch.endswith("+xpu") and vision and not vision.endswith("+xpu"):
        install = pip("install", "torchvision", f"torch=={torch}", "--index-url", f"{PYTORCH_INDEX}/xpu")
        cause = f"torchvision {vision}, which SGLang imports, is not the XPU build that goes with torch {torch}."
        yield Finding("torchvision", cause, shell(pip("uninstall", "torchvision"), install))
    yield from _triton()
    if version(IPEX) or folder(IPEX):
        yield Finding(
            "ipex",
            f"{IPEX} {version(IPEX) or ''} is left over. It was retired at torch 2.8, and ends any process that "
            f"imports it under torch {torch}, as torch itself may. Its features are in torch.xpu now.",
            shell(pip("uninstall", IPEX)),
        )


def _triton() -> Iterator[Finding]:
    intel, cuda, triton = _packages.installed(*INTEL_TRITONS), _packages.cuda_triton(), folder("triton")
    if not intel:
        if _packages.torch_has_xpu() and not (triton and (triton / "backends/intel").is_dir()):
            found = f"the CUDA Triton {cuda}" if cuda else "no Triton"
            yield Finding("triton", f"torch is an XPU build, but there is {found}.", _packages.xpu_torch_command())
        elif folder("torch") and not triton:
            yield Finding("triton", "This build of torch came without Triton.", _packages.xpu_torch_command())
        return
    name, release = next(iter(intel.items()))
    fix = shell(
        pip("uninstall", *(["triton"] if cuda else []), *intel),
        pip("install", "--no-deps", f"{name}=={release}", "--index-url", f"{PYTORCH_INDEX}/xpu"),
    )
    if not _intact(name):
        how = f"has overwritten Intel's {name} {release}" if cuda else f"was removed, and took files of {name} with it"
        yield Finding(
            "triton", f"The CUDA wheel triton{f' {cuda}' if cuda else ''} {how}: both unpack into triton/.", fix
        )
    elif cuda:
        cause = f"The CUDA wheel triton {cuda} lies under {name}, and upgrading or removing it will break Intel's."
        yield Finding("triton", cause, fix, fatal=False)


def _intact(name: str) -> bool:
    """Returns whether the files under triton/ still have the sizes that this wheel recorded."""
    wheel = importlib.metadata.distribution(name)
    record = csv.reader((wheel.read_text("RECORD") or "").splitlines())
    sizes = {
        Path(str(wheel.locate_file(row[0]))): int(row[2]) for row in record if row[0].startswith("triton/") and row[2]
    }
    return bool(sizes) and all(path.exists() and path.stat().st_size == size for path, size in sizes.items())


def in_variables() -> Iterator[Finding]:
    """Checks the environment variables. Every finding except `settings` means that SGLang runs without the plugin."""
    try:
        require_settings()
    except Stop as error:
        yield Finding("settings", str(error), "Correct the variable, or unset it.")
    # SGLang matches these names exactly: it strips no quotes, and is case-sensitive.
    allowed = [name.strip() for name in os.environ.get("SGLANG_PLUGINS", "").split(",") if name.strip()]
    if os.environ.get("SGLANG_PLUGINS") and PLUGIN not in allowed:
        fix = f"export SGLANG_PLUGINS={shlex.quote(','.join([*allowed, PLUGIN]))}"
        yield Finding("SGLANG_PLUGINS", f"SGLANG_PLUGINS does not list {PLUGIN}, so SGLang skips us.", fix)
    if (chosen := os.environ.get("SGLANG_PLATFORM")) and chosen != PLUGIN:
        yield Finding("SGLANG_PLATFORM", f"SGLANG_PLATFORM is {chosen!r}, so SGLang skips us.", "unset SGLANG_PLATFORM")
    if not importlib.metadata.entry_points(group="sglang.srt.platforms", name=PLUGIN):
        fix = f"In the checkout: {shell(pip('install', '.'))}"
        yield Finding("entry-points", "sglang-xpu is on the path but not installed, so SGLang skips us.", fix)


def in_system() -> Iterator[Finding]:
    """Checks what Intel's driver and Triton need of the machine. None is fatal if a trial kernel ran anyway."""
    for gpu in _gpus.intel_gpus():
        yield from _render_node(gpu)
    if not any(shutil.which(name) for name in (os.environ.get("CXX", ""), "icpx", "clang++", "g++")):
        yield Finding("compiler", "There is no C++ compiler to build Triton's launcher.", "sudo apt install g++")
    if not any((Path(place) / "level_zero/ze_api.h").exists() for place in _include_path()):
        cause = "The Level Zero headers (level_zero/ze_api.h), which Triton's launcher includes, are missing."
        yield Finding("level-zero", cause, "sudo apt install libze-dev")
    if not Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists():
        cause = "Python's headers, which Triton's launcher includes, are missing."
        yield Finding("python-headers", cause, f"sudo apt install python{sysconfig.get_python_version()}-dev")
    clash = "so Triton builds its launcher against that SYCL runtime, not the one that came with torch."
    if root := os.environ.get("ONEAPI_ROOT"):
        fix = "unset ONEAPI_ROOT  # and do not source setvars.sh"
        yield Finding("ONEAPI_ROOT", f"ONEAPI_ROOT is {root!r}, {clash}", fix)
    elif icpx := shutil.which("icpx"):
        yield Finding("icpx", f"{icpx} is on PATH, {clash}", "Take oneAPI off PATH, and do not source setvars.sh.")


def _render_node(gpu: _gpus.Gpu) -> Iterator[Finding]:
    node, name = gpu.render_node, f"the Intel GPU {gpu.device_id} at {gpu.address}"
    if node is None:
        fix = "Install a newer kernel and firmware: https://dgpu-docs.intel.com/driver/client/overview.html"
        yield Finding("render-node", f"No kernel driver (xe or i915) has taken {name}.", fix)
    elif not node.exists():
        cause = f"{node}, the render node of {name}, is not there, as in a container that was not given it."
        yield Finding("render-node", cause, "docker run --device /dev/dri ...")
    elif not os.access(node, os.R_OK | os.W_OK):
        gid = node.stat().st_gid
        group = next((entry.gr_name for entry in grp.getgrall() if entry.gr_gid == gid), str(gid))
        fix = f'sudo usermod -aG {shlex.quote(group)} "$USER"  # then log in again; for Docker, --group-add {gid}'
        yield Finding("render-node", f"You may not open {node}, the render node of {name}.", fix)


def _include_path() -> Iterator[str | Path]:
    for variable in "LEVEL_ZERO_V1_SDK_PATH", "ZE_PATH":
        if root := os.environ.get(variable):
            yield Path(root, "include")
    for variable in "CPATH", "CPLUS_INCLUDE_PATH":
        yield from filter(None, os.environ.get(variable, "").split(os.pathsep))
    yield from (_gpus.ROOT / "usr/include", _gpus.ROOT / "usr/local/include", Path(sys.prefix, "include"))
    if triton := folder("triton"):
        yield triton / "backends/intel/include"
