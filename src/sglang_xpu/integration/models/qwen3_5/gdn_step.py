"""Gives Qwen3.5's gated delta net our one-launch decode step, for the batches that the fused step does not take."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from sglang_xpu.integration.core.seam import Seam
from sglang_xpu.integration.features.gdn.step import UNTIL, decode_in_one_launch, takes_one_launch

LAYER = "sglang.srt.models.qwen3_5.Qwen3_5GatedDeltaNet"


def _forward(original: Callable[..., Tensor], self: Any, hidden_states: Tensor, forward_batch: Any) -> Tensor:
    if not takes_one_launch(self, forward_batch):
        return original(self, hidden_states, forward_batch)
    qkvz, ba = self._forward_input_proj(hidden_states)
    return self.out_proj(decode_in_one_launch(self, qkvz, ba, forward_batch))[0]


SEAMS = (
    Seam(
        f"{LAYER}.forward",
        "self, hidden_states, forward_batch",
        "around",
        reason="One kernel does a decode step's split, convolution, delta rule and gated norm.",
        until=UNTIL,
        hook=_forward,
        digest="115a2a6f01",
        serves="gdn.step",
    ),
    Seam(
        f"{LAYER}._forward_input_proj",
        "self, hidden_states",
        "rely",
        reason="Our kernel starts from these two projections, with any adapters in them.",
        until=UNTIL,
    ),
)
