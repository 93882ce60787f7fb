"""An MoE layer's experts, in 16 bits or quantised, computed by our op."""

from sglang_xpu.integration.core.feature import Feature
from sglang_xpu.integration.features import moe

FEATURE = Feature("the experts of MoE layers", moe.wanted, families=("experts",), sglang_has=("experts",))
