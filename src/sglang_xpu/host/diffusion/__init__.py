"""SGLang's diffusion runtime, which has its own entry point and never runs the language models' hooks."""

from sglang_xpu import host

RUNTIME = "sglang.multimodal_gen.runtime"


def register() -> None:
    """The entry point, run once in the launcher and in every worker."""
    if not host.activate():
        return
    try:
        from sglang_xpu.host.diffusion import hooks

        hooks.apply()
    except Exception as error:
        raise SystemExit(f"sglang-xpu: {error}") from error  # SGLang would log an Exception and go on without us
