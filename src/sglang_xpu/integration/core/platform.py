"""The platform classes that SGLang loads while the plugin is active: SGLang's own, plus our checks and defaults."""

import logging
from typing import Any

import sglang
import torch
from sglang.srt.platforms.cuda import CudaSRTPlatform
from sglang.srt.platforms.device_mixin import DeviceCapability
from sglang.srt.platforms.xpu import XpuSRTPlatform

from sglang_xpu import __version__, settings
from sglang_xpu.integration import LANGUAGE_MODELS, SUPPORTED_SGLANG
from sglang_xpu.integration.core import feature, stand_in
from sglang_xpu.integration.core.feature import Launch

logger = logging.getLogger("sglang_xpu")


class PlatformMixin:
    """The methods that both platforms add. They import lazily, as SGLang is half imported when it loads this class."""

    def apply_server_args_defaults(self, server_args: Any) -> None:
        """Stops a launch that needs a broken feature, and then lets each feature set defaults and refuse flags."""
        from sglang.srt.arg_groups.overrides import model_config_of
        from sglang.srt.plugins import load_plugins

        from sglang_xpu.integration.core import ledger

        load_plugins()  # a script may resolve its arguments before SGLang has done this
        launch, features = Launch(server_args, model_config_of(server_args)), ledger.of_language_models()
        features.require(launch)
        for resolve in features.functions("resolve_arguments"):
            resolve(launch)
        if sglang.__version__ != SUPPORTED_SGLANG:
            logger.warning(
                "sglang-xpu supports SGLang %s. This is %s: the seams that this launch needs match, but we have not "
                "tested it.",
                SUPPORTED_SGLANG,
                sglang.__version__,
            )
        logger.info("sglang-xpu %s is active: %s", __version__, _summary(server_args))

    def post_load_model(self, model: torch.nn.Module) -> None:
        """Repeats the check in each worker, which applies its own hooks and knows the final flags and the layers."""
        from sglang.srt.runtime_context import get_server_args, process_model_config

        from sglang_xpu.integration.core import ledger

        launch = Launch(get_server_args(), process_model_config(), model)
        ledger.of_language_models().require(launch, warn=False)


def _summary(server_args: Any) -> str:
    """Returns a line with each op family's expected providers. The GPU, its tuning and the self-check may differ."""
    from sglang_xpu import ops, providers
    from sglang_xpu.integration.core import sglang_provider
    from sglang_xpu.providers import onednn

    called = {family for each in feature.catalogue(LANGUAGE_MODELS).values() for family in each.op_families}
    by_wheel = sglang_provider.by_wheel()
    served: dict[str, dict[str, None]] = {}  # for each provider, an ordered set of op families
    for name, op in ops.declared().items():
        if op.family in called:
            is_timed = name == onednn.OP and settings.device_kind() == "xpu"
            default = "the faster of onednn and triton" if is_timed else "triton"
            provider = "Intel's sgl_kernel" if name in by_wheel else providers.requested_provider(name) or default
            served.setdefault(provider, {})[op.family] = None
    parts = [f"device {settings.device_kind()}", f"LoRA backend {server_args.lora_backend}"]
    if stand_in.installed():
        parts.append(stand_in.description())
    return "; ".join(parts + [f"{provider} for {', '.join(families)}" for provider, families in served.items()])


class XpuPlatform(PlatformMixin, XpuSRTPlatform):
    """Subclasses SGLang's XPU platform, because SGLang takes none of its XPU branches for an out-of-tree one."""

    def get_device_capability(self, device_id: int = 0) -> DeviceCapability:
        """SGLang's version of this method calls Intel's wheel. Without the wheel, we get the answer from torch."""
        if not stand_in.installed():
            return super().get_device_capability(device_id)
        return DeviceCapability(*stand_in.ip_version(device_id))


class CudaPlatform(PlatformMixin, CudaSRTPlatform):
    """The platform under SGLANG_XPU_DEVICE=cuda, which runs our kernels on an NVIDIA GPU."""
