"""The only package that imports SGLang, and the two entry points through which SGLang finds us.

SGLang imports this module on every machine, so until we know that we are wanted it loads neither Triton nor our ops.
"""

from sglang_xpu import device, settings

SUPPORTED_SGLANG = "1.0.1"
DIFFUSION_FAMILIES = ("attention", "dit")  # the ops that only `host.diffusion` calls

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
    from sglang_xpu.host import stand_in

    stand_in.install()
    return f"sglang_xpu.host.platform:{_PLATFORMS[settings.device_kind()]}"


def register() -> None:
    """The general entry point, run once in every process before it reads its arguments."""
    if activate():
        from sglang_xpu.host import ledger

        ledger.apply()
