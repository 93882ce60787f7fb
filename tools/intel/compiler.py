"""Runs the two stages of a compile: Intel's Triton makes SPIR-V, and ocloc turns that into machine code.

The results of each stage are cached on disk under a hash of its inputs. `make intel`, the interpreter and the cost
model share that cache.
"""

import functools
import hashlib
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tools.intel import cache, source, toolchain, visa
from tools.intel.variant import Variant

SUB_GROUP_SIZES = {"bmg": [16, 32], "pvc": [16, 32], "dg2": [8, 16, 32]}  # ocloc reports the other properties.
GPU_FAMILIES = tuple(SUB_GROUP_SIZES)
REBUILD_ABOVE = 1000  # Spilled bytes at which Intel's Triton 3.6 to 3.8 builds again, with 256 registers.
TIME_LIMIT = 240  # Seconds for one step. Only a kernel that spills very badly comes near it.
_REGISTER_BYTES = {"bmg": 64, "pvc": 64, "dg2": 32}
_REGISTER_FLAGS = {
    "default": "",
    "128": "-cl-intel-128-GRF-per-thread",
    "256": "-cl-intel-256-GRF-per-thread",
    "auto": "-cl-intel-enable-auto-large-GRF-mode",
}
_WORKER = Path(__file__).with_name("worker.py")
# This is worked out at import, because compiles run in threads, and `ast.parse` is not thread-safe in Python 3.11.
_WORKER_DIGEST = source.digest([_WORKER, *_WORKER.parent.glob("backports/*.py")])


class CompileError(RuntimeError):
    """One of Intel's compilers refused a kernel."""


@dataclass(frozen=True)
class Spirv:
    """The SPIR-V that Intel's Triton made for a variant, and its metadata."""

    folder: Path = field(repr=False)
    entry: str
    warps: int
    warp_size: int
    shared_bytes: int
    grf_mode: str
    has_dot: bool
    has_float64: bool

    @property
    def code(self) -> bytes:
        return (self.folder / "kernel.spv").read_bytes()

    @property
    def ttgir(self) -> str:
        """Triton's IR with its layouts. A `convert_layout` or `local_alloc` there is what uses shared memory."""
        return (self.folder / "kernel.ttgir").read_text()


@dataclass(frozen=True)
class Statistics:
    """What a kernel's machine code holds. Bytes are per hardware thread, and instruction counts are static."""

    registers: int
    spilled_bytes: int
    private_bytes: int  # Arrays kept in memory, which are not counted as spills.
    dpas: int
    block_loads: int
    instructions: int


@dataclass(frozen=True)
class Binary(Statistics):
    """A kernel's machine code, as files in the cache."""

    overrun: str | None  # An instruction that shows a miscompile: it reaches outside its variable.
    folder: Path = field(repr=False)

    @property
    def listing(self) -> str:
        return (self.folder / "kernel.asm").read_text()

    @property
    def ze_info(self) -> str:
        """The metadata from which the driver sets up a launch."""
        return (self.folder / "kernel.ze_info").read_text()

    @property
    def constants(self) -> bytes:
        return (self.folder / "kernel.constants").read_bytes()

    @property
    def digest(self) -> str:
        """A hash of the machine code, which two variants may share."""
        return hashlib.sha256(repr((self.listing, self.ze_info, self.constants)).encode()).hexdigest()


@functools.cache
def features(gpu_family: str) -> dict[str, Any]:
    """Returns the device properties that a driver would report to Triton."""

    def make(folder: Path) -> None:
        listed = _run([*toolchain.ocloc(), "query", "CL_DEVICE_EXTENSIONS", "-device", gpu_family], folder)
        (folder / "facts.json").write_text(json.dumps(listed.split()))

    extensions = _facts(cache.folder_for("compiled", (toolchain.versions(), gpu_family), make))
    optional = ("subgroup_matrix_multiply_accumulate", "subgroup_2d_block_io", "bfloat16_conversions")
    return {
        "sub_group_sizes": SUB_GROUP_SIZES[gpu_family],
        "has_fp64": "cl_khr_fp64" in extensions,
        **{f"has_{name}": f"cl_intel_{name}" in extensions for name in optional},
    }


