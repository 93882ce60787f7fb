"""Writes to the KV cache in vectorised torch."""

import torch
from torch import Tensor


def store(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    if not len(slots):
        return
    # Filtering out the tokens with negative slots would make the CPU wait for the device. Each of them repeats the
    # write of a valid token instead. If no token is valid, they all rewrite slot 0 with its present contents.
    source = torch.where(slots >= 0, torch.arange(len(slots), device=slots.device), slots.argmax())
    target = slots[source]
    for rows, cache in (k, k_cache), (v, v_cache):
        cache[target.clamp(min=0)] = torch.where(target[:, None] >= 0, rows[source], cache[:1])
