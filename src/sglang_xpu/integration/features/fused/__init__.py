"""A decode step of a few tokens, with the small steps of each layer folded into their neighbours."""

from collections.abc import Callable

from sglang_xpu.integration.core.feature import Feature, Launch, Part


def _typed(*kinds: str) -> Callable[[Launch], bool]:
    return lambda launch: launch.model.hf_text_config.model_type in kinds


FEATURE = Feature(
    "the fused decode step",
    instead="each layer decodes in more launches, which is slower",
    parts={
        "llama": Part(_typed("llama", "mistral", "phi3")),
        "qwen": Part(_typed("qwen2", "qwen3")),
        "qwen3_moe": Part(_typed("qwen3_moe")),
        "qwen3_5": Part(_typed("qwen3_5_text")),
    },
    families=("fused",),
    sglang_has=("fused",),
)