def to_spirv(variant: Variant, device: dict[str, Any]) -> Spirv:
    """Compiles a variant with Intel's Triton, for a device with these features."""

    def make(folder: Path) -> None:
        for name, text in {**variant.modules, "job": variant.job}.items():
            (folder / f"{name}.py").write_text(text)
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("TRITON_", "PYTHON"))}
        # Without line numbers the SPIR-V doesn't depend on where it was made.
        environment |= {"TRITON_CACHE_DIR": str(folder / "triton"), "TRITON_DISABLE_LINE_INFO": "1"}
        _run(
            [sys.executable, "-S", str(_WORKER), str(toolchain.triton_site()), json.dumps(device)], folder, environment
        )

    kept = cache.folder_for("compiled", (toolchain.TRITON, worker_digest(), variant.job, device), make)
    return Spirv(kept, **_facts(kept))


def to_binary(spirv: Spirv, gpu_family: str) -> Binary:
    """Compiles SPIR-V as the driver would, and returns the build that Triton would launch."""
    binary = _build(spirv, gpu_family, spirv.grf_mode)
    if spirv.grf_mode == "default" and binary.spilled_bytes > REBUILD_ABOVE and spirv.warps <= 32:
        return _build(spirv, gpu_family, "256")
    return binary


def worker_digest() -> str:
    """Returns a hash of the code that drives Intel's Triton, with its backports."""
    return _WORKER_DIGEST


def _build(spirv: Spirv, gpu_family: str, grf_mode: str) -> Binary:
    options = ("-options", _REGISTER_FLAGS[grf_mode], "-internal_options", "-ze-emit-zebin-visa-sections")

    def make(folder: Path) -> None:
        ocloc, device = toolchain.ocloc(), ("-device", gpu_family)
        files = ("-spirv_input", "-file", str(spirv.folder / "kernel.spv"), "-o", "output.bin")
        _run([*ocloc, "compile", *files, *device, *options], folder)
        _run([*ocloc, "disasm", "-file", "output.bin", "-dump", "dump", *device], folder)
        sections = {"asm": f".text.{spirv.entry}.asm", "ze_info": ".ze_info", "constants": ".data.const"}
        for suffix, name in sections.items():
            section = folder / "dump" / name
            (folder / f"kernel.{suffix}").write_bytes(section.read_bytes() if section.exists() else b"")
        facts = _read((folder / "kernel.ze_info").read_text(), (folder / "kernel.asm").read_text())
        if not facts.instructions:
            raise CompileError("ocloc reported success, but the binary holds no code")
        overrun = visa.first_overrun((folder / "dump/.visaasm").read_text(), _REGISTER_BYTES[gpu_family])
        (folder / "facts.json").write_text(json.dumps(vars(facts) | {"overrun": overrun}))

    switches = sorted(item for item in os.environ.items() if item[0].startswith("IGC_"))  # The compiler reads these.
    kept = cache.folder_for("compiled", (toolchain.versions(), switches, spirv.code, gpu_family, options), make)
    return Binary(folder=kept, **_facts(kept))


def _read(ze_info: str, listing: str) -> Statistics:
    def stated(name: str) -> int:
        return max(map(int, re.findall(rf"\b{name}:\s*(\d+)", ze_info)), default=0)

    return Statistics(
        registers=stated("grf_count"),
        spilled_bytes=stated("spill_size"),
        private_bytes=stated("private_size"),
        dpas=len(re.findall(r"\bdpasw?\.\d", listing)),
        block_loads=len(re.findall(r"rd:[1-9]\d*; load_block2d", listing)),  # A prefetch has rd:0.
        instructions=len(re.findall(r"\(\d+\|M\d+\)", listing)),
    )


def _facts(folder: Path) -> Any:
    return json.loads((folder / "facts.json").read_text())


def _run(command: list[str], folder: Path, environment: dict[str, str] | None = None) -> str:
    try:
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=TIME_LIMIT)
    except subprocess.TimeoutExpired:
        raise CompileError(f"the compiler did not finish in {TIME_LIMIT} s") from None
    if done.returncode:
        raise CompileError(f"exit status {done.returncode}:\n{(done.stdout + done.stderr).strip()[-2000:]}")
    return done.stdout
