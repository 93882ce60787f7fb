"""Multimodal rope in torch: plain rope, on a table with a row of angles for each token."""

import torch
from torch import Tensor

from sglang_xpu.ops.rope import fallback as rope


def mrope(q: Tensor, k: Tensor, positions: Tensor, axes: Tensor, cache: Tensor, head_size: int, neox: bool) -> None:
    angles = cache.gather(0, positions[axes.repeat(2)].T)
    rope.rope(q, k, torch.arange(len(q), device=q.device), angles, head_size, neox)
