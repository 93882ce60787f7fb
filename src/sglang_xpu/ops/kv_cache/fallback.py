"""The KV store in torch."""

import torch
from torch import Tensor


def store(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    if not len(slots):
        return
    # Dropping tokens would need their count on the CPU. A skipped one repeats a kept token's write instead,
    # and if none is kept they all put back what slot 0 held.
    source = torch.where(slots >= 0, torch.arange(len(slots), device=slots.device), slots.argmax())
    target = slots[source]
    for rows, cache in (k, k_cache), (v, v_cache):
        cache[target.clamp(min=0)] = torch.where(target[:, None] >= 0, rows[source], cache[:1])
