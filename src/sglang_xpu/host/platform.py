"""The platform that SGLang runs on while we are active. It is SGLang's own, with our checks and defaults."""

import logging
from typing import Any

import sglang
import torch
from sglang.srt.platforms.cuda import CudaSRTPlatform
from sglang.srt.platforms.xpu import XpuSRTPlatform

from sglang_xpu import __version__, settings
from sglang_xpu.host import DIFFUSION_FAMILIES, SUPPORTED_SGLANG, ledger, stand_in

logger = logging.getLogger("sglang_xpu")


class Plugin:
    def apply_server_args_defaults(self, server_args: Any) -> None:
        for feature in ledger.require().features:
            if hasattr(feature, "resolve_arguments"):
                feature.resolve_arguments(server_args)
        if sglang.__version__ != SUPPORTED_SGLANG:
            logger.warning(
                "sglang-xpu supports SGLang %s. This is %s: every seam matches, but we have not tested it.",
                SUPPORTED_SGLANG,
                sglang.__version__,
            )
        logger.info("sglang-xpu %s is active: %s", __version__, _summary(server_args))

    def post_load_model(self, model: torch.nn.Module) -> None:
        ledger.require()  # a worker applies the seams for itself


def _summary(server_args: Any) -> str:
    """What is to serve each family. Workers warn where their device or the self-check overrules it."""
    from sglang_xpu import ops, providers
    from sglang_xpu.host import own_code

    served: dict[str, dict[str, None]] = {}
    for name, op in ops.declared().items():
        if op.family in DIFFUSION_FAMILIES:
            continue
        provider = "Intel's sgl_kernel" if name in own_code.by_wheel() else providers.by_hand(name) or "triton"
        served.setdefault(provider, {})[op.family] = None
    parts = [f"device {settings.device_kind()}", f"LoRA back end {server_args.lora_backend}"]
    parts += ["a stand-in for sgl_kernel"] * stand_in.installed()
    return "; ".join(parts + [f"{provider} for {', '.join(families)}" for provider, families in served.items()])


class XpuPlatform(Plugin, XpuSRTPlatform):
    """It keeps the XPU's enum: as an out-of-tree platform, SGLang would take none of its XPU branches."""


class CudaPlatform(Plugin, CudaSRTPlatform):
    """For SGLANG_XPU_DEVICE=cuda."""
