"""The fused step: for a few tokens, each layer's norms, rope, activation and LoRA share their launches.

`step` runs a model's layers with the ops of `ops/fused`, and `architecture` decides when it does. Each part describes
the layers of some architectures, as the records in `blocks`.
"""

from collections.abc import Callable

from sglang_xpu.integration.core.feature import Feature, Launch, Part


def _has_model_type(*kinds: str) -> Callable[[Launch], bool]:
    return lambda launch: launch.model.hf_text_config.model_type in kinds


FEATURE = Feature(
    "the fused decode step",
    if_missing="each layer decodes in more launches, which is slower",
    parts={
        "llama": Part(_has_model_type("llama", "mistral", "phi3")),
        "qwen": Part(_has_model_type("qwen2", "qwen3")),
        "qwen3_moe": Part(_has_model_type("qwen3_moe")),
        "qwen3_5": Part(_has_model_type("qwen3_5_text", "qwen3_5_moe_text")),
    },
    op_families=("fused",),
    sglang_has=("fused",),
)
