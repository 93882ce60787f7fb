"""The sum over GPUs for the MoE layers that do it themselves, such as Granite's. LoRA's wrapper leaves it out."""

from typing import Any

from sglang.srt.distributed import tensor_model_parallel_all_reduce
from torch import Tensor

from sglang_xpu.integration.core.seam import Seam


def _reduce(out: Tensor, wrapper: Any, *args: Any, **kwargs: Any) -> Tensor:
    moe = wrapper.base_layer
    shared = moe.moe_tp_size > 1 or moe.moe_ep_size > 1
    return tensor_model_parallel_all_reduce(out) if moe.reduce_results and shared else out


SEAMS = (
    Seam(
        "sglang.srt.lora.layers.FusedMoEWithLoRA._forward_with_lora",
        "self, hidden_states, topk_output, lora_info, **kwargs",
        "after",
        reason="Each GPU would go on with its own share of the experts' result, with an adapter or without.",
        until="LoRA's wrapper honours the layer's reduce_results.",
        hook=_reduce,
        body="ec7656455b",
    ),
)
