"""Adds the bias of `lm_head`, which Phi-2 and GPT-J have. SGLang loads it, and then leaves it out."""

from typing import Any

from torch import Tensor

from sglang_xpu.integration.core.feature import Feature
from sglang_xpu.integration.core.seam import Seam

FEATURE = Feature("the bias of lm_head", found_in=("1.0.1",))


def _add(
    logits: Tensor, processor: Any, hidden_states: Tensor, lm_head: Any, embedding_bias: Any = None, **_: Any
) -> None:
    adapted = hasattr(lm_head, "apply_lora")  # that wrapper adds it
    if embedding_bias is None and not adapted and (bias := getattr(lm_head, "bias", None)) is not None:
        logits += bias


SEAMS = (
    Seam(
        "sglang.srt.layers.logits_processor.LogitsProcessor._compute_lm_head",
        "self, hidden_states, lm_head, embedding_bias, out",
        "after",
        reason="The product with lm_head's weight has no bias.",
        until="SGLang adds it.",
        hook=_add,
        body="28613a3a86",
    ),
)
