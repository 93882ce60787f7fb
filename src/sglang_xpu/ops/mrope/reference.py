"""Multimodal rope as plain rope, on a table with a row of angles for each token."""

import torch
from torch import Tensor

from sglang_xpu.ops.rope import reference as rope


def mrope(q: Tensor, k: Tensor, positions: Tensor, axes: Tensor, cache: Tensor, head_size: int, neox: bool) -> None:
    columns = [cache[positions[axis], column] for column, axis in enumerate(2 * axes.tolist())]
    rope.rope(q, k, torch.arange(len(q)), torch.stack(columns, 1), head_size, neox)
