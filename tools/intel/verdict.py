"""Compiles one use of a kernel, and says what is wrong with the result."""

from dataclasses import dataclass

from sglang_xpu import device
from tools.intel import compiler, toolchain
from tools.intel.compiler import Binary, CompileError, Spirv
from tools.intel.launches import Use

SPILL_LIMIT = 1000  # Bytes for each hardware thread.
# These are a driver's limits for one work-group. The compiler does not check them, so only a launch would fail.
SHARED_BYTES = {"bmg": 128 << 10, "pvc": 128 << 10, "dg2": 64 << 10}
WORK_ITEMS = 1024
WARPS = {"bmg": 64, "pvc": 64, "dg2": 128}  # With 256 registers, a core holds half as many.


@dataclass(frozen=True)
class Verdict:
    use: Use
    binary: Binary | None = None
    failure: str | None = None
    warning: str | None = None


def judge(use: Use) -> Verdict:
    """Compiles a use and checks it. SGLang's kernels must compile too, but their spills and `tl.dot`s do not fail."""
    try:
        spirv = compiler.to_spirv(use.variant, compiler.features(use.gpu_family))
        if spirv.has_float64:
            return Verdict(use, failure="uses float64")
        if use.ours and spirv.has_dot and not device.FAMILIES[use.gpu_family].matrix_units:
            return Verdict(use, failure="uses tl.dot, and this GPU family gives it no matrix units")
        if excess := _past_limits(spirv, use.gpu_family):
            return Verdict(use, failure=excess)
        binary = compiler.to_binary(spirv, use.gpu_family)
    except CompileError as error:
        return Verdict(use, failure=f"does not compile: {error}")
    if excess := _past_limits(spirv, use.gpu_family, binary.registers):
        return Verdict(use, binary, failure=excess)
    if binary.overrun:
        cause = f"`{binary.overrun}` is outside its variable. If it is a cast to float16, use `cast_reduced`"
        return Verdict(use, binary, failure=f"is miscompiled: {cause}")
    if use.ours and spirv.has_dot and not binary.dpas:
        return Verdict(use, binary, failure="gets no DPAS for its tl.dot")
    if use.ours and binary.spilled_bytes > SPILL_LIMIT:
        spill = f"spills {binary.spilled_bytes:,} bytes with {binary.registers} registers"
        # Spills move erratically between versions of the compiler, and Debian keeps only the latest.
        if toolchain.versions() != toolchain.RECORDED:
            return Verdict(use, binary, warning=f"{spill}, under a version of the compiler that is not recorded")
        return Verdict(use, binary, failure=spill)
    return Verdict(use, binary)


def _past_limits(spirv: Spirv, gpu_family: str, registers: int = 128) -> str | None:
    if spirv.shared_bytes > SHARED_BYTES[gpu_family]:
        return f"needs {spirv.shared_bytes:,} bytes of shared memory, and a work-group has {SHARED_BYTES[gpu_family]:,}"
    most = min(WORK_ITEMS // spirv.warp_size, WARPS[gpu_family] * 128 // registers)
    if spirv.warps > most:
        return f"needs {spirv.warps} warps of {spirv.warp_size}, and with {registers} registers a work-group has {most}"
    return None
