"""Qwen3.5, dense and MoE."""

from sglang_xpu.integration.core.feature import Feature, Launch, Part


def wanted(launch: Launch) -> bool:
    return launch.model.hf_text_config.model_type.startswith("qwen3_5")


FEATURE = Feature(
    "what Qwen3.5 needs",
    wanted,
    parts={"fused_step": Part(instead="Qwen3.5 decodes without its fused step, which is slower")},
)
