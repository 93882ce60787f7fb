"""For some models and flags, SGLang picks Intel's compiled attention by itself, whether or not the wheel is here."""

import logging
from collections.abc import Callable
from typing import Any

from sglang_xpu.integration.core import stand_in
from sglang_xpu.integration.core.feature import Feature
from sglang_xpu.integration.core.seam import Seam

logger = logging.getLogger(__name__)

FEATURE = Feature("defaults that need no wheel", found_in=("1.0.1",))

WHEEL = "intel_xpu"


def _without_wheel(server_args: Any, step: Callable[[Any], None]) -> None:
    """A user's own intel_xpu was refused before this step, so any that it leaves is SGLang's choice."""
    from sglang.srt.arg_groups.overrides import declare_resolution, resolved_view

    step(server_args)
    if not stand_in.installed():
        return
    if resolved_view(server_args).attention_backend == WHEEL:
        logger.info("sglang-xpu: attention takes triton, because SGLang's choice, %s, needs Intel's sgl_kernel.", WHEEL)
        declare_resolution(server_args, "sglang-xpu", attention_backend="triton")


def _register(register: Callable[[str], Any]) -> None:
    for step in "handle_model_specific_adjustments", "handle_deterministic_inference":
        register(step)(_without_wheel)


SEAMS = (
    Seam(
        "sglang.srt.arg_groups.resolution_hooks.register_resolution_hook",
        "name",
        "register",
        reason="gpt-oss, Llama 4 and deterministic inference default to intel_xpu, and would die at the first request.",
        until="SGLang asks whether the wheel is installed.",
        hook=_register,
    ),
)
