"""Attention over the KV cache."""

from sglang_xpu.integration.core import stand_in
from sglang_xpu.integration.core.feature import Feature, Launch, Part

FEATURE = Feature("attention", parts={"tiles": Part(instead="attention runs at SGLang's own tiles, which is slower")})


def resolve_arguments(launch: Launch) -> None:
    stand_in.refuse_wheel_flags(
        launch.args, "attention_backend", "prefill_attention_backend", "decode_attention_backend"
    )
