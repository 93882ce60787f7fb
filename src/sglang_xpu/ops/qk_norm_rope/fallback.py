"""The per-head RMS norm and rope in torch."""

import torch
from torch import Tensor

from sglang_xpu.ops.rope import fallback as rope


def qk_norm_rope(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, positions: Tensor, cache: Tensor, neox: bool, eps: float
) -> None:
    new_q = torch.rms_norm(q.float(), q.shape[2:], q_weight.float(), eps)
    new_k = torch.rms_norm(k.float(), k.shape[2:], k_weight.float(), eps)
    rope.rope(new_q, new_k, positions, cache, q.shape[2], neox)
    q.copy_(new_q)
    k.copy_(new_k)
