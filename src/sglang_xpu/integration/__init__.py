"""The only package that imports SGLang, and the two entry points through which SGLang finds us.

core/       what features are made of, the ledger that checks and applies them, and the platform
features/   a folder for each thing that we supply
models/     what only one architecture needs
fixes/      a file for each of SGLang's own faults that we mend
diffusion/  the same for SGLang's diffusion runtime

SGLang imports this module on every machine, so until we know that we are wanted it loads neither Triton nor our ops.
"""

from sglang_xpu import device, settings

SUPPORTED_SGLANG = "1.0.1"

_PLATFORMS = {"xpu": "XpuPlatform", "cuda": "CudaPlatform"}


def why_inactive() -> str | None:
    """None if we activate in this environment. Raises if a setting cannot be read."""
    if settings.disabled():
        return "SGLANG_XPU_DISABLE is set"
    if not device.present():
        return f"torch sees no {settings.device_kind().upper()} device"
    return None


def activate() -> str | None:
    """The platform entry point. It runs before SGLang first imports `sgl_kernel`."""
    try:
        if why_inactive():
            return None
    except ValueError as error:
        raise SystemExit(f"sglang-xpu: {error}") from None  # SGLang would log an Exception and go on without us
    from sglang_xpu.integration.core import stand_in

    stand_in.install()
    return f"sglang_xpu.integration.core.platform:{_PLATFORMS[settings.device_kind()]}"


def register() -> None:
    """The general entry point, run once in every process before it reads its arguments."""
    if activate():
        from sglang_xpu.integration.core import ledger

        ledger.of_language_models().apply()
