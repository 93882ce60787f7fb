"""Where SGLang moves the rows of a weight as it loads them, the rows of lora_B must follow. See `Target.order`."""

from typing import Any

import torch
from torch import Tensor


def parts_pairs(model: Any) -> bool:
    """Llama 4 rotates neighbouring columns of a head, which SGLang turns into its first and second half."""
    return hasattr(model, "permute_qk_weight_for_rotary")


def pairs_apart(rotated: int, others: int, head: int) -> Tensor:
    order = torch.arange(rotated + others, device="cpu")
    return torch.cat([order[:rotated].view(-1, head // 2, 2).mT.flatten(), order[rotated:]])


def shards_whole(parent: Any) -> bool:
    """Qwen3-Next gives each GPU one run of a fused weight's rows, where LoRA's wrapper takes a share of each slice."""
    return type(parent).__name__ == "Qwen3GatedDeltaNet"


def by_rank(merged: Any) -> Tensor:
    shares = merged.output_partition_sizes
    runs = torch.arange(merged.output_size, device="cpu").view(-1, sum(shares))
    return torch.cat([part.flatten() for part in runs.split(shares, 1)])
