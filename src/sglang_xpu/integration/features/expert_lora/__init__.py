"""LoRA on the experts and the router of an MoE layer."""

from sglang_xpu.integration.core.feature import Feature, Launch
from sglang_xpu.integration.features import lora, moe


def wanted(launch: Launch) -> bool:
    return lora.wanted(launch) and moe.wanted(launch)


FEATURE = Feature("LoRA on MoE layers", wanted, lora.WAY_OUT, families=("expert_lora",), sglang_has=("expert_lora",))
