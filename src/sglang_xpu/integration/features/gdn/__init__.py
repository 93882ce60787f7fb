"""The gated delta net of Qwen3.5 and Qwen3-Next, with its convolution."""

from sglang_xpu.integration.core.feature import Feature, Launch, Part
from sglang_xpu.integration.features import lora


def wanted(launch: Launch) -> bool:
    return hasattr(launch.model.hf_text_config, "linear_num_value_heads")


def is_qwen3_5(launch: Launch) -> bool:
    return launch.model.hf_text_config.model_type.startswith("qwen3_5")


def is_buffered(launch: Launch) -> bool:
    return bool(launch.args.enable_linear_replayssm)


FEATURE = Feature(
    "the gated delta net",
    wanted,
    parts={
        "buffered": Part(is_buffered, workaround="Leave out --enable-linear-replayssm."),
        "step": Part(is_qwen3_5, if_missing="Qwen3.5's gated delta net decodes in more launches, which is slower"),
        "adapters": Part(lora.wanted, lora.WORKAROUND),
    },
    op_families=("gdn", "conv"),
    sglang_has=("gdn",),
)
